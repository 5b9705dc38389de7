"""What the ledger does not keep of a key's requests. None of it is money, and a restart ends it."""

from typing import NamedTuple

from permafrost.ledger.first_tokens import FirstTokens
from permafrost.memory import room
from permafrost.memory.cache import FairCache

MAX_LINEAGES = 200
MAX_FAILURES = 100

_ANCHOR_BYTES, _FAILURE_BYTES = 210, 160


class Failure(NamedTuple):
    at: float
    status: int | None
    outcome: str


class Recent:
    def __init__(self) -> None:
        self.first_tokens = FirstTokens()
        self.anchors: dict[str, str] = {}  # by lineage, the latest last
        self.count_advice = ""  # until a reply gives a cached count

    @property
    def size(self) -> int:
        return 1000 + self.first_tokens.size + _ANCHOR_BYTES * len(self.anchors)

    def anchor(self, lineage: str, anchor: str) -> None:
        self.anchors.pop(lineage, None)
        self.anchors[lineage] = anchor
        if len(self.anchors) > MAX_LINEAGES:
            del self.anchors[next(iter(self.anchors))]


class UnbookedFailures:
    """Those of keys that the provider has not accepted, which get no row in the ledger."""

    def __init__(self) -> None:
        self._keys: FairCache[str, list[Failure]] = FairCache(room.UNBOOKED_FAILURES)

    def add(self, key: str, failure: Failure) -> None:
        failures = [*(self._keys.get(key) or ()), failure][-MAX_FAILURES:]
        self._keys.put(key, key, failures, _FAILURE_BYTES * (len(failures) + 1))

    def of(self, key: str, span: tuple[float, float]) -> list[Failure]:
        return [failure for failure in self._keys.get(key) or () if span[0] <= failure.at < span[1]]
