"""A small process that outlives the agent that `wrap` became, and then ends its replays.

It is apart from the agent so that no exit waits for the service, and so that any exit is seen,
even one by SIGKILL.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from permafrost.cli import discovery
from permafrost.cli.statusline import end_replays

LOOK_S = 0.1

_started: list[subprocess.Popen[bytes]] = []  # on Windows, a pipe has to stay open


def start(url: str, key: str, run: str, spent_file: str) -> None:
    """Watches this process. The key goes by a pipe, since others can read a process's arguments."""
    with suppress(OSError):  # the agent matters more
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        _started.append(child)
        if child.stdin:
            child.stdin.write(json.dumps([os.getpid(), url, key, run, spent_file]).encode() + b"\n")


def main() -> None:
    parent, url, key, run, spent_file = json.loads(sys.stdin.buffer.readline())
    sys.stdin.buffer.read()  # which ends when `wrap` becomes the agent, or on Windows exits
    while sys.platform != "win32" and os.getppid() == parent:
        time.sleep(LOOK_S)
    if key := key or discovery.login_key(url, os.environ):  # a sign-in's key has changed by now
        end_replays(url, key, f"run={run}")
    if spent_file:
        Path(spent_file).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
