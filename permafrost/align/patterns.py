"""Spots trouble that shows only over several of a key's requests."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from cachetools import LRUCache

from permafrost.align import volatile
from permafrost.align.changes import EXCERPT
from permafrost.align.head import Head
from permafrost.align.rules import Rules
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import parse_tools

REPEATS = 3  # once or twice is an accident
_LINES_WATCHED = 32
_TURNS_WATCHED = 20
_WORTH_CACHING = 1024  # tokens


@dataclass(frozen=True)
class Alarm:
    kind: str
    message: str


def volatile_lines(head: Head, rules: Rules) -> list[str]:
    """Lines of a head that hold a date, an id or a hash, and that no rule knows."""
    system, opening = _in_texts(head.system_texts(), rules), _in_texts(head.opening_texts(), rules)
    return list(islice(chain(system, _in_tools(head.tools, rules), opening), _LINES_WATCHED))


@memoised(lambda tools, _: len(tools) + _LINES_WATCHED * 4 * EXCERPT)
def _in_tools(tools: bytes, rules: Rules) -> list[str]:
    texts = (tool.description for tool in parse_tools(tools))
    return list(islice(_in_texts(texts, rules), _LINES_WATCHED))


def _in_texts(texts: Iterable[str], rules: Rules) -> Iterator[str]:
    for text in texts:
        for rule, section in rules.sections(text):
            if rule is None:
                yield from volatile.lines_with_tokens(section, EXCERPT)


class Patterns:
    def __init__(self) -> None:
        self.volatile_found: Counter[str] = Counter()
        self._spellings: LRUCache[str, list[str]] = LRUCache(_LINES_WATCHED)
        self._tails: deque[bool] = deque(maxlen=_TURNS_WATCHED)
        self._kept: deque[tuple[int, int]] = deque(maxlen=_TURNS_WATCHED)

    def saw_head(self, lines: list[str]) -> None:
        self.volatile_found = volatile.count("\n".join(lines))
        alike: dict[str, list[str]] = defaultdict(list)
        for line in lines:
            alike[volatile.masked(line)].append(line)
        for shape, group in alike.items():
            spellings, spelling = self._spellings.setdefault(shape, []), "\n".join(group)
            if spelling not in spellings:
                spellings[:] = [*spellings, spelling][-REPEATS:]

    def saw_turn(self, tail_moved: bool) -> None:
        self._tails.append(tail_moved)

    def saw_unchanged_prefix(self, promised: int, hit: int) -> None:
        if promised >= _WORTH_CACHING:
            self._kept.append((promised, min(hit, promised)))

    def alarms(self) -> Iterator[Alarm]:
        for spellings in self._spellings.values():
            if len(spellings) == REPEATS:
                was, now = (spelling[: 2 * EXCERPT] for spelling in spellings[-2:])
                yield Alarm(
                    "volatile_text",
                    f"A line of the head keeps changing: it was {was!r} and is now {now!r}. All "
                    "after it is billed again each time. Remove it, or send it in a user message.",
                )
        if sum(self._tails) >= REPEATS:
            yield Alarm(
                "moving_tail",
                "Text is appended to the newest message and taken away on the next turn, so the "
                "end of each prompt is billed twice. Leave it in the history once it is sent.",
            )
        promised, hit = (sum(pair[n] for pair in self._kept) for n in (0, 1))
        if len(self._kept) >= REPEATS and hit < promised / 5:
            yield Alarm(
                "upstream_hardly_caches",
                f"The upstream hit {hit / promised:.0%} of prefixes that had not changed. It may "
                "be an aggregator that spreads requests over several caches, or has none.",
            )
