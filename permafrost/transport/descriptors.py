"""How many connections the process can hold, and a reactor that can watch them all."""

import sys
from bisect import bisect
from contextlib import suppress
from importlib import import_module

from permafrost.transport.client import MAX_IDLE_CONNECTIONS

SPARE = 16  # connections beyond the limit, on which to refuse, and to answer health checks
_OWN = 40  # for the stores, the logs and the service's own calls
_AMPLE = 256
_MACOS_MOST = 10_240  # it may refuse more, although its hard limit is infinite
_SELECT_MOST = 512 if sys.platform == "win32" else 1024


def install_reactor() -> None:
    """Twisted's default on macOS is `select`. One that was chosen with `--reactor` stays."""
    for name in ("epoll", "kq", "poll"):
        if "twisted.internet.reactor" not in sys.modules:
            with suppress(ImportError):
                import_module(f"twisted.internet.{name}reactor").install()


def needed_for(connections: int, upstreams: int) -> int:
    """A stream needs two descriptors, and the other upstreams may keep idle ones meanwhile."""
    idle = (upstreams - 1) * min(connections, MAX_IDLE_CONNECTIONS)
    return 2 * connections + idle + SPARE + _OWN


def make_room(reactor: object, connections: int, upstreams: int) -> int:
    """Raises the soft limit, which is often 1,024. Gives how many of the connections fit."""
    most = _raised(needed_for(connections, upstreams) + _AMPLE)
    if type(reactor).__name__ == "SelectReactor":
        most = min(most, _SELECT_MOST)
    return max(1, bisect(range(1, connections + 1), most, key=lambda n: needed_for(n, upstreams)))


def _raised(wanted: int) -> int:
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    for attempt in (wanted, min(wanted, _MACOS_MOST)):
        if soft < attempt:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (attempt, hard))
                return attempt
    return soft
