"""Spots trouble that shows only over several of a key's requests."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from permafrost.align import volatile
from permafrost.align.state import Break
from permafrost.memory.sizes import size_of

REPEATS = 3  # once or twice is an accident
_LINES_WATCHED = 32
_LEAD = 24  # characters ahead of a value, by which its line is known
_TURNS_WATCHED = 20
_WORTH_CACHING = 1024  # tokens


@dataclass(frozen=True)
class Alarm:
    kind: str
    message: str


class Patterns:
    def __init__(self) -> None:
        self._spellings: dict[str, list[str]] = {}  # the latest is last
        self._watched_bytes = 0
        self._tails: deque[bool] = deque(maxlen=_TURNS_WATCHED)
        self._kept: deque[tuple[int, int]] = deque(maxlen=_TURNS_WATCHED)

    @property
    def size(self) -> int:
        return 8000 + self._watched_bytes

    def saw_miss(self, reason: Break) -> None:
        """Only a line that has cost something is watched."""
        for line in reason.now.split("\n"):
            before, value, _ = volatile.masked(line).partition("\0")
            if value and line not in reason.was.split("\n"):
                name = f"{reason.where} {before[-_LEAD:]}"
                spellings = self._spellings[name] = self._spellings.pop(name, [])
                if len(self._spellings) > _LINES_WATCHED:
                    del self._spellings[next(iter(self._spellings))]
                if line not in spellings:
                    spellings[:] = [*spellings, line][-REPEATS:]
                    self._watched_bytes = size_of(list(self._spellings.items()))
                return

    def saw_turn(self, tail_moved: bool) -> None:
        """A tail counts only if moving it lost more than a tail must."""
        self._tails.append(tail_moved)

    def saw_unchanged_prefix(self, promised: int, hit: int) -> None:
        if promised >= _WORTH_CACHING:
            self._kept.append((promised, min(hit, promised)))

    def alarms(self) -> Iterator[Alarm]:
        for spellings in self._spellings.values():
            if len(spellings) == REPEATS:
                was, now = spellings[-2:]
                yield Alarm(
                    "volatile_text",
                    f"A line of the head keeps changing: it was {was!r} and is now {now!r}. All "
                    "after it is billed again each time. Remove it, or send it in a user message.",
                )
        if sum(self._tails) >= REPEATS:
            yield Alarm(
                "moving_tail",
                "On turn after turn, the client takes text off the end of its last prompt, and "
                "what stood ahead of that text is billed again.",
            )
        promised, hit = (sum(pair[n] for pair in self._kept) for n in (0, 1))
        if len(self._kept) >= REPEATS and hit < promised / 5:
            yield Alarm(
                "upstream_hardly_caches",
                f"The upstream hit {hit / promised:.0%} of prefixes that had not changed. It may "
                "be an aggregator that spreads requests over several caches, or has none.",
            )
