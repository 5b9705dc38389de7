"""Picks, from the remembered requests, the one that a request continues."""

from collections.abc import Callable

from msgspec import Struct

from permafrost.align.head import Head
from permafrost.align.tool_order import kit_of
from permafrost.dialects.parts import parse_tools
from permafrost.dialects.rawjson import canonical
from permafrost.lineage.ancestry import Ancestry
from permafrost.lineage.loose import stems_of
from permafrost.lineage.newest import OPENING
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.resent import first_of
from permafrost.lineage.snapshot import Snapshot


class Relatives(Struct, frozen=True):
    """`parent` is the longest ancestor, and the only source of pins.

    `predecessor` is the request whose hit this one should have had. It is the parent, unless the
    history or the opening has been edited since a later request of the same conversation.
    """

    parent: Snapshot | None = None
    predecessor: Snapshot | None = None
    latest: Snapshot | None = None  # of the same conversation, if that is not the parent
    better_equipped: Snapshot | None = None  # it had the same tools, and a passing one too
    unfinished: tuple[Snapshot, ...] = ()  # one may be the parent, but for a tail
    summed_up: Snapshot | None = None  # the last turn ahead of the compaction that this follows


def find(request: ParsedRequest, under: Callable[[bytes], list[Snapshot]]) -> Relatives:
    """`under` gives one key's snapshots under a handle or a root, newest first."""
    ancestry, head, client = request.ancestry, request.head, request.client

    def fitness(snapshot: Snapshot) -> tuple[float, ...]:
        same_agent = (snapshot.session, snapshot.agent) == (client.session, client.agent)
        # A note can make up for most differences, but never for a tool's parameters.
        fits = not _redefines(snapshot.pins.told.tools, head.tools)
        return fits, *_likeness(snapshot, head), snapshot.pins.position, same_agent, snapshot.at

    # A side request or a fork may have been first to send the newest turn, under a head of its own.
    candidates: list[Snapshot] = []
    last_reply_at, same_task = ancestry.last_reply_at, under(ancestry.root)
    for position, handles in ancestry.handles_after(-1) if same_task else ():  # as any ancestor has
        if candidates and position < last_reply_at:
            break
        for handle in handles:
            candidates += under(handle)
    parent = candidates[0] if len(candidates) == 1 else max(candidates, key=fitness, default=None)
    latest = next((v for v in same_task if parent and v.lineage == parent.lineage), None)
    latest = None if latest is parent else latest
    equipped = None if parent and ancestry.turns else next(iter(under(kit_of(head.tools)[0])), None)
    thread = under(ancestry.thread) if follows_compaction(request, parent) else ()
    summed_up = next((snapshot for snapshot in thread if snapshot.turns), None)
    if is_next_turn(ancestry, parent):
        # A tail that looks like the context of an opening leaves the chain as it was.
        lost = parent and parent.loose and len(head.opening) < len(parent.pins.told.opening)
        unfinished = (parent,) if parent and lost else ()
        return Relatives(parent, parent, latest, equipped, unfinished, summed_up)

    # The model's turns that follow the parent were answers to requests that are not ancestors.
    known = len(parent.turns) if parent else 0
    later = set(ancestry.turns[known:])
    if parent is None and not ancestry.compacted:  # even the task may have been edited, or dropped
        same_task = [*same_task, *under(ancestry.thread)]
    relatives = (snapshot for snapshot in same_task if later.intersection(snapshot.turns[known:]))
    predecessor = next(relatives, parent) or first_of(request, same_task)
    return Relatives(parent, predecessor, latest, equipped, _unfinished(request, under), summed_up)


def follows_compaction(request: ParsedRequest, parent: Snapshot | None) -> bool:
    """Whether it is the first request after one, in a session that has a name to be found by."""
    line = request.ancestry
    return bool(line.compacted and request.client.session and not (parent and line.turns))


def _unfinished(
    request: ParsedRequest, under: Callable[[bytes], list[Snapshot]]
) -> tuple[Snapshot, ...]:
    """Those that hold their last text, which may have had a tail. The likeliest come first."""
    line, who = request.ancestry, (request.client.session, request.client.agent)
    names = line.root, *stems_of(request.prompt), line.thread
    found = {
        one.id: one
        for name in names
        for one in under(name)
        if one.loose and (one.session, one.agent) == who
        if one.loose.start == OPENING or one.root == line.root
    }
    system = request.head.system
    return tuple(sorted(found.values(), key=lambda one: (one.pins.told.system != system, -one.at)))


def is_complete(ancestry: Ancestry, parent: Snapshot | None) -> bool:
    """Whether the links that were not traced would have made no difference."""
    return not ancestry.first or (parent is not None and ancestry.first <= ancestry.last_reply_at)


def is_certain(ancestry: Ancestry, head: Head, parent: Snapshot | None) -> bool:
    """Whether no other request could be a better parent."""
    return is_next_turn(ancestry, parent) and not (parent and any(_likeness(parent, head)))


def _likeness(snapshot: Snapshot, head: Head) -> tuple[int, ...]:
    """Minus the number of lines, and of tools, that only one of the two heads has."""

    def apart(was: bytes, now: bytes, cut: Callable[[bytes], frozenset[bytes]]) -> int:
        return 0 if was == now or (old := cut(was)) == (new := cut(now)) else -len(old ^ new)

    told = snapshot.pins.told
    return (
        apart(told.system, head.system, _lines),
        apart(told.tools, head.tools, lambda tools: parse_tools(tools).spellings),
        apart(told.opening, head.opening, _lines),
    )


def _redefines(was: bytes, now: bytes) -> bool:
    if was == now:
        return False
    earlier = {tool.name: tool for tool in parse_tools(was)}
    pairs = ((earlier.get(tool.name, tool), tool) for tool in parse_tools(now))
    return any(
        canonical(bytes(old.parameters)) != canonical(bytes(new.parameters))
        for old, new in pairs
        if old.json != new.json
    )


def _lines(json: bytes) -> frozenset[bytes]:
    return frozenset(json.split(rb"\n"))


def is_next_turn(ancestry: Ancestry, parent: Snapshot | None) -> bool:
    """Whether there was no room for a request between the parent and this one."""
    if parent is None:
        return ancestry.last_reply < 0
    return ancestry.replies(len(parent.turns)) <= 1
