"""A key's latest misses. Each is kept encoded, in a fifth of the room that it would take."""

import marshal
from collections import deque
from collections.abc import Iterator
from sys import getsizeof
from typing import Any

from permafrost.doctor.advice import EXPECTED

MAX_FINDINGS = 50

_PLACE_BYTES = 16


class Findings:
    """All have the same fields, in the same order. Advice recurs, so it is held once."""

    def __init__(self) -> None:
        self.size = 0
        self._names: tuple[str, ...] = ()
        self._advice: list[str] = []
        # Apart, so that a day's cold starts cannot push out the one miss that matters.
        self._expected: deque[bytes] = deque(maxlen=MAX_FINDINGS // 5)
        self._avoidable: deque[bytes] = deque(maxlen=MAX_FINDINGS)

    def add(self, fields: dict[str, Any], advice: str) -> None:
        if advice not in self._advice:
            self._advice.append(advice)
        kept = self._expected if fields["cause"] in EXPECTED else self._avoidable
        if len(kept) == kept.maxlen:
            self.size -= _PLACE_BYTES + getsizeof(kept[0])
        self._names = tuple(fields)
        kept.append(marshal.dumps((self._advice.index(advice), *fields.values())))
        self.size += _PLACE_BYTES + getsizeof(kept[-1])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for encoded in (*self._expected, *self._avoidable):
            advice, *values = marshal.loads(encoded)
            yield dict(zip(self._names, values, strict=True), advice=self._advice[advice])
