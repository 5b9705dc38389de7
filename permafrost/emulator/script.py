"""The replies that an author writes for the model, so that their agent goes through its paces."""

import json
from typing import Any

import msgspec

from permafrost.emulator.base import Content, Json, acknowledge, has_tools, replies_in


class _Block(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _Text(_Block, tag="text"):
    text: str


class _Thinking(_Block, tag="thinking"):
    thinking: str
    signature: str = "emulated"


class _ToolUse(_Block, tag="tool_use"):
    name: str
    input: dict[str, Any] | str = {}
    id: str = ""


def read_replies(data: bytes) -> list[Content]:
    """Raises ValueError. A string is short for a reply that has only text."""
    replies = msgspec.convert(json.loads(data), list[str | list[_Text | _Thinking | _ToolUse]])
    found = []
    for turn, reply in enumerate(replies):
        blocks = [_Text(reply)] if isinstance(reply, str) else reply
        for number, block in enumerate(blocks):
            if isinstance(block, _ToolUse):
                block.id = block.id or f"call_{turn}_{number}"
        found.append(msgspec.to_builtins(blocks))
    return found


def scripted(replies: list[Content], request: Json) -> Content:
    """It goes by the request alone, so conversations that run at once cannot disturb each other."""
    turn = replies_in(request)
    reply = replies[turn] if turn < len(replies) else acknowledge(request)
    calls = any(block["type"] == "tool_use" for block in reply)
    return acknowledge(request) if calls and not has_tools(request) else reply
