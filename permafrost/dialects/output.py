"""Measures the model's text in a stream, for as long as the provider has given no count of it."""

import re

from permafrost.dialects.calls import Calls
from permafrost.dialects.names import DialectName

_BYTES_PER_TOKEN = 4
_BATCH = 4096  # one search of many events is cheaper than a search of each


def _strings_under(names: bytes) -> bytes:
    return rb'"(?:%s)": ?"([^"\\\r\n]*(?:\\[^\r\n][^"\\\r\n]*)*)' % names


# Signatures and images are left out, and so are the events that repeat what has been said.
_TEXT: dict[DialectName, re.Pattern[bytes]] = {
    "messages": re.compile(_strings_under(b"text|thinking|partial_json")),
    "chat": re.compile(_strings_under(b"content|reasoning_content|reasoning|arguments|refusal")),
    "responses": re.compile(_strings_under(b"delta")),
    # A call's arguments are not in a string, and are taken to fill the rest of their event.
    "gemini": re.compile(rb'"(?:text": ?"|args": ?(?=\{))(\{"[^\r\n]*|(?:[^"\\\r\n]+|\\.)*)'),
}


class OutputText:
    def __init__(self, dialect: DialectName, calls: Calls) -> None:
        self._calls = calls
        self._pattern = _TEXT[dialect]
        self._waiting = bytearray()
        self._bytes = 0

    def add(self, lines: bytes) -> None:
        self._waiting += lines
        if len(self._waiting) > _BATCH:
            self.measure()

    def add_long(self, ends: bytes, size: int) -> None:
        """For a line of which only the ends were kept. Text that runs on is taken to fill it."""
        if any(
            found.start() < len(ends) // 2 <= found.end() for found in self._pattern.finditer(ends)
        ):
            self._bytes += size - len(ends)
        self.add(ends + b"\n")

    def tokens(self) -> int:
        self.measure()
        return self._bytes // _BYTES_PER_TOKEN

    def measure(self) -> None:
        text = b" ".join(found := self._pattern.findall(self._waiting))
        self._calls.read_lines(self._waiting)
        self._waiting.clear()
        # An escape stands for fewer bytes than it takes.
        escapes = text.count(b"\\") - text.count(b"\\\\") + 2 * text.count(b"\\u")
        self._bytes += sum(map(len, found)) - escapes
