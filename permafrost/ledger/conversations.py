"""Tells a session's main conversation from its subagents and side requests."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MAIN, SUBAGENT, SIDE, OTHER = "main", "subagent", "side request", "conversation"
# These give a conversation a new opening, and so a new lineage.
CONTINUING = ("compaction", "history_edited")


class Branch(NamedTuple):
    """One lineage of a session. `aside` is SUBAGENT or SIDE, if its client said so."""

    lineage: str
    aside: str
    requests: int
    tokens: int
    continues: bool


def names(branches: Sequence[Branch], has_main: bool) -> dict[str, str]:
    """By lineage, of branches that are in the order in which they began.

    Not every client marks what it sends aside, so the main conversation is the largest of the rest.
    """
    chain_of, lengths = dict[str, str](), Counter[str]()
    for branch in branches if has_main else ():
        if not branch.aside:
            goes_on = lengths and (branch.continues or not branch.lineage)
            chain = lengths.most_common(1)[0][0] if goes_on else branch.lineage
            chain_of[branch.lineage] = chain
            lengths[chain] += branch.tokens + branch.requests
    main = lengths.most_common(1)[0][0] if lengths else None
    found, seen = dict[str, str](), Counter[str]()
    for branch in branches:
        if not branch.aside and main is not None and chain_of[branch.lineage] == main:
            found[branch.lineage] = MAIN
        else:
            seen[kind := branch.aside or OTHER] += 1
            found.setdefault(branch.lineage, f"{kind} {seen[kind]}")
    return found
