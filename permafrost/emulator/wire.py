"""What the wire formats of a reply have in common."""

import json
from dataclasses import dataclass

from permafrost.emulator.base import Answer, Json

_DELTA_CHARS = 24


@dataclass(frozen=True)
class Reply:
    answer: Answer
    id: str
    extends_chat: bool

    @property
    def calls(self) -> list[Json]:
        return [block for block in self.answer.content if block["type"] == "tool_use"]


def cut(text: str) -> list[str]:
    return [text[at : at + _DELTA_CHARS] for at in range(0, len(text), _DELTA_CHARS)]


def encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def event(data: Json) -> bytes:
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return name + b"data: " + encoded(data) + b"\n\n"
