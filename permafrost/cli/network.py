"""Runs a command's network work, and calls the running service as the caller."""

import json
import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import click
from treq.client import HTTPClient
from twisted.internet.defer import Deferred
from twisted.internet.task import react
from twisted.python.failure import Failure
from twisted.web.client import Agent
from twisted.web.http_headers import Headers

from permafrost.cli.output import printable
from permafrost.config.reader import convert
from permafrost.config.settings import Config
from permafrost.config.values import Url
from permafrost.web.state_dir import TOKEN_FILE, read_token

T = TypeVar("T")

TIMEOUT_S = 120


def run(work: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
    """Runs the reactor, which a process can do only once."""
    results: list[Any] = []
    with suppress(SystemExit):
        react(lambda reactor: Deferred.fromCoroutine(work(reactor)).addBoth(results.append))
    if not results:
        raise click.Abort
    if isinstance(results[0], Failure):
        results[0].raiseException()
    result: T = results[0]
    return result


def service_url(environ: Mapping[str, str]) -> str:
    host = (environ.get("PERMAFROST_HOST") or "127.0.0.1").strip("[]")
    address = f"[{host}]" if ":" in host else host
    default = f"http://{address}:{environ.get('PERMAFROST_PORT') or 8787}"
    try:
        return str(convert(Url, environ.get("PERMAFROST_URL") or default))
    except ValueError as error:
        raise click.ClickException(f"PERMAFROST_URL {error}") from None


def state_dir(environ: Mapping[str, str]) -> Path:
    return Path(os.path.expanduser(environ.get("PERMAFROST_HOME") or Config.state_dir))  # noqa: PTH111


def fetch(method: str, route: str) -> bytes:
    key = os.environ.get("ANTHROPIC_AUTH_TOKEN") or os.environ.get("ANTHROPIC_API_KEY")
    if not key:
        raise click.ClickException("Set ANTHROPIC_AUTH_TOKEN to the key that your agent uses.")
    return run(lambda reactor: _call(reactor, method, route, key))


def fetch_json(method: str, route: str) -> Any:
    return _parsed(fetch(method, route))


def admin(
    method: str, route: str, body: object = None, query: Mapping[str, str] | None = None
) -> Any:
    target = route + (f"?{urlencode(query, errors='replace')}" if query else "")
    return run(lambda reactor: ask_admin(reactor, method, target, body))


async def ask_admin(reactor: Any, method: str, route: str, body: object) -> Any:
    path = state_dir(os.environ) / TOKEN_FILE
    try:
        token = os.environ.get("PERMAFROST_ADMIN_TOKEN") or read_token(path)
    except OSError as error:
        raise click.ClickException(
            f"Cannot read {path}: {error.strerror}. Set PERMAFROST_HOME to the service's "
            "state_dir, or PERMAFROST_ADMIN_TOKEN to the token in it."
        ) from None
    data = None if body is None else json.dumps(body).encode()
    return _parsed(await _call(reactor, method, f"admin/{route}", token, data))


async def _call(
    reactor: Any, method: str, route: str, key: str, body: bytes | None = None
) -> bytes:
    url = service_url(os.environ)

    async def call() -> tuple[int, bytes]:
        response = await HTTPClient(Agent(reactor)).request(
            method,
            f"{url}/permafrost/{route}",
            headers=Headers({"authorization": [f"Bearer {key.strip()}"]}),
            data=body,
            allow_redirects=False,
        )
        return response.code, await response.content()

    try:
        status, reply = await Deferred.fromCoroutine(call()).addTimeout(TIMEOUT_S, reactor)
    except Exception as error:
        raise click.ClickException(
            f"No answer from {url} ({type(error).__name__}). Start the service with "
            "`twistd permafrost`, or set PERMAFROST_URL to where it runs."
        ) from None
    if status != 200:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            found = json.loads(reply)
            message = found.get("reason") or found["error"]["message"]
            raise click.ClickException(printable(str(message).removeprefix("Permafrost: ")))
        raise click.ClickException(f"{url} answered with status {status}. Is it Permafrost?")
    return reply


def _parsed(reply: bytes) -> Any:
    try:
        return json.loads(reply, parse_float=Decimal)
    except ValueError:
        raise click.ClickException("The answer was not JSON. Check PERMAFROST_URL.") from None
