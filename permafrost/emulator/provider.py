"""An emulated DeepSeek account, without I/O: it renders a request, reads its cache and bills it."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from permafrost.emulator.cache import Cache, CacheRule
from permafrost.emulator.render import Rejected, render, render_answered
from permafrost.ledger.usage import Usage

CONTEXT_TOKENS = 1_048_576

Split = Literal["user_id", "key", "headers"]
Content = list[dict[str, Any]]
Script = Callable[[dict[str, Any]], Content]


@dataclass(frozen=True)
class Answer:
    request: dict[str, Any]
    model: str
    prompt: str
    content: Content
    usage: Usage
    store: Callable[[float], None]


def acknowledge(request: dict[str, Any]) -> Content:
    return [{"type": "text", "text": "This reply comes from Permafrost's emulator, not a model."}]


class Provider:
    """`script` stands in for the model. `split_by` names what splits the cache."""

    def __init__(
        self,
        rule: CacheRule,
        script: Script = acknowledge,
        split_by: Collection[Split] = (),
        context_tokens: int = CONTEXT_TOKENS,
    ) -> None:
        self.script = script
        self.billed = Usage()
        self._cache = Cache(rule)
        self._split_by = split_by
        self._context_tokens = context_tokens

    def answer(
        self, body: bytes, now: float, caller: Mapping[Split, object] | None = None
    ) -> Answer:
        """Raises Rejected."""
        answer = self.begin(body, now, caller or {})
        answer.store(now)
        return answer

    def begin(self, body: bytes, now: float, caller: Mapping[Split, object]) -> Answer:
        """Nothing is stored or renewed until the answer's `store` is called."""
        prompt = render(body)
        size = len(prompt.tokens)
        if size > self._context_tokens:
            limit = f"This model's maximum context length is {self._context_tokens} tokens."
            raise Rejected(400, f"{limit} However, you requested {size} tokens.")
        request = json.loads(body)
        content = self.script(request)
        whole = render_answered(request, content)
        who = {**caller, "user_id": (request.get("metadata") or {}).get("user_id")}
        scope = repr([prompt.model, *map(who.get, self._split_by)])
        hit = self._cache.read(scope, prompt.tokens, now)

        def store(at: float) -> None:
            self._cache.write(scope, prompt.tokens, at)
            self._cache.write(scope, whole.tokens, at)

        usage = Usage(hit=hit, miss=size - hit, output=max(1, len(whole.tokens) - size))
        self.billed += usage
        return Answer(request, prompt.model, prompt.text, content, usage, store)

    def count(self, body: bytes) -> int:
        try:
            request = {"max_tokens": 1, **json.loads(body)}
        except (ValueError, TypeError):
            raise Rejected(400, "invalid request body") from None
        return len(render(json.dumps(request).encode()).tokens)
