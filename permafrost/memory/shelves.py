"""A table whose entries are in small groups, each of which can be listed without a search."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from permafrost.memory.cache import FairCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PLACE_BYTES = 250  # on a shelf, which it may have to itself


class Shelves(Generic[K, V]):
    """A shelf has at most `most` entries. When all are full, single entries go, as in `FairCache`.

    `on_drop` is told of each value that has left, for whatever reason.
    """

    def __init__(
        self, max_bytes: int, most: int, on_drop: Callable[[V], object] | None = None
    ) -> None:
        self._most, self._on_drop = most, on_drop
        self._room: FairCache[tuple[str, K], None] = FairCache(
            max_bytes, on_evict=lambda place: self.drop(*place)
        )
        self._shelves: dict[str, dict[K, V]] = {}

    @property
    def size(self) -> int:
        return self._room.size

    def places(self) -> list[tuple[str, K]]:
        return [(shelf, name) for shelf, held in self._shelves.items() for name in held]

    def on(self, shelf: str) -> list[V]:
        """The one that was used last comes last."""
        return list(self._shelves.get(shelf, {}).values())

    def get(self, shelf: str, name: K) -> V | None:
        """It counts as a use."""
        held = self._shelves.get(shelf, {})
        if name not in held:
            return None
        self._room.get((shelf, name))
        held[name] = value = held.pop(name)
        return value

    def put(self, owner: str, shelf: str, name: K, value: V, size: int) -> None:
        self.drop(shelf, name)
        held = self._shelves.setdefault(shelf, {})
        held[name] = value
        if len(held) > self._most:
            self.drop(shelf, next(iter(held)))
        self._room.put(owner, (shelf, name), None, _PLACE_BYTES + size)

    def drop(self, shelf: str, name: K) -> None:
        held = self._shelves.get(shelf, {})
        if name not in held:
            return
        value = held.pop(name)
        if not held:
            del self._shelves[shelf]
        self._room.pop((shelf, name))
        if self._on_drop:
            self._on_drop(value)
