"""A request rate per key."""

import math

from permafrost.memory import room
from permafrost.memory.cache import FairCache


class RateLimit:
    """Allows a burst of a whole minute's requests, and refills evenly."""

    def __init__(self) -> None:
        self._buckets: FairCache[str, tuple[float, float]] = FairCache(room.RATES)

    def take(self, key: str, per_minute: int, now: float) -> int:
        """0 if the request may go, or else the whole seconds until one may."""
        left, then = self._buckets.get(key) or (per_minute, now)
        left = min(per_minute, left + max(0, now - then) * per_minute / 60)
        allowed = left >= 1
        self._buckets.put(key, key, (left - allowed, now))
        return 0 if allowed else math.ceil((1 - left) * 60 / per_minute)
