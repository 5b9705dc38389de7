"""Counts the values in a head that tend to vary, for the doctor's report."""

from collections import Counter

from permafrost.align import volatile
from permafrost.align.head import Head
from permafrost.align.rules import Rules
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import parse_tools

MAX_SEARCHED = 128 * 1024  # characters


def volatile_found(head: Head, rules: Rules) -> Counter[str]:
    """How many dates, ids and hashes it holds in text that no rule knows."""
    texts = head.system_texts() + head.opening_texts()
    return _in_texts(texts, rules) + _in_tools(head.tools, rules)


@memoised(lambda tools, _: len(tools))
def _in_tools(tools: bytes, rules: Rules) -> Counter[str]:
    texts = (tool.description for tool in parse_tools(tools))
    # Few descriptions have any, and to count is quicker than to find their sections.
    return _in_texts([text for text in texts if _counted(text[:MAX_SEARCHED])], rules)


_counted = memoised(len)(volatile.count)


def _in_texts(texts: list[str], rules: Rules) -> Counter[str]:
    found, room = Counter[str](), MAX_SEARCHED
    for part in (part for text in texts for rule, part in rules.sections(text) if rule is None):
        if room > 0 and (counts := _counted(part[:room])):
            found.update(counts)
        room -= len(part) + 1
    return found
