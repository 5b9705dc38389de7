"""Chooses the key or token that a command shows the service, and calls it with that."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import click

from permafrost.cli import discovery, network
from permafrost.cli.claude_code import claude_codes_key
from permafrost.cli.claude_settings import write_private
from permafrost.cli.discovery import ENGINE_KEY_FILE, GEMINI_BASE, OWN_BASE, OWN_KEY
from permafrost.cli.network import TIMEOUT_S
from permafrost.providers import GEMINI, PROFILES

TOKEN_FILE = "admin.token"


def callers_key(url: str) -> str | None:
    """The one that the caller's agent sends to this service."""
    key, gemini = claude_codes_key(url, os.environ), discovery.gemini_key(url, os.environ)
    if not gemini or (key and key != os.environ.get("DEEPSEEK_API_KEY", "").strip()):
        return key
    if gemini.startswith("pf-") or os.environ.get(GEMINI_BASE):
        return gemini
    found = network.health(url) or {}
    serves = found.get("vendor") == GEMINI.name if key else "gemini" in found.get("dialects", ())
    return gemini if serves else key


def key_hint(url: str) -> str:
    """Says why a key that is set was not used, if that is so."""
    base = os.environ.get(OWN_BASE)
    if not (os.environ.get(OWN_KEY) and base) or discovery.is_same(base, url):
        return ""
    return (
        f" {OWN_KEY} is for the service in {OWN_BASE}. To use that one, set PERMAFROST_URL to it."
    )


def key_at(url: str, key: str | None) -> str | None:
    """The caller's key, unless the service needs none and they have none but a vendor's."""
    if key and not PROFILES.issuers_of(key.encode(errors="replace")):
        return key
    found = network.health(url, discovery.secret_for(url, os.environ)) or {}
    return key if found.get("needs_key", True) else _key_for_engines()


def _key_for_engines() -> str:
    """An engine needs none, but a key is what keeps this user's text from others on the machine."""
    path = discovery.home(os.environ) / ENGINE_KEY_FILE
    if not (key := discovery.stored(os.environ, ENGINE_KEY_FILE).get("key")):
        write_private(path, json.dumps({"key": (key := f"engine-{secrets.token_hex(16)}")}))
    return key


def fetch(method: str, route: str) -> bytes:
    url = network.checked(discovery.service_url(os.environ))
    if not (key := key_at(url, callers_key(url))):
        raise click.ClickException(
            f"Set ANTHROPIC_AUTH_TOKEN or {OWN_KEY} to the key that your agent uses, "
            "or run `permafrost login URL`. A key is not used while ANTHROPIC_BASE_URL names "
            f"another gateway.{key_hint(url)}"
        )
    return network.ask(
        url, f"permafrost/{route}", key, discovery.secret_for(url, os.environ), method
    )


def fetch_json(method: str, route: str, query: Mapping[str, object] | None = None) -> Any:
    return network.parsed(fetch(method, _target(route, query)))


def _target(route: str, query: Mapping[str, object] | None) -> str:
    return f"{route}?{urlencode(query, errors='replace')}" if query else route


def admin(
    method: str,
    route: str,
    body: object = None,
    query: Mapping[str, str] | None = None,
    timeout: float = TIMEOUT_S,
) -> Any:
    return with_role(method, _target(f"admin/{route}", query), body, timeout)


def with_role(method: str, route: str, body: object = None, timeout: float = TIMEOUT_S) -> Any:
    """Sends a token or an issued key."""
    url, token, secret = _credential()
    data = None if body is None else json.dumps(body).encode()
    return network.parsed(
        network.ask(
            network.checked(url), f"permafrost/{route}", token, secret, method, data, timeout
        )
    )


def has_only_an_own_key() -> bool:
    """Such a key has no role, but may read what it has spent."""
    url = network.checked(discovery.service_url(os.environ))
    if os.environ.get("PERMAFROST_ADMIN_TOKEN", "").strip() or _issued_key(url):
        return False
    with suppress(click.ClickException):
        where, token, _ = _credential()
        # The token's file may be left from a service that once ran here.
        if discovery.is_same(where, url) or network.health(where, token.encode(errors="replace")):
            return False
    return bool(key_at(url, callers_key(url)))


def _credential() -> tuple[str, str, bytes | None]:
    """The service, what to show it, and what it must first prove that it knows."""
    url = discovery.service_url(os.environ)
    if token := os.environ.get("PERMAFROST_ADMIN_TOKEN", "").strip():
        return _as_token(url, token)
    local = os.environ.get("PERMAFROST_URL") or discovery.local_url(os.environ)
    path = discovery.home(os.environ) / TOKEN_FILE
    try:
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        if key := _issued_key(url):
            return url, key, discovery.secret_for(url, os.environ)
        raise click.ClickException(
            f"Cannot read {path}: {error.strerror}. Set PERMAFROST_HOME to the service's "
            "state_dir, or PERMAFROST_ADMIN_TOKEN to the token in it or to a named token, "
            "or run `permafrost login URL`."
        ) from None
    # The file may be left from a service that once ran here. If it still runs, it is the one meant.
    is_shared = discovery.shared_url(os.environ)
    if (
        is_shared
        and (key := _issued_key(url))
        and not network.health(local, token.encode(errors="replace"))
    ):
        return url, key, discovery.secret_for(url, os.environ)
    return _as_token(local, token)


def _as_token(url: str, token: str) -> tuple[str, str, bytes | None]:
    is_named = discovery.is_named(url, os.environ)
    return url, token, None if is_named else token.encode(errors="replace")


def _issued_key(url: str) -> str | None:
    key = callers_key(url)
    return key if key and key.startswith("pf-") else None
