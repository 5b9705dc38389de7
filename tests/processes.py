"""Starts the real programs, with an empty environment, and ends only those that it started."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
NOWHERE = "http://127.0.0.1:1"


@contextmanager
def started(command, folder, **environ):
    """Yields the process and the first line that it prints."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env={"HOME": str(folder)} | environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


@contextmanager
def service(folder, upstream, *flags, bin=BIN, **environ):
    command = [bin / "twistd", "permafrost", "--port", "0", "--metrics-port", "0", *flags]
    with started([*command, "--upstream", upstream], folder, **environ) as (process, line):
        address = re.search(r'listen"?[=:] ?"?([\d.:]+)', line)
        assert address, line + process.stdout.read()
        yield process, f"http://{address[1]}"


@contextmanager
def emulator(folder, *flags):
    with started([BIN / "permafrost", "emulator", "--port", "0", *flags], folder) as (_, line):
        yield line.split()[-1]


def run(command, folder, timeout=120, **environ):
    return subprocess.run(
        command,
        cwd=folder,
        env={"HOME": str(folder), "PYTHONUTF8": "1"} | environ,
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
    )
