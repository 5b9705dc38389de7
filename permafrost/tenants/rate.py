"""A request rate per key."""

import math

from cachetools import LRUCache

MAX_KEYS = 10_000


class RateLimit:
    """Allows a burst of a whole minute's requests, and refills evenly."""

    def __init__(self) -> None:
        self._buckets: LRUCache[str, tuple[float, float]] = LRUCache(MAX_KEYS)

    def take(self, key: str, per_minute: int, now: float) -> int:
        """0 if the request may go, or else the whole seconds until one may."""
        left, then = self._buckets.get(key, (per_minute, now))
        left = min(per_minute, left + max(0, now - then) * per_minute / 60)
        allowed = left >= 1
        self._buckets[key] = left - allowed, now
        return 0 if allowed else math.ceil((1 - left) * 60 / per_minute)
