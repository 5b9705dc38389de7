"""The request side of Anthropic's Messages format, and its errors."""

from dataclasses import dataclass, replace

import msgspec
from msgspec import Raw

from permafrost.dialects import rawjson
from permafrost.dialects.prompt import Prompt, blocks_of, join, parse_tools, parse_turns
from permafrost.dialects.rawjson import Object
from permafrost.dialects.refusal import Refusal

# Splitting makes an object per value. No prompt that fits a context window has this many.
MAX_COMMAS = 1_000_000

_NULL = Raw(b"null")
_NO_LIMIT = 10**9
_SPACE = b" \t\r\n"
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass(frozen=True)
class Body:
    """A request as it came. `prompt` is None if its shape is one that only the provider can judge.

    `mended` is the body with any half emoji replaced, which is what `prompt` was read from.
    """

    original: bytes
    mended: bytes
    model: str
    max_tokens: int
    fields: Object | None  # None if there are too many values to split
    prompt: Prompt | None

    @property
    def streamed(self) -> bool:
        return self.fields is not None and self.fields.get("stream") == Raw(b"true")


class _Envelope(msgspec.Struct):
    model: Raw = _NULL


def read(body: bytes) -> Body:
    """Split a request body, or refuse one that is not a JSON object."""
    try:
        try:
            return _read(body, body)
        except msgspec.DecodeError:
            return _read(body, rawjson.mend_surrogates(body))
    except RecursionError:
        raise Refusal(400, "The request body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The request body is not a JSON object: {error}") from None


def _read(original: bytes, body: bytes) -> Body:
    if len(body) > MAX_COMMAS and body.count(b",") > MAX_COMMAS:
        named = {"model": msgspec.json.decode(body, type=_Envelope).model}
        return Body(original, body, rawjson.string_at(named, "model"), _NO_LIMIT, None, None)
    fields = rawjson.split_object(body)
    limit = bytes(fields.get("max_tokens", _NULL))
    max_tokens = int(limit) if limit.isdigit() and len(limit) < 10 else _NO_LIMIT
    model = rawjson.string_at(fields, "model")
    return Body(original, body, model, max_tokens, fields, _split(fields))


def for_model(body: Body, model: str) -> Body:
    """The body with this model, and with no repeated field that a provider might read instead."""
    if body.fields is None:
        raise Refusal(400, f"The request body has more than {MAX_COMMAS:,} commas.")
    fields = body.fields if model == body.model else {**body.fields, "model": rawjson.raw(model)}
    data = rawjson.encode(fields)
    if model == body.model and (
        data == body.mended or data.translate(None, _SPACE) == body.mended.translate(None, _SPACE)
    ):
        return body
    prompt = body.prompt and replace(body.prompt, fields=fields)
    return Body(data, data, model, body.max_tokens, fields, prompt)


def _split(fields: Object) -> Prompt | None:
    system, tools = fields.get("system", _NULL), fields.get("tools", _NULL)
    try:
        turns = parse_turns(fields.get("messages", _NULL))
        first = next((n for n, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        return Prompt(
            fields,
            system=[] if system == _NULL else blocks_of(system),
            tools=[] if tools == _NULL else parse_tools(tools),
            opening=turns[:first],
            history=turns[first:],
        )
    except msgspec.ValidationError:
        return None


def write(prompt: Prompt, body: Body) -> bytes:
    """The bytes for a rewritten prompt. Whatever equals the client's own is left as it came."""
    asked = body.prompt
    if asked is None or prompt == asked:
        return body.mended
    fields = dict(prompt.fields)
    if prompt.system != asked.system:
        fields["system"] = rawjson.raw(prompt.system)
        if not prompt.system:
            del fields["system"]
    if prompt.tools != asked.tools:
        fields["tools"] = Raw(join(prompt.tools))
    if prompt.turns != asked.turns:
        fields["messages"] = Raw(join(prompt.turns))
    return rawjson.encode(fields)


def error_body(status: int, message: str) -> bytes:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": f"Permafrost: {message}"}
    return rawjson.encode({"type": "error", "error": error})


def error_event(status: int, message: str) -> bytes:
    return b"event: error\ndata: " + error_body(status, message) + b"\n\n"
