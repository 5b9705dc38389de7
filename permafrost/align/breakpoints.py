"""Puts cache markers into a request that has none. `MarkerHistory` says where they will pay.

All of them have the short lifetime, so their order is never at fault. A client's own marker is
moved only off a tail, where nothing that it wrote would ever be read.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice

from permafrost.align.cache_control import markers_in
from permafrost.align.head import billing_blocks
from permafrost.align.state import Context, Draft, Moving, OwnMarks
from permafrost.dialects import rawjson
from permafrost.dialects.parts import (
    MARKER,
    MARKER_HINT,
    Block,
    Tool,
    Tools,
    Turn,
    is_text,
    readable_bytes,
    text_of,
)
from permafrost.dialects.prompt import Prompt

MAX_MARKERS = 4
LOOKBACK = 20  # a marker finds an earlier entry within this many blocks, its own included

_SEARCHED = 200  # blocks, for one that can carry a marker
_EPHEMERAL = {MARKER: rawjson.raw({"type": "ephemeral"})}
_CAN_CARRY_ONE = ("image", "document", "search_result", "tool_use", "tool_result")

Place = tuple[int, Turn, int]  # a turn's number, below zero in the opening; the turn; a block in it


def mark(draft: Draft, context: Context) -> Draft:
    prompt, wanted = draft.prompt, context.marking
    if markers_in(prompt):
        return _ahead_of_the_tail(draft, context, wanted.tail) if wanted.tail else draft
    places = _in_turns(prompt, context) if wanted.last_turn else []
    ends = [len(billing_blocks(prompt)) + count - 1 for count in reversed(wanted.system)]
    ends = [end for end in ends if _can_carry(prompt.system[end])][: MAX_MARKERS - len(places)]

    system = [block | _EPHEMERAL if n in ends else block for n, block in enumerate(prompt.system)]
    tools = list(prompt.tools)
    last = next((n for n in reversed(range(len(tools))) if not tools[n].deferred), None)
    if wanted.tools and last is not None and len(places) + len(ends) < MAX_MARKERS:
        tools[last] = Tool.of(tools[last].fields | _EPHEMERAL)
    draft = draft.edited(system=system, tools=Tools(tools))
    return _at(draft, [(place, _EPHEMERAL) for place in places])


def _ahead_of_the_tail(draft: Draft, context: Context, tail: Moving) -> Draft:
    """For a client that has markers. One that is moved keeps its lifetime."""
    prompt = draft.prompt
    ahead = _last_but(prompt, tail.blocks)
    if tail.behind or not ahead:
        return draft
    within = list(islice(_backwards(prompt), tail.blocks))
    marked = [place for place in within if MARKER in _block(place)]
    holders = [*map(_block, reversed(marked)), *[prompt.fields] * (MARKER in prompt.fields)]
    has_room = markers_in(prompt) < MAX_MARKERS and not prompt.history.having(MARKER_HINT)
    if MARKER in _block(ahead[0]) or not (holders or has_room):
        return draft
    marker = {MARKER: holders[0][MARKER]} if holders else _EPHEMERAL
    # Its own marker in the history already keeps that cached, wherever the tail may be.
    others = markers_in(prompt) - len(holders)
    in_history = len([*_marked_in_history(prompt)]) > len(marked)
    if others + 2 <= MAX_MARKERS and not in_history:
        ahead += _at_the_reply(prompt, context, tail)
    draft = draft.edited(fields=rawjson.without(prompt.fields, MARKER))
    return _at(draft, [*((p, marker) for p in ahead), *((place, {}) for place in marked)])


def _marked_in_history(prompt: Prompt) -> Iterator[Block]:
    turns = (turn for n in prompt.history.having(MARKER_HINT) for turn in prompt.history.at(n))
    return (block for turn in turns for block in turn.blocks if MARKER in block)


def _at_the_reply(prompt: Prompt, context: Context, tail: Moving) -> list[Place]:
    """In case the tail is not the last of the newest blocks."""
    newest = len(context.places) - context.places.before(prompt.history.roles.rfind(b"a") + 1)
    return _last_but(prompt, max(newest, tail.blocks))


def own_marks(prompt: Prompt, tail: Moving) -> OwnMarks | None:
    """What the client's markers would have done, going direct."""
    if not markers_in(prompt):
        return None
    on_tail = sum(MARKER in _block(place) for place in islice(_backwards(prompt), tail.blocks))
    writes_all = bool(on_tail) or MARKER in prompt.fields
    if len([*_marked_in_history(prompt)]) > on_tail:
        return OwnMarks(None, writes_all)
    parts = (
        (prompt.tools.markers, sum(len(tool.json) for tool in prompt.tools)),
        (any(MARKER in block for block in prompt.system), readable_bytes(prompt.system)),
        *((MARKER_HINT in turn.json, readable_bytes(turn.blocks)) for turn in prompt.opening),
    )
    ends = zip(parts, accumulate(size for _, size in parts), strict=True)
    return OwnMarks(max((end for (marked, _), end in ends if marked), default=0), writes_all)


def _at(draft: Draft, markers: list[tuple[Place, Block]]) -> Draft:
    """With each of these markers in its place. An empty one takes away the marker that is there."""

    def marked(number: int, turn: Turn) -> list[Turn]:
        blocks = list(turn.blocks)
        for (at, holder, block), marker in markers:
            if at == number and holder == turn:
                blocks[block] = rawjson.without(blocks[block], MARKER) | marker
        return [turn.with_blocks(blocks)]

    opening, history = list(draft.prompt.opening), draft.prompt.history
    for number in {place[0] for place, _ in markers}:
        if number < 0:
            (opening[number],) = marked(number, opening[number])
        else:
            history = history.edited([number], partial(marked, number))
    return draft.edited(opening=opening, history=history)


def _in_turns(prompt: Prompt, context: Context) -> list[Place]:
    """The end of the prompt and, if that is too far on to find it, the end of the one before."""
    if (tail := context.marking.tail) and tail.behind:
        return [p for blocks in (0, tail.blocks, tail.behind) for p in _last_but(prompt, blocks)]
    if tail:
        return _last_but(prompt, tail.blocks) + _at_the_reply(prompt, context, tail)
    new = len(context.places) - context.parent.position if context.parent else 0
    return _last_but(prompt, 0) + (_last_but(prompt, new) if new >= LOOKBACK else [])


def _last_but(prompt: Prompt, blocks: int) -> list[Place]:
    near = islice(_backwards(prompt), blocks, blocks + _SEARCHED)
    return list(islice((place for place in near if _can_carry(_block(place))), 1))


def _block(place: Place) -> Block:
    return place[1].blocks[place[2]]


def _backwards(prompt: Prompt) -> Iterator[Place]:
    for number in reversed(range(-len(prompt.opening), len(prompt.history))):
        for turn in (
            reversed(prompt.history.at(number)) if number >= 0 else [prompt.opening[number]]
        ):
            yield from ((number, turn, block) for block in reversed(range(len(turn.blocks))))


def _can_carry(block: Block) -> bool:
    if is_text(block):
        return bool(text_of(block).strip())
    return rawjson.string_at(block, "type") in _CAN_CARRY_ONE
