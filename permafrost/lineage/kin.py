"""Picks, from the remembered requests, the one that a request continues."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from permafrost.align.head import Head
from permafrost.dialects.client import Client
from permafrost.dialects.rawjson import split_array
from permafrost.lineage.ancestry import Ancestry
from permafrost.lineage.visit import Visit


@dataclass(frozen=True)
class Kin:
    """`parent` is the longest ancestor, and the only source of pins.

    `predecessor` is the request whose hit this one should have had. It is the parent, unless the
    history or the opening has been edited since a later request of the same conversation.
    """

    parent: Visit | None = None
    predecessor: Visit | None = None
    latest: Visit | None = None  # of the same conversation, if that is not the parent


def find(
    ancestry: Ancestry, head: Head, client: Client, under: Callable[[bytes], list[Visit]]
) -> Kin:
    """`under` gives one key's visits under a handle or a root, newest first."""

    def fitness(visit: Visit) -> tuple[float, ...]:
        same_agent = (visit.session, visit.agent) == (client.session, client.agent)
        return *_likeness(visit, head), visit.pins.position, same_agent, visit.at

    # A side request or a fork may have been first to send the newest turn, under a head of its own.
    candidates: list[Visit] = []
    for position in ancestry.positions_after(-1):
        if candidates and position < ancestry.last_reply_at:
            break
        candidates += [visit for handle in ancestry.links[position] for visit in under(handle)]
    parent = max(candidates, key=fitness, default=None)
    same_task = under(ancestry.root)
    latest = next((v for v in same_task if parent and v.lineage == parent.lineage), None)
    latest = None if latest is parent else latest
    if _is_next_turn(ancestry, parent):
        return Kin(parent, parent, latest)

    # The model's turns that follow the parent were answers to requests that are not ancestors.
    known = len(parent.turns) if parent else 0
    later = set(ancestry.turns[known:])
    if parent is None and not ancestry.compacted:  # even the task may have been edited, or dropped
        same_task = [*same_task, *under(ancestry.thread)]
    relatives = (visit for visit in same_task if later.intersection(visit.turns[known:]))
    return Kin(parent, next(relatives, parent), latest)


def is_certain(ancestry: Ancestry, head: Head, parent: Visit | None) -> bool:
    """Whether no other request could be a better parent."""
    return _is_next_turn(ancestry, parent) and not (parent and any(_likeness(parent, head)))


def _likeness(visit: Visit, head: Head) -> tuple[int, ...]:
    """Minus the number of lines, and of tools, that only one of the two heads has."""

    def apart(was: bytes, now: bytes, cut: Callable[[bytes], Iterable[bytes]]) -> int:
        return 0 if was == now else -len(set(cut(was)) ^ set(cut(now)))

    told = visit.pins.told
    return (
        apart(told.system, head.system, _lines),
        apart(told.tools, head.tools, lambda tools: map(bytes, split_array(tools))),
        apart(told.opening, head.opening, _lines),
    )


def _lines(json: bytes) -> list[bytes]:
    return json.split(rb"\n")


def _is_next_turn(ancestry: Ancestry, parent: Visit | None) -> bool:
    """Whether there was no room for a request between the parent and this one."""
    if parent is None:
        return not ancestry.replies
    return sum(reply >= len(parent.turns) for reply in ancestry.replies) <= 1


def edited_turn(ancestry: Ancestry, earlier: Visit) -> int | None:
    """The first message of the earlier history that differs although the model has answered it."""
    pairs = enumerate(zip(earlier.turns, ancestry.turns, strict=False))
    first = next((number for number, (was, now) in pairs if was != now), None)
    return first if first is not None and ancestry.replies[-1] >= first else None
