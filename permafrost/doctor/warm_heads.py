"""Hashes of the heads that the provider has lately been sent. It holds no text."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from permafrost.align.wording import is_only_wrapping
from permafrost.dialects.history import Numbers
from permafrost.dialects.memo import memoised
from permafrost.doctor.stretches import Stretch
from permafrost.memory import room
from permafrost.memory.shelves import Shelves

MAX_PER_KEY = 16
MAX_OF_OTHERS = 48  # that one request is compared with
MAX_LINES = 4096  # of a head

_ENTRY_BYTES = 1700
_KINDS_SEARCHED = 4 * MAX_OF_OTHERS  # some are the key's own, or came after the request


class Print(Struct, frozen=True):
    """Of a head's stretches in order, of its tools and built-in tools, and of its lines."""

    stretches: Numbers
    tools: Numbers
    built_in: Numbers
    lines: Numbers

    @property
    def size(self) -> int:
        return 9 * sum(map(len, (self.stretches, self.tools, self.built_in, self.lines)))


@dataclass(eq=False, slots=True)
class Warm:
    """`own` is for the key that sent it, and `shared` is all that another key is compared with."""

    key: str
    cache: str
    product: str
    own: Print
    shared: Print
    kind: int  # the same for heads that another key cannot tell apart
    since: float
    used: float

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + self.own.size + self.shared.size


class Neighbour(Struct, frozen=True):
    head: Print
    product: str
    is_own: bool


def lines_of(head: list[Stretch]) -> list[list[tuple[int, str]]]:
    """Each stretch's lines with their hashes, until MAX_LINES are reached."""
    found, room = [], MAX_LINES
    for stretch in head:
        count = min(room, stretch.text.count("\n") + 1)
        room -= count
        found.append(list(_first_lines(stretch.text, count)))
    return found


@memoised(lambda text, count: 2 * len(text) + 150 * count)
def _first_lines(text: str, count: int) -> tuple[tuple[int, str], ...]:
    worded = (line for line in text.split("\n", count)[:count] if not is_only_wrapping(line))
    return tuple((xxh3_64_intdigest(line.encode()), line) for line in worded)


def _print(head: list[Stretch], lines: Iterable[int]) -> Print:
    return Print(
        array("Q", [stretch.digest for stretch in head]),
        array("Q", [stretch.digest for stretch in head if stretch.place == "tools"]),
        array("Q", [stretch.digest for stretch in head if stretch.is_built_in]),
        array("Q", lines),
    )


class WarmHeads:
    """`cache` names all that splits the provider's cache. `name` tells a key's heads apart."""

    def __init__(self) -> None:
        self._heads: Shelves[int, Warm] = Shelves(room.WARM_HEADS, MAX_PER_KEY, self._unlist)
        # By cache and by kind, each with what was used last at its end.
        self._kinds: dict[str, dict[int, dict[Warm, None]]] = {}

    @property
    def size(self) -> int:
        return self._heads.size

    def renew(self, key: str, name: int, now: float) -> bool:
        """Whether the head is known."""
        if warm := self._heads.get(key, name):
            warm.used = now
            self._list(warm)
        return warm is not None

    def add(
        self, key: str, name: int, cache: str, product: str, head: list[Stretch], now: float
    ) -> None:
        if self.renew(key, name, now):
            return
        own = _print(head, [digest for lines in lines_of(head) for digest, _ in lines])
        shared = _print([stretch for stretch in head if stretch.shared], ())
        kind = hash((product, shared.stretches.tobytes()))
        warm = Warm(key, cache, product, own, shared, kind, now, now)
        self._list(warm)
        self._heads.put(key, key, name, warm, warm.size)

    def forget(self, key: str) -> None:
        for shelf, name in self._heads.places():
            if shelf == key:
                self._heads.drop(key, name)

    def near(self, key: str, cache: str, at: float, life_s: float) -> list[Neighbour]:
        """Those that were warm at that time: the key's own, then the others', the latest first."""

        def was_warm(warm: Warm) -> bool:
            return warm.since <= at <= warm.used + life_s and warm.cache == cache

        others: list[Warm] = []
        for alike in islice(reversed(self._kinds.get(cache, {}).values()), _KINDS_SEARCHED):
            if len(others) == MAX_OF_OTHERS:
                break
            recent = takewhile(lambda warm: at <= warm.used + life_s, reversed(alike))
            others += islice((warm for warm in recent if warm.key != key and was_warm(warm)), 1)
        others.sort(key=lambda warm: -warm.used)
        own = filter(was_warm, reversed(self._heads.on(key)))
        found = [Neighbour(warm.own, warm.product, True) for warm in own]
        return found + [Neighbour(warm.shared, warm.product, False) for warm in others]

    def _list(self, warm: Warm) -> None:
        kinds = self._kinds.setdefault(warm.cache, {})
        kinds[warm.kind] = alike = kinds.pop(warm.kind, {})
        alike[warm] = alike.pop(warm, None)

    def _unlist(self, warm: Warm) -> None:
        kinds = self._kinds[warm.cache]
        del kinds[warm.kind][warm]
        if not kinds[warm.kind]:
            del kinds[warm.kind]
        if not kinds:
            del self._kinds[warm.cache]
