"""`permafrost wrap` and `env`."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from permafrost.cli import (
    claude_code,
    claude_settings,
    custom_headers,
    daemon,
    discovery,
    engine,
    network,
    renewal,
    watcher,
)
from permafrost.cli.claude_code import BYPASSES, NO_PROXY
from permafrost.cli.claude_settings import Settings, Source, read_settings
from permafrost.cli.discovery import (
    API_KEY,
    BASE_URL,
    HEADERS,
    HELPER,
    KEYS,
    NO_KEY,
    SECRETS,
    TOKEN,
)
from permafrost.cli.local import warn_of_unapplied
from permafrost.cli.output import print_json, warn
from permafrost.providers import DEEPSEEK, PROFILES
from permafrost.providers.for_clients import CLAUDE_KEY, told_by
from permafrost.warmth.endings import RUN_HEADER

# What decides where a session's requests go, and where our commands in it send the key.
_ROUTE = (BASE_URL, *BYPASSES, "PERMAFROST_URL", "PERMAFROST_HOST", "PERMAFROST_PORT")
_LOCATORS = (
    "PERMAFROST_URL",
    "PERMAFROST_HOST",
    "PERMAFROST_HOME",
    "PERMAFROST_UPSTREAM",
    "PERMAFROST_ENGINE",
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

# No variable can name a key helper, so in that shell `claude` is given a settings file.
_WITH_HELPER = {
    "sh": "unalias claude 2>/dev/null || :\n"
    'claude() { command claude --settings "$PERMAFROST_CLAUDE_SETTINGS" "$@"; }',
    "fish": "function claude; command claude --settings $PERMAFROST_CLAUDE_SETTINGS $argv; end",
    "powershell": "function claude { & @(Get-Command claude -Type Application)[0] "
    "--settings $env:PERMAFROST_CLAUDE_SETTINGS @args }",
}


class _PassThrough(click.Command):
    """Every argument is Claude Code's, but for a lone --help, and --engine if it comes first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = "".join(args[:1])
        ours = 2 if first == "--engine" else 1 if first.startswith("--engine=") else 0
        if args in (["--help"], ["-h"], ["--engine"]) or args[ours : ours + 1] == ["--"]:
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*args[:ours], "--", *args[ours:]])


class _NoClaude(click.ClickException):
    exit_code = 127


@click.command(cls=_PassThrough)
@click.option(
    "--engine",
    "address",
    metavar="URL",
    help="Your own llama.cpp, vLLM, SGLang or Ollama. Give it first, or as PERMAFROST_ENGINE.",
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def wrap(address: str | None, arguments: tuple[str, ...]) -> None:
    """Run Claude Code through Permafrost, starting a service here if none is configured.

    \b
      permafrost wrap
      permafrost wrap -p "Fix the tests" --model deepseek-v4-pro
      permafrost wrap --engine http://127.0.0.1:8080

    Only Claude Code's own environment is changed; `permafrost env` shows how. Requests always
    go to the service, and another gateway's keys never do. For the rest, what you have set wins.
    """
    if (program := shutil.which("claude")) is None:
        raise _NoClaude(
            "`claude` is not on the PATH. Install it: npm install -g @anthropic-ai/claude-code"
        )
    if address:
        os.environ[engine.VARIABLE] = address
    given, others = claude_settings.take_flag(arguments)
    url = network.checked(discovery.service_url(os.environ))
    if not discovery.shared_url(os.environ):
        url, _ = daemon.ensure(os.environ, may_move=True)
        warn_of_unapplied(network.health(url) or {})
    elif network.health(url) is None:
        raise click.ClickException(
            f"No Permafrost answers at {url}. Ask its operator, or use one on this machine: "
            "unset PERMAFROST_URL and `permafrost logout`."
        )

    settings = read_settings(os.environ, Path.cwd(), given)
    changes, stats = _changes(url, others, settings)
    run, their_headers = secrets.token_hex(16), changes.get(HEADERS)
    if HEADERS not in settings.managed.env:
        changes[HEADERS] = custom_headers.with_ours(their_headers or "", run, Path.cwd())
    environ = {n: v for n, v in {**os.environ, **changes}.items() if v is not None and n != HELPER}
    pinned, managed = _pinned(changes, settings), settings.managed
    if changes.get(HEADERS) and not their_headers:  # which is then no secret
        pinned[HEADERS] = environ[HEADERS]
    wanted = {**environ, **settings.env, **pinned}
    if name := claude_code.managed_conflict(url, wanted, managed.env):
        raise click.ClickException(
            f"{managed.source[name]} sets {name}, and Claude Code lets nothing override a managed "
            "setting. It was not started, since a key or a prompt would go astray. Ask whoever "
            "manages this machine."
        )
    in_force = Settings([*settings.sources, Source("wrap", {"env": pinned}), *managed.sources])
    for finding in claude_code.examine(url, environ, in_force, stats, others):
        if finding.serious:
            warn(finding.message)
    flag = claude_settings.write_flag(os.environ, given, pinned)
    arguments = "--settings", str(flag), *others
    # Nothing goes on after a one-shot run, and scripts make many, so its own file is not kept.
    is_spent = run in pinned.get(HEADERS, "") and not {"-p", "--print"}.isdisjoint(others)
    key = environ.get(TOKEN) or environ.get(API_KEY) or ""
    watcher.start(url, key.strip(), run, str(flag) if is_spent else "")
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
    url = network.checked(discovery.service_url(os.environ))
    secret = discovery.secret_for(url, os.environ)
    if secret is not None and daemon.is_taken(url) and not network.health(url, secret):
        raise network.UnverifiedService(url)
    changes, _ = _changes(url, (), read_settings(os.environ, Path.cwd()))
    renews = changes.pop(HELPER, None) == (helper := renewal.helper(url))
    if renews and form == "settings":
        changes |= dict.fromkeys(KEYS)  # either would beat the helper
    elif renews:  # for other programs, until it expires
        changes[TOKEN] = discovery.login_key(url, os.environ)
    values = {name: value for name, value in changes.items() if value is not None}
    if form == "json":
        print_json(values)
    elif form == "settings":
        command = shlex.quote(str(Path(values["PERMAFROST_BIN"], "permafrost-statusline")))
        values = {name: value or "" for name, value in changes.items()}
        line = {"type": "command", "command": command}
        print_json({"env": values, "statusLine": line} | ({HELPER: helper} if renews else {}))
    else:
        for name, value in changes.items():
            click.echo(_UNSET[form].format(name) if value is None else _SHELLS[form](name, value))
        if renews:
            pinned = dict.fromkeys(KEYS, "") | {BASE_URL: url, HELPER: helper}
            flag = claude_settings.write_flag(os.environ, None, pinned)
            click.echo(_SHELLS[form]("PERMAFROST_CLAUDE_SETTINGS", str(flag)))
            click.echo(_WITH_HELPER[form])


def _pinned(changes: Mapping[str, str | None], settings: Settings) -> dict[str, str]:
    """What goes into --settings, which beats every file but a managed one.

    The route is always there, since Claude Code may read a file that we did not, or one that is
    changed later. A key is written down only where it has to beat another.
    """
    found = settings.env
    blank = {name: "" for name in (*_ROUTE, *SECRETS) if not changes.get(name)}
    return blank | {
        name: value or ""
        for name, value in changes.items()
        if name in (*_ROUTE, *NO_PROXY, HELPER) or name in found
    }


def _stats(url: str, key: str | None) -> dict[str, Any]:
    secret = discovery.secret_for(url, os.environ)
    with suppress(click.ClickException):
        try:
            reply = network.ask(url, "permafrost/stats", key or "", secret, timeout=network.QUICK_S)
            return dict(network.parsed(reply))
        except network.Refused as refusal:
            if key:
                warn(refusal.message)
    return network.health(url, secret) or {}


def _would_go_astray(key: str, stats: Mapping[str, Any]) -> bool:
    """The service cannot tell DeepSeek's key from that of a vendor whose keys look the same."""
    rivals = PROFILES.issuers_of(key.encode(errors="replace")) - {DEEPSEEK.name}
    return key == os.environ.get("DEEPSEEK_API_KEY", "").strip() and told_by(stats).vendor in rivals


def _changes(
    url: str, arguments: Sequence[str], settings: Settings
) -> tuple[dict[str, str | None], dict[str, Any]]:
    """The variables to set, or with None to unset, and the key's stats if the service gave them."""
    everything = {**os.environ, **settings.env}
    theirs = discovery.variables_for(url, os.environ, settings.layers)
    if RUN_HEADER in theirs.get(HEADERS, ""):  # this is run from inside a wrapped session
        theirs[HEADERS] = custom_headers.without_ours(theirs[HEADERS])
    locators = {name: value for name, value in os.environ.items() if name in _LOCATORS and value}
    engine.check_in_force(url, os.environ)
    found = discovery.key_for(url, os.environ, settings.layers)
    found = found and renewal.tested(url, found, network.call)
    key = found if theirs.get(HELPER) else network.key_at(url, found)
    stats = _stats(url, key)
    keys = {name: theirs[name] for name in KEYS if theirs.get(name) and key == found}
    if key and key not in map(str.strip, keys.values()) and _would_go_astray(key, stats):
        key = None
    facts = told_by(stats)
    if key and not (facts.takes_claude_keys and not key.startswith("pf-")):
        keys = {n: v for n, v in keys.items() if v.strip() == key or not v.startswith(CLAUDE_KEY)}
        keys |= {} if key in (value.strip() for value in keys.values()) else {TOKEN: key}
    if not (key or theirs.get(HELPER) or facts.takes_claude_keys):
        is_usual = facts.vendor == DEEPSEEK.name
        warn(
            "you have no key for this service, so requests will be refused. Set "
            f"{'DEEPSEEK_API_KEY' if is_usual else TOKEN}, or run `permafrost login URL`."
        )
        keys = {TOKEN: NO_KEY}
    keys |= {name: theirs[name] for name in (HEADERS, HELPER) if theirs.get(name)}
    if key and key.startswith(discovery.SIGNED_IN) and renewal.signed_in(url):
        keys = {n: v for n, v in keys.items() if n not in KEYS} | {HELPER: renewal.helper(url)}
    # Each of these is another gateway's, unless it is set again below.
    cleared = {
        name: None if name in (*SECRETS, *BYPASSES) else theirs.get(name)
        for name, value in everything.items()
        if name in (*SECRETS, *BYPASSES) or theirs.get(name) != value
    }

    model = claude_code.chosen_model(arguments, theirs, settings)
    values = claude_code.defaults(model, stats)
    if key and (stats.get("self_hosted") or os.environ.get(engine.VARIABLE)):
        # A model in a settings file is for Claude Code's usual provider.
        named = claude_code.chosen_model(arguments, theirs, Settings([]))
        values |= engine.for_claude_code(url, key, named, theirs)
    values = {name: theirs.get(name) or value for name, value in values.items()}
    # These let the plugin and the status line find this program and the service.
    locators["PERMAFROST_BIN"] = sysconfig.get_path("scripts")
    if not discovery.shared_url(os.environ):
        locators["PERMAFROST_PORT"] = url.rpartition(":")[2]
    if discovery.is_loopback(url) or not discovery.shared_url(os.environ):
        values |= claude_code.no_proxy(url, theirs)
    chosen = {"ANTHROPIC_MODEL": theirs["ANTHROPIC_MODEL"]} if theirs.get("ANTHROPIC_MODEL") else {}
    return {**cleared, BASE_URL: url, **keys, **chosen, **values, **locators}, stats
