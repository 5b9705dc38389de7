"""Calls the service as a developer or as the operator, and says what to do if that fails."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

import click

from permafrost.cli import discovery, renewal
from permafrost.cli.claude_code import claude_codes_key
from permafrost.cli.claude_settings import write_private
from permafrost.cli.discovery import ENGINE_KEY_FILE, GEMINI_BASE, OWN_BASE, OWN_KEY
from permafrost.cli.output import printable
from permafrost.providers import GEMINI, PROFILES
from permafrost.settings.reader import convert
from permafrost.settings.values import Url
from permafrost.tenants import proof

TIMEOUT_S = 120
QUICK_S = 3
PROOF_S = 10
ERRORS = (OSError, HTTPException, ValueError)
MAX_REPLY_BYTES = 256 * 1024 * 1024
TOKEN_FILE = "admin.token"


class Refused(click.ClickException):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(printable(message))
        self.status = status


class UnverifiedService(click.ClickException):
    def __init__(self, url: str) -> None:
        super().__init__(
            f"What listens at {url} has not proved to be your own service, so it was sent nothing. "
            "Start yours with `permafrost up`. To use this one, name it with PERMAFROST_URL or "
            "`permafrost login`."
        )


def call(
    url: str,
    key: str | None,
    timeout: float,
    method: str = "GET",
    body: bytes | None = None,
    secret: bytes | None = None,
) -> tuple[int, bytes]:
    """Follows no redirect and uses no proxy, so the key goes nowhere else. Raises ERRORS.

    With a `secret`, the service must first prove on the same connection that it knows it.
    """
    parts = urlsplit(url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    connection = kind(parts.hostname or "", parts.port, timeout=timeout)
    try:
        if secret is not None:
            connection.connect()
            connection.sock.settimeout(min(timeout, PROOF_S))
            if not proof.is_given(connection.sock, secret):
                raise UnverifiedService(f"{parts.scheme}://{parts.netloc}")
            connection.sock.settimeout(timeout)
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        connection.request(method, target, body, {"authorization": f"Bearer {key}"} if key else {})
        response = connection.getresponse()
        return response.status, response.read(MAX_REPLY_BYTES)
    finally:
        connection.close()


def checked(url: str, name: str = "PERMAFROST_URL") -> str:
    try:
        return str(convert(Url, url))
    except ValueError as error:
        raise click.ClickException(f"{name} {error}") from None


def health(url: str, secret: bytes | None = None) -> dict[str, Any] | None:
    """None unless a Permafrost answers there, and knows the secret if one is given."""
    with suppress(*ERRORS, AttributeError, UnverifiedService):
        found = json.loads(call(f"{url}/permafrost/health", None, QUICK_S, secret=secret)[1])
        return dict(found) if found.get("ok") is True and "mode" in found else None
    return None


def callers_key(url: str) -> str | None:
    """The one that the caller's agent sends to this service."""
    key, gemini = claude_codes_key(url, os.environ), discovery.gemini_key(url, os.environ)
    if not gemini or (key and key != os.environ.get("DEEPSEEK_API_KEY", "").strip()):
        return key
    if gemini.startswith("pf-") or os.environ.get(GEMINI_BASE):
        return gemini
    found = health(url) or {}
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


def no_answer(url: str, cause: str = "") -> click.ClickException:
    """Only the caller's own service is theirs to start."""
    how = "Start the service with `permafrost up`, or set PERMAFROST_URL to where it runs."
    shared = discovery.shared_url(os.environ)
    if shared and discovery.is_same(shared, url):
        source = "PERMAFROST_URL" if os.environ.get("PERMAFROST_URL") else "your login"
        how = f"That address is from {source}. Check your network, or ask the service's operator."
    return click.ClickException(f"No answer from {url}{f' ({cause})' * bool(cause)}. {how}")


def key_at(url: str, key: str | None) -> str | None:
    """The caller's key, unless the service needs none and they have none but a vendor's."""
    if key and not PROFILES.issuers_of(key.encode(errors="replace")):
        return key
    found = health(url, discovery.secret_for(url, os.environ)) or {}
    return key if found.get("needs_key", True) else _key_for_engines()


def _key_for_engines() -> str:
    """An engine needs none, but a key is what keeps this user's text from others on the machine."""
    path = discovery.home(os.environ) / ENGINE_KEY_FILE
    if not (key := discovery.stored(os.environ, ENGINE_KEY_FILE).get("key")):
        write_private(path, json.dumps({"key": (key := f"engine-{secrets.token_hex(16)}")}))
    return key


def fetch(method: str, route: str) -> bytes:
    url = checked(discovery.service_url(os.environ))
    if not (key := key_at(url, callers_key(url))):
        raise click.ClickException(
            f"Set ANTHROPIC_AUTH_TOKEN or {OWN_KEY} to the key that your agent uses, "
            "or run `permafrost login URL`. A key is not used while ANTHROPIC_BASE_URL names "
            f"another gateway.{key_hint(url)}"
        )
    return ask(url, f"permafrost/{route}", key, discovery.secret_for(url, os.environ), method)


def fetch_json(method: str, route: str) -> Any:
    return parsed(fetch(method, route))


def admin(
    method: str,
    route: str,
    body: object = None,
    query: Mapping[str, str] | None = None,
    timeout: float = TIMEOUT_S,
) -> Any:
    url, token, secret = _credential()
    target = f"permafrost/admin/{route}" + (
        f"?{urlencode(query, errors='replace')}" if query else ""
    )
    data = None if body is None else json.dumps(body).encode()
    return parsed(ask(checked(url), target, token, secret, method, data, timeout))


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
        and not health(local, token.encode(errors="replace"))
    ):
        return url, key, discovery.secret_for(url, os.environ)
    return _as_token(local, token)


def _as_token(url: str, token: str) -> tuple[str, str, bytes | None]:
    is_named = discovery.is_named(url, os.environ)
    return url, token, None if is_named else token.encode(errors="replace")


def _issued_key(url: str) -> str | None:
    key = callers_key(url)
    return key if key and key.startswith("pf-") else None


def ask(
    url: str,
    route: str,
    key: str,
    secret: bytes | None,
    method: str = "GET",
    body: bytes | None = None,
    timeout: float = TIMEOUT_S,
) -> bytes:
    key = renewal.fresh(url, key, call)
    if not (key.isascii() and key.isprintable()):
        raise Refused(401, "The key has a character that no key has. Copy it again.")
    try:
        status, reply = call(f"{url}/{route}", key, timeout, method, body, secret)
    except ERRORS as error:
        raise no_answer(url, getattr(error, "strerror", "") or type(error).__name__) from None
    if status != 200:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            found = json.loads(reply)
            message = str(found.get("reason") or found["error"]["message"])
            raise Refused(status, message.removeprefix("Permafrost: "))
        raise Refused(status, f"{url} answered with status {status}. Is it Permafrost?")
    return reply


def parsed(reply: bytes) -> Any:
    try:
        return json.loads(reply, parse_float=Decimal)
    except ValueError:
        raise click.ClickException("The answer was not JSON. Check PERMAFROST_URL.") from None
