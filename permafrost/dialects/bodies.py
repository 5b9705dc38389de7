"""Reads a request's body in its dialect, and writes it again."""

import re
import secrets

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from permafrost.dialects import rawjson
from permafrost.dialects.dialect import Dialect
from permafrost.dialects.history import History, TurnIndex, Turns
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import Object
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.scanning import count
from permafrost.dialects.targets import TO_MESSAGES, Target

# Splitting makes an object per value. No prompt that fits a context window has this many.
MAX_COMMAS = 1_000_000
MAX_OBJECTS = 200_000

# A turn that no client can spell, which stands for the indexed ones while the rest is parsed.
_STAND_IN = b'{"role":"%%b","content":"%b"}' % secrets.token_hex().encode()
_USUAL_LIMIT = 128 * 1024  # on output, which is taken to hold where a request sets none
_BETWEEN = re.compile(rb'\s*[{,]\s*("[^"]*")\s*:\s*')


class Body(msgspec.Struct, frozen=True):
    """A request as it came. `prompt` is None if it is stateful, or of a shape that is not known.

    `mended` is the body with any half emoji replaced, which is what `prompt` was read from.
    """

    dialect: Dialect
    original: bytes
    mended: bytes
    model: str
    streamed: bool
    max_tokens: int = _USUAL_LIMIT
    fields: Object | None = None  # None if there are too many values to split
    prompt: Prompt | None = None
    unindexed: Object = {}  # the fields without the indexed turns
    repeats: bool = False  # it may give a field twice
    was_mended: bool = False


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


def skim(original: bytes, target: Target, indexed: TurnIndex) -> Body | None:
    """Parses all but the indexed turns. None if the rest is such that it has to be read whole.

    `indexed` must come from a body that was the same as this one up to the end of those turns.
    """
    data = rawjson.mend_surrogates(original) if indexed.mended else original
    dialect, span = target.dialect, indexed.span
    stand_in = _STAND_IN % dialect.model_role.encode()
    rest = b"".join([data[: span.start], stand_in, memoryview(data)[span.stop :]])
    commas = rest.count(b",") + indexed.commas if len(data) > 3 * MAX_OBJECTS else 0
    if commas > MAX_COMMAS or (commas > MAX_OBJECTS and count(data, b"{") > MAX_OBJECTS):
        return None
    try:
        body = _read(rest, rest, target)
    except rawjson.UNREADABLE:
        return None
    prompt = body.prompt
    if not (prompt and prompt.history and prompt.history[0].json == stand_in):
        return None
    before, _, after = bytes(prompt.fields[dialect.turns_field]).partition(stand_in)
    turns = memoryview(data)[span.start - len(before) : span.stop + len(after)]
    fields = {**prompt.fields, dialect.turns_field: Raw(turns)}
    history = History(Turns(prompt.history.recent[1:]), indexed, data, dialect.turn)
    return replace(
        body,
        original=original,
        mended=data,
        fields=fields,
        prompt=replace(prompt, fields=fields, history=history),
        was_mended=data is not original,
    )


def _read(original: bytes, data: bytes, target: Target) -> Body:
    dialect = target.dialect
    commas = count(data, b",") if len(data) > 3 * MAX_OBJECTS else 0
    crowded = commas > MAX_OBJECTS and count(data, b"{") > MAX_OBJECTS
    most = MAX_OBJECTS if crowded else MAX_COMMAS
    for closer in (rawjson.most_separators, rawjson.separators):
        commas = closer(data) if commas > most else commas
    if commas > MAX_COMMAS:
        named = {"model": msgspec.json.decode(data, type=_Envelope).model}
        model = target.model or rawjson.string_at(named, "model")
        return Body(dialect, original, data, model, target.streamed)
    fields = rawjson.split_object(data)
    limit = dialect.max_tokens(fields)
    try:
        prompt = None if commas > most or dialect.is_stateful(fields) else dialect.split(fields)
    except msgspec.ValidationError:
        prompt = None
    return Body(
        dialect,
        original,
        data,
        target.model or rawjson.string_at(fields, "model"),
        target.streamed or fields.get("stream") == rawjson.TRUE,
        _USUAL_LIMIT if limit is None else limit,
        fields,
        prompt and replace(prompt, history=replace(prompt.history, body=data)),
        fields,
        _repeats(data, fields),
        data is not original,
    )


def _repeats(data: bytes, fields: Object) -> bool:
    """Whether there is more in the body than its fields, once each, and white space."""
    if len(data) == 1 + 4 * len(fields) + sum(map(len, fields)) + sum(map(len, fields.values())):
        return False
    at = 0
    for name, value in fields.items():
        lead = _BETWEEN.match(data, at)
        if not (lead and lead[1] == rawjson.encode(name) and data.startswith(value, lead.end())):
            return True
        at = lead.end() + len(value)
    return data[at:].strip() not in (b"}", b"{}")


def for_model(body: Body, model: str) -> Body:
    """The body with this model, and with no repeated field that a provider might read instead."""
    if body.fields is None:
        raise Refusal(400, f"The request body has more than {MAX_COMMAS:,} values.")
    if model != body.model or body.dialect.name == "gemini":
        fields = body.dialect.with_model(body.fields, model)
        if model != body.model or fields != body.fields:
            return replace(_with_fields(body, fields), model=model)
    return _with_fields(body, body.fields) if body.repeats else body


def _with_fields(body: Body, fields: Object) -> Body:
    """For a change to fields that are no part of the prompt."""
    data = rawjson.join_object(fields)
    prompt = body.prompt and replace(body.prompt, fields=fields)
    return replace(body, original=data, mended=data, fields=fields, prompt=prompt, repeats=False)


def write(prompt: Prompt, body: Body) -> bytes:
    """The bytes for a rewritten prompt. Whatever equals the client's own is left as it came."""
    if body.prompt is None or prompt == body.prompt:
        return body.mended
    return rawjson.join_object(body.dialect.spell(prompt, body.prompt))
