"""What every emulated provider has in common. None of them does any I/O."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from permafrost.dialects.names import DialectName
from permafrost.dialects.usage import Usage
from permafrost.providers import OTHER, Model, Profile

Json = dict[str, Any]
Split = Literal["user_id", "key", "headers"]
Content = list[Json]  # a reply as the blocks of Messages, whatever the dialect
Script = Callable[[Json], Content]


class Rejected(Exception):
    """The provider would answer with this error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Call:
    """`model` is given only by Gemini's path."""

    body: bytes
    now: float
    dialect: DialectName = "messages"
    caller: Mapping[Split, object] = field(default_factory=dict)
    model: str = ""
    id: str = "emulated"

    def parsed(self) -> Json:
        try:
            request = json.loads(self.body)
        except ValueError:
            request = None
        if not isinstance(request, dict):
            raise Rejected(400, "The request body is not a JSON object.")
        return request


@dataclass(frozen=True)
class Answer:
    """`prompt` is all that the model reads. Nothing is cached until `store` is called."""

    request: Json
    model: str
    prompt: str
    content: Content
    usage: Usage
    store: Callable[[float], None]


def acknowledge(request: Json) -> Content:
    return [{"type": "text", "text": "This reply comes from Permafrost's emulator, not a model."}]


def has_tools(request: Json) -> bool:
    """Codex declares those of its newer models in an item of the input."""
    items = request["input"] if isinstance(request.get("input"), list) else []
    return any(part.get("tools") for part in (request, *items))


def replies_in(request: Json) -> int:
    """How many times the model has spoken, in any dialect."""
    turns = request.get("messages") or request.get("contents") or request.get("input")
    spoke = [
        turn.get("role") in ("assistant", "model")
        or turn.get("type") in ("reasoning", "function_call", "custom_tool_call")
        for turn in (turns if isinstance(turns, list) else [])
    ]
    return sum(now and not before for before, now in zip([False, *spoke], spoke, strict=False))


class BaseProvider(ABC):
    """`script` stands in for the model."""

    profile: Profile
    other_key_headers: tuple[str, ...] = ()
    extends_chat = False  # with its reasoning, and with counts of its own that always come
    takes_any_model = False

    def __init__(self, script: Script = acknowledge) -> None:
        self.script = script
        self.billed = Usage()

    @abstractmethod
    def begin(self, call: Call) -> Answer:
        """Raises Rejected."""

    def route(self, path: str) -> str:
        """The path as a client of the proxy would spell it."""
        return path

    def count(self, call: Call) -> int:
        raise Rejected(404, "Not Found")

    def answer(self, body: bytes, now: float, **more: Any) -> Answer:
        """`more` is the rest of the Call."""
        answer = self.begin(Call(body, now, **more))
        answer.store(now)
        return answer

    def error_body(self, error: Rejected) -> Json:
        kind = "authentication_error" if error.status == 401 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": kind}}

    def models(self) -> Json:
        listed = [
            {"id": m.name, "object": "model", "owned_by": self.profile.name}
            for m in self.profile.models
        ]
        return {"object": "list", "data": listed}

    def known(self, name: object) -> Model:
        if (model := self.profile.model(str(name))) is not OTHER:
            return model
        if not self.takes_any_model:
            raise Rejected(404, "The model does not exist.")
        return replace(OTHER, name=str(name), routed_by_key=True)
