"""Which requests are not to be replayed, because their agent has exited or their owner said so."""

from msgspec import Struct

from permafrost.memory import room
from permafrost.memory.cache import FairCache

RUN_HEADER = "x-permafrost-run"  # by which `wrap` names one process, whatever sessions it has
LATE_S = 10  # for which a dead process's last request may still be on its way


class End(Struct, frozen=True):
    """Of one session, of one run, or with neither of all that the key has."""

    key: str
    at: float
    session: str = ""
    run: str = ""


class Origin(Struct, frozen=True):
    """Where a request came from, and when."""

    key: str
    session: str
    run: str
    at: float


class Endings:
    """An end is remembered, since a request may be answered after it. It spares later requests."""

    def __init__(self) -> None:
        self._until: FairCache[tuple[str, str, str], float] = FairCache(room.ENDINGS)

    def add(self, end: End) -> None:
        name, until = (end.key, end.session, end.run), end.at + LATE_S * bool(end.run)
        self._until.put(end.key, name, max(until, self._until.get(name) or until))

    def cover(self, origin: Origin) -> bool:
        key = origin.key
        names = (key, "", ""), (key, origin.session, ""), (key, "", origin.run)
        return any(
            until is not None and origin.at <= until for until in map(self._until.get, names)
        )
