"""What is kept: one lesson for each key about each text, file or list, as salted hashes.

A key writes only its own lessons, and what the group knows is worked out from all of them. So
nodes that learn at once cannot disagree, and no key can undo what another has taught.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from permafrost.memory import sizes
from permafrost.memory.cache import FairCache

Kind = Literal["text", "file", "list"]

KIB = 1024
KEY_BYTES, GROUP_BYTES, ALL_BYTES = 512 * KIB, 32 * KIB * KIB, 64 * KIB * KIB
PER_NAME = 32  # keys whose lessons about one thing are kept
# How often a key may have something that is new compared with what others sent. This bounds both
# the cold starts that it can cause and what it can find out.
TRIES = 4

_ROW_BYTES = 300
_PLACE_BYTES = 320  # in the tables of InMemory


class Lesson(Struct, frozen=True, gc=False):
    """`name` stands for the thing in its group, and `holder` for the key's developer.

    `seen` has a hash of each of a text's values, a list's entries, or where a file was first met.
    `varying` numbers the values of a text. `common` are the entries that a list had in common
    with another, and `settled` those that most developers were seen to have. A file `recurs` if
    its developer has it in several repositories.
    """

    name: bytes
    key: str
    group: str
    holder: bytes
    kind: Kind
    first_at: float
    used_at: float
    seen: tuple[int, ...] = ()
    tries: int = 0
    varying: tuple[int, ...] = ()
    common: tuple[int, ...] = ()
    settled: tuple[int, ...] = ()
    recurs: bool = False

    @property
    def size(self) -> int:
        return _ROW_BYTES + 9 * sum(map(len, (self.seen, self.varying, self.common, self.settled)))

    def forgotten(self) -> "Lesson | None":
        """What is left when its key is forgotten. Forgetting gives no key its tries back."""
        return replace(self, seen=(), common=(), settled=()) if self.tries else None


class Lessons(Protocol):
    """Where lessons are kept."""

    def about(self, names: Sequence[bytes]) -> list[Lesson]: ...

    def of_key(self, key: str) -> list[Lesson]: ...

    def sizes(self, key: str, group: str) -> tuple[int, int, int]:
        """The bytes that the key's lessons take, the group's, and all."""

    def put(self, lessons: Collection[Lesson]) -> None: ...

    def renew(self, lessons: Collection[Lesson], now: float) -> None: ...

    def drop(self, lessons: Collection[Lesson]) -> None: ...


class InMemory:
    """For a replay or a forecast, which have no store."""

    def __init__(self, max_bytes: int = sys.maxsize) -> None:
        self._by_name: dict[bytes, dict[str, Lesson]] = {}
        self._room: FairCache[tuple[bytes, str], None] = FairCache(max_bytes, self._remove)

    def all(self) -> list[Lesson]:
        return self.about(list(self._by_name))

    def about(self, names: Sequence[bytes]) -> list[Lesson]:
        return [lesson for name in names for lesson in self._by_name.get(name, {}).values()]

    def of_key(self, key: str) -> list[Lesson]:
        return [by_key[key] for by_key in self._by_name.values() if key in by_key]

    def sizes(self, key: str, group: str) -> tuple[int, int, int]:
        lessons = self.all()
        in_group = (lesson for lesson in lessons if lesson.group == group)
        return size_of(self.of_key(key)), size_of(in_group), size_of(lessons)

    def put(self, lessons: Collection[Lesson]) -> None:
        for lesson in lessons:
            self._by_name.setdefault(lesson.name, {})[lesson.key] = lesson
            size = _PLACE_BYTES + sizes.size_of(lesson)
            self._room.put(lesson.key, (lesson.name, lesson.key), None, size)

    def renew(self, lessons: Collection[Lesson], now: float) -> None:
        self.put([replace(lesson, used_at=now) for lesson in lessons])

    def drop(self, lessons: Collection[Lesson]) -> None:
        for lesson in lessons:
            self._remove((lesson.name, lesson.key))

    def _remove(self, place: tuple[bytes, str]) -> None:
        self._room.pop(place)
        by_key = self._by_name.get(place[0], {})
        if by_key.pop(place[1], None) and not by_key:
            del self._by_name[place[0]]


def size_of(lessons: Iterable[Lesson]) -> int:
    return sum(lesson.size for lesson in lessons)
