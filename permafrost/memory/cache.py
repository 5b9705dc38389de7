"""A least-recently-used table that is bounded in bytes, and that no one owner can take over."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from msgspec import Struct

from permafrost.memory.sizes import size_of

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

ENTRY_BYTES = 240  # its record, and its place in the table
OWNER_BYTES = 160

_SHARE = 4  # an owner that has more than a quarter of a full table is the one to make room
_BATCH = 64  # room is made a 64th at a time, since finding an owner's entries takes a search


class _Entry(Struct, Generic[V]):
    owner: str
    value: V
    size: int


class FairCache(Generic[K, V]):
    """Any owner may use room that is free. A flood costs the rest at most a quarter of the table.

    It is for one thread. `on_evict` is told of each entry that has been dropped to make room.
    """

    def __init__(self, max_bytes: int, on_evict: Callable[[K], object] | None = None) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._on_evict = on_evict
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        self._owned: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: K) -> bool:
        return name in self._entries

    def get(self, name: K) -> V | None:
        """It counts as a use."""
        if (entry := self._entries.get(name)) is None:
            return None
        self._entries.move_to_end(name)
        return entry.value

    def peek(self, name: K) -> V | None:
        entry = self._entries.get(name)
        return None if entry is None else entry.value

    def newest_first(self) -> Iterator[tuple[K, V]]:
        return ((name, entry.value) for name, entry in reversed(self._entries.items()))

    def put(self, owner: str, name: K, value: V, size: int | None = None) -> None:
        """`size` is of the name and the value, which are measured if it is not given.

        A value that grows in place has to be put again.
        """
        size = ENTRY_BYTES + (size_of(name) + size_of(value) if size is None else size)
        self.pop(name)
        self._entries[name] = _Entry(owner, value, size)
        self.charge(owner, size)
        if size + OWNER_BYTES > self.max_bytes:
            self._evict(name)
        while self.size > self.max_bytes and self._entries:
            self._make_room()

    def pop(self, name: K) -> V | None:
        if (entry := self._entries.pop(name, None)) is None:
            return None
        self.charge(entry.owner, -entry.size)
        return entry.value

    def forget(self, owner: str) -> None:
        for name in [name for name, entry in self._entries.items() if entry.owner == owner]:
            self.pop(name)

    def clear(self) -> None:
        self._entries.clear()
        self._owned.clear()
        self.size = 0

    def charge(self, owner: str, size: int) -> None:
        """Counts, or gives back, bytes that entries share. The next `put` makes room for them."""
        before = self._owned.pop(owner, 0)
        if after := before + size:
            self._owned[owner] = after
        self.size += size + OWNER_BYTES * (bool(after) - bool(before))

    def _make_room(self) -> None:
        target, share = self.max_bytes - self.max_bytes // _BATCH, self.max_bytes // _SHARE
        largest = max(self._owned, key=self._owned.__getitem__)
        owner, wanted = largest if self._owned[largest] > share else None, self.size - target
        for name in self._oldest(owner, wanted) or self._oldest(None, wanted):
            self._evict(name)
            if self.size <= target:
                break

    def _oldest(self, owner: str | None, size: int) -> list[K]:
        names = []
        for name, entry in self._entries.items():
            if size <= 0:
                break
            if owner is None or entry.owner == owner:
                names.append(name)
                size -= entry.size
        return names

    def _evict(self, name: K) -> None:
        self.pop(name)
        if self._on_evict:
            self._on_evict(name)
