"""OpenAI's Chat Completions format."""

import json
import re
from contextlib import suppress

from msgspec import Raw

from permafrost.dialects import front, rawjson
from permafrost.dialects.dialect import (
    OUT_OF_CAPACITY,
    Dialect,
    Json,
    Progress,
    count,
    first_in,
    from_total,
    objects,
)
from permafrost.dialects.hosted_tools import with_search
from permafrost.dialects.parts import (
    MARKER,
    Block,
    Turn,
    blocks_of,
    is_text,
    text_block,
    text_of,
    with_text,
)
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import NULL, TRUE, Object, Piece, Spelling
from permafrost.dialects.usage import Usage

SYSTEM_ROLES = ("system", "developer")

# Stands for all of a message that is not content. It is compared and measured, and never sent.
_REST = rawjson.raw("permafrost_tool_use")
# Qwen Code joins its reminders and the task into one string. `then` holds what stood between.
_REMINDER = re.compile(r"(<system-reminder>.*?</system-reminder>)(\s*)", re.DOTALL)
_MAX_REMINDERS = 64

_WRITES = (
    ("cache_write_tokens",),
    ("cache_creation_input_tokens",),
    ("cache_creation", "cache_creation_input_tokens"),
)


class Chat(Dialect):
    name = "chat"
    telling = re.compile(rb'"(?:usage|error)"\s*:\s*[{"]|"finish_reason"\s*:\s*"|\[DONE\]')
    telling_words = b"usage", b"error", b"finish_reason", b"[DONE]"
    delta = b'"delta"'
    hit_fields = (
        ("prompt_cache_hit_tokens",),
        ("prompt_tokens_details", "cached_tokens"),
        ("cached_tokens",),
    )

    def split(self, fields: Object) -> Prompt:
        items = rawjson.split_array(fields.get("messages", NULL))
        turns = [self.turn(item) for item in items]
        lead = items[0] if turns and turns[0].role in SYSTEM_ROLES else None
        system = turns.pop(0).blocks if lead else []
        if turns and turns[0].role == "user":
            turns[0] = _cut_at_reminders(turns[0])
        return self._prompt(fields, system, turns, lead)

    def put_system(self, fields: Spelling, system: list[Block], asked: Prompt) -> Piece | None:
        first = self.turn(asked.lead) if asked.lead else Turn.new("system", [])
        return self.respell(first.with_blocks(system)) if system else None

    def turn(self, item: Raw) -> Turn:
        fields = rawjson.split_object(item)
        role = rawjson.string_at(fields, "role")
        blocks = blocks_of(fields["content"]) if rawjson.is_given(fields, "content") else []
        if MARKER in fields and blocks:
            blocks[-1] = {**blocks[-1], MARKER: fields[MARKER]}
        if role == "assistant" or not blocks:
            rest = {"type": _REST, "thinking": fields.get("reasoning_content", NULL)}
            for call in rawjson.objects_at(fields, "tool_calls")[:1]:
                rest["input"] = fields["tool_calls"]
                if "id" in call:
                    rest["id"] = call["id"]
            blocks.append(rest)
        return Turn.of_dialect(
            role, blocks, rawjson.without(fields, "role", "content", MARKER), item
        )

    def respell(self, turn: Turn) -> Raw:
        parts, lead = [], ""
        for block in turn.blocks:
            if "then" in block:
                lead += text_of(block) + rawjson.string_at(block, "then")
            elif block.get("type") != _REST:
                parts.append(with_text(block, lead + text_of(block)) if lead else block)
                lead = ""
        plain = len(parts) == 1 and is_text(parts[0]) and len(parts[0]) == 2
        return rawjson.raw({**turn.fields, "content": parts[0]["text"] if plain else parts or None})

    def max_tokens(self, fields: Object) -> int | None:
        limit = rawjson.count_at(fields, "max_completion_tokens", "max_tokens")
        return limit and limit * (rawjson.count_at(fields, "n") or 1)

    def effort(self, fields: Object) -> str:
        if rawjson.string_at(rawjson.object_at(fields, "thinking"), "type") == "disabled":
            return "none"
        return rawjson.string_at(fields, "reasoning_effort")

    def with_user(self, fields: Object, user_id: str) -> Object:
        return {**fields, "user_id": rawjson.raw(user_id)}

    def with_line(self, fields: Object, line: str) -> Object:
        """In the first message, since some chat templates take no system message, or only one."""
        messages = rawjson.split_array(fields.get("messages", NULL))
        first = rawjson.split_object(messages[0]) if messages else {"role": rawjson.raw("system")}
        if rawjson.is_array(content := first.get("content", NULL)):
            first["content"] = rawjson.raw([text_block(line), *rawjson.split_array(content)])
        else:
            first = front.begun(first, "content", line)
        return front.in_first_tool(
            {**fields, "messages": rawjson.raw([first, *messages[1:]])}, line
        )

    def asking_usage(self, fields: Object) -> Object | None:
        """None unless it is a stream that would have no counts."""
        options = rawjson.object_at(fields, "stream_options")
        if fields.get("stream") != TRUE or options.get("include_usage") == TRUE:
            return None
        return {**fields, "stream_options": rawjson.raw({**options, "include_usage": TRUE})}

    def asks_for_an_hour(self, fields: Object) -> bool:
        with suppress(*rawjson.UNREADABLE):
            options = rawjson.object_at(fields, "prompt_cache_options")
            return rawjson.string_at(options, "ttl") == "1h"
        return False

    def counts(self, found: Json, earlier: Usage) -> Usage:
        details = "prompt_tokens_details"
        hit = next(filter(None, (count(found, *path) for path in self.hit_fields)), 0)
        total = count(found, "prompt_tokens") or hit + count(found, "prompt_cache_miss_tokens")
        write = next(filter(None, (count(found, details, *path) for path in _WRITES)), 0)
        output = count(found, "completion_tokens")
        return with_search(from_total(earlier, total, hit, write, output))

    def read_event(self, event: Json, progress: Progress) -> None:
        progress.failed |= bool(event.get("error"))
        progress.finished |= any(c.get("finish_reason") for c in objects(event.get("choices")))
        self.read_billing(event, progress)
        # Some servers give running counts with every chunk.
        progress.final = progress.finished and progress.usage.prompt > 0

    def read_billing(self, reply: Json, progress: Progress) -> bool:
        choices = objects(reply.get("choices"))
        progress.gave_up |= any(c.get("finish_reason") == OUT_OF_CAPACITY for c in choices)
        return super().read_billing(reply, progress) or any(
            self.merge(choice.get("usage"), progress) for choice in choices
        )

    def outline(self, text: str, usage: object) -> Json:
        choice = {"finish_reason": first_in(text, "finish_reason", '"')}
        return super().outline(text, usage) | {"choices": [choice]}


class UsageHider:
    """Takes the chunk that holds only usage out of a stream whose client did not ask for it."""

    _LONGEST = 16 * 1024  # a longer line is something else
    _HINT = re.compile(rb'"usage"\s*:\s*\{')

    def __init__(self) -> None:
        self._partial = b""
        self._hid = False

    def feed(self, data: bytes) -> bytes:
        data = self._partial + data
        end = data.rfind(b"\n") + 1
        end = len(data) if len(data) - end > self._LONGEST else end
        data, self._partial = data[:end], data[end:]
        if not (self._hid or self._HINT.search(data)):
            return data
        kept = []
        for line in data.splitlines(keepends=True):
            hid, self._hid = self._hid, self._is_only_usage(line)
            if not (self._hid or (hid and line.isspace())):
                kept.append(line)
        return b"".join(kept)

    def rest(self) -> bytes:
        data, self._partial = self._partial, b""
        return b"" if self._is_only_usage(data) else data

    def _is_only_usage(self, line: bytes) -> bool:
        if not (line.startswith(b"data:") and self._HINT.search(line)):
            return False
        try:
            event = json.loads(line[5:])
        except (ValueError, RecursionError):
            return False
        return isinstance(event, dict) and not (event.get("choices") or event.get("error"))


def is_placeholder(block: Block) -> bool:
    return block.get("type") == _REST


def _cut_at_reminders(turn: Turn) -> Turn:
    if len(turn.blocks) != 1:
        return turn
    text, blocks, done = text_of(turn.blocks[0]), list[Block](), 0
    while len(blocks) < _MAX_REMINDERS and (match := _REMINDER.match(text, done)):
        blocks.append({**text_block(match[1]), "then": rawjson.raw(match[2])})
        done = match.end()
    if not blocks:
        return turn
    blocks.append(with_text(turn.blocks[0], text[done:]))
    return Turn.of_dialect(turn.role, blocks, turn.extras, Raw(turn.json))


CHAT = Chat()
