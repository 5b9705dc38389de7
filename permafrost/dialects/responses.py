"""OpenAI's Responses format."""

import re
from collections.abc import Iterator

from msgspec import Raw
from msgspec.structs import replace

from permafrost.dialects import front, rawjson
from permafrost.dialects.chat import SYSTEM_ROLES
from permafrost.dialects.dialect import (
    OUT_OF_CAPACITY,
    Dialect,
    Json,
    Progress,
    count,
    first_in,
    from_total,
    name_in,
    named,
    objects,
)
from permafrost.dialects.hosted_tools import note_tools
from permafrost.dialects.parts import Block, Tools, Turn, blocks_of, is_text, parse_tools, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import FALSE, NULL, Object, Piece, Spelling
from permafrost.dialects.usage import Usage

_TEXT, _INPUT_TEXT = rawjson.raw("text"), rawjson.raw("input_text")
_TEXTS = (_INPUT_TEXT, rawjson.raw("output_text"))
_UNREAD = ("id", "status")  # clients keep these or drop them, and the model sees neither
_BARE = {"type", "role", *_UNREAD}
_CLOSING = ("response.completed", "response.incomplete", "response.failed")
_CALL = re.compile(
    r'"type"\s*:\s*"((?:web_search|file_search|code_interpreter|image_generation)_call)"'
)
_FIRST_TYPE = re.compile(r'"type"\s*:\s*"([\w.]+)"')


class Responses(Dialect):
    name = "responses"
    turns_field = "input"
    telling = re.compile(
        rb'"response\.(?:created|completed|incomplete|failed)"|"error"(?!\s*:\s*n)'
    )
    telling_words = b"response.c", b"response.incomplete", b"response.failed", b"error"
    delta = b'.delta"'
    hit_fields = (("input_tokens_details", "cached_tokens"),)
    window = 1024 * 1024  # the closing event repeats the tools and all of the output

    def split(self, fields: Object, tools_lead: bool = True) -> Prompt | None:
        """Without `tools_lead`, a leading item of tools is read as a turn, like any later one."""
        items, system, lead = _items(fields), list[Block](), None
        tools_item = items.pop(0) if tools_lead and items and _tools_in(items[0]) else None
        turns = [self.turn(item) for item in items]
        if rawjson.is_given(fields, "instructions"):
            system = blocks_of(fields["instructions"])
        elif turns and turns[0].role in SYSTEM_ROLES:
            system, lead = turns.pop(0).blocks, items[0]
        prompt = self._prompt(fields, system, turns, lead)
        if tools_item:
            more = _tools_in(tools_item)
            if {tool.name for tool in prompt.tools} & {tool.name for tool in more}:
                return None  # only its name tells where a tool is to be put back
            tools = Tools(prompt.tools + more) if prompt.tools else more
            prompt = replace(prompt, tools=tools, tools_item=tools_item)
        return None if any(turn.role == "tool" for turn in prompt.opening) else prompt

    def put_system(self, fields: Spelling, system: list[Block], asked: Prompt) -> Piece | None:
        if rawjson.is_given(asked.fields, "instructions"):
            fields["instructions"] = rawjson.raw("\n\n".join(map(text_of, system)))
            return None
        role = self.turn(asked.lead).role if asked.lead else "developer"
        return self.respell(Turn.new(role, system)) if system else None

    def put_tools(self, fields: Spelling, tools: Tools, asked: Prompt) -> Raw | None:
        if asked.tools_item is None:
            return super().put_tools(fields, tools, asked)
        names = {tool.name for tool in _tools_in(asked.tools_item)}
        if others := Tools([tool for tool in tools if tool.name not in names]):
            super().put_tools(fields, others, asked)
        own = Tools([tool for tool in tools if tool.name in names])
        return rawjson.raw({**rawjson.split_object(asked.tools_item), "tools": Raw(own.json)})

    def turn(self, item: Raw) -> Turn:
        fields = rawjson.without(rawjson.split_object(item), *_UNREAD)
        kind, role = rawjson.string_at(fields, "type"), rawjson.string_at(fields, "role")
        if role and kind in ("", "message") and rawjson.is_given(fields, "content"):
            blocks = [_block(part) for part in blocks_of(fields["content"])]
            extras = rawjson.without(fields, "type", "role", "content")
            return Turn.of_dialect(role, blocks, extras, item)
        if kind.endswith(("_output", "_response")):
            return Turn.of_dialect("tool", [fields], {}, item)
        if "call_id" in fields:
            fields |= {"type": rawjson.raw("tool_use"), "id": fields["call_id"]}
        elif _is_reference(fields):
            fields = rawjson.split_object(item)
        return Turn.of_dialect("assistant", [fields], {}, item)

    def respell(self, turn: Turn) -> Raw:
        parts = [
            {**block, "type": _INPUT_TEXT} if is_text(block) else block for block in turn.blocks
        ]
        return rawjson.raw({"type": "message", **turn.fields, "content": parts})

    def max_tokens(self, fields: Object) -> int | None:
        return rawjson.count_at(fields, "max_output_tokens")

    def effort(self, fields: Object) -> str:
        return rawjson.string_at(rawjson.object_at(fields, "reasoning"), "effort")

    def with_user(self, fields: Object, user_id: str) -> Object:
        return {**fields, "user": rawjson.raw(user_id)}

    def with_line(self, fields: Object, line: str) -> Object:
        return front.in_first_tool(front.begun(fields, "instructions", line), line)

    def is_stateful(self, fields: Object) -> bool:
        return any(rawjson.is_given(fields, n) for n in ("previous_response_id", "conversation"))

    def stores(self, fields: Object) -> bool:
        return fields.get("store") != FALSE

    def references(self, fields: Object) -> list[str]:
        ids = named(fields, "previous_response_id") + named(fields, "conversation")
        ids += named(fields, "prompt")
        ids += named(rawjson.object_at(fields, "background_options"), "continuation_id")
        ids += named(rawjson.object_at(fields, "prompt_cache_options"), "comparison_response_id")
        ids += _containers_of_tools(fields)
        for item in rawjson.objects_at(fields, "input"):
            ids += _containers_of_tools(item)
            ids += named(item, "id") if _is_reference(item) else []
            for holder in (item, rawjson.object_at(item, "environment")):
                ids += named(holder, "container_id")
        return ids

    def counts(self, found: Json, earlier: Usage) -> Usage:
        details = found.get("input_tokens_details")
        hit, write = count(details, "cached_tokens"), count(details, "cache_write_tokens")
        total, output = count(found, "input_tokens"), count(found, "output_tokens")
        long_write = count(details, "cache_write_tokens_details", "ttl_12h_tokens")
        return replace(from_total(earlier, total, hit, write, output), long_write=long_write)

    def read_event(self, event: Json, progress: Progress) -> None:
        match event:
            case {"type": "response.created", "response": dict(response)}:
                progress.note_id(response.get("id"))
                progress.note_service(name_in(response, "model"), name_in(response, "service_tier"))
            case {"type": kind, "response": dict(response)} if kind in _CLOSING:
                self.read_whole(response, progress)
                progress.failed |= kind == "response.failed"
                progress.complete = True
            case {"type": "error"} | {"error": dict()}:
                progress.failed = True

    def read_whole(self, reply: Json, progress: Progress) -> None:
        super().read_whole(reply, progress)
        progress.note_id(reply.get("id"))
        progress.note_files(reply.get("output"))
        for item in objects(reply.get("output")):
            progress.note_id(item.get("id"))
            for holder in objects([item, item.get("environment")]):
                progress.note_kept(holder.get("container_id"))
            kind = item.get("type")
            has_content = item.get("encrypted_content") or item.get("content")
            if kind == "reasoning" and not has_content:
                progress.note_kept(item.get("id"))  # it can come back only as a reference
        note_tools(reply, progress)
        progress.gave_up |= name_in(reply, "incomplete_details", "reason") == OUT_OF_CAPACITY

    def outline(self, text: str, usage: object) -> Json:
        return super().outline(text, usage) | {
            "output": [{"type": kind} for kind in _CALL.findall(text)],
            "tools": first_in(text, "tools", "["),
            "tool_usage": first_in(text, "tool_usage", "{"),
            "incomplete_details": first_in(text, "incomplete_details", "{"),
        }

    def read_ends(self, text: str, usage: object, progress: Progress) -> None:
        if (kind := _FIRST_TYPE.search(text)) and kind[1] in _CLOSING:
            self.read_event({"type": kind[1], "response": self.outline(text, usage)}, progress)

    def error_event(self, status: int, message: str) -> bytes:
        error = {"code": "server_error", "message": f"Permafrost: {message}", "param": None}
        event = rawjson.encode({"type": "error", **error, "error": error})
        return b"event: error\ndata: " + event + b"\n\n"


def _tools_in(item: Raw) -> Tools:
    fields = rawjson.split_object(item)
    holds_tools = rawjson.string_at(fields, "type") == "additional_tools"
    return parse_tools(fields["tools"]) if holds_tools and "tools" in fields else Tools()


def _containers_of_tools(holder: Object) -> Iterator[str]:
    """A request, an item of its input and a namespace can each declare tools."""
    tools = rawjson.objects_at(holder, "tools")
    nested = [inner for tool in tools for inner in rawjson.objects_at(tool, "tools")]
    for tool in tools + nested:
        yield from filter(None, [rawjson.string_at(tool, "container")])
        yield from named(rawjson.object_at(tool, "environment"), "container_id")


def _is_reference(item: Object) -> bool:
    """Whether the item's content is at the provider. A summary is not a reasoning item's."""
    kind = rawjson.string_at(item, "type")
    if kind in ("reasoning", "compaction"):
        return not (
            rawjson.string_at(item, "encrypted_content") or rawjson.objects_at(item, "content")
        )
    if kind == "image_generation_call":
        return not rawjson.string_at(item, "result")
    return kind == "item_reference" or not any(
        rawjson.is_given(item, n) for n in item.keys() - _BARE
    )


def _items(fields: Object) -> list[Raw]:
    given = fields.get("input", NULL)
    if rawjson.is_string(given):
        return [rawjson.raw({"role": "user", "content": given})]
    return rawjson.split_array(given)


def _block(part: Block) -> Block:
    if part.get("type") not in _TEXTS:
        return part
    return {**rawjson.without(part, "annotations", "logprobs"), "type": _TEXT}


RESPONSES = Responses()
