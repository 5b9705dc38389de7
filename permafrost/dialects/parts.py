"""The parts of a prompt: blocks, turns and tools, each still in its bytes.

Every dialect is read into the shapes of Messages, with two more roles: `developer`, and `tool` for
a turn that holds only results.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from permafrost.dialects import rawjson
from permafrost.dialects.memo import memoised, parsed_size, shared
from permafrost.dialects.rawjson import Object

Block = Object

MARKER = "cache_control"
# A turn that lacks these bytes has no marker, and loads no tool.
MARKER_HINT, REFERENCE_HINT = MARKER.encode(), b'"tool_reference"'

_READ_BY_THE_MODEL = frozenset(
    {"text", "thinking", "input", "content", "arguments", "output"}
    | {"functionCall", "functionResponse"}
)
_TEXT = Raw(b'"text"')
_TOOL_RESULT = Raw(b'"tool_result"')
# How clients begin a turn that has only its role and its blocks.
_USUAL_STARTS = b'{"role":"user","content":[', b'{"role":"assistant","content":['
_USUAL_FIELDS = {
    role: {"role": rawjson.raw(role), "content": rawjson.NULL} for role in ("user", "assistant")
}
_SCHEMAS = ("input_schema", "parameters", "parametersJsonSchema", "parameters_json_schema")


def text_block(text: str) -> Block:
    return {"type": _TEXT, "text": rawjson.raw(text)}


def is_text(block: Block) -> bool:
    return "text" in block and block.get("type") == _TEXT and rawjson.is_string(block["text"])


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
    plain = dict(block)
    plain.pop(MARKER, None)
    results = results_of(block) if "content" in block else ()
    if results and any(MARKER in result for result in results):
        plain["content"] = rawjson.array_of(map(unmarked, results))
    return plain


def readable_bytes(blocks: Iterable[Block]) -> int:
    """About how much of them the model reads."""
    return sum([len(v) for block in blocks for k, v in block.items() if k in _READ_BY_THE_MODEL])


class _Usual(Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["user", "assistant"]
    content: list[Block]


_split_usual = Decoder(_Usual).decode


class Turn(Struct, frozen=True, gc=False):
    """If it is `foreign`, `json` is as another dialect spells it. An edited turn never is.

    In `fields`, the content only keeps its place, and is null.
    """

    role: str
    blocks: list[Block]
    fields: Object
    json: bytes
    foreign: bool = False

    @classmethod
    def parse(cls, value: bytes | Raw) -> "Turn":
        json = rawjson.copy(value)
        if json.startswith(_USUAL_STARTS):
            try:  # this saves a pass over the turn
                usual = _split_usual(json)
            except DecodeError:
                pass  # it has more fields
            else:
                return cls(usual.role, usual.content, _USUAL_FIELDS[usual.role], json)
        fields = rawjson.split_object(json)
        blocks = []
        if "content" in fields:
            blocks, fields["content"] = blocks_of(fields["content"]), rawjson.NULL
        return cls(rawjson.string_at(fields, "role"), blocks, fields, json)

    @classmethod
    def new(cls, role: str, blocks: list[Block]) -> "Turn":
        return cls.parse(rawjson.encode({"role": role, "content": blocks}))

    @classmethod
    def of_dialect(cls, role: str, blocks: list[Block], extras: Object, json: Raw) -> "Turn":
        fields = {"role": rawjson.raw(role), "content": rawjson.NULL, **extras}
        return cls(role, blocks, fields, bytes(json), foreign=True)

    @property
    def extras(self) -> Object:
        """Fields beside the role and the content, such as a change of effort."""
        return {k: v for k, v in self.fields.items() if k not in ("role", "content")}

    def with_blocks(self, blocks: list[Block]) -> "Turn":
        if blocks == self.blocks:
            return self
        json = rawjson.join_object({**self.fields, "content": rawjson.array_of(blocks)})
        return Turn(self.role, blocks, {**self.fields, "content": rawjson.NULL}, json)


class Tool(Struct, frozen=True, dict=True):
    name: str
    fields: Object
    json: bytes

    @classmethod
    def parse(cls, json: bytes) -> "Tool":
        fields = rawjson.split_object(json)
        name = rawjson.string_at(_definition(fields), "name") or rawjson.string_at(fields, "type")
        return cls(name, fields, json)

    @classmethod
    def of(cls, fields: Object) -> "Tool":
        return cls.parse(rawjson.encode(fields))

    @cached_property
    def deferred(self) -> bool:
        return self.fields.get("defer_loading") == rawjson.TRUE

    @cached_property
    def description(self) -> str:
        return rawjson.string_at(_definition(self.fields), "description")

    @property
    def parameters(self) -> Raw:
        definition = _definition(self.fields)
        return next((definition[name] for name in _SCHEMAS if name in definition), Raw(b"{}"))

    @cached_property
    def runs_at_the_provider(self) -> bool:
        return rawjson.string_at(self.fields, "type") not in ("", "custom", "function", "namespace")

    def undescribed(self) -> "Tool":
        return self._defined(rawjson.without(_definition(self.fields), "description"))

    def described(self, text: str) -> "Tool":
        return self._defined({**_definition(self.fields), "description": rawjson.raw(text)})

    def _defined(self, definition: Object) -> "Tool":
        nested = "function" in self.fields
        return self.of(
            {**self.fields, "function": rawjson.raw(definition)} if nested else definition
        )

    @property
    def canonical(self) -> str:
        return rawjson.canonical(self.json)


def _definition(tool: Object) -> Object:
    """Chat keeps a tool's name and schema one level down."""
    return rawjson.object_at(tool, "function") or tool


class Tools(tuple[Tool, ...]):
    """The same list comes with every turn, so what is worked out of it is kept."""

    @cached_property
    def json(self) -> bytes:
        return shared(b"[%b]" % b",".join([tool.json for tool in self]))

    @cached_property
    def spellings(self) -> frozenset[bytes]:
        return frozenset([tool.json for tool in self])

    @cached_property
    def markers(self) -> int:
        return sum([MARKER in tool.fields for tool in self])

    @cached_property
    def at_the_provider(self) -> int:
        return sum([tool.runs_at_the_provider for tool in self])

    def unmarked(self) -> "Tools":
        return self._unmarked if self.markers else self

    @cached_property
    def _unmarked(self) -> "Tools":
        return Tools([Tool.of(unmarked(t.fields)) if MARKER in t.fields else t for t in self])

    def rearranges(self, other: "Tools") -> bool:
        """Whether they are the same tools, each once, in any order."""
        return len(self) == len(other) == len(self.spellings) and self.spellings == other.spellings


def parse_turns(array: bytes | Raw) -> list[Turn]:
    return [*map(Turn.parse, rawjson.split_array(array))]


def parse_tools(array: bytes | Raw) -> Tools:
    return _tools_in(bytes(array))


@memoised(lambda array: len(array) + parsed_size(array))
def _tools_in(array: bytes) -> Tools:
    return Tools([Tool.parse(bytes(item)) for item in rawjson.split_array(array)])


def referenced_tool(block: Block) -> str:
    """The name of the tool that this block loads, or an empty string."""
    match rawjson.string_at(block, "type"):
        case "tool_reference":
            return rawjson.string_at(block, "tool_name")
        case "tool_addition":
            return rawjson.string_at(rawjson.object_at(block, "tool"), "name")
    return ""


def changes_tools(block: Block) -> bool:
    return rawjson.string_at(block, "type") in ("tool_addition", "tool_removal")
