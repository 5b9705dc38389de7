"""Anthropic's Messages format."""

import re

from msgspec.structs import replace

from permafrost.dialects import front, rawjson
from permafrost.dialects.dialect import (
    OUT_OF_CAPACITY,
    Dialect,
    Json,
    Progress,
    count,
    first_in,
    is_count,
    is_id,
    name_in,
    named,
    objects,
    tool_counts,
)
from permafrost.dialects.iterations import BILLED_REFUSALS, with_steps
from permafrost.dialects.parts import Block, blocks_of, is_text, parse_turns, text_block, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import NULL, Object, Spelling
from permafrost.dialects.scanning import contains
from permafrost.dialects.usage import Usage

BILLING = "x-anthropic-billing-header:"

_INPUTS = {
    "hit": "cache_read_input_tokens",
    "miss": "input_tokens",
    "write": "cache_creation_input_tokens",
}
# DeepSeek bills by the second, which despite its name counts the web searches that succeeded.
_SEARCHES = ("tool_search", "web_search_requests")
# Code is billed by the container, however often it runs.
_FREE_TOOLS = ("web_fetch_requests", "tool_search_requests", "code_execution_requests")
_WEB_TOOL = re.compile(rb'"web_(?:search|fetch)_(\d{8})"')
_FREES_CODE = b"20260209"  # the first version of the web tools with which code runs free
_CONTAINER = re.compile(r'"container"\s*:\s*\{[^{}]{0,512}"expires_at"')
_MAX_REFUSALS = 16
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(Dialect):
    name = "messages"
    telling = re.compile(rb'"(?:usage|message_stop|error|file_id|fallback)"')
    telling_words = b"usage", b"message_stop", b"error", b"file_id", b"fallback"
    delta = b'"content_block_delta"'
    hit_fields = (("cache_read_input_tokens",),)

    def split(self, fields: Object) -> Prompt:
        return self._prompt(fields, _system(fields), parse_turns(fields.get("messages", NULL)))

    def put_system(self, fields: Spelling, system: list[Block], asked: Prompt) -> None:
        fields["system"] = rawjson.raw(system)
        if not system:
            del fields["system"]

    def max_tokens(self, fields: Object) -> int | None:
        return rawjson.count_at(fields, "max_tokens")

    def effort(self, fields: Object) -> str:
        thinking = rawjson.string_at(rawjson.object_at(fields, "thinking"), "type")
        effort = rawjson.string_at(rawjson.object_at(fields, "output_config"), "effort")
        if thinking == "disabled":
            return "none"
        return "" if thinking and effort == "none" else effort

    def with_user(self, fields: Object, user_id: str) -> Object:
        metadata = {**rawjson.object_at(fields, "metadata"), "user_id": rawjson.raw(user_id)}
        return {**fields, "metadata": rawjson.raw(metadata)}

    def with_line(self, fields: Object, line: str) -> Object:
        continues = any(name.endswith("id") for name in rawjson.object_at(fields, "thread"))
        if continues and not rawjson.is_given(fields, "system"):
            return fields  # the provider has the line from the thread's first request
        blocks = [block for block in _system(fields) if text_of(block) or not is_text(block)]
        at = int(bool(blocks) and text_of(blocks[0]).startswith(BILLING))
        system = rawjson.raw([*blocks[:at], text_block(line), *blocks[at:]])
        return front.in_first_tool({**fields, "system": system}, line)

    def user_ids(self, fields: Object) -> set[str]:
        return super().user_ids(rawjson.object_at(fields, "metadata"))

    def other_models(self, fields: Object) -> list[str]:
        tools = rawjson.objects_at(fields, "tools")
        advisors = [t for t in tools if rawjson.string_at(t, "type").startswith("advisor")]
        others = advisors + rawjson.objects_at(fields, "fallbacks")
        return [rawjson.string_at(other, "model") for other in others]

    def code_is_free(self, fields: Object) -> bool:
        tools = memoryview(fields.get("tools", NULL))
        found = _WEB_TOOL.finditer(tools) if contains(tools, b'"web_') else ()
        return any(tool[1] >= _FREES_CODE for tool in found)

    def is_stateful(self, fields: Object) -> bool:
        return rawjson.is_given(fields, "thread")

    def stores(self, fields: Object) -> bool:
        return self.is_stateful(fields)

    def references(self, fields: Object) -> list[str]:
        thread, container = (rawjson.object_at(fields, name) for name in ("thread", "container"))
        id_fields = [name for name in thread if name == "id" or name.endswith("_id")]
        ids = [found for name in id_fields for found in named(thread, name)]
        return ids + (named(container, "id") if container else named(fields, "container"))

    def prewarming(self, fields: Object) -> Object | None:
        """The request in the form that only renews the cache, unless that would be refused."""
        if (
            rawjson.string_at(rawjson.object_at(fields, "thinking"), "type") == "enabled"
            or rawjson.is_given(rawjson.object_at(fields, "output_config"), "format")
            or rawjson.string_at(rawjson.object_at(fields, "tool_choice"), "type")
            in ("any", "tool")
        ):
            return None
        return {**rawjson.without(fields, "stream"), "max_tokens": rawjson.raw(0)}

    def counts(self, found: Json, earlier: Usage) -> Usage:
        given = {name: found[key] for name, key in _INPUTS.items() if is_count(found.get(key))}
        usage = replace(earlier, **given) if any(given.values()) else earlier
        used = found.get("server_tool_use")
        searches = (count(used, name) for name in _SEARCHES) if used else ()
        kinds = used.keys() - {*_SEARCHES, *_FREE_TOOLS} if isinstance(used, dict) else ()
        tools = {kind.removesuffix("_requests"): count(used, kind) for kind in kinds if is_id(kind)}
        long_write = count(found, "cache_creation", "ephemeral_1h_input_tokens")
        return replace(
            usage,
            output=count(found, "output_tokens") or usage.output,
            searches=next(filter(None, searches), usage.searches),
            tools=tool_counts(dict(usage.tools) | tools),
            long_write=long_write or usage.long_write,
            fast=usage.fast or found.get("speed") == "fast",
            us_only=usage.us_only or found.get("inference_geo") == "us",
        )

    def read_event(self, event: Json, progress: Progress) -> None:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self.read_billing(message, progress)
                _note_stored(message, progress)
            case {"type": "message_delta"}:
                if _made_nothing(event):  # though the stream opened with a count of a token or so
                    progress.usage = replace(progress.usage, output=0)
                progress.final |= self.read_billing(event, progress)
                _note_stop(event.get("delta"), event.get("usage"), progress)
                _note_stored(event.get("delta"), progress)
            case {"type": "content_block_start"}:
                progress.note_files(event.get("content_block"))
                _note_fallbacks([event.get("content_block")], progress)
            case {"type": "message_stop"}:
                progress.complete = True
            case {"type": "error"} | {"error": dict()}:
                progress.failed = True

    def read_whole(self, reply: Json, progress: Progress) -> None:
        _note_fallbacks(reply.get("content"), progress)
        super().read_whole(reply, progress)
        _note_stop(reply, reply.get("usage"), progress)
        _note_stored(reply, progress)

    def read_billing(self, reply: Json, progress: Progress) -> bool:
        found = reply.get("usage")
        progress.note_service(name_in(reply, "model"), name_in(found, "service_tier"))
        counted = self.merge(found, progress)
        if count(found, "server_tool_use", "code_execution_requests"):
            _note_container(progress)
        if isinstance(found, dict) and (steps := objects(found.get("iterations"))):
            progress.usage = with_steps(progress.usage, steps, progress.refusals, self.counts)
        return counted

    def outline(self, text: str, usage: object) -> Json:
        return super().outline(text, usage) | {
            "content": [{"type": "fallback", "trigger": first_in(text, "trigger", "{")}],
            "stop_reason": first_in(text, "stop_reason", '"'),
            "container": {} if _CONTAINER.search(text) else None,
        }

    def error_body(self, status: int, message: str) -> bytes:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        error = {"type": kind, "message": f"Permafrost: {message}"}
        return rawjson.encode({"type": "error", "error": error})

    def error_event(self, status: int, message: str) -> bytes:
        return b"event: error\n" + super().error_event(status, message)


def _system(fields: Object) -> list[Block]:
    return blocks_of(fields["system"]) if rawjson.is_given(fields, "system") else []


def _note_fallbacks(blocks: object, progress: Progress) -> None:
    for block in objects(blocks):
        if block.get("type") == "fallback" and len(progress.refusals) < _MAX_REFUSALS:
            progress.refusals.append(name_in(block, "trigger", "category"))
            progress.note_service(name_in(block, "to", "model"))


def _made_nothing(event: Json) -> bool:
    """A closing count of 0 is believed only if it is explained. Some servers give no other."""
    match event:
        case {"usage": {"output_tokens": 0, "iterations": [_, *_]}}:
            return True
        case {"usage": {"output_tokens": 0}, "delta": {"stop_reason": "refusal"}}:
            return True
    return False


def _note_stop(message: object, found: object, progress: Progress) -> None:
    progress.gave_up |= name_in(message, "stop_reason") == OUT_OF_CAPACITY
    if name_in(message, "stop_reason") == "refusal" and not count(found, "output_tokens"):
        billed = name_in(message, "stop_details", "category") in BILLED_REFUSALS
        progress.usage = replace(progress.usage, waived=not billed)


def _note_stored(message: object, progress: Progress) -> None:
    if isinstance(message, dict):
        progress.note_id(message.get("id"))
        progress.note_files(message.get("content"))
        if isinstance(container := message.get("container"), dict):
            progress.note_kept(container.get("id"))
            _note_container(progress)


def _note_container(progress: Progress) -> None:
    if not progress.code_is_free:
        tools = tool_counts(dict(progress.usage.tools) | {"container": 1})
        progress.usage = replace(progress.usage, tools=tools)


MESSAGES = Messages()
