"""Starts and stops a service in the background.

A process is known by its id and the moment that it began, so one that has merely been given the
same id is never signalled.
"""

import json
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click
import psutil

from permafrost.cli import whereabouts
from permafrost.cli.network import health
from permafrost.cli.output import printable, waiting
from permafrost.cli.whereabouts import RECORD_FILE

START_S = 30
STOP_S = 90  # longer than the service drains by default
MAX_LOG_BYTES = 10 * 1024 * 1024

_TWISTD = "from twisted.scripts.twistd import run; run()"
_PATHS = ("PERMAFROST_CONFIG", "PERMAFROST_DUMP_DIR")


def ours(environ: Mapping[str, str]) -> psutil.Process | None:
    record = whereabouts.stored(environ, RECORD_FILE)
    with suppress(psutil.Error, KeyError, ValueError):
        process = psutil.Process(int(record["pid"]))
        # The system's clock can be adjusted, which moves every process's beginning with the boot.
        began = abs(_since_boot(process) - float(record["began"])) < 1.5
        if began and _TWISTD in process.cmdline():
            return process
    return None


def start(url: str, flags: Sequence[str], environ: Mapping[str, str]) -> int | None:
    """Returns the process's id, or None if another was started at the same moment."""
    address, folder = urlsplit(url), whereabouts.home(environ).absolute()
    if running := ours(environ):
        where = whereabouts.stored(environ, RECORD_FILE).get("url")
        raise click.ClickException(
            f"A service on {folder} is running at {where} (pid {running.pid}). "
            "Stop it with `permafrost down`, or give this one another PERMAFROST_HOME."
        )
    own = {
        name: str(Path(environ[name]).expanduser().absolute())
        for name in _PATHS
        if environ.get(name)
    }
    own |= {"PERMAFROST_HOST": address.hostname or "", "PERMAFROST_PORT": str(address.port)}
    if not (environ.get("PERMAFROST_CONFIG") or environ.get("PERMAFROST_METRICS_PORT")):
        own["PERMAFROST_METRICS_PORT"] = "0"  # the usual one may be a colleague's
    log = folder / "proxy.log"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
            log.replace(folder / "proxy.log.1")
        with log.open("ab") as output:
            written = output.tell()
            child = psutil.Popen(
                [sys.executable, "-c", _TWISTD, "permafrost", "--state-dir", str(folder), *flags],
                cwd=folder,
                env={**environ, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        raise click.ClickException(
            f"Cannot use {folder}: {error.strerror}. Set PERMAFROST_HOME."
        ) from None

    deadline = time.monotonic() + START_S
    with waiting("Starting the service"):
        while child.poll() is None and time.monotonic() < deadline:
            if _listens(child, address.port) and health(url):
                record = {"pid": child.pid, "began": _since_boot(child), "url": url}
                (folder / RECORD_FILE).write_text(json.dumps(record))
                (folder / "proxy.pid").write_text(f"{child.pid}\n")
                return int(child.pid)
            time.sleep(0.05)
    with suppress(psutil.Error):
        child.kill()
    if health(url):
        return None
    said = printable(log.read_bytes()[written:][-1000:].decode(errors="replace").strip())
    advice = "Set PERMAFROST_PORT to a free port. " * ("in use" in said)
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
    for name in (RECORD_FILE, "proxy.pid"):
        (whereabouts.home(environ) / name).unlink(missing_ok=True)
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
