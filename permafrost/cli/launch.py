"""`permafrost wrap` and `env`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import click

from permafrost.cli import claude_code, daemon, network, whereabouts
from permafrost.cli.claude_code import BASE_URL, Settings
from permafrost.cli.local import warn_of_unapplied
from permafrost.cli.login import write_private
from permafrost.cli.output import print_json, warn

_TOKEN, _API_KEY = "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"
# With no key, Claude Code would send its own login to the provider. The service refuses this.
_NO_KEY = "pf-no-key-was-set"
_FINDERS = (
    "PERMAFROST_URL",
    "PERMAFROST_HOST",
    "PERMAFROST_HOME",
    "PERMAFROST_UPSTREAM",
    "PERMAFROST_MODE",
    "PERMAFROST_CONFIG",
)

_SHELLS: dict[str, Callable[[str, str], str]] = {
    "sh": lambda name, value: f"export {name}={shlex.quote(value)}",
    "fish": lambda name, value: "set -gx {} '{}'".format(
        name, value.replace("\\", "\\\\").replace("'", "\\'")
    ),
    "powershell": lambda name, value: "$env:{} = '{}'".format(name, value.replace("'", "''")),
}
_UNSET = {"sh": "unset {}", "fish": "set -e {}", "powershell": "$env:{} = $null"}


class _PassingOn(click.Command):
    """Every argument is Claude Code's, but for a lone --help."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args in (["--help"], ["-h"]) or args[:1] == ["--"]:
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, ["--", *args])


class _NoClaude(click.ClickException):
    exit_code = 127


@click.command(cls=_PassingOn)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def wrap(arguments: tuple[str, ...]) -> None:
    """Run Claude Code through Permafrost, starting a service here if none is configured.

    \b
      permafrost wrap
      permafrost wrap -p "Fix the tests" --model deepseek-v4-pro

    Only Claude Code's own environment is changed; `permafrost env` shows how. The base URL is
    always set. For the rest, what you have set wins.
    """
    if (program := shutil.which("claude")) is None:
        raise _NoClaude(
            "`claude` is not on the PATH. Install it: npm install -g @anthropic-ai/claude-code"
        )
    url = network.checked(whereabouts.service_url(os.environ))
    if network.health(url) is None:
        if whereabouts.shared_url(os.environ):
            advice = (
                "Ask its operator, or use one on this machine: unset "
                "PERMAFROST_URL and `permafrost logout`."
            )
            raise click.ClickException(f"No Permafrost answers at {url}. {advice}")
        daemon.start(url, [], os.environ)

    if not whereabouts.shared_url(os.environ):
        warn_of_unapplied(network.health(url) or {})

    settings = claude_code.read_settings(os.environ, Path.cwd())
    changes, stats = _changes(url, arguments, settings)
    environ = {
        name: value for name, value in {**os.environ, **changes}.items() if value is not None
    }
    # A settings file beats the environment, and --settings beats the file.
    beaten = {n: v or "" for n, v in changes.items() if settings.env.get(n, v or "") != (v or "")}
    if beaten and any(word.startswith("--settings") for word in arguments):
        name = next(iter(beaten))
        raise click.ClickException(
            f"{settings.source[name]} sets {name}, which would win. Remove "
            "it, or do without --settings."
        )
    if beaten:
        arguments = ("--settings", str(_private_file(json.dumps({"env": beaten}))), *arguments)
        settings.env |= beaten
    for finding in claude_code.examine(url, environ, settings, stats, arguments):
        if finding.serious:
            warn(finding.message)
    if sys.platform == "win32":  # which cannot replace a process
        sys.exit(subprocess.call([program, *arguments], env=environ))
    os.execve(program, ["claude", *arguments], environ)


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice([*_SHELLS, "settings", "json"], case_sensitive=False),
    default="sh",
    show_default=True,
    help="`settings` is a block for ~/.claude/settings.json, with the status line.",
)
def env(form: str) -> None:
    """Print what `wrap` would set, your key included.

    \b
      eval "$(permafrost env)"; claude
      permafrost env --format settings

    It starts no service. `permafrost up` or the plugin does that.
    """
    url = network.checked(whereabouts.service_url(os.environ))
    changes, _ = _changes(url, (), claude_code.read_settings(os.environ, Path.cwd()))
    values = {name: value for name, value in changes.items() if value is not None}
    if form == "json":
        print_json(values)
    elif form == "settings":
        command = shlex.quote(str(Path(values["PERMAFROST_BIN"], "permafrost-statusline")))
        print_json({"env": values, "statusLine": {"type": "command", "command": command}})
    else:
        for name, value in changes.items():
            click.echo(_UNSET[form].format(name) if value is None else _SHELLS[form](name, value))


def _changes(
    url: str, arguments: Sequence[str], settings: Settings
) -> tuple[dict[str, str | None], dict[str, Any]]:
    """The variables to set, or with None to unset, and the key's stats if the service gave them."""
    theirs = {**os.environ, **settings.for_service(url)}
    finders = {name: value for name, value in os.environ.items() if name in _FINDERS and value}
    own_keys = {name: theirs.get(name, "") for name in (_TOKEN, _API_KEY)}
    key, stats = whereabouts.key_for(url, {**os.environ, **own_keys}), {}
    with suppress(click.ClickException):
        try:
            stats = network.parsed(
                network.ask(url, "permafrost/stats", key or "", timeout=network.QUICK_S)
            )
        except network.Refused as refusal:
            if key:
                warn(refusal.message)
    stats = stats or network.health(url) or {}
    given = {name: theirs[name] for name in (_TOKEN, _API_KEY) if theirs.get(name)}
    keys: dict[str, str | None] = dict(given)
    if key and not (stats.get("provider") == "anthropic" and not key.startswith("pf-")):
        keys = {
            name: v if v.strip() == key or not v.startswith("sk-ant-") else None
            for name, v in given.items()
        }
        keys |= {} if key in (value.strip() for value in given.values()) else {_TOKEN: key}

    if not (key or settings.has_key_helper or stats.get("provider") == "anthropic"):
        warn(
            "you have no key, so requests will be refused. Set DEEPSEEK_API_KEY, "
            "or run `permafrost login URL`."
        )
        keys = {_TOKEN: _NO_KEY}
    keys = {**dict.fromkeys(own_keys.keys() & settings.env), **keys}  # another gateway's

    model = claude_code.chosen_model(arguments, theirs, settings)
    values = {
        name: theirs.get(name) or value
        for name, value in claude_code.defaults(model, stats).items()
    }
    # These let the plugin and the status line find this program and the service.
    finders["PERMAFROST_BIN"] = sysconfig.get_path("scripts")
    if not whereabouts.shared_url(os.environ):
        finders["PERMAFROST_PORT"] = url.rpartition(":")[2]
    chosen = {"ANTHROPIC_MODEL": theirs["ANTHROPIC_MODEL"]} if theirs.get("ANTHROPIC_MODEL") else {}
    return {BASE_URL: url, **keys, **chosen, **values, **finders}, stats


def _private_file(text: str) -> Path:
    """For settings that may hold a key, which others could read in a list of processes."""
    path = whereabouts.home(os.environ) / f"claude-{sha256(text.encode()).hexdigest()[:16]}.json"
    write_private(path, text)
    return path.absolute()
