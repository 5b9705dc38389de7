"""An emulated DeepSeek account: it renders a request, reads its cache and bills it."""

import json
from collections.abc import Collection
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from permafrost.dialects.usage import Usage
from permafrost.emulator.base import (
    Answer,
    BaseProvider,
    Call,
    Rejected,
    Script,
    Split,
    acknowledge,
)
from permafrost.emulator.cache import Cache, CacheRule
from permafrost.emulator.pieces import output_tokens
from permafrost.emulator.render import render, render_answered
from permafrost.providers import DEEPSEEK

CONTEXT_TOKENS = 1_048_576
_REASONING_MISSING = "The `reasoning_content` in the thinking mode must be passed back to the API."


class Provider(BaseProvider):
    """`split_by` names what splits the cache."""

    profile = DEEPSEEK
    other_key_headers = ("x-api-key",)
    extends_chat = True

    def __init__(
        self,
        rule: CacheRule,
        script: Script = acknowledge,
        split_by: Collection[Split] = (),
        context_tokens: int = CONTEXT_TOKENS,
    ) -> None:
        super().__init__(script)
        self._cache = Cache(rule)
        self._split_by = split_by
        self._context_tokens = context_tokens

    def route(self, path: str) -> str:
        return "/v1" + path.removeprefix("/anthropic").removeprefix("/v1")

    def begin(self, call: Call) -> Answer:
        prompt = render(call.body, call.dialect, self.takes_any_model)
        size = len(prompt.tokens)
        if size > self._context_tokens:
            limit = f"This model's maximum context length is {self._context_tokens} tokens."
            raise Rejected(400, f"{limit} However, you requested {size} tokens.")
        request = json.loads(call.body)
        if call.dialect == "chat" and _lacks_reasoning(request):
            raise Rejected(400, _REASONING_MISSING)
        signed = {"signature": str(uuid5(NAMESPACE_OID, call.id))}
        content = [
            block | signed if block["type"] == "thinking" and "signature" not in block else block
            for block in self.script(request)
        ]
        # In the other dialects, the end of the output is not stored.
        whole = render_answered(request, content) if call.dialect == "messages" else prompt
        user = (request.get("metadata") or {}).get("user_id")
        who = {**call.caller, "user_id": user or request.get("user_id") or request.get("user")}
        scope = repr([prompt.model, *map(who.get, self._split_by)])
        hit = self._cache.read(scope, prompt.tokens, call.now)

        def store(at: float) -> None:
            self._cache.write(scope, prompt.tokens, at)
            self._cache.write(scope, whole.tokens, at)

        output = output_tokens(content) if whole is prompt else max(1, len(whole.tokens) - size)
        usage = Usage(hit=hit, miss=size - hit, output=output)
        self.billed += usage
        return Answer(request, prompt.model, prompt.text, content, usage, store)

    def count(self, call: Call) -> int:
        return len(render(json.dumps({"max_tokens": 1, **call.parsed()}).encode()).tokens)


def _lacks_reasoning(request: dict[str, Any]) -> bool:
    """DeepSeek documents this for every earlier reply. Its renderer checks only the latest."""
    thinking = (request.get("thinking") or {}).get("type") != "disabled"
    if not (request.get("tools") and thinking and request.get("reasoning_effort") != "none"):
        return False
    replies = (message for message in request["messages"] if message["role"] == "assistant")
    return any(reply.get("reasoning_content") is None for reply in replies)
