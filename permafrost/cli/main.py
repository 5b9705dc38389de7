"""The `permafrost` command. A command's module is imported only when it is needed."""

from importlib import import_module

import click
from click.shell_completion import get_completion_class

from permafrost import __version__

# The commands under each heading of the help, with the module of each.
_SECTIONS = {
    "Get started": {
        "wrap": "launch",
        "env": "launch",
        "login": "login",
        "logout": "login",
        "print-key": "login",
        "completion": "main",
    },
    "See what the cache is doing": {
        "status": "status",
        "doctor": "doctor",
        "keepalive": "keepalive",
        "warm": "warm",
        "record": "privacy",
        "forget": "privacy",
    },
    "Run a service on this machine": {"up": "local", "down": "local"},
    "Try it offline": {
        **{name: name for name in ("demo", "bench", "analyze", "emulator")},
        "test": "agent_check",
    },
    "Operate it for others": {
        **{name: name for name in ("keys", "tokens", "budgets", "prices", "rules", "probe")},
        "findings": "findings",
        "report": "report",
        **dict.fromkeys(("ledger", "reconcile", "audit"), "ledger"),
        "reprice": "reprice",
        "notices": "notices",
        **dict.fromkeys(("check", "reload", "backup", "book", "move-to-postgres"), "operate"),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"permafrost.cli.{_MODULES[cmd_name]}"), cmd_name.replace("-", "_")
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _SECTIONS.items():
            commands = ((name, self.get_command(ctx, name)) for name in names)
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{n:16}", c.get_short_help_str(200)) for n, c in commands if c]
                )


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="permafrost")
def main() -> None:
    """Keep your agent's prompt cache warm, and see what it is doing.

    \b
      DEEPSEEK_API_KEY=sk-... permafrost wrap    Claude Code, through a service on this machine
      permafrost login https://box:8787          or first, to use your team's service
      permafrost doctor                          why the cache missed, and what to do

    The service is found by PERMAFROST_URL, your login, or else at 127.0.0.1:8787. Your key is taken
    from your login, ANTHROPIC_AUTH_TOKEN, ANTHROPIC_API_KEY, PERMAFROST_KEY or DEEPSEEK_API_KEY.
    An operator's commands send the token in PERMAFROST_ADMIN_TOKEN or
    $PERMAFROST_HOME/admin.token, or your key.
    """


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print the script that completes commands in your shell.

    For bash, put this in ~/.bashrc: eval "$(permafrost completion bash)"
    """
    if kind := get_completion_class(shell):
        click.echo(kind(main, {}, "permafrost", "_PERMAFROST_COMPLETE").source())
