"""Finds out which engine is at an address, and what Claude Code should be told of it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import click

from permafrost.cli import discovery, network
from permafrost.cli.claude_code import MODEL_VARIABLES
from permafrost.cli.output import warn
from permafrost.providers import PROFILES, Profile
from permafrost.providers.served import KEY_ADVICE, entries, first_loaded
from permafrost.providers.settings import Upstream
from permafrost.settings.spelling import counted

VARIABLE = "PERMAFROST_ENGINE"
CONTEXT, OUTPUT = "CLAUDE_CODE_MAX_CONTEXT_TOKENS", "CLAUDE_CODE_MAX_OUTPUT_TOKENS"

# Claude Code's own prompt has about 17,000 tokens. It compacts when only its limit on output and
# 13,000 more are left.
LEAST_CONTEXT, ROOMY_CONTEXT = 40_000, 65_536
MOST_OUTPUT = 32_000

_ALIASES = ("default", "best", "fable", "opus", "opusplan", "sonnet", "haiku")


def _engines() -> dict[str, Profile]:
    return {name: profile for name, profile in PROFILES.items() if profile.self_hosted}


def address(given: str) -> str:
    """`given` is a URL, a host and port, or the name of an engine that is on its usual port."""
    given = given.strip()
    if profile := _engines().get(given.lower().replace(".", "")):
        return profile.url
    if ":" not in given:
        names = ", ".join(_engines())
        raise click.ClickException(f"The engine must be a URL, or one of: {names}.")
    url = network.checked(given if "://" in given else f"http://{given}", "The engine's address")
    return url.rstrip("/").removesuffix("/v1")


def variables(given: str) -> dict[str, str]:
    """What a service needs to stand in front of that engine."""
    url, engines = address(given), _engines()
    owners = {str(entry.get("owned_by")) for entry in entries(_get(url, "/v1/models") or {})}
    signed = (name for name, profile in engines.items() if profile.owned_by in owners)
    unsigned = (n for n, p in engines.items() if not p.owned_by and _get(url, p.loaded_path))
    if (name := next(signed, None) or next(unsigned, None)) is None:
        raise click.ClickException(
            f"What answers at {url} is none of {', '.join(engines)}. Give the server's root, "
            "or describe it in a config file and set PERMAFROST_CONFIG."
        )
    return {"PERMAFROST_PROVIDER": name, "PERMAFROST_UPSTREAM": url}


def _get(url: str, path: str, key: str = "") -> dict[str, Any] | None:
    try:
        status, reply = network.call(url + path, key, network.PROOF_S)
    except network.ERRORS as error:
        cause = getattr(error, "strerror", "") or type(error).__name__
        raise click.ClickException(f"No engine answers at {url} ({cause}). Start it.") from None
    if status == 503:
        raise click.ClickException(f"The engine at {url} is still loading its model.")
    if status in (401, 403):
        raise click.ClickException(
            f"The engine at {url} wants a key. {KEY_ADVICE} Name the file in PERMAFROST_CONFIG."
        )
    with suppress(ValueError, RecursionError):
        if status == 200 and isinstance(found := json.loads(reply), dict):
            return found
    return None


def first_model(upstream: Upstream, key: str) -> str:
    """Asked of the engine itself, with no service between."""
    if not (name := first_loaded(_get(upstream.root, upstream.profile.loaded_path, key) or {})):
        raise click.ClickException("The engine has no model loaded. Name one with --model.")
    return name


def check_in_force(url: str, environ: Mapping[str, str]) -> None:
    """A prompt that is meant for an engine must go nowhere else."""
    if given := environ.get(VARIABLE):
        if (running := network.health(url)) is None:
            raise network.no_answer(url)
        shown, hidden, _ = str(running.get("upstream", "")).partition("/...")
        wanted = address(given)
        same = wanted.startswith(f"{shown}/") if hidden else discovery.is_same(shown, wanted)
        if not (same and running.get("self_hosted")):
            how = "Run `permafrost down`, then `permafrost up` or `wrap`"
            if discovery.shared_url(environ):
                how = "To use one of your own, unset PERMAFROST_URL and `permafrost logout`"
            goes = f"goes to {running['upstream']} as {running['provider']}"
            raise click.ClickException(
                f"The service at {url} {goes}, and not to an engine at {wanted}. {how}."
            )


def served(url: str, key: str, model: str) -> Any:
    """The model and its context window. With no name, it is the first that is loaded."""
    route = f"permafrost/engine?{urlencode({'model': model}, errors='replace')}"
    return network.parsed(network.ask(url, route, key, discovery.secret_for(url, os.environ)))


def for_claude_code(url: str, key: str, model: str, environ: Mapping[str, str]) -> dict[str, str]:
    """`model` is the user's choice, if any. The service asks the engine."""
    model = "" if model.lower().removesuffix("[1m]") in _ALIASES else model
    found = served(url, key, model)
    values, context = dict.fromkeys(MODEL_VARIABLES, found["model"]), found["context_tokens"]
    if context is None:
        if not environ.get(CONTEXT):
            warn(f"the engine does not give its context window. Set {CONTEXT} to it.")
        return values
    if context < ROOMY_CONTEXT:
        has = f"{found['model']} has {counted(context, 'token')} of context for a request"
        advice = found["context_advice"]
        if context < LEAST_CONTEXT and not environ.get(CONTEXT):
            needs = f"Claude Code needs {LEAST_CONTEXT:,}, and works better with {ROOMY_CONTEXT:,}"
            raise click.ClickException(f"{has}. {needs}. {advice}")
        warn(f"{has}, so Claude Code will compact often. {advice}")
    # An engine may refuse a request whose prompt and limit on output do not fit together.
    return values | {CONTEXT: str(context), OUTPUT: str(min(MOST_OUTPUT, context // 8))}
