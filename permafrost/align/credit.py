"""Names the rules, shapes and kinds of learning that had a part in a request."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from permafrost.align.head import Head
from permafrost.align.rules import BY_SHAPE, Rule, Rules
from permafrost.dialects.memo import memoised
from permafrost.learning.learned import Learned


class Source(NamedTuple):
    """Its name is a constant or a rule's, and never text of a prompt."""

    by: Literal["wording", "shape", "learning"]
    name: str


class Credit(NamedTuple):
    """What was `seen` in a new head, and what `acted`: moved, lifted, noted or dropped text."""

    seen: frozenset[Source] = frozenset()
    acted: frozenset[Source] = frozenset()


NO_CREDIT = Credit()
CHANGED_VALUE = Source("shape", "value that changed between turns")
_FOLDER, _CLOCK = Source("shape", "own folder"), Source("shape", "today's date or time")
_ORDER = Source("learning", "shared files and entries")
# By the name that stands in a head in place of the value.
_LIFTED = {
    b"folder": _FOLDER,
    b"path": _FOLDER,
    b"date": _CLOCK,
    b"time": _CLOCK,
    b"name": Source("shape", "name of a branch, user or host"),
    b"value": Source("learning", "values that vary"),
}
_NAME = re.compile(rb"<(%b) \d{1,6}>" % b"|".join(_LIFTED))

WITHOUT_WORDING = tuple(
    dict.fromkeys(
        [*(Source("shape", kind) for kind in BY_SHAPE), CHANGED_VALUE, *_LIFTED.values(), _ORDER]
    )
)


def of_rules(rules: Iterable[Rule]) -> frozenset[Source]:
    return frozenset(
        Source("wording", rule.name) if rule.name else Source("shape", rule.source)
        for rule in rules
        if rule.name or rule.source in BY_SHAPE
    )


def of_a_new_head(told: Head, sent: Head, rules: Rules, learned: Learned, moved: bool) -> Credit:
    """`moved` says that the head was made a shared one."""
    texts = [*told.system_texts(), *told.opening_texts()]
    found = {rule for text in texts for rule, _ in rules.sections(text) if rule}
    if not moved:
        return Credit(of_rules(found))
    acted = {_LIFTED[kind] for kind in _names(sent) - _names(told)}
    acted |= {_ORDER} if learned.personal else set()
    acted |= of_rules(rule for rule in found if rule.moves_from or rule.personal)
    return Credit(of_rules(found) | acted, frozenset(acted))


def _names(head: Head) -> set[bytes]:
    return {*_NAME.findall(head.system), *_in_tools(head.tools), *_NAME.findall(head.opening)}


@memoised(len)
def _in_tools(tools: bytes) -> frozenset[bytes]:
    return frozenset(_NAME.findall(tools))
