"""Picks, from the remembered requests, the one that a request continues."""

from collections.abc import Callable
from dataclasses import dataclass

from permafrost.align.head import Head
from permafrost.dialects.client import Client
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


def find(
    ancestry: Ancestry, head: Head, client: Client, under: Callable[[bytes], list[Visit]]
) -> Kin:
    """`under` gives one key's visits under a handle or a root, newest first."""

    def likeness(visit: Visit) -> tuple[bool, ...]:
        told = visit.pins.told
        return (
            told.system == head.system,
            told.opening == head.opening,
            len(told.tools) == len(head.tools),  # their order may be pinned
            (visit.session, visit.agent) == (client.session, client.agent),
        )

    parent = None
    for handle in ancestry.handles_after(-1):
        if visits := under(handle):
            link = ancestry.links[visits[0].pins.position]
            candidates = [visit for name in link for visit in under(name)]
            parent = max(candidates, key=lambda visit: (likeness(visit), visit.at))
            break
    if is_next_turn(ancestry, parent):
        return Kin(parent, parent)

    # The model's turns that follow the parent were answers to requests that are not ancestors.
    known = len(parent.turns) if parent else 0
    later = set(ancestry.turns[known:])
    relatives = (v for v in under(ancestry.root) if later.intersection(v.turns[known:]))
    return Kin(parent, next(relatives, parent))


def is_next_turn(ancestry: Ancestry, parent: Visit | None) -> bool:
    """Whether there was no room for a request between the parent and this one."""
    if parent is None:
        return not ancestry.replies
    return sum(reply >= len(parent.turns) for reply in ancestry.replies) <= 1


def edited_turn(ancestry: Ancestry, earlier: Visit) -> int | None:
    """The first message of the earlier history that differs although the model has answered it."""
    pairs = enumerate(zip(earlier.turns, ancestry.turns, strict=False))
    first = next((number for number, (was, now) in pairs if was != now), None)
    return first if first is not None and ancestry.replies[-1] >= first else None
