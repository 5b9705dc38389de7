"""Recorded traffic: JSON Lines, a request a line, plain or xz-compressed."""

import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from permafrost.dialects.targets import Target, target_of
from permafrost.settings.spelling import counted

MAX_LINE_BYTES = 256 * 1024 * 1024

# Whatever stands ahead of these is the provider's root.
_CALL = re.compile(r"/(?:messages|chat/completions|responses|models/[^/]+:\w+)$")


class TraceError(Exception):
    pass


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """`reply` holds content blocks as Messages has them, or None where the request failed.

    A record with `lost` is no request. It says how many the recorder left out, for each reason.
    """

    t: float
    method: str
    path: str
    headers: list[tuple[str, str]]
    body: str
    reply: list[dict[str, Any]] | None
    provider: str = ""
    upstream: str = ""
    cache: str = ""
    model: str = ""  # that it went to, which the operator may have forced
    id: str = ""  # of the reply, which a later request may name
    lost: dict[str, int] = {}

    @property
    def target(self) -> Target | None:
        return call_at(self.path)

    def line(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode() + b"\n"


def call_at(path: str) -> Target | None:
    """None unless it is a call to a model."""
    found = _CALL.search(path.partition("?")[0].rstrip("/"))
    target = target_of(f"/v1{found[0]}") if found else None
    return target if target and target.spends else None


def losses(lost: dict[str, int]) -> list[str]:
    return [f"Not recorded: {counted(n, 'request')}, because {why}." for why, n in lost.items()]


def read(path: Path) -> Iterator[Record]:
    number = 0
    try:
        with lzma.open(path) if path.suffix.lower() == ".xz" else path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                number += 1
                if text := line.decode("utf-8-sig").strip():
                    yield msgspec.convert(json.loads(text), Record)
    except UnicodeDecodeError:
        advice = "A compressed file must be named .xz."
        raise TraceError(f"{path}, line {number}: not text in UTF-8. {advice}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise TraceError(f"{path}, line {number}: not one request in JSON: {error}") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise TraceError(f"cannot read {path}: {error}") from None
