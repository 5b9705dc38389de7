"""The time to the first token, by what the cache did for the request."""

from array import array
from collections import defaultdict
from collections.abc import MutableSequence
from statistics import median
from typing import Any, Literal

from permafrost.dialects.usage import Usage

Cache = Literal["hit", "miss", "unknown"]

KEPT = 100  # the latest requests of each kind


def cache_of(usage: Usage) -> Cache:
    """Nearly every request misses its newest turn, so one is a hit if most of its prompt is."""
    return "unknown" if usage.unknown else "hit" if usage.hit_rate >= 0.5 else "miss"


class FirstTokens:
    def __init__(self) -> None:
        self._waits: dict[Cache, MutableSequence[float]] = defaultdict(lambda: array("d"))

    @property
    def size(self) -> int:
        return sum(200 + 9 * len(waits) for waits in self._waits.values())

    def add(self, usage: Usage, seconds: float) -> None:
        waits = self._waits[cache_of(usage)]
        waits.append(seconds)
        del waits[:-KEPT]

    def report(self) -> dict[str, Any]:
        return {
            cache: {"requests": len(waits), "median_s": round(median(waits), 3)}
            for cache, waits in sorted(self._waits.items())
        }
