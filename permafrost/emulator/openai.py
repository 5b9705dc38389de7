"""OpenAI's cache rules and stored responses, as they are documented.

A model with a fee for writes stores each prompt whole, and tries the last 20 ends of its pieces.
An older one stores every prefix for nothing, and hits in multiples of 128 tokens.
"""

from cachetools import LRUCache

from permafrost.dialects.usage import Usage
from permafrost.emulator.base import (
    Answer,
    BaseProvider,
    Call,
    Content,
    Json,
    Rejected,
    Script,
    acknowledge,
)
from permafrost.emulator.pieces import Pieces, output_tokens
from permafrost.emulator.wire_responses import items_of
from permafrost.providers import OPENAI

_LIFETIME_S = 1800
_LOOKBACK = 20
_UNREAD = ("id", "status", "type", "annotations", "logprobs", "prompt_cache_breakpoint")


class StoredResponses:
    def __init__(self) -> None:
        self._responses: LRUCache[str, list[Json]] = LRUCache(1000)
        self._items: LRUCache[str, Json] = LRUCache(10_000)

    def whole(self, request: Json) -> Json:
        """With all that it names by an id."""
        given, name = request.get("input") or [], request.get("previous_response_id")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        try:
            items = [
                self._items[i["id"]] if i.get("type") == "item_reference" else i for i in items
            ]
            return request | {"input": [*(self._responses[name] if name else []), *items]}
        except KeyError:
            raise Rejected(404, "A response or item that it names was not found.") from None
        except (TypeError, AttributeError):
            raise Rejected(400, "The request does not fit the schema.") from None

    def keep(self, request: Json, content: Content, name: str) -> None:
        if request.get("store") is not False:
            output = items_of(content, name)
            self._responses[name] = request["input"] + output
            self._items.update({item["id"]: item for item in output})


class OpenAI(BaseProvider):
    profile = OPENAI

    def __init__(self, script: Script = acknowledge) -> None:
        super().__init__(script)
        self._used_at: LRUCache[int, float] = LRUCache(500_000)
        self._stored = StoredResponses()

    def begin(self, call: Call) -> Answer:
        request = call.parsed()
        model = self.known(request.get("model"))
        if call.dialect == "responses":
            request = self._stored.whole(request)
        elif request.get("stream_options") and not request.get("stream"):
            raise Rejected(400, "stream_options is only allowed when stream is enabled.")
        free = model.routed_by_key
        scope = model.name, None if free else request.get("prompt_cache_key")
        pieces = _pieces(scope, request)
        last = len(pieces.hashes) - 1
        ends = [end for end in range(1, last + 1) if pieces.sizes[end] >= OPENAI.min_cached]
        live = [
            end
            for end in (ends if free else ends[-2 * _LOOKBACK :])
            if call.now - self._used_at.get(pieces.hashes[end], -2 * _LIFETIME_S) <= _LIFETIME_S
        ]
        hit = pieces.sizes[max(live, default=0)]
        hit -= hit % OPENAI.grain if free else 0
        write = pieces.size - hit if ends and not free else 0

        def store(at: float) -> None:
            kept = ends if free else [*live[-1:], *ends[-1:]]
            self._used_at.update({pieces.hashes[end]: at for end in kept})

        content = self.script(request)
        if call.dialect == "responses":
            self._stored.keep(request, content, call.id)
        usage = Usage(hit, pieces.size - hit - write, write, output_tokens(content))
        self.billed += usage
        return Answer(request, model.name, pieces.text, content, usage, store)


def _pieces(scope: object, request: Json) -> Pieces:
    found: list[object] = [*(request.get("tools") or [])]
    found += [request["instructions"]] if request.get("instructions") else []
    try:
        for turn in request.get("messages") or request["input"]:
            content = turn.get("content") or []
            rest = {k: v for k, v in turn.items() if k not in (*_UNREAD, "content") and v}
            parts = [{"text": content}] if isinstance(content, str) else content
            if any("cache_control" in part for part in (turn, *parts)):
                raise Rejected(400, "Unknown parameter: cache_control.")
            found += [rest, *(part.get("text", part) for part in parts)]
    except (KeyError, TypeError, AttributeError):
        raise Rejected(400, "The request does not fit the schema.") from None
    return Pieces(scope, found)
