"""Estimates what a request would have cost had it gone to the provider as the client sent it.

While the client's head stays the same, going direct would hit just what the proxied request hit.
When the head is new or has changed, a shadow of the provider's cache, which holds hashes of the
heads seen so far, says how far a direct request would have matched. Sizes are in bytes, and become
tokens by the ratio that the provider reported for the lineage.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from cachetools import LRUCache
from xxhash import xxh3_64

from permafrost.align.head import TASK_SLOT, Head
from permafrost.dialects.prompt import parse_tools, parse_turns, text_of
from permafrost.ledger.usage import Usage
from permafrost.lineage.visit import Promise, Visit
from permafrost.profiles import Profile

MAX_SEGMENTS = 4096
MAX_PREFIXES = 100_000

# For each line or tool of a head, in rendered order: the hash and the size of the prefix it ends.
Outline = list[tuple[int, int]]


@dataclass(frozen=True)
class Shapes:
    """The outlines are empty if the client's head is its parent's.

    `told` and `told_before` identify the client's rendered head, now and in the parent.
    """

    sent_bytes: int
    added_bytes: int
    asked: Outline = field(default_factory=list)
    sent: Outline = field(default_factory=list)
    told: int = 0
    told_before: int = 0

    def unaligned(self) -> "Shapes":
        own = self.sent_bytes - self.added_bytes
        return replace(self, sent_bytes=own, added_bytes=0, sent=self.asked, told_before=0)


def outline(
    setting: str, head: Head, task: tuple[bytes, int], references: Collection[str]
) -> Outline:
    chain, size = xxh3_64(setting.encode()), 0
    prefixes = [(chain.intdigest(), 0)]
    for segment, length in islice(_segments(head, task, references), MAX_SEGMENTS):
        chain.update(segment + b"\n")
        size += length
        prefixes.append((chain.intdigest(), size))
    return prefixes


def _segments(
    head: Head, task: tuple[bytes, int], references: Collection[str]
) -> Iterator[tuple[bytes, int]]:
    def lines(text: str) -> Iterator[tuple[bytes, int]]:
        return ((line, len(line) + 1) for line in text.encode().split(b"\n"))

    for text in head.system_texts():
        yield from lines(text)
    for tool in parse_tools(head.tools):
        if not tool.deferred or tool.name in references:
            yield tool.json, len(tool.json)
    for turn in parse_turns(head.opening):
        for block in turn.blocks:
            if block == TASK_SLOT:
                yield task
                task = b"", 0
            else:
                yield from lines(text_of(block))


class Shadow:
    def __init__(self) -> None:
        # Whether each prefix has been seen where two prompts part, which makes it a stored unit.
        self._direct: LRUCache[int, bool] = LRUCache(MAX_PREFIXES)
        self._proxied: LRUCache[int, bool] = LRUCache(MAX_PREFIXES)
        # How long each lineage was when its client left a head, in case it returns to it.
        self._left_at: LRUCache[tuple[str, int], int] = LRUCache(MAX_PREFIXES // 10)

    def direct_usage(
        self,
        shapes: Shapes,
        visit: Visit,
        promise: Promise | None,
        kept: bool,
        usage: Usage,
        profile: Profile,
    ) -> Usage:
        """`visit` has been answered; `kept` says that it was sent under its parent's head."""
        prompt = max(0, usage.prompt - visit.promise.added)
        added_before = promise.added if promise else 0
        hit = (
            usage.hit - added_before if promise and usage.hit >= promise.tokens // 2 else usage.hit
        )
        if shapes.asked and shapes.told != shapes.told_before:
            direct = _reach(self._direct, shapes.asked, visit.tokens_per_byte, profile)
            proxied = _reach(self._proxied, shapes.sent, visit.tokens_per_byte, profile)
            if promise and shapes.told_before:
                self._left_at[visit.lineage, shapes.told_before] = promise.tokens - added_before
            if promise and kept:
                hit = min(hit, max(direct, self._left_at.get((visit.lineage, shapes.told), 0)))
            elif proxied > direct:
                # A hit beyond the shadow's comes from before it began, and is not claimed.
                unexplained = usage.hit - proxied > profile.unit_interval
                hit = usage.hit - (proxied - direct) if unexplained else min(usage.hit, direct)
        hit = max(0, min(hit, prompt))
        return Usage(hit=hit, miss=prompt - hit, output=usage.output)


def _reach(seen: LRUCache[int, bool], head: Outline, density: float, profile: Profile) -> int:
    """The tokens of this head that the provider's rule would hit. The head is then remembered."""
    shared, unit, last = 0, 0, None
    for prefix, size in head:
        if prefix not in seen:
            break
        shared, last = size, prefix
        unit = size if seen[prefix] else unit
    for prefix, _ in head:
        seen.setdefault(prefix, False)
    seen[head[-1][0]] = True
    if last is not None:
        seen[last] = True
    at_intervals = int(shared * density) // profile.unit_interval * profile.unit_interval
    tokens = max(int(unit * density), at_intervals)
    return tokens - tokens % profile.grain
