"""Gives Claude Code the true prices, for /cost and --max-budget-usd.

It ignores `modelPricing` in --settings and in the user's files. It takes it from an administrator's
managed settings, or else from a program that starts it and declares that it manages the provider.
"""

import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import click

from permafrost.cli import network
from permafrost.cli.agents.access import ask_offers
from permafrost.cli.agents.agent import Start
from permafrost.cli.claude_code import MODEL_VARIABLES, chosen_model
from permafrost.cli.claude_settings import Settings
from permafrost.cli.discovery import HELPER, OWN_BASE, OWN_KEY
from permafrost.providers import ANTHROPIC

FLAG, BY_HOST = "--managed-settings", "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"
LEAST_VERSION = (2, 1, 358)  # the oldest that was tried; one that lacks the flag would not start
VERSION_S = 10

# With a host, Claude Code may no longer take these from a settings file.
_HOSTS_OWN = re.compile(r"(?i)ANTHROPIC_|CLAUDE_CODE_CLIENT_|NODE_|.*_PROXY$")


def set_up(
    url: str,
    key: str,
    program: str,
    settings: Settings,
    environ: Mapping[str, str],
    arguments: Sequence[str],
) -> Start:
    """A host's Claude Code runs no key helper, and an administrator's settings have to hold."""
    is_managed = any(source.content for source in settings.managed.sources)
    is_taken = environ.get(BY_HOST) == "0" or any(word.startswith(FLAG) for word in arguments)
    needs_files = settings.env.get(HELPER) or any(
        _HOSTS_OWN.match(name) and value != environ.get(name, "")
        for name, value in settings.env.items()
    )
    if key and not (needs_files or is_managed or is_taken):
        models = [chosen_model(arguments, environ, settings), *map(environ.get, MODEL_VARIABLES)]
        rows = _rows(url, key, {name.removesuffix("[1m]") for name in models if name})
        if rows and _version(program, environ) >= LEAST_VERSION:
            pricing = json.dumps({"modelPricing": {"overrides": rows}})
            # It then keeps its key from what it starts, but the status line and hooks need one.
            return Start([FLAG, pricing], {BY_HOST: "1", OWN_BASE: url, OWN_KEY: key})
    # It may be left from a session that this one was started in.
    return Start([], {} if is_taken else {BY_HOST: None})


def _rows(url: str, key: str, models: set[str]) -> dict[str, dict[str, float]]:
    with suppress(click.ClickException):
        offer = ask_offers(url, key, sorted(models), network.QUICK_S).offers.get("messages")
        if offer and offer.vendor != ANTHROPIC.name:  # whose prices it knows
            return {
                name: {
                    "input": p.miss,
                    "output": p.output,
                    "cacheRead": p.hit,
                    "cacheWrite": p.write,
                }
                for name, p in offer.prices.items()
            }
    return {}


def _version(program: str, environ: Mapping[str, str]) -> tuple[int, ...]:
    with suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run(
            [program, "--version"],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=VERSION_S,
            check=False,
        ).stdout
        if found := re.match(rb"(\d+)\.(\d+)\.(\d+)", said):
            return tuple(map(int, found.groups()))
    return ()
