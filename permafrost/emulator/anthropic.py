"""Anthropic's cache rule and refusals, as they are documented.

An entry is written only at a marker, and a marker looks back over 20 positions for one. A read
renews it. A thinking block's signature covers all that came before it.
"""

import json
from dataclasses import dataclass
from itertools import count

from cachetools import LRUCache
from xxhash import xxh3_64_hexdigest

from permafrost.dialects.usage import Usage
from permafrost.emulator.base import Answer, BaseProvider, Call, Json, Rejected, Script, acknowledge
from permafrost.emulator.pieces import Pieces, output_tokens
from permafrost.providers import ANTHROPIC

_LIFETIMES = {"5m": 300, "1h": 3600}
_LOOKBACK = 20
_MAX_MARKERS = 4
_MAX_KEPT = 200_000
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class _Part:
    role: str
    block: Json
    lifetime: int  # of its marker, or 0

    @property
    def piece(self) -> object:
        return self.block["text"] if self.block.get("type") == "text" else self.block


class Anthropic(BaseProvider):
    profile = ANTHROPIC
    other_key_headers = ("authorization",)

    def __init__(self, script: Script = acknowledge) -> None:
        super().__init__(script)
        self._entries: LRUCache[int, tuple[float, int]] = LRUCache(_MAX_KEPT)
        self._threads: LRUCache[str, Json] = LRUCache(1000)

    def begin(self, call: Call) -> Answer:
        request = self._with_thread(call.parsed())
        model, parts = self.known(request.get("model")), _parts(request)
        pieces = Pieces(model.name, [part.piece for part in parts])
        markers = [end for end, part in enumerate(parts, 1) if part.lifetime]
        _check(request, parts, markers)
        hit = max((self._found(parts, pieces, end, call.now) for end in markers), default=0)
        least = self.profile.minimum(model)
        written = [end for end in markers if end > hit and pieces.sizes[end] >= least]
        long = [end for end in written if parts[end - 1].lifetime > _LIFETIMES["5m"]]

        def store(at: float) -> None:
            if hit:
                self._entries[pieces.hashes[hit]] = at, self._entries[pieces.hashes[hit]][1]
            for end in (end for end in markers if end != hit and pieces.sizes[end] >= least):
                self._entries[pieces.hashes[end]] = at, parts[end - 1].lifetime

        content = [] if request.get("max_tokens") == 0 else self.script(request)
        signed = {"signature": _signature(parts)}
        content = [block | signed if block["type"] == "thinking" else block for block in content]
        if request.get("thread"):
            turns = [*request["messages"], {"role": "assistant", "content": content}]
            self._threads[call.id] = request | {"messages": turns}
        read, cached = pieces.sizes[hit], pieces.sizes[max([hit, *written])]
        usage = Usage(
            hit=read,
            miss=pieces.size - cached + 3,  # the cue for the model's turn follows every marker
            write=cached - read,
            output=output_tokens(content) if content else 0,
            long_write=pieces.sizes[max([hit, *long])] - read,
        )
        self.billed += usage
        return Answer(request, model.name, pieces.text, content, usage, store)

    def count(self, call: Call) -> int:
        return Pieces("", [part.piece for part in _parts(call.parsed())]).size + 3

    def error_body(self, error: Rejected) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def models(self) -> Json:
        listed = [{"type": "model", "id": m.name, "display_name": m.name} for m in ANTHROPIC.models]
        return {"data": listed, "has_more": False}

    def _found(self, parts: list[_Part], pieces: Pieces, end: int, now: float) -> int:
        """How many parts a marker finds in the cache. A run of calls or results is one position."""
        positions = count(1)
        for at in range(end, 0, -1):
            kind = parts[at - 1].block.get("type")
            in_run = (
                at < end
                and kind in ("tool_use", "tool_result")
                and parts[at].block.get("type") == kind
            )
            if not in_run and next(positions) > _LOOKBACK:
                break
            used_at, lifetime = self._entries.get(pieces.hashes[at], (0, -1))
            if now - used_at <= lifetime:
                return at
        return 0

    def _with_thread(self, request: Json) -> Json:
        if (name := (request.get("thread") or {}).get("previous_message_id")) is None:
            return request
        if name not in self._threads:
            raise Rejected(404, "The thread was not found.")
        earlier = self._threads[name]
        return earlier | request | {"messages": earlier["messages"] + request["messages"]}


def _parts(request: Json) -> list[_Part]:
    def blocks(content: object) -> list[Json]:
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    def part(role: str, block: Json) -> _Part:
        marker = block.get("cache_control")
        plain = {name: value for name, value in block.items() if name != "cache_control"}
        return _Part(role, plain, _LIFETIMES[marker.get("ttl", "5m")] if marker else 0)

    try:
        tools, system = request.get("tools") or [], blocks(request.get("system") or [])
        if any(tool.get("defer_loading") and tool.get("cache_control") for tool in tools):
            raise Rejected(400, "A deferred tool cannot have cache_control.")
        parts = [part("tools", tool) for tool in tools if not tool.get("defer_loading")]
        billing = bool(system) and system[0]["text"].startswith("x-anthropic-billing-header:")
        parts += [part("system", block) for block in system[billing:]]
        for turn in request["messages"]:
            parts.append(_Part("", {"type": "text", "text": f"<{turn['role']}>"}, 0))
            parts += [part(turn["role"], block) for block in blocks(turn.get("content") or [])]
        if request.get("cache_control"):
            parts.append(
                part("", {"type": "text", "text": ".", "cache_control": request["cache_control"]})
            )
    except (KeyError, TypeError, AttributeError):
        raise Rejected(400, "The request does not fit the schema.") from None
    return parts


def _check(request: Json, parts: list[_Part], markers: list[int]) -> None:
    marked = [parts[end - 1] for end in markers]
    if len(marked) > _MAX_MARKERS:
        raise Rejected(400, f"At most 4 blocks may have cache_control. Found {len(marked)}.")
    if [part.lifetime for part in marked] != sorted(
        (part.lifetime for part in marked), reverse=True
    ):
        raise Rejected(400, "A 1h cache_control block must not come after a 5m one.")
    if any("thinking" in part.block.get("type", "") or part.piece == "" for part in marked):
        raise Rejected(400, "Thinking and empty text cannot have cache_control.")
    if request.get("max_tokens") == 0 and (
        request.get("stream")
        or (request.get("thinking") or {}).get("type") == "enabled"
        or (request.get("output_config") or {}).get("format")
        or (request.get("tool_choice") or {}).get("type") in ("any", "tool")
    ):
        raise Rejected(400, "max_tokens: 0 cannot be used with these settings.")
    for at, part in enumerate(parts):
        signature = part.block.get("signature", "")
        if signature.count("-") == 4:  # a UUID, as DeepSeek signs
            raise Rejected(400, "Invalid `signature` in `thinking` block")
        if signature.startswith("bound-") and signature != _signature(parts[: at - 1]):
            raise Rejected(400, "The block is bound to a different conversation.")


def _signature(parts: list[_Part]) -> str:
    """It leaves out earlier thinking, and is blind to the order of keys."""
    kept = (part for part in parts if part.block.get("type") != "thinking")
    plain = [
        json.dumps(
            part.piece if part.role != "assistant" else part.block.get("type"), sort_keys=True
        )
        for part in kept
    ]
    return f"bound-{xxh3_64_hexdigest(''.join(plain).encode())}"
