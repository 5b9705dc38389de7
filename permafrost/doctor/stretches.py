"""Cuts a head, as it was sent, into the stretches by which it is compared with others.

A stretch is a tool, or the text from one seal or marker to the next. The cache answers a guess at
a sealed stretch only if all of it is right, so nothing finer is ever compared between keys.
"""

from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from typing import Literal

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from permafrost.align import scope, wording
from permafrost.align.head import Head
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import parse_tools
from permafrost.providers import Model

Place = Literal["system", "tools", "opening"]

MAX_TOOLS = 512
STANDS_ALONE = 1024  # characters. Less could be guessed, so it matches only with what is before it.
MAX_CUTS = 32  # in the system prompt, and in the opening


class Stretch(Struct, frozen=True):
    """`text` is without its seal, and `name` is a tool's. Other keys are compared if `shared`."""

    place: Place
    digest: int
    size: int
    text: str
    shared: bool
    name: str = ""
    sealed: bool = False

    @property
    def is_mcp(self) -> bool:
        return self.name.startswith("mcp__")

    @property
    def is_built_in(self) -> bool:
        return self.place == "tools" and not self.is_mcp


def stretches(head: Head, marker: str, model: Model, tools_first: bool) -> list[Stretch]:
    """In the provider's order, up to the task. With no `marker`, only tools are shared."""
    ahead = takewhile(lambda text: text is not None, head.opening_with_slots())
    system_text = "\n".join(head.system_texts())
    opening_text = "\n".join([text or "" for text in ahead])
    end = max(0, (system_text + opening_text).find(marker))
    system = _cut("system", system_text, end)
    opening = _cut("opening", opening_text, max(0, end - len(system_text)))
    tools = [tool for deferred, tool in _tools(head.tools) if model.in_head(deferred)]
    return [*tools, *system, *opening] if tools_first else [*system, *tools, *opening]


def _cut(place: Place, whole: str, shared_until: int) -> Iterator[Stretch]:
    ahead, behind = whole[:shared_until], whole[shared_until:]
    cuts = [0, *(seal.start() for seal in islice(scope.LINE.finditer(ahead), MAX_CUTS))]
    parts = [(ahead[a:b], True) for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
    digest = 0
    for part, shared in (*parts, (behind, False)):
        if text := scope.LINE.sub("", part).strip("\n"):
            data = part.rstrip("\n").encode()
            digest = xxh3_64_intdigest(data, seed=digest if len(text) < STANDS_ALONE else 0)
            sealed = shared and bool(scope.LINE.match(part))
            yield Stretch(place, digest, len(data), text, shared, sealed=sealed)


def bytes_behind_the_task(head: Head) -> int:
    behind = dropwhile(lambda text: text is not None, head.opening_with_slots())
    return sum(len(text.encode()) for text in behind if text)


@memoised(lambda tools: 3 * len(tools))
def _tools(tools: bytes) -> list[tuple[bool, Stretch]]:
    found = []
    for tool in islice(parse_tools(tools), MAX_TOOLS):
        text = f"{tool.description}\n{bytes(tool.parameters).decode(errors='replace')}"
        personal = scope.LINE.search(text) or wording.has_a_home(text)
        digest, text = xxh3_64_intdigest(tool.json), scope.LINE.sub("", text).lstrip("\n")
        stretch = Stretch("tools", digest, len(tool.json), text, not personal, tool.name)
        found.append((tool.deferred, stretch))
    return found
