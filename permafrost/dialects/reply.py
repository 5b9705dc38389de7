"""Reads usage from a Messages reply as its bytes pass, holding only a small window of them.

A stream is searched for the few lines that matter, not parsed event by event. Inside a JSON string
every quote is escaped, so a marker that is wrapped in quotes is rarely found in the model's text,
and a line that has one is parsed before it is believed.
"""

import json
import re
from dataclasses import replace
from typing import Any

from permafrost.ledger.usage import Usage

WINDOW = 64 * 1024

_MARKER = re.compile(rb'"(?:usage|message_stop|error)"')
_USAGE = re.compile(r'"usage"\s*:\s*(?=\{)')
_INPUTS = {
    "hit": "cache_read_input_tokens",
    "miss": "input_tokens",
    "write": "cache_creation_input_tokens",
}
# DeepSeek bills by the second, which despite its name counts the web searches that succeeded.
_SEARCHES = ("web_search_requests", "tool_search")
_BYTES_PER_TOKEN = 4


class Scanner:
    """`complete`: the reply reached its end. `failed`: it held an error, whatever its status.

    `final`: the provider's closing counts were seen, so `usage` is no estimate.
    """

    def __init__(self) -> None:
        self.usage = Usage()
        self.complete = False
        self.failed = False
        self.final = False

    def feed(self, data: bytes) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Call when the body has ended, cleanly or not."""
        raise NotImplementedError

    def output_seen(self) -> int:
        """A guess at the output tokens so far, for a reply that ended without its counts."""
        raise NotImplementedError

    def _merge(self, counts: Any) -> bool:
        """Later values replace earlier ones, but missing or all-zero input counts erase nothing."""
        if not isinstance(counts, dict):
            return False
        found = {name: counts[key] for name, key in _INPUTS.items() if _is_count(counts.get(key))}
        if not any(found.values()):
            found = {}
        if _is_count(counts.get("output_tokens")):
            found["output"] = counts["output_tokens"]
        tools: Any = counts.get("server_tool_use")
        for name in _SEARCHES if isinstance(tools, dict) else ():
            if _is_count(tools.get(name)) and tools[name]:
                found["searches"] = tools[name]
        self.usage = replace(self.usage, **found)
        return bool(found)


class StreamScanner(Scanner):
    def __init__(self) -> None:
        super().__init__()
        self._partial = bytearray()
        self._deltas = 0

    def feed(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._scan(bytes(self._partial) + data[:end])
            self._partial.clear()
        # The rest of a line longer than the window is dropped: none that matters is that long.
        self._partial += data[end : end + WINDOW - len(self._partial)]

    def close(self) -> None:
        self.feed(b"\n")

    def output_seen(self) -> int:
        return self._deltas

    def _scan(self, lines: bytes) -> None:
        self._deltas += lines.count(b'"content_block_delta"')
        if _MARKER.search(lines):
            for line in lines.splitlines():  # on bytes this splits at CR and LF alone
                if line.startswith(b"data:") and _MARKER.search(line):
                    self._read(_parse(line[5:]))

    def _read(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "message_start", "message": {"usage": counts}}:
                self._merge(counts)
            case {"type": "message_delta", "usage": counts}:
                self.final |= self._merge(counts)
            case {"type": "message_stop"}:
                self.complete = True
            case {"type": "error"} | {"error": dict()}:
                self.failed = True


class WholeScanner(Scanner):
    """For a reply that is one JSON object. Of a long one, only the two ends are kept."""

    def __init__(self) -> None:
        super().__init__()
        self._start = bytearray()
        self._end = bytearray()
        self._size = 0

    def feed(self, data: bytes) -> None:
        if not self._size:
            data = data.lstrip()  # a queued request is kept alive with blank lines
        self._size += len(data)
        room = WINDOW - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        del self._end[:-WINDOW]

    def close(self) -> None:
        kept = bytes(self._start + self._end)
        if len(kept) == self._size:
            reply = _parse(kept)
            self.complete = bool(reply)
            self.failed = isinstance(reply.get("error"), dict)
            self.final = self._merge(reply.get("usage"))
        else:
            self.complete = kept.rstrip().endswith(b"}")
            self.final = self.complete and self._merge(_last_usage(kept))

    def output_seen(self) -> int:
        return self._size // _BYTES_PER_TOKEN


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 10**8


def _parse(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _last_usage(data: bytes) -> Any:
    text = data.decode(errors="replace")
    for match in reversed(list(_USAGE.finditer(text))):
        try:
            counts, _ = json.JSONDecoder().raw_decode(text, match.end())
        except (ValueError, RecursionError):
            continue
        if "input_tokens" in counts:
            return counts
    return None
