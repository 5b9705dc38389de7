"""Makes the same edit to a history's earlier turns in every request, without parsing them again.

An edit is remembered as the bytes that replace the end of each turn. It is found by a tag that is
made with a secret key, so nobody can work out other turns that would be given those bytes.
"""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Hashable

from cryptography.hazmat.primitives.poly1305 import Poly1305
from msgspec import Struct

from permafrost.dialects import memo
from permafrost.dialects.dialect import Dialect
from permafrost.dialects.history import History, Spelt
from permafrost.dialects.parts import Turn, readable_bytes

_SECRET = secrets.token_bytes(32)


class Patch(Struct, frozen=True):
    """The turn at `place` in its run keeps its first `kept` bytes, and then has `rest`."""

    place: int
    kept: int
    rest: bytes
    growth: int


def patched(
    history: History,
    run: range,
    dialect: Dialect,
    name: Hashable,
    edit: Callable[[list[Turn]], list[list[Turn]]],
) -> dict[int, Spelt]:
    """What `edit` makes of a run of indexed turns. It may depend only on them and `name`."""

    def work_out() -> list[Patch]:
        own = [history[number] for number in run]
        pairs = enumerate(zip(own, edit(own), strict=True))
        return [_patch(place, was, now, dialect) for place, (was, now) in pairs if now != [was]]

    tag = Poly1305.generate_tag(_SECRET, history.between(run.start, run.stop))
    found = {}
    for patch in memo.recall_sized((name, dialect.name, tag), _size, work_out):
        number = run[patch.place]
        kept = history.between(number, number + 1)[: patch.kept]
        found[number] = Spelt(b"".join([kept, patch.rest]), patch.growth)
    return found


def _size(patches: list[Patch]) -> int:
    return sum([200 + len(patch.rest) for patch in patches])


def _patch(place: int, was: Turn, now: list[Turn], dialect: Dialect) -> Patch:
    spelt = b",".join([turn.json if turn.foreign else dialect.respell(turn) for turn in now])
    ends = range(1, min(len(spelt), len(was.json)) + 1)
    kept = bisect_left(ends, True, key=lambda end: not spelt.startswith(was.json[:end]))
    growth = sum(readable_bytes(turn.blocks) for turn in now) - readable_bytes(was.blocks)
    return Patch(place, kept, spelt[kept:], growth)
