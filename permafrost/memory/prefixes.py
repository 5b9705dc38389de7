"""A value for each prefix of many prompts, where a prefix is known by a hash of all of it.

The prefixes that a prompt was the first to have are stored together, as one run under the first of
them. That takes a tenth of the room that an entry for each would, and far fewer look-ups.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import ne
from typing import Generic, TypeVar

from permafrost.memory.cache import FairCache

V = TypeVar("V")

_RUN_BYTES, _PREFIX_BYTES = 256, 16


class PrefixTable(Generic[V]):
    """`value_bytes` is what one value takes. A run counts against the owner who last set it."""

    def __init__(self, max_bytes: int, value_bytes: int) -> None:
        self.runs: FairCache[int, tuple[Sequence[int], list[V]]] = FairCache(max_bytes)
        self._each = _PREFIX_BYTES + value_bytes

    def known(self, prefixes: Sequence[int]) -> list[V]:
        """The values of the prefixes, as far as the first that has none."""
        found: list[V] = []
        for _, values, count in self._along(array("Q", prefixes)):
            found += values[:count]
        return found

    def put(self, owner: str, prefixes: Sequence[int], values: Sequence[V]) -> None:
        wanted, at, runs = array("Q", prefixes), 0, []
        for hashes, held, count in self._along(wanted):
            held[:count] = values[at : at + count]
            runs.append((hashes, held))
            at += count
        if at < len(wanted):
            runs.append((wanted[at:], list(values[at:])))
        for run in reversed(runs):  # so that a prefix outlasts all that follow it
            self.runs.put(owner, run[0][0], run, _RUN_BYTES + self._each * len(run[0]))

    def _along(self, prefixes: Sequence[int]) -> Iterator[tuple[Sequence[int], list[V], int]]:
        """Each run that they go through, and for how many prefixes."""
        at = 0
        while at < len(prefixes) and (run := self.runs.peek(prefixes[at])):
            hashes, values = run
            ours = prefixes[at : at + len(hashes)]
            count = len(ours)
            if hashes != ours:
                count = next(compress(range(count), map(ne, hashes, ours)), count)
            yield hashes, values, count
            at += count
