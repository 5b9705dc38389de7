"""Measures a request as the client sent it and as it was sent on, to estimate the savings."""

from array import array
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import accumulate, chain, islice

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_intdigest

from permafrost.align.head import Head, task_of
from permafrost.dialects.history import Numbers
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import parse_tools, readable_bytes, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model

MAX_SEGMENTS = 4096


class Outline(msgspec.Struct, frozen=True):
    """For each line or tool of a head, in rendered order: the prefix that it ends."""

    prefixes: Numbers
    sizes: Numbers


class Shape(msgspec.Struct, frozen=True):
    """Hashes of the client's head: of its bytes, and of what the model would read of it."""

    spelt: int = 0
    rendered: int = 0


class Shapes(msgspec.Struct, frozen=True):
    """There are no outlines unless the client's head renders differently from its parent's."""

    sent_bytes: int
    added_bytes: int
    before: Shape
    now: Shape
    asked: Outline | None = None
    sent: Outline | None = None

    def unaligned(self) -> "Shapes":
        own = self.sent_bytes - self.added_bytes
        return replace(self, sent_bytes=own, added_bytes=0, sent=self.asked)


def measure(
    asked: Prompt,
    asked_head: Head,
    sent: Prompt,
    sent_head: Head,
    setting: str,
    model: Model,
    before: Shape,
) -> Shapes:
    """`setting` is whatever else splits the cache, or is rendered ahead of the head."""
    history = asked.history.readable_bytes()
    sent_bytes = _head_bytes(sent, sent_head, model) + history + sent.history.readable_growth()
    added = sent_bytes - _head_bytes(asked, asked_head, model) - history
    shapes = Shapes(sent_bytes, added, before, before)
    spelt = xxh3_64_intdigest(b"".join([setting.encode(), *msgspec.structs.astuple(asked_head)]))
    if spelt == before.spelt:
        return shapes

    def outline(head: Head) -> Outline:
        segments = [*islice(chain.from_iterable(_segments(head, asked, model)), MAX_SEGMENTS)]
        hashed = xxh3_64(setting.encode())
        prefixes, update, digest = [hashed.intdigest()], hashed.update, hashed.intdigest
        for segment in segments:
            update(segment)
            prefixes.append(digest())
        return Outline(array("Q", prefixes), array("I", accumulate(map(len, segments), initial=0)))

    own = outline(asked_head)
    shapes = replace(shapes, now=Shape(spelt, rendered=own.prefixes[-1]))
    if shapes.now.rendered == before.rendered:
        return shapes
    return replace(shapes, asked=own, sent=outline(sent_head))


def _segments(head: Head, prompt: Prompt, model: Model) -> Iterator[Iterable[bytes]]:
    """Each ends in a line feed."""
    yield from map(_lines, head.system_texts())
    in_head = {deferred: model.in_head(deferred) for deferred in (False, True)}
    yield [tool.json + b"\n" for tool in parse_tools(head.tools) if in_head[tool.deferred]]
    task = task_of(prompt)
    for own in head.opening_with_slots():
        yield _lines(text_of(next(task)) if own is None else own)


def _lines(text: str) -> Iterable[bytes]:
    return BytesIO(text.encode() + b"\n")


def _head_bytes(prompt: Prompt, head: Head, model: Model) -> int:
    """About how much of it the model reads. Only differences and ratios of this are used."""
    blocks = [*prompt.system, *(block for turn in prompt.opening for block in turn.blocks)]
    size, deferred = _tool_bytes(head.tools)
    if deferred and model.loads_tools_in_place:
        loaded = prompt.references()
        size -= sum(own for name, own in deferred if name not in loaded)
    return size + readable_bytes(blocks)


@memoised(len)
def _tool_bytes(array: bytes) -> tuple[int, list[tuple[str, int]]]:
    """Of all the tools, and of each that is deferred."""
    tools = parse_tools(array)
    return sum(len(t.json) for t in tools), [(t.name, len(t.json)) for t in tools if t.deferred]
