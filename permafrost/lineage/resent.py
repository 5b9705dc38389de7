"""Finds the text that a request sends again as new, and what it took off its predecessor.

It goes by what the client does. Text that is taken off one turn and put on a later one counts at
once. Text that stays in the history counts from its third copy in a row, and never in a tool's
result, since a model may well read a file or run a test again.
"""

from array import array
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from permafrost.dialects.parts import Turn, readable_bytes, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.lineage.newest import (
    OPENING,
    QUOTED,
    Copy,
    Newest,
    Passage,
    Piece,
    digests,
    own_blocks,
    passages,
    span,
    texts_in,
)
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot

WORTH_TELLING = 1024  # bytes. Less is a reminder.
_LEAST_RUN = 96  # bytes in a row. Unrelated texts have short lines in common.
_COPIES_IF_LEFT = 3
_MAX_SEARCHED = 256 * 1024  # bytes, since relatives are looked for on the reactor


class Section(Struct, frozen=True):
    """`repeated` of its bytes were in the last copy. It `is_same` if it was there just so."""

    title: str
    size: int
    repeated: int
    is_same: bool


class Resent(Struct, frozen=True):
    """A block that came again. `passed_on` of its repeated bytes still go to the provider."""

    message: int
    excerpt: str
    sections: tuple[Section, ...]
    taken_off: bool  # the last copy is no longer in the history
    passed_on: int

    @property
    def size(self) -> int:
        return sum(section.size for section in self.sections)

    @property
    def repeated(self) -> int:
        return sum(section.repeated for section in self.sections)


class Turnover(Struct, frozen=True):
    """`taken` bytes were taken off, at the first place where the two requests part.

    `at_the_end`: nothing followed them. `excerpt` is of the first message that was edited.
    """

    resent: Resent | None = None
    taken: int = 0
    at_the_end: bool = False
    excerpt: str = ""
    in_the_opening: bool = False


def compare(
    request: ParsedRequest, earlier: Snapshot | None, sent: Prompt, has_tail: bool = False
) -> tuple[Newest, Turnover]:
    """`sent` is the prompt as it goes to the provider. `has_tail`: ancestry is blind to a tail."""
    prompt, line = request.prompt, request.ancestry
    start = line.roles.rfind(b"a") + 1 or OPENING
    reply = 0 if start == OPENING else start << 32 | line.turns[start - 1]
    turns = span(prompt, line.roles, start)
    newest = Newest(start, reply, *_sizes(prompt, turns), prompt.history.readable_bytes())
    earlier = earlier if start != OPENING else None
    before = earlier.newest if earlier else Newest()
    has_tail &= before.start < len(prompt.history)  # after a rewind, `earlier` may be the longer
    edit = before.start if has_tail else _first_edit(request, earlier) if earlier else None

    def is_edited(first: int) -> bool:
        return (
            edit is not None
            and first <= edit
            and b"a" not in line.roles[max(first, 0) : max(edit, 0)]
        )

    shrank = taken = 0
    if is_edited(before.start):
        size, own = _sizes(prompt, span(prompt, line.roles, before.start))
        shrank = max(0, before.size - size)
        taken = shrank if shrank < WORTH_TELLING else max(0, before.own - own)
    # Results are read only of a client that is seen to take text out of them.
    with_results = shrank - taken >= WORTH_TELLING
    copy, resent = before.copy, None
    if with_results or newest.own >= WORTH_TELLING:
        found = passages(_texts(prompt, turns, with_results))
        copy, resent = _against(request, sent, found, newest, before.copy)
    elif copy and copy.in_a_row and newest.own == newest.size:  # a prompt that came without it
        copy = replace(copy, in_a_row=0)
    at_the_end = bool(taken)
    if resent and resent.taken_off and before.copy and is_edited(before.copy.start):
        taken, at_the_end = shrank or resent.size, before.copy.start == before.start
    excerpt = "" if edit is None else _excerpt(prompt, edit, before.copy)
    return replace(newest, copy=copy), Turnover(resent, taken, at_the_end, excerpt, edit == OPENING)


def first_of(request: ParsedRequest, earlier: list[Snapshot]) -> Snapshot | None:
    """For a second request: the first, if that had the same task and the block that now ends it."""
    prompt = request.prompt
    size = sum(len(turn.json) for turn in prompt.opening) + prompt.history.size()
    copies = [(one, one.newest.copy) for one in earlier if one.newest.copy and not one.turns]
    if not copies or request.ancestry.replies(0) != 1 or size > _MAX_SEARCHED:
        return None
    task = set(digests(passages(_texts(prompt, prompt.opening, False))))
    first = next((one for one, copy in copies if task.issubset(copy.pieces)), None)
    resent = first and compare(request, first, prompt)[1].resent
    return first if resent and resent.taken_off else None


def _sizes(prompt: Prompt, turns: list[Turn]) -> tuple[int, int]:
    blocks = [block for turn in turns for block in turn.blocks]
    return readable_bytes(blocks), readable_bytes(own_blocks(prompt, turns))


def _first_edit(request: ParsedRequest, earlier: Snapshot) -> int | None:
    line = request.ancestry
    if line.root != earlier.root:
        return OPENING
    told, head = earlier.pins.told, request.head
    if not earlier.turns and told.opening != head.opening and told.system == head.system:
        return OPENING
    return line.edited_since(earlier.turns)


def _texts(prompt: Prompt, turns: list[Turn], with_results: bool) -> Iterator[str]:
    if with_results:
        return (text for turn in turns for block in turn.blocks for text in texts_in(block))
    return map(text_of, own_blocks(prompt, turns))


def _against(
    request: ParsedRequest, sent: Prompt, found: list[Passage], newest: Newest, last: Copy | None
) -> tuple[Copy, Resent | None]:
    prompt = request.prompt
    sections = array("I", [passage.digest for passage in found])
    copy = Copy(newest.start, newest.reply, digests(found), sections)
    if last is None:
        return copy, None
    if last.reply == newest.reply:  # a retry, or a question on the side
        return replace(copy, in_a_row=last.in_a_row), None
    again = _in_runs(found, set(last.pieces))
    if _size(found, again) < WORTH_TELLING:
        return copy, None

    def held_by(holder: Prompt, start: int) -> set[int]:
        turns = span(holder, holder.history.roles, start)
        return set(digests(passages(_texts(holder, turns, True))))

    copy = replace(copy, in_a_row=last.in_a_row + 1)
    moved = again - held_by(prompt, last.start)
    taken_off = _size(found, moved) >= WORTH_TELLING
    if not taken_off and copy.in_a_row < _COPIES_IF_LEFT:
        return copy, None
    again = moved if taken_off else again
    block = _block(found, again)
    pieces = [piece for passage in block for piece in passage.pieces]
    is_untouched = sent.history is prompt.history
    return copy, Resent(
        len(prompt.opening) + _holder(prompt, newest.start, again) + 1,
        "\n".join([piece.text for piece in pieces if piece.digest in again][:8])[: 2 * QUOTED],
        tuple(
            Section(
                passage.title or passage.pieces[0].text[: QUOTED // 2],
                sum(piece.size for piece in passage.pieces),
                _size([passage], again),
                passage.digest in last.sections,
            )
            for passage in block
        ),
        taken_off,
        _size(found, again if is_untouched else again & held_by(sent, newest.start)),
    )


def _holder(prompt: Prompt, start: int, again: set[int]) -> int:
    """The turn that has the most of those pieces. It need not be read if there is only one."""
    numbers = range(start, len(prompt.history))

    def held(number: int) -> int:
        return _size(passages(_texts(prompt, [prompt.history[number]], True)), again)

    return start if len(numbers) == 1 else max(numbers, key=held)


def _in_runs(found: list[Passage], known: set[int]) -> set[int]:
    pieces: list[Piece] = [piece for passage in found for piece in passage.pieces]
    runs = (list(run) for is_known, run in groupby(pieces, lambda p: p.digest in known) if is_known)
    return {p.digest for run in runs if sum(p.size for p in run) >= _LEAST_RUN for p in run}


def _size(found: list[Passage], among: set[int]) -> int:
    return sum(piece.size for passage in found for piece in passage.pieces if piece.digest in among)


def _block(found: list[Passage], again: set[int]) -> list[Passage]:
    """Without the user's own words, which are under no heading and are not repeated."""
    holders = {passage.block for passage in found if _size([passage], again)}
    return [p for p in found if p.block in holders and (p.title or _size([p], again))]


def _excerpt(prompt: Prompt, edit: int, copy: Copy | None) -> str:
    """From the first line that is known to be new, or else from the start."""
    turns = prompt.opening if edit == OPENING else [prompt.history[edit]]
    found = passages(_texts(prompt, turns, True))
    pieces = [piece for passage in found for piece in passage.pieces]
    known = set(copy.pieces) if copy else set()
    first = next((n for n, piece in enumerate(pieces) if piece.digest not in known), 0)
    return "\n".join(piece.text for piece in pieces[first : first + 4])[:QUOTED]
