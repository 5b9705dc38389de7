"""Takes a request's tail off, so that the rest is planned like any other conversation.

A tail becomes known when a request lacks text that its predecessor had, and has the like of it
after the newest reply. That predecessor is then recast as if its copy had been a note of ours.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import tail
from permafrost.align.head import JOINS, TASK_SLOT, Head
from permafrost.align.state import Attached, How, Pins, Sighted, TailPart
from permafrost.align.tail import Span, Text
from permafrost.dialects import rawjson, texts
from permafrost.dialects.history import History, Turns
from permafrost.dialects.parts import MARKER, Block, Turn, parse_turns, text_block, with_text
from permafrost.lineage import ancestry, loose
from permafrost.lineage.newest import OPENING, span
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot

WORTH_PINNING = 1024  # bytes that would be billed again. For less, the notes cost as much.
MAX_PARTS = 8
_LEAST_LINES = 3
_MARKERS = MARKER, "prompt_cache_breakpoint"


class Detached(Struct, frozen=True):
    """`request` is the client's without its tail. `parts` has None for each that it lacks.

    It `stays` if the client has left it where it was, ahead of the model's latest reply.
    """

    request: ParsedRequest
    family: Relatives
    parts: tuple[Sighted | None, ...]
    is_new: bool = False
    stays: bool = False

    @property
    def size(self) -> int:
        return sum(len(seen.part.text) for seen in self.parts if seen)


def detached(request: ParsedRequest, family: Relatives) -> Detached | None:
    """None if the conversation has no tail."""
    for earlier in family.unfinished:
        if adopted := _adopted(request, family, earlier):
            return adopted
    parent = family.parent
    if not (parent and request.prompt.history and parent.pins.has_tail):
        return None
    return _detached(request, family, parent.pins.added().tail)


def _detached(request: ParsedRequest, family: Relatives, parts: Sequence[TailPart]) -> Detached:
    prompt, line = request.prompt, request.ancestry
    for start in _starts(request, family.parent, parts):
        turns = span(prompt, line.roles, start)
        found = loose.texts_of(prompt, turns)
        spans = _spans(parts, found)
        ahead, behind = line.places.before(start), line.places.before(start + len(turns))
        known = sorted(filter(None, spans))
        if not known or behind - ahead != len(found) or not _can_go(turns, found, known):
            continue
        first = len(prompt.opening) + start + 1
        places = {
            one: (*place, found[one.number].role, first + found[one.number].turn)
            for one, place in zip(known, _places(found, known, ahead), strict=True)
        }
        sighted = tuple(
            one and Sighted(_part(found, one, start, was), *places[one])
            for was, one in zip(parts, spans, strict=True)
        )
        rest = _with_turns(request, start, len(turns), _without(turns, found, known))
        return Detached(rest, family, sighted, stays=start < line.last_reply)
    return Detached(request, family, (None,) * len(parts))


def _starts(
    request: ParsedRequest, parent: Snapshot | None, parts: Sequence[TailPart]
) -> Iterator[int]:
    """The turns at which to look: where the tail was, unless it has left, and then the newest."""
    roles, without = request.ancestry.roles, parent.turns if parent else request.ancestry.turns[:0]
    has_left = request.ancestry.turns[: len(without)] == without
    has_left &= roles.startswith(b"a", len(without))
    newest, was = roles.rfind(b"a") + 1, max(part.start for part in parts)
    if 0 < was < newest and not has_left and roles.startswith(b"a", was - 1):
        yield was
    if newest < len(roles):
        yield newest


def _spans(parts: Sequence[TailPart], found: Sequence[Text]) -> list[Span | None]:
    spans: list[Span | None] = []
    for part in reversed(parts):
        spans.insert(0, tail.find(part, found, {one.number for one in spans if one}))
    return spans


def _is_whole(found: Sequence[Text], one: Span) -> bool:
    return one.end - one.start == len(found[one.number].text)


def _part(found: Sequence[Text], one: Span, start: int, was: TailPart | None = None) -> TailPart:
    """A part that has once been joined to other text is expected to be so again."""
    holder = found[one.number]
    text, system = holder.text[one.start : one.end], tail.is_system(holder.role)
    if _is_whole(found, one):
        return TailPart(text, system, start, *((was.side, was.gap) if was else ()))
    if one.start:
        return TailPart(text.lstrip(), system, start, "after", text[: -len(text.lstrip())])
    return TailPart(text.rstrip(), system, start, "before", text[len(text.rstrip()) :])


def _places(found: Sequence[Text], spans: Sequence[Span], ahead: int) -> Iterator[tuple[int, How]]:
    """Where each span stands among the blocks that are left, of which `ahead` come before these."""
    gone = {one.number for one in spans if _is_whole(found, one)}
    for one in spans:
        holder = found[one.number]
        position = ahead + sum(n not in gone for n in range(one.number + 1))
        left = [n for n, text in enumerate(found) if text.turn == holder.turn and n not in gone]
        if one.number not in gone:
            yield position, "after" if one.start else "before"
        elif left and left[0] > one.number:
            yield position + 1, "first"
        else:
            yield position, "block" if holder.block else "turn"


def _can_go(turns: Sequence[Turn], found: Sequence[Text], spans: Sequence[Span]) -> bool:
    """Only if a note could stand for all that goes, and something is left."""
    whole = [found[one.number] for one in spans if _is_whole(found, one)]
    fields = {name for text in whole for name in turns[text.turn].blocks[text.block]}
    emptied = (t for n, t in enumerate(turns) if sum(w.turn == n for w in whole) == len(t.blocks))
    is_plain = fields <= {"type", "text", *_MARKERS} and not any(t.extras for t in emptied)
    return is_plain and len(whole) < len(found)


def _without(turns: Sequence[Turn], found: Sequence[Text], spans: Sequence[Span]) -> list[Turn]:
    """A cache marker of what goes passes to the block ahead of it."""
    cuts, left = {one.number: one for one in spans}, list[tuple[int, Block]]()
    for number, text in enumerate(found):
        block, one = turns[text.turn].blocks[text.block], cuts.get(number)
        if one is None:
            left.append((text.turn, block))
        elif not _is_whole(found, one):
            side: texts.Side = "after" if one.start else "before"
            left.append((text.turn, texts.cut(block, one.start or one.end, side)))
        elif left and MARKER in block:
            left[-1] = left[-1][0], left[-1][1] | {MARKER: block[MARKER]}
    by_turn = groupby(left, lambda pair: pair[0])
    return [texts.with_blocks(turns[n], [block for _, block in pairs]) for n, pairs in by_turn]


def _with_turns(request: ParsedRequest, start: int, count: int, turns: list[Turn]) -> ParsedRequest:
    """With these in place of `count` turns. What a bookmark covers is read only if need be."""
    history, trail = request.prompt.history, request.resumed
    if start < len(history.indexed.roles):
        history, trail = History(Turns(turn for _, turn in history.since(0))), None
    at = start - len(history.indexed.roles)
    recent = Turns([*history.recent[:at], *turns, *history.recent[at + count :]])
    prompt = replace(request.prompt, history=replace(history, recent=recent))
    line = ancestry.trace(prompt, request.head, request.client, trail)
    return replace(request, prompt=prompt, ancestry=line)


def _adopted(request: ParsedRequest, family: Relatives, earlier: Snapshot) -> Detached | None:
    prompt, line, held = request.prompt, request.ancestry, earlier.loose
    if not (held and held.held) or earlier.pins.loads:
        return None
    turns, start = span(prompt, line.roles, held.start), max(held.start, 0)
    end = 0 if held.start == OPENING else start + len(turns)
    expected = earlier.turns[:start] + line.turns[start:end] + earlier.turns[start + held.turns :]
    if expected != line.turns[: line.last_reply]:
        return None
    was = held.texts(earlier.pins.told)
    spans = loose.taken_off(was, loose.texts_of(prompt, turns))
    parts = [_part(was, one, OPENING) for one in spans]  # they are not where they were
    if not 0 < len(parts) <= MAX_PARTS or sum(p.text.count("\n") + 1 for p in parts) < _LEAST_LINES:
        return None
    found = _detached(request, family, parts)
    if not all(found.parts):  # then it was withdrawn
        return None
    pairs = zip(parts, filter(None, found.parts), strict=True)
    again = sum(tail.shared(seen.part.text, part.text) for part, seen in pairs)
    behind = sum(len(prompt.history[n].json) for n in range(end, line.last_reply))
    if not again or again + behind < WORTH_PINNING:
        return None
    pins = _recast(earlier.pins, was, spans, held.start, line.places.before(start), parts)
    parent = replace(earlier, pins=pins, root=line.root, turns=expected, loose=None)
    return replace(found, family=Relatives(parent, parent), is_new=True)


def _recast(
    pins: Pins,
    was: Sequence[Text],
    spans: Sequence[Span],
    start: int,
    ahead: int,
    parts: Sequence[TailPart],
) -> Pins:
    """The pins that would have sent the same prompt for a request that had no tail."""
    added = replace(pins.added(), tail=tuple(parts))
    if start == OPENING:
        told, sent = _told_without(pins.told, was, spans), _sent_with(pins, was, spans)
        return replace(pins, told=told, sent=sent, additions=added.encode())
    gone = [ahead + one.number + 1 for one in spans if _is_whole(was, one)]

    def earlier(position: int) -> int:
        return position - sum(place <= position for place in gone)

    copies = (
        Attached(*place, was[one.number].role, was[one.number].text[one.start : one.end])
        for one, place in zip(spans, _places(was, spans, ahead), strict=True)
    )
    added = replace(
        added,
        notes=tuple(replace(note, position=earlier(note.position)) for note in added.notes),
        cuts=tuple(replace(cut, position=earlier(cut.position)) for cut in added.cuts),
        attached=(*added.attached, *copies),
    )
    calls = tuple(replace(call, position=earlier(call.position)) for call in pins.reordered)
    return replace(pins, position=earlier(pins.position), additions=added.encode(), reordered=calls)


def _told_without(told: Head, was: Sequence[Text], spans: Sequence[Span]) -> Head:
    cuts, numbers = {one.number: one for one in spans}, iter(range(len(was)))

    def left(block: Block) -> list[Block]:
        one = cuts.get(next(numbers))
        if one is None or (block == TASK_SLOT and not _is_whole(was, one)):
            return [block]
        text = was[one.number].text
        rest = text[: one.start] + text[one.end :]
        return [with_text(block, rest)] if rest else []

    return _with_opening(told, left)


def _sent_with(pins: Pins, was: Sequence[Text], spans: Sequence[Span]) -> Head:
    """What was context of the opening is there already. The rest had only its slot."""
    blocks = [block for turn in parse_turns(pins.told.opening) for block in turn.blocks]
    cuts = {one.number: one for one in spans}
    slots = (cuts.get(number) for number, block in enumerate(blocks) if block == TASK_SLOT)

    def filled(block: Block) -> list[Block]:
        if block != TASK_SLOT or (one := next(slots)) is None:
            return [block]
        copy = text_block(was[one.number].text[one.start : one.end])
        if _is_whole(was, one):
            return [copy]
        return [block, copy | {JOINS: rawjson.raw("after" if one.start else "before")}]

    return _with_opening(pins.sent, filled)


def _with_opening(head: Head, edit: Callable[[Block], list[Block]]) -> Head:
    opening = []
    for turn in parse_turns(head.opening):
        blocks = [new for block in turn.blocks for new in edit(block)]
        if blocks or not turn.blocks:
            opening.append({"role": turn.role, "content": blocks, **turn.extras})
    return replace(head, opening=rawjson.encode(opening))
