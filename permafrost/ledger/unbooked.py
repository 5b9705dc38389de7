"""Ledger rows as words for the log, for when no disk takes them, and the way back."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from permafrost.ledger.rows import Row

EVENT = "ledger_rows_unbooked"
ROWS_A_WORD = 40  # so that no log splits a line, and 100,000 rows do not overrun its queue

_WORD = re.compile(r"rows1:([\w+/=]*)", re.ASCII)
_MAX_BYTES = 1 << 22
_decode = msgspec.json.Decoder(dict[str, Row | None]).decode


def words(changes: Mapping[str, Row | None]) -> Iterator[tuple[int, str]]:
    """Each with the number of its rows."""
    pairs = list(changes.items())
    for at in range(0, len(pairs), ROWS_A_WORD):
        some = dict(pairs[at : at + ROWS_A_WORD])
        yield len(some), f"rows1:{b64encode(zlib.compress(msgspec.json.encode(some))).decode()}"


def found_in(lines: Iterable[str]) -> tuple[dict[str, Row | None], list[int]]:
    """The rows in a log of either format, and the numbers of the lines that are damaged.

    A line counts only by its first `event`, since a client's text can stand in a later field.
    """
    changes, damaged = dict[str, Row | None](), []
    for number, line in enumerate(lines, 1):
        event = re.search(r'\bevent\\?"?[=:] ?\\?"?(\w+)', line)
        if not event or event[1] != EVENT:
            continue
        try:
            word = _WORD.search(line)
            unpacker = zlib.decompressobj()
            text = unpacker.decompress(b64decode(word[1] if word else ""), _MAX_BYTES)
            changes |= _decode(text if unpacker.eof else b"")
        except (ValueError, zlib.error, msgspec.DecodeError):
            damaged.append(number)
    return changes, damaged
