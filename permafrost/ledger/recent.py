"""What the ledger does not keep of a key's requests. None of it is money, and a restart ends it."""

from collections import deque
from typing import NamedTuple

from cachetools import LRUCache

from permafrost.ledger.first_tokens import FirstTokens

MAX_LINEAGES = 200
MAX_FAILURES = 100


class Failure(NamedTuple):
    at: float
    status: int | None
    outcome: str


class Recent:
    def __init__(self) -> None:
        self.first_tokens = FirstTokens()
        self.anchors: LRUCache[str, str] = LRUCache(MAX_LINEAGES)  # by lineage
        self.count_advice = ""  # until a reply gives a cached count


class UnbookedFailures:
    """Those of keys that the provider has not accepted, which get no row in the ledger."""

    def __init__(self, max_keys: int) -> None:
        self._keys: LRUCache[str, deque[Failure]] = LRUCache(max_keys)

    def add(self, key: str, failure: Failure) -> None:
        self._keys.setdefault(key, deque(maxlen=MAX_FAILURES)).append(failure)

    def of(self, key: str, span: tuple[float, float]) -> list[Failure]:
        return [failure for failure in self._keys.get(key, ()) if span[0] <= failure.at < span[1]]
