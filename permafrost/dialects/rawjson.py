"""JSON split one level at a time, so that the values that nobody touches keep their bytes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Raw

from permafrost.dialects.scanning import count, translate

Object = dict[str, Raw]
Piece = bytes | memoryview | Raw
Spelling = dict[str, Raw | list[Piece]]  # an object, in which a list stands for an array

# A split checks little more than brackets and quotes, so reading a part of it can still fail.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

NULL, TRUE, FALSE = Raw(b"null"), Raw(b"true"), Raw(b"false")

split_object = msgspec.json.Decoder(Object).decode
split_array = msgspec.json.Decoder(list[Raw]).decode
split_objects = msgspec.json.Decoder(list[Object]).decode
read_string = msgspec.json.Decoder(str).decode
encode = msgspec.json.Encoder().encode

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_SMALL = 64 * 1024  # the encoder copies all that it has each time that its buffer grows
_AT_ONCE = 12 * 1024 * 1024
_WINDOW = 64 * 1024
_SPARSE = 32  # bytes for each comma
_QUOTE, _BRACKET, _BRACE = b'"[{'
# What cannot follow a comma outside a string becomes an x, and so does what cannot precede one.
_AFTER, _BEFORE = (
    bytes(byte if byte in b', \t\r\n"0123456789' + own else ord("x") for byte in range(256))
    for own in (b"{[-tfn", b"}]el")
)
# Escaped backslashes and whole pairs are matched only so that the scan steps over them.
_SURROGATES = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


def raw(value: object) -> Raw:
    return Raw(encode(value))


def join_object(fields: Mapping[str, Raw | list[Piece]]) -> bytes:
    values = fields.values()
    if list not in map(type, values) and sum(map(len, values)) <= _SMALL:
        return encode(fields)
    pieces: list[Piece] = [b"{"]
    for name, value in fields.items():
        pieces.append((b",%b:" if len(pieces) > 1 else b"%b:") % encode(name))
        if isinstance(value, list):
            items: list[Piece] = [b","] * (2 * len(value) - 1)
            items[::2] = value
            pieces += b"[", *items, b"]"
        else:
            pieces.append(value)
    pieces.append(b"}")
    return joined(pieces)


def join_sorted(fields: Object) -> bytes:
    if sum(map(len, fields.values())) <= _SMALL:
        return _encode_sorted(fields)
    return join_object({name: fields[name] for name in sorted(fields)})


def array_of(objects: Iterable[Object]) -> Raw:
    spelt = b",".join(map(join_object, objects))
    return Raw(b"".join([b"[", spelt, b"]"]))


def copy(value: bytes | Raw) -> bytes:
    return bytes(value) if len(value) <= _AT_ONCE else joined([value])


def joined(pieces: Sequence[Piece]) -> bytes:
    """Other threads go on while a great deal is joined, but only if it is all plain bytes."""
    if sum(map(len, pieces)) <= _AT_ONCE:
        return b"".join(pieces)
    views, step = [memoryview(piece) for piece in pieces], _AT_ONCE // 8
    return b"".join([bytes(v[at : at + step]) for v in views for at in range(0, len(v), step)])


def most_separators(data: bytes | memoryview) -> int:
    """A quick upper bound. If commas are dense, it leaves out those that no value could touch."""
    if (found := count(data, b",")) * _SPARSE <= len(data):
        return found
    for at in range(0, len(data), _WINDOW):
        window = memoryview(data)[at : at + _WINDOW]
        after, before = translate(window, _AFTER), translate(window, _BEFORE)
        found -= max(count(after, b",x") + count(after, b", x"), count(before, b"x,"))
    return found


def separators(data: bytes) -> int:
    """The commas outside strings. Splitting makes about one object for each."""
    found, in_string, escape = 0, 0, b""
    for at in range(0, len(data), _WINDOW):
        text = (escape + data[at : at + _WINDOW]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        found += b"".join(parts[in_string::2]).count(b",")
        in_string = (in_string + len(parts) - 1) % 2
    return found


def is_string(value: Raw) -> bool:
    return memoryview(value)[0] == _QUOTE


def is_array(value: Raw) -> bool:
    return memoryview(value)[0] == _BRACKET


def is_object(value: Raw) -> bool:
    return memoryview(value)[0] == _BRACE


def is_given(fields: Object, name: str) -> bool:
    return fields.get(name, NULL) != NULL


def count_at(fields: Object, *names: str) -> int | None:
    """The whole number under the first of the names that has one."""
    texts = (bytes(fields.get(name, NULL)) for name in names)
    return next((int(text) for text in texts if text.isdigit() and len(text) < 10), None)


def objects_at(fields: Object, name: str) -> list[Object]:
    """The objects in the array under `name`, without whatever else is there."""
    value = fields.get(name, NULL)
    return [split_object(v) for v in split_array(value) if is_object(v)] if is_array(value) else []


def without(fields: Object, *names: str) -> Object:
    return {name: value for name, value in fields.items() if name not in names}


def string_at(fields: Object, name: str) -> str:
    """The string under `name`, or an empty one if something else or nothing is there."""
    value = fields.get(name)
    return read_string(value) if value is not None and is_string(value) else ""


def object_at(fields: Object, name: str) -> Object:
    """The object under `name`, or an empty one if something else or nothing is there."""
    value = fields.get(name)
    return split_object(value) if value is not None and is_object(value) else {}


def mend_surrogates(body: bytes) -> bytes:
    """Replace each half of an emoji, as JavaScript leaves when it cuts a string, with U+FFFD."""
    return _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)


def unescaped(value: bytes) -> str:
    """For searching, with no object made per value. A quote within a string becomes `'`."""
    value = value.replace(rb"\\", rb"\u005c").replace(rb"\"", b"'").replace(rb"\u0022", b"'")
    quoted = value.replace(b'"', rb"\"").decode("latin-1")
    return str(json.loads(f'"{quoted}"', strict=False))


def canonical(value: bytes) -> str:
    """A form that is equal for values that are equal as JSON. For comparing, never for sending."""
    # A float would round, so a fraction is compared by its spelling.
    return json.dumps(json.loads(value, parse_float=lambda text: {"\0": text}), sort_keys=True)
