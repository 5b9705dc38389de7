"""Each key's pace at each upstream and model, in memory.

Keys share none. One could otherwise make another wait, by sending fan-outs that are bound to miss.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.warmth.pace import Pace
from permafrost.warmth.settings import Coalesce

MAX_PER_KEY = 16
LONGEST_SHARE = 2 / 3  # of `timeout_s`, which must also cover the time until a reply begins
MAX_NAME = 128

_PACE_BYTES = 2500
_Where = tuple[str, str]  # an upstream and a model


class _Entry(NamedTuple):
    bounds: tuple[float, float]
    label: str  # for the model, from a bounded set
    pace: Pace


class Paces:
    def __init__(self) -> None:
        self._keys: FairCache[str, dict[_Where, _Entry]] = FairCache(room.PACES)

    def of(self, key: str, upstream: str, model: str, label: str, rules: Coalesce) -> Pace:
        """It starts afresh if the provider's stated delay or the timeout has changed."""
        bounds = (rules.settle_ms or 0) / 1000, rules.timeout_s * LONGEST_SHARE
        own = self._keys.get(key) or {}
        where = upstream, model[:MAX_NAME]
        known = own.pop(where, None)
        pace = known.pace if known and known.bounds == bounds else Pace(*bounds)
        own[where] = _Entry(bounds, label, pace)
        if len(own) > MAX_PER_KEY:
            del own[next(iter(own))]
        self._keys.put(key, key, own, _PACE_BYTES * len(own))
        return pace

    def report(self, key: str) -> list[dict[str, object]]:
        return [
            {
                "upstream": upstream,
                "model": model,
                "leaders": pace.leaders,
                "settle_ms": round(pace.wait_s * 1000),
            }
            for (upstream, model), (_, _, pace) in (self._keys.peek(key) or {}).items()
        ]

    def counts(self) -> Iterable[tuple[Sequence[str], float]]:
        return Counter((*where, pace.leaders) for where, pace in self._all()).items()

    def waits(self) -> Iterable[tuple[Sequence[str], float]]:
        waits: dict[_Where, list[float]] = defaultdict(list)
        for where, pace in self._all():
            if pace.leaders != "all":
                waits[where].append(pace.wait_s)
        return [(where, median(some)) for where, some in waits.items()]

    def _all(self) -> Iterator[tuple[_Where, Pace]]:
        for _, own in self._keys.newest_first():
            for (upstream, _), entry in own.items():
                yield (upstream, entry.label), entry.pace
