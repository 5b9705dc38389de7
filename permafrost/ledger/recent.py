"""What the ledger does not keep of a key's requests. None of it is money, and a restart ends it."""

from typing import NamedTuple

from permafrost.ledger.first_tokens import FirstTokens
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.memory.records import Records

MAX_LINEAGES = 200
MAX_FAILURES = 100

_ANCHOR_BYTES, _FAILURE_BYTES = 6, 160


class Failure(NamedTuple):
    at: float
    status: int | None
    outcome: str


class Recent:
    def __init__(self) -> None:
        self.first_tokens = FirstTokens()
        self._anchors = Records(_ANCHOR_BYTES)  # by lineage
        self.count_advice = ""  # until a reply gives a cached count

    @property
    def size(self) -> int:
        return 1000 + self.first_tokens.size + self._anchors.size

    def anchor(self, lineage: str, anchor: str) -> None:
        self._anchors.put(lineage, bytes.fromhex(anchor))
        self._anchors.keep_latest(MAX_LINEAGES)

    def anchor_of(self, lineage: str) -> str:
        """Empty if it is not known."""
        return (self._anchors.get(lineage) or b"").hex()

    @property
    def distinct_anchors(self) -> int:
        return len(set(self._anchors.values()))


class UnbookedFailures:
    """Those of keys that the provider has not accepted, which get no row in the ledger."""

    def __init__(self) -> None:
        self._keys: FairCache[str, list[Failure]] = FairCache(room.UNBOOKED_FAILURES)

    def add(self, key: str, failure: Failure) -> None:
        failures = [*(self._keys.get(key) or ()), failure][-MAX_FAILURES:]
        self._keys.put(key, key, failures, _FAILURE_BYTES * (len(failures) + 1))

    def of(self, key: str, span: tuple[float, float]) -> list[Failure]:
        return [failure for failure in self._keys.get(key) or () if span[0] <= failure.at < span[1]]
