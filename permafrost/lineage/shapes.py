"""Measures a request as the client sent it and as it was sent on, to estimate the savings."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from permafrost.align.head import TASK_SLOT, Head, task_of
from permafrost.dialects.prompt import Prompt, parse_tools, parse_turns, text_of
from permafrost.profiles import Model

MAX_SEGMENTS = 4096

_READ_BY_THE_MODEL = frozenset(
    {
        "text",
        "thinking",
        "input",
        "content",
        "arguments",
        "output",
        "functionCall",
        "functionResponse",
    }
)

# For each line or tool of a head, in rendered order: the hash and the size of the prefix it ends.
Outline = list[tuple[int, int]]


class Shape(msgspec.Struct, frozen=True):
    """Hashes of the client's head: of its bytes, and of what the model would read of it."""

    spelt: int = 0
    rendered: int = 0


@dataclass(frozen=True)
class Shapes:
    """The outlines are empty unless the client's head renders differently from its parent's."""

    sent_bytes: int
    added_bytes: int
    before: Shape
    now: Shape
    asked: Outline = field(default_factory=list)
    sent: Outline = field(default_factory=list)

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
    sent_bytes = _rendered_bytes(sent, model)
    shapes = Shapes(sent_bytes, sent_bytes - _rendered_bytes(asked, model), before, before)
    spelt = xxh3_64_intdigest(b"".join([setting.encode(), *msgspec.structs.astuple(asked_head)]))
    if spelt == before.spelt:
        return shapes

    def outline(head: Head) -> Outline:
        segments = _segments(head, asked, model)
        chain, size = xxh3_64(setting.encode()), 0
        prefixes = [(chain.intdigest(), 0)]
        for segment in islice(segments, MAX_SEGMENTS):
            chain.update(segment + b"\n")
            size += len(segment) + 1
            prefixes.append((chain.intdigest(), size))
        return prefixes

    own = outline(asked_head)
    shapes = replace(shapes, now=Shape(spelt, rendered=own[-1][0]))
    if shapes.now.rendered == before.rendered:
        return shapes
    return replace(shapes, asked=own, sent=outline(sent_head))


def _segments(head: Head, prompt: Prompt, model: Model) -> Iterator[bytes]:
    for text in head.system_texts():
        yield from text.encode().split(b"\n")
    for tool in parse_tools(head.tools):
        if model.in_head(tool.deferred):
            yield tool.json
    task = task_of(prompt)
    for turn in parse_turns(head.opening):
        for block in turn.blocks:
            yield from text_of(next(task) if block == TASK_SLOT else block).encode().split(b"\n")


def _rendered_bytes(prompt: Prompt, model: Model) -> int:
    """About how much the model reads. Only differences and ratios of this are used."""
    loaded = prompt.references()
    tools = (tool for tool in prompt.tools if model.in_head(tool.deferred) or tool.name in loaded)
    blocks = [*prompt.system, *(block for turn in prompt.turns for block in turn.blocks)]
    sizes = (len(v) for block in blocks for k, v in block.items() if k in _READ_BY_THE_MODEL)
    return sum(len(tool.unmarked().json) for tool in tools) + sum(sizes)
