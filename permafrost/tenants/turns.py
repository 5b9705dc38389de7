"""The order in which waiting jobs are done, so that one key's backlog delays no other key."""

import heapq
from collections import deque
from itertools import count
from typing import Generic, TypeVar

from permafrost.tenants.shares import Asker

T = TypeVar("T")


class Turns(Generic[T]):
    """Parties take turns, and so do the keys of a party. A key's oldest request goes first.

    A key has one job under way at a time, and a party leaves one of several `places` to the others.
    A job that is nobody's is never begun ahead of any that came before it.
    """

    def __init__(self, places: int = 1) -> None:
        self._most = max(1, places - 1)
        self._numbers = count()
        self._parties: dict[str, dict[str, list[tuple[int, int, Asker, T]]]] = {}
        self._waiting: dict[int, None] = {}  # the numbers of the keys' jobs, in order
        self._nobodys: deque[tuple[int, T]] = deque()
        self._under_way: list[Asker] = []

    def put(self, job: T, asker: Asker | None) -> None:
        number = next(self._numbers)
        if asker is None:
            self._nobodys.append((number, job))
        else:
            jobs = self._parties.setdefault(asker.party, {}).setdefault(asker.key, [])
            heapq.heappush(jobs, (asker.arrival, number, asker, job))
            self._waiting[number] = None

    def take(self) -> tuple[T, Asker | None] | None:
        """The next job that may begin. `done` must follow."""
        if self._nobodys and self._nobodys[0][0] < next(iter(self._waiting), float("inf")):
            return self._nobodys.popleft()[1], None
        for party, keys in self._parties.items():
            busy = [asker.key for asker in self._under_way if asker.party == party]
            key = next((key for key in keys if key not in busy), None)
            if key is not None and len(busy) < self._most:
                _, number, asker, job = heapq.heappop(keys[key])
                del self._waiting[number]
                if not keys[key]:
                    del keys[key]
                if not keys:
                    del self._parties[party]
                self._under_way.append(asker)
                return job, asker
        return None

    def has_more(self, asker: Asker) -> bool:
        return asker.key in self._parties.get(asker.party, ())

    def done(self, asker: Asker | None) -> None:
        """They go to the back of the line."""
        if asker:
            self._under_way.remove(asker)
            if keys := self._parties.pop(asker.party, None):
                self._parties[asker.party] = keys
                if asker.key in keys:
                    keys[asker.key] = keys.pop(asker.key)
