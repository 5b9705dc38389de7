"""Recent visits in memory, bounded in bytes, with each distinct text held once."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice

from msgspec.structs import replace

from permafrost.lineage.visit import Visit

# Of the visits under one handle, or with one task, only the newest few are worth comparing.
PER_HANDLE = 8

_VISIT_BYTES = 2048
_ITEM_BYTES = 48


class Table:
    def __init__(self, max_bytes: int, retention_s: float) -> None:
        self._max_bytes = max_bytes
        self._retention_s = retention_s
        self.size = 0
        self._visits: OrderedDict[tuple[str, bytes], Visit] = OrderedDict()
        self._index: dict[tuple[str, bytes], dict[bytes, Visit]] = {}
        self._texts: dict[bytes, bytes] = {}
        self._users: Counter[bytes] = Counter()

    def add(self, visit: Visit) -> Visit:
        """Returns the visit as it is held, sharing its texts with the others."""
        visit = replace(visit, pins=visit.pins.map_texts(self._hold))
        self._remove(visit.key, visit.id)
        self._visits[visit.key, visit.id] = visit
        for name in (visit.root, visit.thread, *visit.handles):
            self._index.setdefault((visit.key, name), {})[visit.id] = visit
        self.size += _own_size(visit)
        while self.size > self._max_bytes:
            self._remove(*next(iter(self._visits)))
        return visit

    def sharing_texts(self, visit: Visit) -> Visit:
        return replace(visit, pins=visit.pins.map_texts(lambda text: self._texts.get(text, text)))

    def has(self, visit: Visit) -> bool:
        return (visit.key, visit.id) in self._visits

    def under(self, key: str, name: bytes) -> list[Visit]:
        """The newest visits under a handle, or with a root or a thread."""
        return list(islice(reversed(self._index.get((key, name), {}).values()), PER_HANDLE))

    def of_key(self, key: str) -> Iterable[Visit]:
        return (visit for visit in self._visits.values() if visit.key == key)

    def forget(self, key: str) -> int:
        visits = list(self.of_key(key))
        for visit in visits:
            self._remove(key, visit.id)
        return len(visits)

    def expire(self, now: float) -> None:
        for visit in [v for v in self._visits.values() if v.at < now - self._retention_s]:
            self._remove(visit.key, visit.id)

    def _hold(self, text: bytes) -> bytes:
        if text not in self._texts:
            self._texts[text] = text
            self.size += len(text)
        text = self._texts[text]
        self._users[text] += 1
        return text

    def _remove(self, key: str, visit_id: bytes) -> None:
        visit = self._visits.pop((key, visit_id), None)
        if visit is None:
            return
        self.size -= _own_size(visit)
        for name in (visit.root, visit.thread, *visit.handles):
            del self._index[key, name][visit_id]
            if not self._index[key, name]:
                del self._index[key, name]
        for text in visit.pins.texts():
            self._users[text] -= 1
            if not self._users[text]:
                del self._users[text], self._texts[text]
                self.size -= len(text)


def _own_size(visit: Visit) -> int:
    names = [*visit.pins.references, *visit.pins.betas]
    return _VISIT_BYTES + 4 * len(visit.turns) + _ITEM_BYTES * len(names) + sum(map(len, names))
