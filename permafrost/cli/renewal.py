"""Keeps the key of a sign-in fresh. Sessions take turns, as a refresh token may work once."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import click

from permafrost.cli import discovery
from permafrost.cli.claude_settings import write_private
from permafrost.cli.discovery import HELPER_COMMAND, LOGIN_FILE, SIGNED_OUT
from permafrost.cli.output import printable, warn

WAIT_S = 120  # longer than the service takes over a renewal
RETRY_S, TEST_S = 60, 3

Call = Callable[[str, str | None, float, str, bytes], tuple[int, bytes]]


def signed_in(url: str) -> dict[str, str]:
    """The stored login, if it is a sign-in to this service."""
    login = discovery.stored(os.environ, LOGIN_FILE)
    is_ours = {"renewal", "key"} <= login.keys() and discovery.is_same(url, login.get("url", ""))
    return login if is_ours else {}


def helper_words(url: str) -> list[str]:
    """The command that prints a fresh key."""
    program = Path(sysconfig.get_path("scripts"), "permafrost")
    return [
        str(program),
        HELPER_COMMAND,
        url,
        "--home",
        str(discovery.home(os.environ).absolute()),
    ]


def helper(url: str) -> str:
    """That command as Claude Code's apiKeyHelper."""
    words = helper_words(url)
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def store(url: str, issued: Mapping[str, Any]) -> str:
    renew_at = time.time() + int(issued["expires_in"]) / 2
    return _write({"url": url, "renew_at": renew_at} | {n: issued[n] for n in ("key", "renewal")})


def fresh(url: str, key: str, call: Call, is_refused: bool = False) -> str:
    """The key to send in place of this one. Only that of a sign-in is ever changed."""
    if not (key.startswith(discovery.SIGNED_IN) and (seen := signed_in(url))):
        return key
    if not (seen["renewal"] and ((is_refused and key == seen["key"]) or _is_due(seen))):
        return seen["key"]
    with turn():
        login = signed_in(url)
        if login != seen:  # another session has tried meanwhile
            return login.get("key", SIGNED_OUT)
        with _undisturbed():
            return _renew(login, call)


def tested(url: str, key: str, call: Call) -> str:
    """As `fresh`, but the service's clock and records have the last word."""
    key = fresh(url, key, call)
    if key.startswith(discovery.SIGNED_IN) and signed_in(url).get("renewal"):
        with suppress(OSError, HTTPException, ValueError):
            if call(f"{url}/permafrost/statusline", key, TEST_S, "GET", b"")[0] == 401:
                return fresh(url, key, call, is_refused=True)
    return key


@contextmanager
def turn() -> Iterator[None]:
    from filelock import FileLock

    folder = discovery.home(os.environ)
    lock = FileLock(folder / "login.lock", timeout=WAIT_S + 5, mode=0o600)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        why = error.strerror or "another command holds it"
        raise click.ClickException(f"Cannot lock {lock.lock_file}: {why}.") from None
    try:
        yield
    finally:
        lock.release()


def _is_due(login: Mapping[str, str]) -> bool:
    with suppress(KeyError, ValueError):
        return time.time() >= float(login["renew_at"])
    return True


def _renew(login: dict[str, str], call: Call) -> str:
    url, body = login["url"], json.dumps({"renewal": login["renewal"]}).encode()
    status, why = 0, f"{url} did not answer."
    with suppress(OSError, HTTPException, ValueError, KeyError, TypeError):
        answered, reply = call(f"{url}/permafrost/signin/renew", None, WAIT_S, "POST", body)
        found = dict(json.loads(reply))
        if answered == 200:
            return store(url, found)
        login = login | {"renewal": found.get("renewal", login["renewal"])}
        why = printable(str(found["error"]["message"]).removeprefix("Permafrost: "))
        status = answered
    if status in (401, 403):
        warn(f"your sign-in has ended. {why} Run: permafrost login {url}")
        return _write({"url": url, "key": SIGNED_OUT, "renewal": ""})
    warn(f"your key was not renewed, and works until it expires. {why}")
    return _write({**login, "renew_at": time.time() + RETRY_S})


def _write(login: Mapping[str, Any]) -> str:
    write_private(discovery.home(os.environ) / LOGIN_FILE, json.dumps(login))
    return str(login["key"])


@contextmanager
def _undisturbed() -> Iterator[None]:
    """If the answer were lost, the only refresh token that still works would be lost with it."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
