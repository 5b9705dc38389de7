"""What it means when a reply does not say how much of its prompt was cached."""

from cachetools import LRUCache

from permafrost.dialects.dialect import Progress
from permafrost.dialects.usage import Usage
from permafrost.providers import Profile

TRUSTED_S = 3600  # an engine may have been started again without its flag
MAX_SOURCES = 1000


class CachedCounts:
    """Some engines leave out a count of zero, just as they do any count while it is switched off.

    Only a count that such an engine has lately given tells the two apart.
    """

    def __init__(self) -> None:
        self._given_at: LRUCache[tuple[str, ...], float] = LRUCache(MAX_SOURCES)

    def read(self, reply: Progress, profile: Profile, source: tuple[str, ...], now: float) -> Usage:
        """`source` names the upstream, and whatever else decides whether it gives the count."""
        if reply.hit_given:
            self._given_at[source] = now
            return reply.usage
        is_on = now - self._given_at.get(source, -TRUSTED_S) < TRUSTED_S and reply.final
        is_zero = profile.omits_zero_count and (is_on or not profile.count_advice)
        return reply.usage if is_zero else reply.usage.with_hit_unknown()


def advice(profile: Profile) -> str:
    how = profile.count_advice or "If the server has a flag that reports them, turn it on."
    return f"The back end did not say how many prompt tokens were cached. {how}"
