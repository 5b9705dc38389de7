"""Starts and stops a service in the background.

A process is known by its id and the moment that it began, so one that has merely been given the
same id is never signalled.
"""

import json
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import click
import psutil

from permafrost.cli import discovery, engine
from permafrost.cli.claude_settings import write_private
from permafrost.cli.discovery import RECORD_FILE
from permafrost.cli.network import QUICK_S, UnverifiedService, checked, health
from permafrost.cli.output import printable, waiting, warn
from permafrost.store.stores import ACCOUNTS_FILE

START_S = 30
STOP_S = 90  # longer than the service drains by default
MAX_LOG_BYTES = 10 * 1024 * 1024

_TWISTD = "from twisted.scripts.twistd import run; run()"
_METRICS_PORT = "PERMAFROST_METRICS_PORT"
_PATHS = ("PERMAFROST_CONFIG", "PERMAFROST_DUMP_DIR")


def ours(environ: Mapping[str, str]) -> psutil.Process | None:
    record = discovery.stored(environ, RECORD_FILE)
    with suppress(psutil.Error, KeyError, ValueError):
        process = psutil.Process(int(record["pid"]))
        # The system's clock can be adjusted, which moves every process's beginning with the boot.
        began = abs(_since_boot(process) - float(record["began"])) < 1.5
        if began and _TWISTD in process.cmdline():
            return process
    return None


def ensure(environ: Mapping[str, str], may_move: bool) -> tuple[str, int | None]:
    """The URL of the caller's own service, and its process's id if it had to be started.

    With `may_move`, a free port is used if the usual one is taken.
    """
    url, pid = _ensure(environ, may_move)
    engine.check_in_force(url, environ)
    return url, pid


def _ensure(environ: Mapping[str, str], may_move: bool) -> tuple[str, int | None]:
    if _answers(url := _url(environ), environ):
        return url, None
    if given := environ.get(engine.VARIABLE):
        environ = {**environ, **engine.variables(given)}
    folder = discovery.home(environ).absolute()
    with _one_at_a_time(folder):
        if _answers(url := _url(environ), environ):
            return url, None
        if running := ours(environ) or _user_of(folder):
            how = "`permafrost down`" if ours(environ) else "a SIGTERM"
            raise click.ClickException(
                f"A service on {folder} is running (pid {running.pid}), but has not proved itself "
                f"at {url}. It is on another port, or was started before an upgrade. Stop it with "
                f"{how}, or give this one another PERMAFROST_HOME."
            )
        if is_taken(url):
            if not may_move:
                raise UnverifiedService(url)
            warn(
                f"{url} is not your own service, so yours takes a free port. "
                f"If that is your team's, run `permafrost login {url}`."
            )
            url = _on_a_free_port(url)
        return url, _start(url, folder, environ)


def is_taken(url: str) -> bool:
    address = urlsplit(url)
    with (
        suppress(OSError),
        socket.create_connection((address.hostname, address.port or 80), QUICK_S),
    ):
        return True
    return False


def _url(environ: Mapping[str, str]) -> str:
    return checked(discovery.local_url(environ), "The address from PERMAFROST_HOST and _PORT")


def _answers(url: str, environ: Mapping[str, str]) -> bool:
    return health(url, discovery.secret_for(url, environ)) is not None


def _on_a_free_port(url: str) -> str:
    host = urlsplit(url).hostname or ""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as probe:
            return f"{url.rpartition(':')[0]}:{probe.getsockname()[1]}"
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}: {error.strerror}.") from None


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """SQLite's lock works on every system, and ends with the process that holds it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / "start.lock", timeout=2 * START_S)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", error)
        raise click.ClickException(f"Cannot use {folder}: {cause}. Set PERMAFROST_HOME.") from None


def _user_of(folder: Path) -> psutil.Process | None:
    """A service that was started by hand. A folder must not have two."""
    store = str(folder.resolve() / ACCOUNTS_FILE)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "permafrost" in process.cmdline() and store in (
                f.path for f in process.open_files()
            ):
                return process
    return None


def _start(url: str, folder: Path, environ: Mapping[str, str]) -> int:
    address, log = urlsplit(url), folder / "proxy.log"
    own = {
        name: str(Path(environ[name]).expanduser().absolute())
        for name in _PATHS
        if environ.get(name)
    }
    own |= {"PERMAFROST_HOST": address.hostname or "", "PERMAFROST_PORT": str(address.port)}
    if not (environ.get("PERMAFROST_CONFIG") or environ.get(_METRICS_PORT)):
        own[_METRICS_PORT] = "0"  # the usual one may be a colleague's
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.replace(folder / "proxy.log.1")
    with log.open("ab") as output:
        written = output.tell()
        child = psutil.Popen(
            [sys.executable, "-c", _TWISTD, "permafrost", "--state-dir", str(folder)],
            cwd=folder,
            env={**environ, **own},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    deadline = time.monotonic() + START_S
    with waiting("Starting the service"):
        while child.poll() is None and time.monotonic() < deadline:
            if _listens(child, address.port) and _answers(url, environ):
                record = {
                    "pid": child.pid,
                    "began": _since_boot(child),
                    "url": url,
                    "asked": discovery.asked_url(environ),
                    "upstream": environ.get("PERMAFROST_UPSTREAM", ""),
                }
                write_private(folder / RECORD_FILE, json.dumps(record))
                return int(child.pid)
            time.sleep(0.05)
    with suppress(psutil.Error):
        child.kill()
    said = printable(log.read_bytes()[written:][-1000:].decode(errors="replace").strip())
    if "metrics_listen" in said and "in use" in said and environ.get(_METRICS_PORT) != "0":
        warn(f"the port for metrics is taken, so they are on a free one, which {log} gives.")
        return _start(url, folder, {**environ, _METRICS_PORT: "0"})
    advice = "Try again, or set PERMAFROST_PORT to a free port. " * ("in use" in said)
    raise click.ClickException(f"The service did not start. {advice}From {log}:\n{said}")


def stop(environ: Mapping[str, str]) -> int | None:
    """Returns the id of the process that was stopped."""
    if process := ours(environ):
        deadline = time.monotonic() + STOP_S
        with suppress(psutil.NoSuchProcess), waiting("Letting open streams finish"):
            process.terminate()
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    raise click.ClickException(
                        f"Process {process.pid} is still draining. Try again soon."
                    )
                time.sleep(0.05)
    (discovery.home(environ) / RECORD_FILE).unlink(missing_ok=True)
    return process.pid if process else None


def _since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _listens(process: psutil.Process, port: int | None) -> bool:
    with suppress(psutil.Error):
        return any(
            c.status == psutil.CONN_LISTEN and c.laddr[1:2] == (port,)
            for c in process.net_connections()
        )
    return False
