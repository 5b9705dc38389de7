"""Codex takes its provider from `-c` flags, which beat its config files."""

import json
from collections.abc import Mapping, Sequence

import click

from permafrost.cli.agents.agent import Access, Agent, Start, flags_in, named_model, no_model
from permafrost.cli.discovery import OWN_KEY
from permafrost.providers import OPENAI

RENEW_MS, RENEWAL_WAIT_MS = 60_000, 130_000

_ELSEWHERE = ("--oss", "--local-provider", "--remote")


def _set_up(access: Access, arguments: Sequence[str], environ: Mapping[str, str]) -> Start:
    for word in flags_in(arguments):
        if (flag := word.partition("=")[0]) in _ELSEWHERE:
            raise click.ClickException(f"With {flag}, Codex would bypass Permafrost.")
    theirs, others = _take_settings(arguments)
    offer, defaults = access.offers["responses"], dict[str, object]()
    is_named = named_model(others) or any(s.partition("=")[0].strip() == "model" for s in theirs)
    # A model in config.toml is for Codex's usual provider.
    if offer.model:
        defaults["model"] = offer.model
    elif not is_named and offer.vendor != OPENAI.name:
        raise no_model(offer.prices)
    if access.context_tokens:
        defaults["model_context_window"] = access.context_tokens
    provider: dict[str, object] = {
        "name": "Permafrost",
        "base_url": f"{access.url}/v1",
        "wire_api": "responses",
        "http_headers": access.headers,
    }
    if access.key_command:
        command, *words = access.key_command
        times = {"refresh_interval_ms": RENEW_MS, "timeout_ms": RENEWAL_WAIT_MS}
        provider["auth"] = {"command": command, "args": words, **times}
    else:
        provider["env_key"] = OWN_KEY
    # Tables are merged, so the name must be none that the user's own config has.
    route = {"model_provider": "permafrost-wrap", "model_providers.permafrost-wrap": provider}
    settings = [*_settings(defaults), *theirs, *_settings(route)]
    return Start([*(word for each in settings for word in ("-c", each)), *others], {})


def _take_settings(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """A `-c` after a subcommand could replace those before it, so all are given together."""
    words, settings, others = iter(arguments), [], []
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word in ("-c", "--config"):
            settings.append(next(words, ""))
        elif word.startswith(("-c", "--config=")):
            settings.append(word.removeprefix("--config").removeprefix("-c").removeprefix("="))
        else:
            others.append(word)
    return settings, others


def _settings(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={_toml(value)}" for name, value in values.items()]


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(n)} = {_toml(v)}" for n, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


CODEX = Agent("Codex", "codex", "@openai/codex", ("responses",), _set_up)
