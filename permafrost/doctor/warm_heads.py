"""Hashes of the heads that the provider has lately been sent. It holds no text."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from permafrost.align.wording import is_only_wrapping
from permafrost.dialects.history import Numbers
from permafrost.dialects.memo import memoised
from permafrost.doctor.stretches import Stretch
from permafrost.memory import room
from permafrost.memory.cache import FairCache

MAX_PER_KEY = 16
MAX_OF_OTHERS = 48  # that one request is compared with
MAX_LINES = 4096  # of a head

_ENTRY_BYTES = 2048


@dataclass(frozen=True)
class Print:
    """Of a head's stretches in order, of its tools and built-in tools, and of its lines."""

    stretches: Numbers
    tools: Numbers
    built_in: Numbers
    lines: Numbers

    @property
    def size(self) -> int:
        return 9 * sum(map(len, (self.stretches, self.tools, self.built_in, self.lines)))


@dataclass
class Warm:
    """`own` is for the key that sent it, and `shared` is all that another key is compared with."""

    key: str
    cache: str
    product: str
    own: Print
    shared: Print
    since: float
    used: float

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + self.own.size + self.shared.size


@dataclass(frozen=True)
class Neighbour:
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


def _print(head: list[Stretch], lines: Iterator[int]) -> Print:
    return Print(
        array("Q", [stretch.digest for stretch in head]),
        array("Q", [stretch.digest for stretch in head if stretch.place == "tools"]),
        array("Q", [stretch.digest for stretch in head if stretch.is_built_in]),
        array("Q", lines),
    )


class WarmHeads:
    """`cache` names all that splits the provider's cache. `name` tells a key's heads apart."""

    def __init__(self) -> None:
        self._heads: FairCache[tuple[str, int], Warm] = FairCache(room.WARM_HEADS)

    @property
    def size(self) -> int:
        return self._heads.size

    def renew(self, key: str, name: int, now: float) -> bool:
        """Whether the head is known."""
        if warm := self._heads.get((key, name)):
            warm.used = now
        return warm is not None

    def add(
        self, key: str, name: int, cache: str, product: str, head: list[Stretch], now: float
    ) -> None:
        if self.renew(key, name, now):
            return
        own = _print(head, (digest for lines in lines_of(head) for digest, _ in lines))
        shared = _print([stretch for stretch in head if stretch.shared], iter(()))
        warm = Warm(key, cache, product, own, shared, now, now)
        self.forget(key, keep=MAX_PER_KEY - 1)
        self._heads.put(key, (key, name), warm, warm.size)

    def forget(self, key: str, keep: int = 0) -> None:
        for name in [name for name, _ in self._heads.newest_first() if name[0] == key][keep:]:
            self._heads.pop(name)

    def near(self, key: str, cache: str, at: float, life_s: float) -> list[Neighbour]:
        """Those that were warm at that time: the key's own, then the others', the latest first."""
        own, others = [], dict[tuple[str, bytes], Neighbour]()
        for _, warm in self._heads.newest_first():
            if warm.used < at - life_s:
                break
            if warm.cache != cache or warm.since > at:
                continue
            if warm.key == key:
                own.append(Neighbour(warm.own, warm.product, True))
            elif len(others) < MAX_OF_OTHERS:
                alike = warm.product, warm.shared.stretches.tobytes()
                others.setdefault(alike, Neighbour(warm.shared, warm.product, False))
        return [*own, *others.values()]
