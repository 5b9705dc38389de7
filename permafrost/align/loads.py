"""Keeps the results that loaded tools as they were, when the client rewrites them.

Once a tool has gone, Claude Code takes the references to it out of its history, so all that follows
would miss. The tool is still declared, so they can be put back. A note says that it has gone.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from permafrost.align.state import Load, Places
from permafrost.dialects import rawjson
from permafrost.dialects.history import History
from permafrost.dialects.parts import (
    REFERENCE_HINT,
    Block,
    Turn,
    referenced_tool,
    results_of,
    text_block,
    text_of,
)
from permafrost.dialects.scanning import contains

# Stored conversations are filed under hashes that skip exactly these words.
REMOVED = "[Tool references removed - tools no longer available]"
_LOADED = re.compile(r"Tool loaded\.\n{0,2}")  # follows for as long as a reference is left
_REMOVED_HINT = REMOVED.encode()
BLIND_HINT = b"reference"  # is in both of those hints


def blind(turn: Turn) -> list[Block | None] | None:
    """Its blocks, the same before and after the client's rewriting. None if it never loaded any."""
    if not (contains(turn.json, REFERENCE_HINT) or contains(turn.json, _REMOVED_HINT)):
        return None
    emptied = [bool(_names(block)) or _is_removed(block) for block in turn.blocks]
    if not any(emptied):
        return None
    return [
        rawjson.without(block, "content") if empty else None if _loaded(block) else block
        for block, empty in zip(turn.blocks, emptied, strict=True)
    ]


def found_in(history: History, places: Places) -> tuple[Load, ...]:
    return tuple(
        load for number in history.having(REFERENCE_HINT) for load in _in(history, places, number)
    )


def _in(history: History, places: Places, number: int) -> Iterator[Load]:
    blocks = [block for turn in history.at(number) for block in turn.blocks]
    if any(map(_names, blocks)):
        for position in range(places.before(number) + 1, places.before(number + 1) + 1):
            block = blocks[places.at(position)[1]]
            if _names(block) or _loaded(block):
                yield Load(position, _names(block), _loaded(block))


class Restoring:
    """`lost` names the tools whose references were put back. `emptied` are those with none left."""

    def __init__(self, history: History, places: Places) -> None:
        self.history, self.places = history, places
        self.lost: set[str] = set()
        self.emptied: set[str] = set()

    def put_back(self, load: Load) -> None:
        """Call in the order of the history."""
        there = load.position <= len(self.places)
        block = self._block(load.position) if there else {}
        if load.text and not _loaded(block) and 1 < load.position <= len(self.places) + 1:
            number, place = self.places.at(load.position - 1)
            self._splice(number, slice(place + 1, place + 1), text_block(load.text))
            self.places = self.places.with_one_after(load.position - 1)
        elif (left := set(_names(block))) < set(load.tools) and (left or _is_removed(block)):
            number, place = self.places.at(load.position)
            content = rawjson.raw([{"type": "tool_reference", "tool_name": n} for n in load.tools])
            self._splice(number, slice(place, place + 1), {**block, "content": content})
            self.lost |= set(load.tools) - left
            self.emptied |= set() if left else set(load.tools)

    def _block(self, position: int) -> Block:
        number, place = self.places.at(position)
        return self.history.at(number)[0].blocks[place]

    def _splice(self, number: int, where: slice, block: Block) -> None:
        (turn,) = self.history.at(number)
        blocks = list(turn.blocks)
        blocks[where] = [block]
        edits = {**self.history.edits, number: [turn.with_blocks(blocks)]}
        self.history = replace(self.history, edits=edits)


def _names(block: Block) -> tuple[str, ...]:
    """Empty unless it is a result that holds nothing but references."""
    names = tuple(map(referenced_tool, results_of(block)))
    return names if all(names) else ()


def _is_removed(block: Block) -> bool:
    return [*map(text_of, results_of(block))] == [REMOVED]


def _loaded(block: Block) -> str:
    return text if _LOADED.fullmatch(text := text_of(block)) else ""
