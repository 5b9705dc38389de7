"""The text with which a block ends: its own, or that of the tool's result which it holds.

A text is cut and joined as the JSON that came, since ancestry goes by the client's spelling.
"""

import re
from typing import Literal

from msgspec import Raw

from permafrost.dialects import rawjson
from permafrost.dialects.parts import Block, Turn
from permafrost.dialects.responses import RESPONSES

Side = Literal["before", "after"]

_HOLDERS = {
    "tool_result": "content",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
}
_CHARACTER = r"(?:[^\\]|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.)"


def text_in(block: Block) -> Raw | None:
    if "text" in block:
        return block["text"] if rawjson.is_string(block["text"]) else None
    held = block.get(_HOLDERS.get(rawjson.string_at(block, "type"), ""), rawjson.NULL)
    if rawjson.is_array(held):
        return next(map(text_in, rawjson.split_objects(held)[-1:]), None)
    return held if rawjson.is_string(held) else None


def with_text_in(block: Block, text: Raw) -> Block:
    """For a block that has one."""
    if "text" in block:
        return {**block, "text": text}
    name = _HOLDERS[rawjson.string_at(block, "type")]
    if rawjson.is_string(block[name]):
        return {**block, name: text}
    *earlier, last = rawjson.split_objects(block[name])
    return {**block, name: rawjson.array_of([*earlier, with_text_in(last, text)])}


def joined(block: Block, more: str, side: Side) -> Block:
    if (own := text_in(block)) is None:
        raise ValueError("the block has no text")
    first, second = bytes(own), rawjson.encode(more)
    first, second = (first, second) if side == "after" else (second, first)
    return with_text_in(block, Raw(first[:-1] + second[1:]))


def cut(block: Block, at: int, side: Side) -> Block:
    """Without what lies on that side of its text's first `at` characters."""
    json = bytes(text_in(block) or b'""').decode()
    if not (ahead := re.match(f'"{_CHARACTER}{{{at}}}+', json, re.DOTALL)):
        raise ValueError("the text is too short")
    left = f'{ahead[0]}"' if side == "after" else f'"{json[ahead.end() :]}'
    return with_text_in(block, Raw(left.encode()))


def with_blocks(turn: Turn, blocks: list[Block]) -> Turn:
    """In Responses a tool's turn is one item, which is no message and cannot be spelt as one."""
    if turn.role == "tool" and blocks != turn.blocks and "output" in blocks[0]:
        return RESPONSES.turn(rawjson.raw(rawjson.split_object(turn.json) | blocks[0]))
    return turn.with_blocks(blocks)
