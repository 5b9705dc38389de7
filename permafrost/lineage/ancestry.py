"""Finds the earlier requests that a request may continue.

A hash chain runs over the task and then each block of the history, blind to cache markers, to
string-or-block spelling, to where one message ends and the next of the same role begins, and to the
todo nudge. A request is filed under *handles* made from the end of its chain, and a later request
looks for a handle at each link of its own, the longest first.

A chain with a tool-call id in it is unique, and is its own handle. Two conversations can share a
chain without one ("hi", "go on"), so its handles also cover the opening, or the session and agent.
With no session, one of them leaves out what changes in an opening as time goes by.

From the first result that loads a tool, a second chain runs beside it, blind to the references that
a client takes out when the tool has gone.
"""

import re
from array import array
from collections.abc import Iterator

import msgspec
from xxhash import xxh3_128, xxh3_128_digest, xxh32_intdigest

from permafrost.align import listings, loads, volatile, wording
from permafrost.align.head import Head, task_of
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.state import Places
from permafrost.align.todo_reminder import without_nudge
from permafrost.dialects import rawjson
from permafrost.dialects.client import Client
from permafrost.dialects.history import Numbers
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import MARKER, Block, is_text, results_of, text_of, unmarked
from permafrost.dialects.prompt import Prompt

# How many of the newest links are searched. The first request is always looked for as well.
MAX_LINKS = 4096

# Handles are stored, and are made before a request's lineage is known, so no config changes these.
_SKIPPED = Rules({"todo-nudge": SHIPPED.definitions["todo-nudge"]})
(NUDGE_HINT,) = _SKIPPED.nudge_words.values()

_REPLY = re.compile(rb"(?<!a)a")
_OPENAI_MARKER = "prompt_cache_breakpoint"
_SPECIAL = frozenset({"text", MARKER, _OPENAI_MARKER})  # fields that change a block's spelling


class Trail(msgspec.Struct, frozen=True):
    """The chain as it stood after some turns, from which a later request can go on."""

    root: bytes
    chain: xxh3_128
    unique: bool  # it has a tool-call id in it
    places: Places
    turns: Numbers
    blind: xxh3_128 | None = None


class Ancestry(msgspec.Struct, frozen=True):
    """`links` holds the handles of each link from position `first`; the last are the request's.

    `turns` has a short digest of each message of the history, to say which one was edited.
    """

    root: bytes  # of the task
    thread: bytes  # of the session and agent, or else of the system prompt
    first: int
    links: list[tuple[bytes, ...]]
    places: Places
    turns: Numbers
    roles: bytes  # as `History.roles`
    compacted: bool
    trail: Trail | None

    @property
    def handles(self) -> tuple[bytes, ...]:
        return self.links[-1]

    @property
    def last_reply(self) -> int:
        """The turn with which the model's latest reply begins, or -1."""
        return reply_start(self.roles)

    @property
    def last_reply_at(self) -> int:
        """The position at which the request that drew the model's latest turn ended."""
        return self.places.before(max(0, self.last_reply))

    def replies(self, start: int, end: int | None = None) -> int:
        """How many replies begin in those turns. In Responses, one reply is several turns."""
        return len(_REPLY.findall(self.roles, start, len(self.roles) if end is None else end))

    def edited_since(self, earlier: Numbers) -> int | None:
        """The first of those turns that differs although the model has answered it."""
        answered = min(len(earlier), self.last_reply + 1)
        was, now = earlier[:answered], self.turns[:answered]
        return None if was == now else next(n for n in range(answered) if was[n] != now[n])

    def handles_after(self, position: int) -> Iterator[tuple[int, tuple[bytes, ...]]]:
        """The links to search that are longer than `position`, longest first."""
        last = len(self.places)
        for at in range(last, max(position, last - MAX_LINKS, self.first - 1, 0), -1):
            yield at, self.links[at - self.first]
        if position < 0 and not self.first:
            yield 0, self.links[0] if last else self.links[0][:2]  # a first request only repeats


def reply_start(roles: bytes) -> int:
    end = roles.rfind(b"a")
    return len(roles[:end].rstrip(b"a")) if end >= 0 else -1


def trace(
    prompt: Prompt, head: Head, client: Client, trail: Trail | None = None, pause_at: int = -1
) -> Ancestry:
    """Goes on from `trail`, if that is this prompt's, and leaves one ahead of turn `pause_at`."""
    task = list(task_of(prompt))
    dialect = [] if prompt.dialect == "messages" else [prompt.dialect.encode()]
    chain = xxh3_128(b"\0".join([*dialect, *map(spelling, task)]))
    root = chain.digest()
    scopes = [digest(b"opening", head.system, head.opening)]
    if client.session:
        thread = digest(b"session", rawjson.encode([client.session, client.agent]))
        scopes.append(thread)
    else:  # the whole head, to tell it from the many that may share its opening
        thread = digest(b"system", head.system)
        scopes.append(digest(scopes[0], head.tools))
        if not (trail and trail.root == root and trail.unique):
            scopes.append(_at_any_time(head.system, head.opening))
    places, turns, left, blind = Places(), array("I"), None, None
    if trail and trail.root == root:
        chain, scopes = trail.chain.copy(), [] if trail.unique else scopes
        places, turns = Places(trail.places), trail.turns[:]
        blind = trail.blind and trail.blind.copy()

    def handles() -> tuple[bytes, ...]:
        if scopes:
            return tuple(digest(chain.digest(), s) for s in scopes)
        return (chain.digest(), blind.digest()) if blind else (chain.digest(),)

    first, links, history = len(places), [handles()], prompt.history
    loading, nudged = (set(history.having(h, len(turns))) for h in (loads.BLIND_HINT, NUDGE_HINT))
    for number, turn in history.since(len(turns)):
        if number == pause_at:
            copy = blind and blind.copy()
            left = Trail(root, chain.copy(), not scopes, Places(places), turns[:], copy)
        speaker = turn.role.encode()
        if len(turn.fields) > 2:
            speaker += rawjson.join_sorted(turn.extras)
        spellings = lasting = [*map(spelling, turn.blocks)]
        if number in loading and (unloaded := loads.blind(turn)):
            blind = blind or chain.copy()
            lasting = [spelling(block) if block else b"" for block in unloaded]
        turns.append(xxh32_intdigest(b"\0".join([speaker, *filter(None, lasting)])))
        lead = b"\1%b\0" % speaker
        for place, block in enumerate(turn.blocks):
            if number in nudged and without_nudge(turn, block, _SKIPPED) is None:
                continue
            if scopes and rawjson.string_at(block, "type").endswith("tool_use") and "id" in block:
                scopes = []
            chain.update(lead)
            chain.update(spellings[place])
            if blind and lasting[place]:
                blind.update(lead + lasting[place])
            links.append(handles() if scopes or blind else (chain.digest(),))
            places.add(number, place)
    compacted = client.compacted or any(text_of(b).startswith(wording.COMPACTED) for b in task)
    return Ancestry(root, thread, first, links, places, turns, history.roles, compacted, left)


@memoised(lambda system, opening: len(system) + len(opening))
def _at_any_time(system: bytes, opening: bytes) -> bytes:
    """A digest that stays the same while clocks, counters and listings change."""
    head, words = Head(system, b"", opening), []
    for text in (*head.system_texts(), *head.opening_texts()):
        edges = [0, *(edge for _, *span in listings.find(text) for edge in span), len(text)]
        words += [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    said = volatile.without_clocks("\n".join(filter(None, "\n".join(words).split("\n"))))
    return digest(b"any time", said.encode(errors="replace"))


def digest(*parts: bytes) -> bytes:
    return xxh3_128_digest(b"\0".join(parts))


def spelling(block: Block) -> bytes:
    content = block.get("content")
    if _SPECIAL.isdisjoint(block) and (content is None or not rawjson.is_array(content)):
        return rawjson.join_sorted(block)
    if _OPENAI_MARKER in block:
        block = rawjson.without(block, _OPENAI_MARKER)
    if is_text(block) and len(block) - (MARKER in block) == 2:
        return rawjson.copy(block["text"])
    block = unmarked(block)
    results = results_of(block)
    if len(results) == 1 and is_text(results[0]):
        block["content"] = results[0]["text"]
    return rawjson.join_sorted(block)
