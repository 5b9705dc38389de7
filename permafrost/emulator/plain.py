"""Any provider that has no emulator of its own, by the facts of its profile, in any dialect.

Its rendering is not known, so a prompt is taken to be its texts in order, a line at a time.
"""

import json
from array import array
from collections.abc import Iterator
from itertools import accumulate, takewhile

from cachetools import LRUCache, cached
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from permafrost.dialects.trace import call_at
from permafrost.dialects.usage import Usage
from permafrost.doctor.shadow_cache import Chain, ShadowCache
from permafrost.emulator.base import Answer, BaseProvider, Call, Json, Rejected, Script, acknowledge
from permafrost.emulator.openai import StoredResponses
from permafrost.emulator.pieces import output_tokens, text_of
from permafrost.emulator.render import tokens_of
from permafrost.providers import Model, Profile

_CACHE_BYTES = 32 * 1024 * 1024

_LONGEST_LINE = 512  # characters
_BILLING = "x-anthropic-billing-header:"
_UNREAD = frozenset(
    {"type", "role", "id", "status", "cache_control", "annotations", "logprobs"}
    | {"signature", "thoughtSignature", "encrypted_content", "prompt_cache_breakpoint"}
)


class Plain(BaseProvider):
    other_key_headers = ("authorization", "x-api-key", "x-goog-api-key")
    takes_any_model = True

    def __init__(self, profile: Profile, script: Script = acknowledge) -> None:
        super().__init__(script)
        self.profile = profile
        self._cache = ShadowCache(_CACHE_BYTES)
        self._stored = StoredResponses()

    def route(self, path: str) -> str:
        """Clients differ on whether a base URL has the version in it."""
        return target.path if (target := call_at(path)) else path

    def begin(self, call: Call) -> Answer:
        request, profile = call.parsed(), self.profile
        if call.dialect == "responses":
            request = self._stored.whole(request)
        name = call.model or str(request.get("model"))
        model = self.known(name)
        lines = self._lines(request, model)
        hashes = accumulate(lines, _chained, initial=_chained(0, model.name))
        sizes = array("Q", accumulate(map(tokens_in, lines), initial=0))
        at_markers = profile.cache == "ephemeral"
        is_cached = not at_markers or b'"cache_control"' in call.body
        chain, size = Chain(array("Q", hashes), sizes, -1, is_cached), sizes[-1]
        since = call.now - profile.cache_life_s
        hit = self._cache.reach(chain, since, profile, model).tokens
        pays_to_write = is_cached and (at_markers or not model.shares_heads)
        write = size - hit if pays_to_write and size >= profile.minimum(model) else 0
        content = self.script(request)
        if call.dialect == "responses":
            self._stored.keep(request, content, call.id)
        usage = Usage(hit, size - hit - write, write, output_tokens(content))
        self.billed += usage

        def store(at: float) -> None:
            self._cache.store("", chain, size, usage.output, since, at)

        return Answer(request, model.name, "".join(lines), content, usage, store)

    def count(self, call: Call) -> int:
        request = call.parsed()
        request = request.get("generateContentRequest", request)
        return sum(map(tokens_in, self._lines(request, self.known(call.model))))

    def _lines(self, request: Json, model: Model) -> list[str]:
        try:
            return [line for text in self._texts(request, model) for line in lines_of(text)]
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise Rejected(400, "The request does not fit the schema.") from None

    def _texts(self, request: Json, model: Model) -> Iterator[str]:
        turns = request.get("messages") or request.get("contents") or request["input"]
        lead = list(takewhile(lambda turn: turn.get("role") in ("system", "developer"), turns))
        fields = ("system", "instructions", "systemInstruction", "system_instruction")
        system = list(_strings([*map(request.get, fields), lead]))
        if "drop_billing" not in self.profile.steps:  # that step is for those who would read it
            system = [text for text in system if not text.startswith(_BILLING)]
        tools = [
            json.dumps({k: v for k, v in tool.items() if k != "cache_control"}, ensure_ascii=False)
            for entry in request.get("tools") or []
            for tool in entry.get("functionDeclarations") or [entry]
            if model.in_head(bool(tool.get("defer_loading")))
        ]
        yield from tools + system if self.profile.cache == "ephemeral" else system + tools
        for turn in turns[len(lead) :]:
            yield f"<{turn.get('role') or turn.get('type')}>"
            yield from _strings(turn)


def lines_of(text: str) -> Iterator[str]:
    """Each ends with a line break, unless it is a part of a long one."""
    for line in text_of(text).splitlines():
        ended = f"{line}\n"
        yield from (ended[at : at + _LONGEST_LINE] for at in range(0, len(ended), _LONGEST_LINE))


@cached(LRUCache(200_000), key=lambda line: _chained(0, line))
def tokens_in(line: str) -> int:
    return len(tokens_of(line))


def _chained(before: int, line: str) -> int:
    return xxh3_64_intdigest(line.encode(errors="replace"), before)


def _strings(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _strings(item, name)
    elif isinstance(value, dict) and name not in ("input", "args"):
        for key in sorted(value.keys() - _UNREAD):
            yield from _strings(value[key], key)
    elif isinstance(value, str) and (name == "data" or ";base64," in value[:64]):
        yield xxh3_64_hexdigest(value.encode(errors="replace"))  # a file is not read as its base64
    elif value:
        yield text_of(value)
