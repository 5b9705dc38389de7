"""An emulated DeepSeek account, without I/O: it renders a request, reads its cache and bills it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from permafrost.emulator.cache import Cache, CacheRule
from permafrost.emulator.render import Rejected, render, render_answered
from permafrost.ledger.usage import Usage

CONTEXT_TOKENS = 1_048_576

Content = list[dict[str, Any]]
Script = Callable[[dict[str, Any]], Content]


@dataclass(frozen=True)
class Answer:
    request: dict[str, Any]
    model: str
    prompt: str
    content: Content
    usage: Usage


def acknowledge(request: dict[str, Any]) -> Content:
    return [{"type": "text", "text": "This reply comes from Permafrost's emulator, not a model."}]


class Provider:
    """`script` stands in for the model. `partition`: `user_id` splits the cache, as documented."""

    def __init__(
        self,
        rule: CacheRule,
        script: Script = acknowledge,
        partition: bool = False,
        context_tokens: int = CONTEXT_TOKENS,
    ) -> None:
        self.script = script
        self.billed = Usage()
        self._cache = Cache(rule)
        self._partition = partition
        self._context_tokens = context_tokens

    def answer(self, body: bytes, now: float) -> Answer:
        """Raises Rejected."""
        prompt = render(body)
        size = len(prompt.tokens)
        if size > self._context_tokens:
            limit = f"This model's maximum context length is {self._context_tokens} tokens."
            raise Rejected(400, f"{limit} However, you requested {size} tokens.")
        request = json.loads(body)
        content = self.script(request)
        whole = render_answered(request, content)
        user = (request.get("metadata") or {}).get("user_id") if self._partition else None
        scope = f"{prompt.model} {user}"
        hit = self._cache.read(scope, prompt.tokens, now)
        self._cache.write(scope, prompt.tokens, now)
        self._cache.write(scope, whole.tokens, now)
        usage = Usage(hit=hit, miss=size - hit, output=max(1, len(whole.tokens) - size))
        self.billed += usage
        return Answer(request, prompt.model, prompt.text, content, usage)

    def count(self, body: bytes) -> int:
        try:
            request = {"max_tokens": 1, **json.loads(body)}
        except (ValueError, TypeError):
            raise Rejected(400, "invalid request body") from None
        return len(render(json.dumps(request).encode()).tokens)
