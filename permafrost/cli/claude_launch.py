"""What Claude Code is started with: its variables, its settings and its prices."""

import os
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from permafrost.cli import (
    claude_code,
    claude_prices,
    claude_settings,
    credentials,
    custom_headers,
    discovery,
    engine,
    network,
    renewal,
)
from permafrost.cli.agents.agent import Start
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
from permafrost.cli.output import warn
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


def set_up(url: str, program: str, arguments: Sequence[str], run: str) -> Start:
    given, others = claude_settings.take_flag(arguments)
    settings = read_settings(os.environ, Path.cwd(), given)
    changes, stats = changes_for(url, others, settings)
    their_headers = changes.get(HEADERS)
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
    # Nothing goes on after a one-shot run, and scripts make many, so its own file is not kept.
    is_spent = run in pinned.get(HEADERS, "") and not {"-p", "--print"}.isdisjoint(others)
    key = environ.get(TOKEN) or environ.get(API_KEY) or ""
    prices = claude_prices.set_up(url, key.strip(), program, in_force, environ, others)
    variables = {**dict.fromkeys(os.environ), **environ, **prices.variables}
    arguments = "--settings", str(flag), *prices.arguments, *others
    return Start(arguments, variables, key.strip(), str(flag) if is_spent else "")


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


def changes_for(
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
    key = found if theirs.get(HELPER) else credentials.key_at(url, found)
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
    chosen = {"ANTHROPIC_MODEL": theirs["ANTHROPIC_MODEL"]} if theirs.get("ANTHROPIC_MODEL") else {}
    return {
        **cleared,
        BASE_URL: url,
        **keys,
        **chosen,
        **values,
        **locators,
        **way_to(url, theirs),
    }, stats


def way_to(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """These let an agent, and our commands and hooks in it, find this program and the service."""
    values = {"PERMAFROST_BIN": sysconfig.get_path("scripts")}
    if is_own := not discovery.shared_url(os.environ):
        values["PERMAFROST_PORT"] = url.rpartition(":")[2]
    if is_own or discovery.is_loopback(url):
        values |= claude_code.no_proxy(url, environ)
    return values
