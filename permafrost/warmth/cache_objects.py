"""Says which heads deserve one of Gemini's cache objects, and for how long.

An object costs a miss to make, and rent. The automatic cache is free but comes with no guarantee.
So a head gets an object once the automatic cache has been seen to fail it, or to fail the last head
that was tried on the same model.
"""

from dataclasses import dataclass

import msgspec

from permafrost.dialects.usage import Usage
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.providers.prices import Rates
from permafrost.providers.settings import CacheObjects

MAX_PER_KEY = 16
VERDICT_S = 3600  # how long one head's failure, or a refusal to make an object, is held against it
LEASE = 1.5  # an object's lifetime at the provider, in idle limits

_SHORTEST_S, _LONGEST_S = 300, 6 * 3600


class CacheObject(msgspec.Struct, kw_only=True):
    """`head` is a digest of the key, the account, the model and all that the object holds."""

    name: str
    head: str
    key: str
    developer: str
    team: str
    payer: str
    upstream: str
    credential: str
    model: str
    tokens: int
    used_at: float
    expires_at: float
    booked_until: float
    is_plan: bool = False  # it was asked for under the label `name`, and no answer has come
    project: str = ""  # of the request for which it was made


class CacheUse(msgspec.Struct, frozen=True):
    """An object that a request named. `gained` are the tokens that hit only thanks to it."""

    cache_object: CacheObject
    gained: int


@dataclass
class Evidence:
    """What the automatic cache has done for a head. `regret` is in tokens."""

    answered_at: float | None = None
    regret: int = 0
    repeats: int = 0
    shares_hit: float = 0.0
    combines: bool = False  # it has hit beyond the end of an object
    barred_until: float = 0.0

    @property
    def hit_share(self) -> float:
        """With nothing to go by, a half."""
        return (self.shares_hit + 0.5) / (self.repeats + 1)


@dataclass(frozen=True)
class Sighting:
    """`account` is the upstream and the model. `share` is the head's part of the prompt."""

    key: str
    head: str
    account: str
    share: float
    at: float
    is_repeat: bool


def idle_limit(rates: Rates) -> float:
    """The seconds after which the rent has come to the price of the miss that it would spare."""
    hours = (rates.miss - rates.hit) / rates.storage if rates.storage else _LONGEST_S
    return min(max(float(hours * 3600), _SHORTEST_S), _LONGEST_S)


class Judge:
    def __init__(self) -> None:
        self._heads: FairCache[str, Evidence] = FairCache(room.CACHE_OBJECT_HEADS)
        self._failed_at: FairCache[str, float] = FairCache(room.CACHE_OBJECT_FAILURES)

    def see(
        self, key: str, head: str, account: str, share: float, idle_s: float, now: float
    ) -> Sighting:
        then = self.of(head).answered_at
        return Sighting(key, head, account, share, now, then is not None and now - then < idle_s)

    def of(self, head: str) -> Evidence:
        return self._heads.get(head) or Evidence()

    def should_make(self, seen: Sighting, tokens: int, setting: CacheObjects) -> bool:
        evidence = self.of(seen.head)
        failed_at = self._failed_at.get(seen.account)
        failed_lately = failed_at is not None and seen.at - failed_at < VERDICT_S
        failed = 2 * evidence.regret >= tokens or (failed_lately and not evidence.repeats)
        wanted = seen.is_repeat and (setting == "always" or failed)
        return wanted and seen.at >= evidence.barred_until and self.should_use(seen, setting)

    def should_use(self, seen: Sighting, setting: CacheObjects) -> bool:
        """An object covers only the head, and the automatic cache may cover the history too."""
        evidence = self.of(seen.head)
        return setting == "always" or evidence.combines or seen.share > evidence.hit_share

    def bar(self, head: str, now: float) -> None:
        self._kept("", head).barred_until = now + VERDICT_S

    def answered(self, seen: Sighting, usage: Usage, used: CacheObject | None, now: float) -> None:
        evidence = self._kept(seen.key, seen.head)
        evidence.answered_at, tokens = now, int(seen.share * usage.prompt)
        if used:
            evidence.combines |= usage.hit > 1.1 * used.tokens
        elif seen.is_repeat:
            evidence.repeats += 1
            evidence.shares_hit += usage.hit_rate
            evidence.regret = max(0, evidence.regret + tokens - usage.hit - tokens // 4)
            if 2 * usage.hit < tokens:
                self._failed_at.put(seen.account, seen.account, now)
            else:
                self._failed_at.pop(seen.account)

    def _kept(self, key: str, head: str) -> Evidence:
        if (evidence := self._heads.get(head)) is None:
            self._heads.put(key, head, evidence := Evidence())
        return evidence
