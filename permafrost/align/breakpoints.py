"""Puts cache markers into a request that has none. `warmth/habits.py` says where they will pay.

All of them have the short lifetime, so their order is never at fault.
"""

from dataclasses import replace

from permafrost.align.cache_control import markers_in
from permafrost.align.head import billing_blocks
from permafrost.align.state import Context, Draft
from permafrost.dialects import rawjson
from permafrost.dialects.prompt import MARKER, Block, Prompt, Tool, is_text, text_of

MAX_MARKERS = 4
LOOKBACK = 20  # a marker finds an earlier entry within this many blocks, its own included

_EPHEMERAL = {MARKER: rawjson.raw({"type": "ephemeral"})}
_CAN_CARRY_ONE = ("image", "document", "search_result", "tool_use", "tool_result")

Place = tuple[int, int]  # a turn and a block in it


def mark(draft: Draft, context: Context) -> Draft:
    prompt, wanted = draft.prompt, context.marking
    if markers_in(prompt):
        return draft
    places = _in_turns(prompt, context) if wanted.last_turn else []
    ends = [len(billing_blocks(prompt)) + count - 1 for count in reversed(wanted.system)]
    ends = [end for end in ends if _can_carry(prompt.system[end])][: MAX_MARKERS - len(places)]

    system = [block | _EPHEMERAL if n in ends else block for n, block in enumerate(prompt.system)]
    tools, turns = list(prompt.tools), prompt.turns
    last = next((n for n in reversed(range(len(tools))) if not tools[n].deferred), None)
    if wanted.tools and last is not None and len(places) + len(ends) < MAX_MARKERS:
        tools[last] = Tool.of(tools[last].fields | _EPHEMERAL)
    for number, place in places:
        blocks = list(turns[number].blocks)
        blocks[place] = blocks[place] | _EPHEMERAL
        turns[number] = turns[number].with_blocks(blocks)
    opening, history = turns[: len(prompt.opening)], turns[len(prompt.opening) :]
    marked = replace(prompt, system=system, tools=tools, opening=opening, history=history)
    return replace(draft, prompt=marked)


def _in_turns(prompt: Prompt, context: Context) -> list[Place]:
    """The end of the prompt and, if that is too far on to find it, the end of the one before."""
    turns = prompt.turns
    places = [(n, place) for n, turn in enumerate(turns) for place in range(len(turn.blocks))]

    def last_before(end: int) -> list[Place]:
        usable = (p for p in reversed(places[:end]) if _can_carry(turns[p[0]].blocks[p[1]]))
        return [found] if (found := next(usable, None)) else []

    new = len(context.places) - context.parent.position if context.parent else 0
    return last_before(len(places)) + (last_before(len(places) - new) if new >= LOOKBACK else [])


def _can_carry(block: Block) -> bool:
    if is_text(block):
        return bool(text_of(block).strip())
    return rawjson.string_at(block, "type") in _CAN_CARRY_ONE
