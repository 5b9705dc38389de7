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
    return _in_texts([text for text in texts if _has_any(text)], rules)


@memoised(len)
def _has_any(text: str) -> bool:
    """Few descriptions have, and this is quicker than to find their sections."""
    return bool(volatile.count(text[:MAX_SEARCHED]))


def _in_texts(texts: list[str], rules: Rules) -> Counter[str]:
    unknown = (part for text in texts for rule, part in rules.sections(text) if rule is None)
    return volatile.count("\n".join(unknown)[:MAX_SEARCHED])
