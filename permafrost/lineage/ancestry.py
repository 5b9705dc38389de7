"""Finds the earlier requests that a request may continue.

A hash chain runs over the task and then each block of the history, blind to cache markers, to
string-or-block spelling, to where one message ends and the next of the same role begins, and to the
todo nudge. A request is filed under *handles* made from the end of its chain, and a later request
looks for a handle at each link of its own, the longest first.

A chain with a tool-call id in it is unique, and is its own handle. Two conversations can share a
chain without one ("hi", "go on"), so its handles also cover the opening, or the session and agent.
"""

from bisect import bisect_left
from dataclasses import dataclass

import msgspec
from xxhash import xxh3_128, xxh3_128_digest, xxh32_intdigest

from permafrost.align import wording
from permafrost.align.head import Head, task_of
from permafrost.align.plan import RULES_VERSION
from permafrost.align.todo_reminder import without_nudge
from permafrost.dialects import rawjson
from permafrost.dialects.client import Client
from permafrost.dialects.prompt import MARKER, Block, Prompt, is_text, results_of, text_of, unmarked

# How many of the newest links are searched. The first request is always looked for as well.
MAX_LINKS = 4096

_OPENAI_MARKER = "prompt_cache_breakpoint"
_sorted = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True)
class Ancestry:
    """`links` holds the handles of each link, from the task onwards; the last are the request's.

    `turns` has a short digest of each message of the history, to say which one was edited.
    """

    root: bytes  # of the task
    thread: bytes  # of the session and agent, or else of the system prompt
    links: list[tuple[bytes, ...]]
    places: list[tuple[int, int]]
    turns: tuple[int, ...]
    replies: tuple[int, ...]  # which of `turns` are the model's
    compacted: bool

    @property
    def handles(self) -> tuple[bytes, ...]:
        return self.links[-1]

    @property
    def last_reply_at(self) -> int:
        """The position at which the request that drew the model's latest turn ended."""
        return bisect_left(self.places, (self.replies[-1], 0)) if self.replies else 0

    def positions_after(self, position: int) -> list[int]:
        """The links to search that are longer than `position`, longest first."""
        searched = range(max(position + 1, len(self.links) - MAX_LINKS, 1), len(self.links))
        return [*reversed(searched), *([0] if position < 0 else [])]


def trace(prompt: Prompt, head: Head, client: Client) -> Ancestry:
    task = list(task_of(prompt))
    dialect = [] if prompt.dialect == "messages" else [prompt.dialect.encode()]
    chain = xxh3_128(b"\0".join([*dialect, *map(_spelling, task)]))
    root = chain.digest()
    scopes = [digest(b"opening", head.system, head.opening)]
    if client.session:
        thread = digest(b"session", rawjson.encode([client.session, client.agent]))
        scopes.append(thread)
    else:  # the whole head, to tell it from the many that may share its opening
        thread = digest(b"system", head.system)
        scopes.append(digest(scopes[0], head.tools))

    def handles() -> tuple[bytes, ...]:
        return tuple(digest(chain.digest(), s) for s in scopes) if scopes else (chain.digest(),)

    links, places, turns = [handles()], [], []
    for number, turn in enumerate(prompt.history):
        speaker = turn.role.encode() + (_sorted(turn.extras) if len(turn.fields) > 2 else b"")
        spellings = [_spelling(block) for block in turn.blocks]
        turns.append(xxh32_intdigest(b"\0".join([speaker, *spellings])))
        nudged = wording.NUDGE_HINT in turn.json
        for place, block in enumerate(turn.blocks):
            if nudged and without_nudge(turn, block, RULES_VERSION) is None:
                continue
            if scopes and rawjson.string_at(block, "type").endswith("tool_use") and "id" in block:
                scopes = []
            chain.update(b"\1%b\0%b" % (speaker, spellings[place]))
            links.append(handles())
            places.append((number, place))
    roles = [turn.role for turn in prompt.history]  # in Responses, one reply is several turns
    replies = tuple(n for n, r in enumerate(roles) if r == "assistant" and roles[n - 1 : n] != [r])
    compacted = client.compacted or any(text_of(b).startswith(wording.COMPACTED) for b in task)
    return Ancestry(root, thread, links, places, tuple(turns), replies, compacted)


def digest(*parts: bytes) -> bytes:
    return xxh3_128_digest(b"\0".join(parts))


def _spelling(block: Block) -> bytes:
    if _OPENAI_MARKER in block:
        block = rawjson.without(block, _OPENAI_MARKER)
    if is_text(block) and len(block) - (MARKER in block) == 2:
        return bytes(block["text"])
    block = unmarked(block)
    results = results_of(block)
    if len(results) == 1 and is_text(results[0]):
        block["content"] = results[0]["text"]
    return _sorted(block)
