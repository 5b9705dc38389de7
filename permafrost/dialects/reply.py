"""Reads usage from a reply as its bytes pass, holding only a window of them.

A stream is searched for the few lines that matter, not parsed event by event. Inside a JSON string
every quote is escaped, so a marker that is wrapped in quotes is rarely found in the model's text,
and a line that has one is parsed before it is believed.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from permafrost.dialects import scanning
from permafrost.dialects.calls import Calls
from permafrost.dialects.dialect import Dialect, Progress, is_count, read_timings
from permafrost.dialects.messages import MESSAGES
from permafrost.dialects.output import OutputText

_BYTES_PER_TOKEN = 4
_SHORT = 1024  # in more bytes than this, plain words are quicker to find than a pattern
_LINE_END = re.compile(rb"[\r\n]")


class _Ends:
    """Bytes of any length, of which the first and the last `window` are kept."""

    def __init__(self, window: int) -> None:
        self.size = 0
        self.kept = bytearray()
        self._window = window

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self.kept += data
        if len(self.kept) > 3 * self._window:
            del self.kept[self._window : -self._window]

    def take(self) -> tuple[bytes, bool]:
        """What is kept, whatever the pieces that it came in, and whether that is all of it."""
        del self.kept[self._window : -self._window]
        result = bytes(self.kept), len(self.kept) == self.size
        self.size, self.kept = 0, bytearray()
        return result


class Scanner(Progress):
    def __init__(self, dialect: Dialect = MESSAGES) -> None:
        super().__init__()
        self._dialect = dialect
        self._partial = _Ends(dialect.window)
        self._output = 0
        self.calls = Calls()

    @property
    def begun(self) -> bool:
        """Whether the provider has read the prompt. Pings do not show that."""
        return self.usage.prompt > 0

    @property
    def has_output(self) -> bool:
        return self._output > 0

    def feed(self, data: bytes) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Call when the body has ended, cleanly or not."""
        raise NotImplementedError

    def output_seen(self) -> int:
        """A guess at the output tokens so far, for a reply that ended without its counts."""
        return self._output


class StreamScanner(Scanner):
    def __init__(self, dialect: Dialect = MESSAGES) -> None:
        super().__init__(dialect)
        self._text = OutputText(dialect.name, self.calls)

    def output_seen(self) -> int:
        """An event that carries output has at least one token."""
        return max(self._output, self._text.tokens())

    @property
    def begun(self) -> bool:
        return self._output > 0 or self.usage.prompt > 0

    def feed(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end and self._partial.size:
            first = min(at for at in (data.find(b"\n"), data.find(b"\r")) if at >= 0)
            self._partial.add(data[:first])
            self._scan_partial()
            self._scan(data[first:end])
        elif end:
            self._scan(data[:end])
        if end < len(data):
            self._partial.add(data[end:])

    def close(self) -> None:
        self.feed(b"\n")
        self._text.measure()
        self.complete |= self.finished

    def _scan_partial(self) -> None:
        size = self._partial.size
        line, whole = self._partial.take()
        if whole:
            self._scan(line + b"\n")
        elif line.startswith(b"data:"):
            text = line.decode(errors="replace")
            self._output += self._dialect.delta in line
            self._text.add_long(line, size)
            self._dialect.read_ends(text, _last_usage(text, self._dialect), self)

    def _scan(self, lines: bytes) -> None:
        dialect = self._dialect
        self._output += scanning.count(lines, dialect.delta)
        self._text.add(lines)
        for line in self._lines_with_words(lines) if len(lines) > _SHORT else lines.splitlines():
            if line.startswith(b"data:") and dialect.telling.search(line):
                self._read(line[5:])

    def _lines_with_words(self, lines: bytes) -> Iterator[bytes]:
        """Those that may be telling, in order."""
        end, ahead = 0, [(-1, word) for word in self._dialect.telling_words]
        while True:
            ahead = [(at if at >= end else scanning.find(lines, w, end), w) for at, w in ahead]
            if not (ahead := [(at, word) for at, word in ahead if at >= 0]):
                return
            at, _ = min(ahead)
            start = max(end, lines.rfind(b"\n", end, at) + 1)
            start = max(start, lines.rfind(b"\r", start, at) + 1)
            end = found.start() if (found := _LINE_END.search(lines, at)) else len(lines)
            yield lines[start:end]

    def _read(self, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            self.complete, self.final = True, self.usage.prompt > 0
        elif isinstance(event := _parse(data), dict):
            self._dialect.read_event(event, self)
            read_timings(event, self)


class WholeScanner(Scanner):
    """For a reply that is one JSON value: an object, or Gemini's stream as an array of them."""

    def feed(self, data: bytes) -> None:
        # A queued request is kept alive with blank lines.
        self._partial.add(data if self._partial.size else data.lstrip())
        self._output = self._partial.size // _BYTES_PER_TOKEN

    def close(self) -> None:
        if not self._partial.size:
            return
        kept, whole = self._partial.take()
        if whole:
            reply = _parse(kept)
        elif kept.rstrip().endswith((b"}", b"]")):
            text = kept.decode(errors="replace")
            reply = self._dialect.outline(text, _last_usage(text, self._dialect))
        else:
            return
        for part in reply if isinstance(reply, list) else [reply]:
            if part and isinstance(part, dict):
                self.complete = True
                self.calls.read_blocks(part.get("content"))
                self._dialect.read_whole(part, self)


def scanner_for(dialect: Dialect, streamed: bool) -> Scanner:
    return StreamScanner(dialect) if streamed else WholeScanner(dialect)


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _last_usage(text: str, dialect: Dialect) -> Any:
    for match in list(re.finditer(rf'"{dialect.usage_field}"\s*:\s*(?=\{{)', text))[:-9:-1]:
        try:
            counts, _ = json.JSONDecoder().raw_decode(text, match.end())
        except (ValueError, RecursionError):
            continue
        if any(map(is_count, counts.values())):
            return counts
    return None
