"""Gemini's `generateContent` format. Each field may be spelt in camel case or in snake case."""

import re

from msgspec import Raw
from msgspec.structs import replace

from permafrost.dialects import rawjson
from permafrost.dialects.dialect import (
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
from permafrost.dialects.parts import Block, Tool, Tools, Turn, is_text, parse_tools
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import NULL, Object, Spelling
from permafrost.dialects.usage import Usage

_TEXT = rawjson.raw("text")
_SERVER = rawjson.raw("server")
# A request that names a cache object may have none of these.
_HEAD_FIELDS = ("systemInstruction", "system_instruction", "tools", "toolConfig", "tool_config")
_QUERIES = ("webSearchQueries", "imageSearchQueries")
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Gemini(Dialect):
    name = "gemini"
    turns_field, model_role = "contents", "model"
    telling = re.compile(rb'"(?:usageMetadata|groundingMetadata|finishReason|blockReason|error)"')
    telling_words = b"Metadata", b"Reason", b"error"
    delta = b'"parts"'
    hit_fields = (("cachedContentTokenCount",),)
    usage_field, total_field = "usageMetadata", "totalTokenCount"

    def split(self, fields: Object) -> Prompt:
        instruction = fields.get(_key(fields, "systemInstruction"), NULL)
        system = [] if instruction == NULL else self.turn(instruction).blocks
        turns = [self.turn(item) for item in rawjson.split_array(fields.get("contents", NULL))]
        return self._prompt(fields, system, turns)

    def tools(self, array: Raw) -> Tools:
        return Tools([tool for entry in rawjson.split_objects(array) for tool in _tools(entry)])

    def put_system(self, fields: Spelling, system: list[Block], asked: Prompt) -> None:
        name = _key(asked.fields, "systemInstruction")
        parts = [_part(block) for block in system]
        fields[name] = rawjson.raw({**rawjson.object_at(asked.fields, name), "parts": parts})
        if not parts:
            del fields[name]

    def spell_tools(self, tools: Tools) -> Raw:
        own = [Raw(tool.json) for tool in tools if tool.fields.get("type") != _SERVER]
        others = [tool.fields["entry"] for tool in tools if tool.fields.get("type") == _SERVER]
        return rawjson.raw([{"functionDeclarations": own}, *others] if own else others)

    def turn(self, item: Raw) -> Turn:
        fields = rawjson.split_object(item)
        parts = rawjson.split_objects(fields["parts"]) if rawjson.is_given(fields, "parts") else []
        role = rawjson.string_at(fields, "role")
        has_results = any("functionResponse" in p or "function_response" in p for p in parts)
        role = "assistant" if role == "model" else "tool" if has_results else "user"
        blocks = [_block(part, role) for part in parts]
        return Turn.of_dialect(role, blocks, rawjson.without(fields, "role", "parts"), item)

    def respell(self, turn: Turn) -> Raw:
        return rawjson.raw({"role": "user", "parts": [*map(_part, turn.blocks)], **turn.extras})

    def max_tokens(self, fields: Object) -> int | None:
        settings = _object(fields, "generationConfig")
        return rawjson.count_at(settings, _key(settings, "maxOutputTokens"))

    def with_model(self, fields: Object, model: str) -> Object:
        """The path names the model, and the body need not."""
        return super().with_model(fields, f"models/{model}") if "model" in fields else fields

    def with_line(self, fields: Object, line: str) -> Object:
        if any(rawjson.is_given(fields, name) for name in ("cachedContent", "cached_content")):
            return fields  # it begins with an object that only its maker's key may name
        name = "system_instruction" if "system_instruction" in fields else "systemInstruction"
        instruction = rawjson.split_object(fields[name]) if rawjson.is_given(fields, name) else {}
        parts = instruction.get("parts", Raw(b"[]"))
        own = [parts] if rawjson.is_object(parts) else rawjson.split_array(parts)
        return {**fields, name: rawjson.raw({**instruction, "parts": [{"text": line}, *own]})}

    def is_stateful(self, fields: Object) -> bool:
        return bool(self.references(fields))

    def references(self, fields: Object) -> list[str]:
        counted = (rawjson.object_at(fields, name) for name in _spellings("generateContentRequest"))
        return [
            found
            for request in (fields, *counted)
            for name in _spellings("cachedContent")
            for found in named(request, name)
        ]

    def head_and_rest(self, fields: Object) -> tuple[Object, Object]:
        """The fields that a cache object would hold, and those that the request would keep."""
        head = {name: fields[name] for name in _HEAD_FIELDS if rawjson.is_given(fields, name)}
        return head, rawjson.without(fields, *_HEAD_FIELDS)

    def counts(self, found: Json, earlier: Usage) -> Usage:
        output = count(found, "candidatesTokenCount") + count(found, "thoughtsTokenCount")
        hit = count(found, "cachedContentTokenCount") or earlier.hit
        if fetched := count(found, "toolUsePromptTokenCount"):  # is no part of the next prompt
            earlier = replace(earlier, parts=(Usage(miss=fetched, tier=earlier.tier),))
        earlier = replace(
            earlier,
            image_output=_share(found, "candidatesTokensDetails", "IMAGE") or earlier.image_output,
            audio=_share(found, "promptTokensDetails", "AUDIO") or earlier.audio,
            audio_hit=_share(found, "cacheTokensDetails", "AUDIO") or earlier.audio_hit,
        )
        return from_total(earlier, count(found, "promptTokenCount"), hit, 0, output)

    def read_billing(self, reply: Json, progress: Progress) -> bool:
        model = name_in(reply, "modelVersion").removeprefix("models/")
        progress.note_service(model, name_in(reply, self.usage_field, "serviceTier"))
        candidates = objects(reply.get("candidates"))
        if found := objects([candidate.get("groundingMetadata") for candidate in candidates]):
            progress.usage = _grounded(progress.usage, found)
        progress.fetched |= any(map(_has_fetched, candidates))
        counted = self.merge(reply.get(self.usage_field), progress)
        if (usage := progress.usage).searches:  # what a search finds is paid for by its fee
            parts = tuple(replace(part, waived=not progress.fetched) for part in usage.parts)
            progress.usage = replace(usage, parts=parts)
        return counted

    def outline(self, text: str, usage: object) -> Json:
        grounds = {name: first_in(text, name, "[") for name in (*_QUERIES, "groundingChunks")}
        candidate = {
            "groundingMetadata": grounds,
            "urlContextMetadata": first_in(text, "urlContextMetadata", "{"),
            "content": {"parts": [{"executableCode": first_in(text, "executableCode", "{")}]},
        }
        return {
            "modelVersion": first_in(text, "modelVersion", '"'),
            "candidates": [candidate],
            self.usage_field: usage,
        }

    def read_event(self, event: Json, progress: Progress) -> None:
        progress.failed |= isinstance(event.get("error"), dict)
        for part in objects(event.get("candidates")) + objects([event.get("promptFeedback")]):
            progress.finished |= bool(part.get("finishReason") or part.get("blockReason"))
        self.read_billing(event, progress)
        progress.final = progress.finished and progress.usage.prompt > 0

    def read_ends(self, text: str, usage: object, progress: Progress) -> None:
        progress.finished |= '"finishReason"' in text
        self.read_event(self.outline(text, usage), progress)

    def error_body(self, status: int, message: str) -> bytes:
        name = _STATUSES.get(status, "INVALID_ARGUMENT")
        error = {"code": status, "message": f"Permafrost: {message}", "status": name}
        return rawjson.encode({"error": error})


def _share(found: Json, details: str, modality: str) -> int:
    shares = objects(found.get(details))
    return sum(count(share, "tokenCount") for share in shares if share.get("modality") == modality)


def _has_fetched(candidate: Json) -> bool:
    """Whether it read a page or a file, or ran code."""
    holders = objects([candidate.get("content"), candidate.get("groundingMetadata")])
    items = [i for h in holders for i in objects(h.get("parts") or h.get("groundingChunks"))]
    return bool(candidate.get("urlContextMetadata")) or any(
        item.get("executableCode") or item.get("retrievedContext") for item in items
    )


def _grounded(usage: Usage, grounds: list[Json]) -> Usage:
    """Each different query is billed once, however many chunks repeat it."""
    queries = {
        (name, query)
        for ground in grounds
        for name in _QUERIES
        if isinstance(ground.get(name), list)
        for query in ground[name]
        if query and isinstance(query, str)
    }
    if any("maps" in chunk for g in grounds for chunk in objects(g.get("groundingChunks"))):
        usage = replace(usage, tools=(("maps", 1),))
    return replace(usage, searches=max(usage.searches, len(queries)))


def _spellings(name: str) -> tuple[str, str]:
    return name, re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def _key(fields: Object, name: str) -> str:
    """The name as these fields spell it."""
    return next((spelling for spelling in _spellings(name) if spelling in fields), name)


def _object(fields: Object, name: str) -> Object:
    return rawjson.object_at(fields, _key(fields, name))


def _tools(entry: Object) -> list[Tool]:
    name = _key(entry, "functionDeclarations")
    tools = [*parse_tools(entry[name])] if rawjson.is_given(entry, name) else []
    if rest := rawjson.without(entry, name):
        label = rawjson.raw(",".join(rest))
        tools.append(Tool.of({"type": _SERVER, "name": label, "entry": rawjson.raw(rest)}))
    return tools


def _block(part: Object, role: str) -> Block:
    if part.keys() == {"text"}:
        return {"type": _TEXT, **part}
    call = _object(part, "functionCall") if role == "assistant" else {}
    # A signature is as good as an id, but for the constant that stands in where there is none.
    signature = part.get("thoughtSignature", NULL)
    unique = call.get("id") or (signature if call and len(signature) > 64 else None)
    return {**part, "type": rawjson.raw("tool_use"), "id": unique} if unique else part


def _part(block: Block) -> Object:
    return {"text": block["text"]} if is_text(block) else block


GEMINI = Gemini()
