"""The probe's requests, in each dialect."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from permafrost.dialects.names import DialectName
from permafrost.providers import Profile

SMALL = 700  # words, most of which are one token
MAX_OUTPUT = 16

Turn = tuple[str, str]  # a role and its text

_WORDS = (
    "red",
    "blue",
    "green",
    "tree",
    "river",
    "stone",
    "house",
    "cloud",
    "bird",
    "door",
    "road",
)
_MARKER = {"cache_control": {"type": "ephemeral"}}
_PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}


def words(count: int) -> list[str]:
    nonce = secrets.token_hex(8)
    return [nonce, *Random(nonce).choices(_WORDS, k=count)]


@dataclass(frozen=True)
class Requests:
    profile: Profile
    model: str

    @property
    def dialect(self) -> DialectName:
        served = self.profile.dialects
        return "messages" if "messages" in served else served[0]

    @property
    def path(self) -> str:
        return _PATHS.get(
            self.dialect, f"/v1beta/models/{self.model}:streamGenerateContent?alt=sse"
        )

    @property
    def size(self) -> int:
        """The words in a prompt that is long enough to be cached."""
        return max(SMALL, self.profile.minimum(self.profile.model(self.model)) * 5 // 4)

    def body(
        self,
        system: Sequence[str],
        turns: Sequence[Turn] = (("user", "Say OK."),),
        user_id: str = "permafrost-probe",
    ) -> dict[str, Any]:
        text, fields = " ".join(system), {"model": self.model, "stream": True}
        messages = [{"role": role, "content": said} for role, said in turns]
        if self.dialect == "gemini":
            return {
                "systemInstruction": {"parts": [{"text": text}]},
                "contents": [{"role": role, "parts": [{"text": said}]} for role, said in turns],
                "generationConfig": {"maxOutputTokens": MAX_OUTPUT},
            }
        if self.dialect == "messages":
            return fields | {
                "max_tokens": MAX_OUTPUT,
                "thinking": {"type": "disabled"},
                "metadata": {"user_id": user_id},
                "system": self._marked(text),
                "messages": [messages[0] | {"content": self._marked(turns[0][1])}, *messages[1:]],
            }
        messages.insert(0, {"role": "system", "content": text})
        fields["user"] = user_id
        if self.dialect == "responses":
            return fields | {"max_output_tokens": MAX_OUTPUT, "store": False, "input": messages}
        if self.profile.must_ask_usage:
            fields["stream_options"] = {"include_usage": True}
        return fields | {self.profile.chat_limit: MAX_OUTPUT, "messages": messages}

    def _marked(self, text: str) -> Any:
        needs_marker = self.profile.cache == "ephemeral"
        return [{"type": "text", "text": text} | _MARKER] if needs_marker else text
