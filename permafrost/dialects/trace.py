"""Recorded traffic: JSON Lines, a request a line, plain or xz-compressed."""

import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

MAX_LINE_BYTES = 256 * 1024 * 1024


class TraceError(Exception):
    pass


class Record(msgspec.Struct, frozen=True):
    """`reply` holds content blocks, or None where the request failed or generated nothing."""

    t: float
    method: str
    path: str
    headers: list[tuple[str, str]]
    body: str
    reply: list[dict[str, Any]] | None

    @property
    def is_answered_message(self) -> bool:
        return bool(self.reply) and self.path.partition("?")[0].rstrip("/").endswith("/messages")

    def line(self) -> bytes:
        return json.dumps(msgspec.structs.asdict(self)).encode() + b"\n"


def read(path: Path) -> Iterator[Record]:
    number = 0
    try:
        with lzma.open(path) if path.suffix.lower() == ".xz" else path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                number += 1
                if text := line.decode("utf-8-sig").strip():
                    yield msgspec.convert(json.loads(text), Record)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        expected = "a request in JSON and UTF-8 (a compressed file must be named .xz)"
        raise TraceError(f"{path}, line {number}: not {expected}: {error}") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def content_of(reply: bytes, streamed: bool) -> list[dict[str, Any]]:
    """The content blocks of a whole Messages reply."""
    if not streamed:
        return list(json.loads(reply)["content"])
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for line in reply.splitlines():
        event = json.loads(line[5:]) if line.startswith(b"data:") else {}
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event.get("type") == "content_block_delta":
            for name in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                pieces.setdefault((event["index"], name), []).append(event["delta"][name])
    for (index, name), parts in pieces.items():
        if name == "partial_json":
            blocks[index]["input"] = json.loads("".join(parts) or "{}")
        else:
            blocks[index][name] = blocks[index].get(name, "") + "".join(parts)
    return list(blocks.values())
