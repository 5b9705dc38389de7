"""A model of a provider's cache, for prompts that were never sent. It holds hashes and counts.

A prompt is a chain of segments: the lines and tools of its head, and the blocks of its history. A
request hits the longest stored unit that it begins with. Units are stored where a prompt ends,
where two part, and at fixed intervals. Bytes become tokens by the provider's own count of each
whole prompt, shared out over the segments that were new in it.
"""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from msgspec import Struct
from xxhash import xxh3_64

from permafrost.align.cache_control import markers_in
from permafrost.align.head import billing_blocks
from permafrost.align.state import tools_hidden
from permafrost.dialects.history import Numbers
from permafrost.dialects.parts import Block, Turn, is_text, readable_bytes, text_of, unmarked
from permafrost.dialects.prompt import Prompt
from permafrost.lineage.ancestry import spelling
from permafrost.memory.prefixes import PrefixTable
from permafrost.providers import Model, Profile

MAX_SEGMENTS = 20_000  # of one prompt; the rest counts as one
_PREFIX_BYTES = 128
_LEAST_BYTES = 128  # shorter lines are joined, since no cache has so fine a grain


class Chain(Struct, frozen=True):
    """The hash and the size of each prefix. `reply_at` is where the model last began to speak."""

    prefixes: Numbers
    sizes: Numbers
    reply_at: int
    is_cached: bool


def chain_of(prompt: Prompt, cache: str, profile: Profile, model: Model) -> Chain:
    """`cache` is all that splits the provider's cache."""
    digest, size, reply_at = xxh3_64(cache.encode()), 0, -1
    prefixes, sizes = array("Q"), array("Q")

    def add(segments: Iterator[tuple[bytes, int]]) -> None:
        nonlocal size
        for data, length in segments:
            digest.update(data + b"\0")
            size += length
            del prefixes[MAX_SEGMENTS:], sizes[MAX_SEGMENTS:]
            prefixes.append(digest.intdigest())
            sizes.append(size)

    add(_head(prompt, profile, model))
    role = ""
    for turn in (t for n in range(len(prompt.history)) for t in prompt.history.at(n)):
        if turn.role == "assistant" and role != turn.role:
            reply_at = len(prefixes)
        role = turn.role
        add(_whole(turn, block) for block in turn.blocks)
    return Chain(
        prefixes, sizes, reply_at, profile.cache != "ephemeral" or bool(markers_in(prompt))
    )


def _head(prompt: Prompt, profile: Profile, model: Model) -> Iterator[tuple[bytes, int]]:
    unread = 0 if "drop_billing" in profile.steps else len(billing_blocks(prompt))
    system = [line for block in prompt.system[unread:] for line in _lines(block)]
    declared = () if tools_hidden(prompt) else prompt.tools.unmarked()
    tools = [(tool.json, len(tool.json)) for tool in declared if model.in_head(tool.deferred)]
    yield from tools + system if profile.cache == "ephemeral" else system + tools
    for turn in prompt.opening:
        yield turn.role.encode(), 1
        for block in turn.blocks:
            yield from _lines(block)


def _lines(block: Block) -> Iterator[tuple[bytes, int]]:
    if not is_text(block):
        yield spelling(block), readable_bytes([block])
        return
    text, start = text_of(block).encode(errors="replace"), 0
    while start < len(text):
        end = text.find(b"\n", start + _LEAST_BYTES) + 1 or len(text)
        yield text[start:end], end - start
        start = end


def _whole(turn: Turn, block: Block) -> tuple[bytes, int]:
    return turn.role.encode() + spelling(block), readable_bytes([unmarked(block)]) + 1


@dataclass(slots=True)
class _Prefix:
    tokens: int
    used_at: float
    is_unit: bool = False
    output: int | None = None  # of the reply, if a prompt ended here


class Reach(Struct, frozen=True):
    """`tokens` is what would hit. If that is a whole earlier prompt, `of_prompt` is its part."""

    tokens: int = 0
    of_prompt: int = 0
    used_at: float = -math.inf


class ShadowCache:
    def __init__(self, max_bytes: int) -> None:
        self._prefixes: PrefixTable[_Prefix] = PrefixTable(max_bytes, _PREFIX_BYTES)

    def reach(self, chain: Chain, since: float, profile: Profile, model: Model) -> Reach:
        """As if all that has not been used after `since` had lapsed."""
        held = list(self._held(chain, since)) if chain.is_cached else []
        if not held:
            return Reach()
        found = Reach()
        for length, prefix in enumerate(held, 1):
            if prefix.output is not None:
                echoed = prefix.output * (length == chain.reply_at)
                found = Reach(prefix.tokens + echoed, prefix.tokens, prefix.used_at)
            elif prefix.is_unit and model.shares_heads:
                found = Reach(prefix.tokens, 0, prefix.used_at)
        whole = held[-1].tokens - held[-1].tokens % profile.unit_interval
        if model.shares_heads and whole > found.tokens:
            found = Reach(whole, 0, held[-1].used_at)
        tokens = found.tokens - found.tokens % profile.grain
        return (
            Reach(tokens, found.of_prompt, found.used_at)
            if tokens >= profile.minimum(model)
            else Reach()
        )

    def store(
        self, key: str, chain: Chain, tokens: int, output: int, since: float, now: float
    ) -> None:
        if not (chain.is_cached and chain.prefixes):
            return
        held = list(self._held(chain, since))
        known, size = (held[-1].tokens, chain.sizes[len(held) - 1]) if held else (0, 0)
        density = max(0, tokens - known) / max(1, chain.sizes[-1] - size)
        new = islice(chain.sizes, len(held), None)
        prefixes = held + [_Prefix(known + round((end - size) * density), now) for end in new]
        if held:
            held[-1].is_unit = True
        prefixes[-1].tokens, prefixes[-1].output = tokens, output
        for prefix in held:
            prefix.used_at = now
        self._prefixes.put(key, chain.prefixes, prefixes)

    def _held(self, chain: Chain, since: float) -> Iterator[_Prefix]:
        known = self._prefixes.known(chain.prefixes)
        return takewhile(lambda prefix: prefix.used_at > since, known)
