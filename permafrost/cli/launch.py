"""`permafrost wrap` and `env`."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click

from permafrost.cli import (
    claude_launch,
    claude_settings,
    daemon,
    discovery,
    engine,
    network,
    renewal,
    watcher,
)
from permafrost.cli.agents import AGENTS
from permafrost.cli.agents.access import access_for
from permafrost.cli.agents.agent import Agent, Start
from permafrost.cli.agents.codex import CODEX
from permafrost.cli.claude_settings import read_settings
from permafrost.cli.discovery import (
    API_KEY,
    BASE_URL,
    HELPER,
    KEYS,
    NO_KEY,
    OWN_BASE,
    OWN_KEY,
    TOKEN,
)
from permafrost.cli.local import warn_of_unapplied
from permafrost.cli.output import print_json, warn
from permafrost.cli.wrap_arguments import CLAUDE, NAMES, PassThrough

_SHELLS: dict[str, Callable[[str, str], str]] = {
    "sh": lambda name, value: f"export {name}={shlex.quote(value)}",
    "fish": lambda name, value: "set -gx {} '{}'".format(
        name, value.replace("\\", "\\\\").replace("'", "\\'")
    ),
    "powershell": lambda name, value: "$env:{} = '{}'".format(name, value.replace("'", "''")),
}
_UNSET = {"sh": "unset {}", "fish": "set -e {}", "powershell": "$env:{} = $null"}

# No variable can name a key helper, so in that shell `claude` is given a settings file.
_WITH_HELPER = {
    "sh": "unalias claude 2>/dev/null || :\n"
    'claude() { command claude --settings "$PERMAFROST_CLAUDE_SETTINGS" "$@"; }',
    "fish": "function claude; command claude --settings $PERMAFROST_CLAUDE_SETTINGS $argv; end",
    "powershell": "function claude { & @(Get-Command claude -Type Application)[0] "
    "--settings $env:PERMAFROST_CLAUDE_SETTINGS @args }",
}


class _NotInstalled(click.ClickException):
    exit_code = 127


_agent_option = click.option(
    "--agent", "name", type=click.Choice(NAMES), default=CLAUDE, help="The default is claude."
)


@click.command(cls=PassThrough)
@_agent_option
@click.option(
    "--engine",
    "address",
    metavar="URL",
    help="Your own llama.cpp, vLLM, SGLang or Ollama. You can also set PERMAFROST_ENGINE.",
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def wrap(name: str, address: str | None, arguments: tuple[str, ...]) -> None:
    """Run your agent through Permafrost, starting a service here if none is configured.

    \b
      permafrost wrap
      permafrost wrap -p "Fix the tests" --model deepseek-v4-pro
      permafrost wrap --agent opencode run "Fix the tests"
      permafrost wrap --engine http://127.0.0.1:8080

    Give these options first. All that follows is passed to the agent.

    Only the agent's own environment is changed; `permafrost env` shows how. Requests always
    go to the service, and another gateway's keys never do. For the rest, what you have set wins.
    """
    agent = AGENTS.get(name)
    if (program := shutil.which(name)) is None:
        package = agent.package if agent else "@anthropic-ai/claude-code"
        raise _NotInstalled(f"`{name}` is not on the PATH. Install it: npm install -g {package}")
    if address:
        os.environ[engine.VARIABLE] = address
    url = network.checked(discovery.service_url(os.environ))
    if not discovery.shared_url(os.environ):
        url, _ = daemon.ensure(os.environ, may_move=True)
        warn_of_unapplied(network.health(url) or {})
    elif network.health(url) is None:
        raise click.ClickException(
            f"No Permafrost answers at {url}. Ask its operator, or use one on this machine: "
            "unset PERMAFROST_URL and `permafrost logout`."
        )

    run = secrets.token_hex(16)
    if agent:
        start = _set_up(agent, url, arguments, run)
    else:
        start = claude_launch.set_up(url, program, arguments, run)
    environ = {n: v for n, v in {**os.environ, **start.variables}.items() if v is not None}
    watcher.start(url, start.key, run, start.spent_file)
    if sys.platform == "win32":  # which cannot replace a process
        sys.exit(subprocess.call([program, *start.arguments], env=environ))
    os.execve(program, [name, *start.arguments], environ)


def _set_up(agent: Agent, url: str, arguments: Sequence[str], run: str = "") -> Start:
    access = access_for(agent, url, arguments, run)
    start = agent.set_up(access, arguments, os.environ)
    ours = {OWN_BASE: url, OWN_KEY: access.key, **claude_launch.way_to(url, os.environ)}
    # The watcher finds a sign-in's key for itself, since it will have changed.
    key = "" if access.key_command else access.key
    return Start(start.arguments, {**ours, **start.variables}, key)


@click.command()
@_agent_option
@click.option(
    "--format",
    "form",
    type=click.Choice([*_SHELLS, "settings", "json"], case_sensitive=False),
    default="sh",
    show_default=True,
    help="`settings` is a block for ~/.claude/settings.json, with the status line.",
)
def env(name: str, form: str) -> None:
    """Print what `wrap` would set, your key included.

    \b
      eval "$(permafrost env)"; claude
      eval "$(permafrost env --agent opencode)"; opencode
      permafrost env --format settings

    It starts no service. `permafrost up` or the plugin does that.
    """
    url = network.checked(discovery.service_url(os.environ))
    secret = discovery.secret_for(url, os.environ)
    if secret is not None and daemon.is_taken(url) and not network.health(url, secret):
        raise network.UnverifiedService(url)
    if name == CLAUDE:
        _print_for_claude(url, form)
    elif form == "settings":
        raise click.UsageError("--format settings is only for Claude Code.")
    else:
        _print(_set_up(AGENTS[name], url, ()).variables, form)
        if AGENTS[name] is CODEX:
            warn("no variable can choose Codex's provider. Use `permafrost wrap --agent codex`.")


def _print(variables: Mapping[str, str | None], form: str) -> None:
    if form == "json":
        print_json({name: value for name, value in variables.items() if value is not None})
        return
    for name, value in variables.items():
        click.echo(_UNSET[form].format(name) if value is None else _SHELLS[form](name, value))


def _print_for_claude(url: str, form: str) -> None:
    changes, _ = claude_launch.changes_for(url, (), read_settings(os.environ, Path.cwd()))
    renews = changes.pop(HELPER, None) == (helper := renewal.helper(url))
    if renews and form == "settings":
        changes |= dict.fromkeys(KEYS)  # either would beat the helper
    elif renews:  # for other programs, until it expires
        changes[TOKEN] = discovery.login_key(url, os.environ)
    if form == "settings":
        values = {name: value or "" for name, value in changes.items()}
        command = shlex.quote(str(Path(values["PERMAFROST_BIN"], "permafrost-statusline")))
        line = {"type": "command", "command": command}
        print_json({"env": values, "statusLine": line} | ({HELPER: helper} if renews else {}))
        return
    # For other clients. The key is never left beside an address that it is not for.
    key = discovery.permafrost_key(url, os.environ) or changes.get(TOKEN) or changes.get(API_KEY)
    _print(changes | {OWN_BASE: url, OWN_KEY: None if key == NO_KEY else key}, form)
    if renews and form != "json":
        pinned = dict.fromkeys(KEYS, "") | {BASE_URL: url, HELPER: helper}
        flag = claude_settings.write_flag(os.environ, None, pinned)
        click.echo(_SHELLS[form]("PERMAFROST_CLAUDE_SETTINGS", str(flag)))
        click.echo(_WITH_HELPER[form])
