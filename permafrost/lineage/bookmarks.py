"""Where each conversation's last request was read up to, so that the next is read from there.

A bookmark holds no text, but for the last 256 bytes in the state of a hash. It knows its request by
tags, and what a tag vouches for is sent on unread, so they are made with a secret key: nobody can
work out other bytes that would match.
"""

import secrets
from collections.abc import Iterable

from cryptography.hazmat.primitives.poly1305 import Poly1305
from msgspec import Struct

from permafrost.align import fold_system
from permafrost.dialects.bodies import Body
from permafrost.dialects.history import History, TurnIndex
from permafrost.dialects.parts import MARKER_HINT, REFERENCE_HINT
from permafrost.dialects.rawjson import most_separators
from permafrost.lineage.ancestry import NUDGE_HINT, Trail, reply_start
from permafrost.memory import room
from permafrost.memory.shelves import Shelves

PER_KEY = 32

_HINTS = (MARKER_HINT, REFERENCE_HINT, NUDGE_HINT, *fold_system.HINTS)
_MARKED_TURNS = 8  # a marker this near the end will have moved by the next request
_STEP = 32 * 1024
_SECRET = secrets.token_bytes(32)  # no tag is ever shown, so the one key serves for all


class Bookmark(Struct, frozen=True, eq=False):
    """`tags` are of each step of the body, up to the end of the indexed turns."""

    indexed: TurnIndex
    trail: Trail
    tags: list[bytes]

    @property
    def size(self) -> int:
        hinted = sum(map(len, self.indexed.hinted.values()))
        return 2000 + 9 * len(self.indexed.roles) + 8 * len(self.trail.places) + 40 * hinted

    def fits(self, data: bytes) -> bool:
        end, steps = self.indexed.span.stop, reversed(range(len(self.tags)))
        return end < len(data) and all(_tag(data, n, end) == self.tags[n] for n in steps)


def place_in(history: History) -> int:
    """The turn before which the next request is likely to be the same as this one."""
    moving = (n for n in history.having(MARKER_HINT) if n >= len(history) - _MARKED_TURNS)
    return min([reply_start(history.roles), *moving])


def make(data: bytes, body: Body, trail: Trail | None, earlier: Bookmark | None) -> Bookmark | None:
    """`data` is the body as it came, and `earlier` the bookmark that it was read from."""
    if body.prompt is None or trail is None:
        return None
    indexed = body.prompt.history.index(len(trail.turns), _HINTS, body.was_mended)
    if indexed is None or len(indexed.roles) != len(trail.turns):
        return None
    end, tags = indexed.span.stop, earlier.tags[:-1] if earlier else []
    tags += [_tag(data, n, end) for n in range(len(tags), -(-end // _STEP))]
    return Bookmark(indexed, trail, tags)


class Unread(Struct, frozen=True):
    """How much of a body will have to be parsed. There is about one value for each comma."""

    size: int
    commas: int


def unread(data: bytes, bookmark: Bookmark | None) -> Unread:
    if bookmark is None:
        return Unread(len(data), most_separators(data))
    indexed, known = bookmark.indexed, bookmark.indexed.span
    again = {number for numbers in indexed.hinted.values() for number in numbers}
    spans = [(0, known.start), (known.stop, len(data))]
    spans += [(indexed.starts[number], indexed.starts[number + 1]) for number in again]
    size = len(data) if indexed.mended else sum([end - start for start, end in spans])
    return Unread(size, sum([most_separators(memoryview(data)[start:end]) for start, end in spans]))


def fitting(bookmarks: Iterable[Bookmark], data: bytes) -> Bookmark | None:
    longest_first = sorted(bookmarks, key=lambda bookmark: -bookmark.indexed.starts[-1])
    return next((bookmark for bookmark in longest_first if bookmark.fits(data)), None)


def _tag(data: bytes, step: int, end: int) -> bytes:
    return Poly1305.generate_tag(
        _SECRET, memoryview(data)[step * _STEP : min(end, (step + 1) * _STEP)]
    )


class ParseCache:
    """`scope` is the key and, after a space, all else that the reading of a body depends on."""

    def __init__(self) -> None:
        self._scopes: Shelves[int, Bookmark] = Shelves(room.BOOKMARKS, PER_KEY)
        self._aged: set[int] = set()

    def of(self, scope: str) -> list[Bookmark]:
        return self._scopes.on(scope)

    def put(self, scope: str, bookmark: Bookmark, instead_of: Bookmark | None) -> None:
        self._scopes.drop(scope, id(instead_of))
        self._aged.discard(id(bookmark))
        self._scopes.put(_key_of(scope), scope, id(bookmark), bookmark, bookmark.size)

    def forget(self, key: str) -> None:
        for scope, name in self._scopes.places():
            if _key_of(scope) == key:
                self._scopes.drop(scope, name)

    def age(self) -> None:
        """Drops those that were here the last time too."""
        for scope, name in self._scopes.places():
            if name in self._aged:
                self._scopes.drop(scope, name)
        self._aged = {name for _, name in self._scopes.places()}


def _key_of(scope: str) -> str:
    return scope.partition(" ")[0]
