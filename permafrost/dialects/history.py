"""The turns from the model's first onwards. Those that an earlier request had are left unread.

A turn keeps the number that it has in the client's history, whatever is put in its place.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain, compress, repeat
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import Raw, Struct
from msgspec.structs import replace

from permafrost.dialects.parts import Turn, readable_bytes
from permafrost.dialects.rawjson import Piece, split_array
from permafrost.dialects.scanning import contains, count

if TYPE_CHECKING:
    Numbers = array[int]
else:
    Numbers = array

_COMMA = re.compile(rb"\s*,\s*")
_TELLING_BYTES = 4096
_BLOCKS = attrgetter("blocks")
_ROLES = {"user": b"u", "assistant": b"a", "system": b"s", "tool": b"t"}


class TurnIndex(Struct, frozen=True):
    """An index of a history's first turns, with none of their text.

    `starts` has the offset in the body of each turn and of the next; `gap` bytes lie between two.
    `hinted` lists the turns that have each of the hints that the steps look for.
    """

    starts: Numbers
    gap: int = 1
    roles: bytes = b""
    hinted: Mapping[bytes, tuple[int, ...]] = {}
    readable: int = 0
    commas: int = 0
    mended: bool = False  # the body has half an emoji in it

    @property
    def span(self) -> slice:
        return slice(self.starts[0], self.starts[-1] - self.gap)


NO_INDEX = TurnIndex(array("I"))


class Spelt(Struct, frozen=True):
    """Any number of turns, ready to send. They give the model `growth` more bytes to read."""

    json: bytes
    growth: int


class Turns(tuple[Turn, ...]):
    """Several steps ask the same of them, so the answers are kept."""

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self.spellings = [turn.json for turn in self]
        self.roles = b"".join([_ROLES.get(turn.role, b"-") for turn in self])
        self.readable = _readable(self)
        self._hinted: dict[bytes, list[int]] = {}

    def having(self, hint: bytes) -> list[int]:
        if (found := self._hinted.get(hint)) is None:
            has_it = map(contains, self.spellings, repeat(hint))
            found = self._hinted[hint] = [*compress(range(len(self)), has_it)]
        return found


class History(Struct, frozen=True):
    """`body` holds the indexed turns, which `parse` reads if one is needed.

    `patched` is what stands for some of those, as bytes. An edit goes ahead of it.
    """

    recent: Turns
    indexed: TurnIndex = NO_INDEX
    body: bytes = b""
    parse: Callable[[Raw], Turn] = Turn.parse
    edits: Mapping[int, list[Turn]] = {}
    patched: Mapping[int, Spelt] = {}

    def __len__(self) -> int:
        return len(self.indexed.roles) + len(self.recent)

    def __getitem__(self, number: int) -> Turn:
        """As the client sent it."""
        first = len(self.indexed.roles)
        if number >= first:
            return self.recent[number - first]
        return self.parse(Raw(self.between(number, number + 1)))

    def since(self, number: int) -> Iterator[tuple[int, Turn]]:
        """The client's turns from that one on, with their numbers."""
        first = len(self.indexed.roles)
        unread = map(self.__getitem__, range(number, first))
        return enumerate(chain(unread, self.recent[max(0, number - first) :]), number)

    def at(self, number: int) -> list[Turn]:
        """What now stands in that turn's place."""
        if number in self.edits:
            return self.edits[number]
        if number in self.patched:
            return [*map(self.parse, split_array(b"[%b]" % self.patched[number].json))]
        return [self[number]]

    @property
    def roles(self) -> bytes:
        """The first letter of the role of each of the client's turns, or else a hyphen."""
        return self.indexed.roles + self.recent.roles

    def having(self, hint: bytes, since: int = 0) -> list[int]:
        """The places that may have a turn with these bytes. Any before `since` may be left out."""
        first = len(self.indexed.roles)
        found = {*map(first.__add__, self.recent.having(hint))}
        for number, turns in self.edits.items():
            for turn in turns:
                if contains(turn.json, hint):
                    found.add(number)
        if since < first:
            known = self.indexed.hinted.get(hint)
            found.update(self._indexed_with(hint, since) if known is None else known)
        return sorted(found)

    def _indexed_with(self, hint: bytes, turn: int) -> Iterator[int]:
        starts = self.indexed.starts
        while (at := self.body.find(hint, starts[turn], starts[-1])) >= 0:
            turn = bisect_right(starts, at)
            yield turn - 1

    def edited(self, numbers: Iterable[int], edit: Callable[[Turn], Iterable[Turn]]) -> "History":
        changes = {}
        for number in numbers:
            was = self.at(number)
            if (now := [new for turn in was for new in edit(turn)]) != was:
                changes[number] = now
        return replace(self, edits={**self.edits, **changes}) if changes else self

    def size(self) -> int:
        """The bytes of the client's turns."""
        starts, first = self.indexed.starts, len(self.indexed.roles)
        indexed = starts[-1] - starts[0] - first * self.indexed.gap if first else 0
        return indexed + sum(map(len, self.recent.spellings))

    def readable_bytes(self) -> int:
        """Of the client's turns."""
        return self.indexed.readable + self.recent.readable

    def readable_growth(self) -> int:
        """By the edits."""
        if not (self.edits or self.patched):
            return 0
        now = [turn for turns in self.edits.values() for turn in turns]
        rest = sum([spelt.growth for n, spelt in self.patched.items() if n not in self.edits])
        return rest + _readable(now) - _readable([self[number] for number in self.edits])

    def spelt(self, spell: Callable[[Turn], Piece]) -> Iterator[Piece]:
        """Each turn, or several with their commas."""
        first, done = len(self.indexed.roles), 0
        changed = {n for n in self.edits if n < first}.union(self.patched)
        for number in sorted(changed):
            yield from self._unread(done, number)
            if number in self.edits:
                yield from map(spell, self.edits[number])
            elif json := self.patched[number].json:
                yield json
            done = number + 1
        yield from self._unread(done, first)
        for number, turn in enumerate(self.recent, first):
            if number in self.edits:
                yield from map(spell, self.edits[number])
            else:
                yield spell(turn)

    def _unread(self, first: int, end: int) -> list[memoryview]:
        if first < end and self.indexed.gap == 1:
            return [self.between(first, end)]
        return [self.between(number, number + 1) for number in range(first, end)]

    def index(self, upto: int, hints: Iterable[bytes], mended: bool) -> TurnIndex | None:
        """An index of the turns before `upto`. None unless they lie evenly in the body."""
        was, body = self.indexed, self.body
        first, spellings = len(was.roles), self.recent.spellings[: upto - len(was.roles)]
        if upto <= first:
            return was if first else None
        starts, gap = was.starts[:], was.gap
        if not first:
            starts.append(max(0, body.find(spellings[0][:_TELLING_BYTES])))
            end = starts[0] + len(spellings[0])
            gap = body.find(b"{", end) - end
        own = [*accumulate([len(json) + gap for json in spellings], initial=starts.pop())]
        if not (
            all(map(body.startswith, spellings, own))
            and all(map(_COMMA.fullmatch, {body[start - gap : start] for start in own[1:]}))
            and body.startswith(b"{", own[-1])
        ):
            return None
        starts.extend(own)
        added = memoryview(body)[own[0] : own[-1]]

        def with_hint(hint: bytes) -> tuple[int, ...]:
            earlier = was.hinted.get(hint, ())
            if not contains(added, hint):
                return earlier
            return *earlier, *[first + n for n in self.recent.having(hint) if first + n < upto]

        return TurnIndex(
            starts,
            gap,
            self.roles[:upto],
            {hint: with_hint(hint) for hint in hints},
            self.readable_bytes() - _readable(self.recent[len(spellings) :]),
            count(added, b",") + was.commas,
            mended,
        )

    def between(self, first: int, end: int) -> memoryview:
        starts = self.indexed.starts
        return memoryview(self.body)[starts[first] : starts[end] - self.indexed.gap]


def _readable(turns: Iterable[Turn]) -> int:
    return readable_bytes(chain.from_iterable(map(_BLOCKS, turns)))
