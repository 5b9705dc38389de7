"""A request body as alignment sees it: system blocks, tools and turns, each still in its bytes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec import Raw

from permafrost.dialects import rawjson
from permafrost.dialects.rawjson import Object

Block = Object

MARKER = "cache_control"
_TEXT = Raw(b'"text"')
_TOOL_RESULT = Raw(b'"tool_result"')
_TRUE = Raw(b"true")


def text_block(text: str) -> Block:
    return {"type": _TEXT, "text": rawjson.raw(text)}


def is_text(block: Block) -> bool:
    return block.get("type") == _TEXT and "text" in block and rawjson.is_string(block["text"])


def text_of(block: Block) -> str:
    """The block's text, or an empty string for any other kind of block."""
    return rawjson.read_string(block["text"]) if is_text(block) else ""


def with_text(block: Block, text: str) -> Block:
    return {**block, "text": rawjson.raw(text)}


def blocks_of(content: Raw) -> list[Block]:
    """Content as a list of blocks, whether it is spelt as one or as a string."""
    if rawjson.is_string(content):
        return [{"type": _TEXT, "text": content}]
    return rawjson.split_objects(content)


def results_of(block: Block) -> list[Block]:
    """The blocks inside a tool result whose content is a list."""
    content = block.get("content")
    if block.get("type") == _TOOL_RESULT and content is not None and rawjson.is_array(content):
        return rawjson.split_objects(content)
    return []


def unmarked(block: Block) -> Block:
    """The block without cache markers where the protocol puts them. Deeper ones are data."""
    plain = {name: value for name, value in block.items() if name != MARKER}
    results = results_of(block)
    if any(MARKER in result for result in results):
        plain["content"] = rawjson.raw([unmarked(result) for result in results])
    return plain


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    blocks: list[Block]
    fields: Object
    json: bytes

    @classmethod
    def parse(cls, json: bytes) -> "Turn":
        fields = rawjson.split_object(json)
        content = fields.get("content")
        blocks = [] if content is None else blocks_of(content)
        return cls(rawjson.string_at(fields, "role"), blocks, fields, json)

    @classmethod
    def new(cls, role: str, blocks: list[Block]) -> "Turn":
        return cls.parse(rawjson.encode({"role": role, "content": blocks}))

    @property
    def extras(self) -> Object:
        """Fields beside the role and the content, such as a change of effort."""
        return {k: v for k, v in self.fields.items() if k not in ("role", "content")}

    def with_blocks(self, blocks: list[Block]) -> "Turn":
        if blocks == self.blocks:
            return self
        return self.parse(rawjson.encode({**self.fields, "content": blocks}))


@dataclass(frozen=True)
class Tool:
    name: str
    fields: Object
    json: bytes

    @classmethod
    def parse(cls, json: bytes) -> "Tool":
        fields = rawjson.split_object(json)
        return cls(rawjson.string_at(fields, "name"), fields, json)

    @classmethod
    def of(cls, fields: Object) -> "Tool":
        return cls.parse(rawjson.encode(fields))

    @property
    def deferred(self) -> bool:
        return self.fields.get("defer_loading") == _TRUE

    @property
    def description(self) -> str:
        return rawjson.string_at(self.fields, "description")

    @cached_property
    def canonical(self) -> str:
        return rawjson.canonical(self.json)

    def unmarked(self) -> "Tool":
        return self.of(unmarked(self.fields)) if MARKER in self.fields else self


def join(parts: Iterable[Turn | Tool]) -> bytes:
    return b"[" + b",".join(part.json for part in parts) + b"]"


def parse_turns(array: bytes | Raw) -> list[Turn]:
    return [Turn.parse(bytes(item)) for item in rawjson.split_array(array)]


def parse_tools(array: bytes | Raw) -> list[Tool]:
    return [Tool.parse(bytes(item)) for item in rawjson.split_array(array)]


@dataclass(frozen=True)
class Prompt:
    """`opening` is every turn before the first assistant turn, and `history` is the rest."""

    fields: Object
    system: list[Block]
    tools: list[Tool]
    opening: list[Turn]
    history: list[Turn]

    @property
    def turns(self) -> list[Turn]:
        return self.opening + self.history

    def references(self) -> frozenset[str]:
        """Names of the tools that some turn loads by reference."""
        return frozenset(self._references()) - {""}

    def _references(self) -> Iterator[str]:
        for turn in self.turns:
            if b'"tool_reference"' in turn.json:
                for block in turn.blocks:
                    yield from map(referenced_tool, [block, *results_of(block)])


def referenced_tool(block: Block) -> str:
    """The name of the tool that this block loads, or an empty string."""
    match rawjson.string_at(block, "type"):
        case "tool_reference":
            return rawjson.string_at(block, "tool_name")
        case "tool_addition":
            return rawjson.string_at(rawjson.object_at(block, "tool"), "name")
    return ""
