"""Reads a request's body in its dialect, and writes it again."""

from dataclasses import dataclass, replace

import msgspec
from msgspec import Raw

from permafrost.dialects import rawjson
from permafrost.dialects.dialect import Dialect
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import Object
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES, Target

# Splitting makes an object per value. No prompt that fits a context window has this many.
MAX_COMMAS = 1_000_000

_NO_LIMIT = 10**9
_SPACE = b" \t\r\n"


@dataclass(frozen=True)
class Body:
    """A request as it came. `prompt` is None if it is stateful, or of a shape that is not known.

    `mended` is the body with any half emoji replaced, which is what `prompt` was read from.
    """

    dialect: Dialect
    original: bytes
    mended: bytes
    model: str
    streamed: bool
    max_tokens: int = _NO_LIMIT
    fields: Object | None = None  # None if there are too many values to split
    prompt: Prompt | None = None


class _Envelope(msgspec.Struct):
    model: Raw = rawjson.NULL


def read(data: bytes, target: Target = TO_MESSAGES) -> Body:
    """Split a request body, or refuse one that is not a JSON object."""
    try:
        try:
            return _read(data, data, target)
        except msgspec.DecodeError:
            return _read(data, rawjson.mend_surrogates(data), target)
    except RecursionError:
        raise Refusal(400, "The request body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The request body is not a JSON object: {error}") from None


def _read(original: bytes, data: bytes, target: Target) -> Body:
    dialect = target.dialect
    if len(data) > MAX_COMMAS and data.count(b",") > MAX_COMMAS:
        named = {"model": msgspec.json.decode(data, type=_Envelope).model}
        model = target.model or rawjson.string_at(named, "model")
        return Body(dialect, original, data, model, target.streamed)
    fields = rawjson.split_object(data)
    limit = dialect.max_tokens(fields)
    try:
        prompt = None if dialect.is_stateful(fields) else dialect.split(fields)
    except msgspec.ValidationError:
        prompt = None
    return Body(
        dialect,
        original,
        data,
        target.model or rawjson.string_at(fields, "model"),
        target.streamed or fields.get("stream") == rawjson.TRUE,
        _NO_LIMIT if limit is None else limit,
        fields,
        prompt,
    )


def for_model(body: Body, model: str) -> Body:
    """The body with this model, and with no repeated field that a provider might read instead."""
    if body.fields is None:
        raise Refusal(400, f"The request body has more than {MAX_COMMAS:,} commas.")
    if model != body.model or body.dialect.name == "gemini":
        fields = body.dialect.with_model(body.fields, model)
        if model != body.model or fields != body.fields:
            return replace(with_fields(body, fields), model=model)
    data = rawjson.encode(body.fields)
    if data == body.mended or data.translate(None, _SPACE) == body.mended.translate(None, _SPACE):
        return body
    return replace(body, original=data, mended=data)


def with_fields(body: Body, fields: Object) -> Body:
    """For a change to fields that are no part of the prompt."""
    data, prompt = rawjson.encode(fields), body.prompt and replace(body.prompt, fields=fields)
    return replace(body, original=data, mended=data, fields=fields, prompt=prompt)


def write(prompt: Prompt, body: Body) -> bytes:
    """The bytes for a rewritten prompt. Whatever equals the client's own is left as it came."""
    if body.prompt is None or prompt == body.prompt:
        return body.mended
    return rawjson.encode(body.dialect.spell(prompt, body.prompt))
