"""Calls the service, and says what to do if that fails."""

import json
import os
from contextlib import suppress
from decimal import Decimal
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import click

from permafrost.cli import discovery, renewal
from permafrost.cli.output import printable
from permafrost.settings.reader import convert
from permafrost.settings.values import Url
from permafrost.tenants import proof

TIMEOUT_S = 120
QUICK_S = 3
PROOF_S = 10
ERRORS = (OSError, HTTPException, ValueError)
MAX_REPLY_BYTES = 256 * 1024 * 1024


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


def no_answer(url: str, cause: str = "") -> click.ClickException:
    """Only the caller's own service is theirs to start."""
    how = "Start the service with `permafrost up`, or set PERMAFROST_URL to where it runs."
    shared = discovery.shared_url(os.environ)
    if shared and discovery.is_same(shared, url):
        source = "PERMAFROST_URL" if os.environ.get("PERMAFROST_URL") else "your login"
        how = f"That address is from {source}. Check your network, or ask the service's operator."
    return click.ClickException(f"No answer from {url}{f' ({cause})' * bool(cause)}. {how}")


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
