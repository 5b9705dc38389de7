"""Explains a first request's miss by the closest head that was warm.

A key's own heads are compared line by line. Of another key's, only the hashes of whole shared
stretches are given here, and the line to quote is chosen from the caller's text by its shape.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, islice, pairwise, takewhile
from operator import attrgetter

from permafrost.align import volatile, wording
from permafrost.align.state import Break, Cause
from permafrost.doctor.stretches import Stretch
from permafrost.doctor.warm_heads import Neighbour, lines_of

WORTH_TELLING = 1024  # tokens
QUOTED = 240  # characters of a line

_MAX_DENSITY = 0.4  # tokens to a byte. Pictures in the task make the measured figure too high.
_MARGIN = 0.15  # by which a size in bytes may misjudge a number of tokens
_SAME_SYSTEM, _SAME_SUBAGENT, _SAME_TOOLS = 0.5, 0.9, 0.8  # the share that must have been sent
_FILE_LINES = 4  # that show a file under a new heading to be a known one
_MAX_SUSPECTS = 1000  # lines
_SEARCHED = 2000  # characters of a line
_FILE_HEADING = re.compile(r"[A-Z#][\w :]{0,40} (\S{1,300}\.(?:md|mdc|txt))(?: \(.{0,200}\))?:?")
_NUMBERED_URL = re.compile(r"https?://\S{0,200}\d{3}")
_PLACES = {"system": "system prompt", "opening": "context ahead of the task"}


@dataclass(frozen=True)
class Start:
    """A first request that has been answered. `density` is its tokens to a byte."""

    head: list[Stretch]
    product: str
    is_subagent: bool
    hit: int
    missed: int
    density: float

    @cached_property
    def lines(self) -> list[list[tuple[int, str]]]:
        return lines_of(self.head)

    @cached_property
    def sizes(self) -> list[int]:
        return [stretch.size for stretch in self.head]

    @cached_property
    def numbers(self) -> dict[int, list[int]]:
        """Of the stretches that have each hash."""
        found: dict[int, list[int]] = {}
        for number, stretch in enumerate(self.head):
            found.setdefault(stretch.digest, []).append(number)
        return found

    @cached_property
    def line_bytes(self) -> list[dict[int, int]]:
        """For each stretch: how much of it the lines with each hash make up."""
        found: list[dict[int, int]] = [{} for _ in self.lines]
        for sizes, lines in zip(found, self.lines, strict=True):
            for digest, text in lines:
                sizes[digest] = sizes.get(digest, 0) + len(text)
        return found

    @cached_property
    def all_lines(self) -> frozenset[int]:
        return frozenset().union(*self.line_bytes)

    def tokens(self, size: int) -> int:
        return int(size * min(self.density, _MAX_DENSITY))

    def head_missed(self, behind_the_task: int) -> int:
        size = sum(self.sizes) + behind_the_task
        return max(0, min(self.missed, self.tokens(size) - self.hit))


@dataclass(frozen=True)
class Explanation:
    """Where the head parts from its warm relative, if it does, and what that lost avoidably."""

    reason: Break | None = None
    tokens: int = 0


class _Comparison:
    def __init__(self, start: Start, other: Neighbour) -> None:
        self.start, self.other = start, other
        self._lacking = start.numbers.keys() - other.head.stretches
        self.known = known = start.sizes.copy()  # the bytes of each stretch that the other head had
        differing = [number for digest in self._lacking for number in start.numbers[digest]]
        if other.head.lines:
            unknown = start.all_lines.difference(other.head.lines)
            for number in differing:
                sizes = start.line_bytes[number]
                lost = [sizes[digest] for digest in sizes.keys() & unknown]
                known[number] = sum(sizes.values()) - sum(lost)
        else:
            for number in differing:
                known[number] = 0
        self.likeness = other.product == start.product, sum(known)

    def has(self, stretch: Stretch) -> bool:
        return stretch.digest not in self._lacking

    def is_the_same_agent(self) -> bool:
        """Another agent has its own system prompt by design, whatever tools it has in common."""
        pairs = list(zip(self.start.head, self.known, strict=True))
        system = [(stretch.size, known) for stretch, known in pairs if stretch.place == "system"]
        alike = sum(known for _, known in system) / max(1, sum(size for size, _ in system))
        if self.start.is_subagent:  # the kinds of subagent have much of their text in common
            return alike >= _SAME_SUBAGENT
        if alike >= _SAME_SYSTEM or not system:
            return any(self.known)
        own = [self.has(stretch) for stretch in self.start.head if stretch.is_built_in]
        return sum(own) >= _SAME_TOOLS * max(len(own), len(self.other.head.built_in), 1)

    def parting(self) -> tuple[int, int, int] | None:
        """The first stretch that differs and did not hit, the other's in its place, its offset."""
        theirs, next_of_theirs, offset = self.other.head.stretches, 0, 0
        places = dict(zip(theirs, count()))
        for number, stretch in enumerate(self.start.head):
            instead = theirs[next_of_theirs] if next_of_theirs < len(theirs) else 0
            was_hit = self.start.tokens(offset + stretch.size) <= self.start.hit * (1 - _MARGIN)
            if stretch.digest != instead and not was_hit:
                return number, instead, offset
            next_of_theirs = places.get(stretch.digest, next_of_theirs - 1) + 1
            offset += stretch.size
        return None


def explain(start: Start, warm: list[Neighbour], unit_interval: int) -> Explanation | None:
    """None if no head of the same agent was warm."""
    closest = _closest([_Comparison(start, other) for other in warm])
    if closest is None:
        return None
    if (parting := closest.parting()) is None:
        return Explanation()
    number, instead, offset = parting
    if start.hit < start.tokens(offset) * (1 - _MARGIN) - unit_interval:
        return Explanation()  # what the two have in common missed too, so it was not warm after all
    behind = start.tokens(sum(closest.known[number:]) - _unharmed(closest, number))
    lost = min(behind, start.tokens(sum(closest.known)) - start.hit, start.missed)
    return Explanation(_reason(closest, number, instead), lost if lost >= WORTH_TELLING else 0)


def _closest(compared: list[_Comparison]) -> _Comparison | None:
    likeness = attrgetter("likeness")
    for _, equals in groupby(sorted(compared, key=likeness, reverse=True), likeness):
        if same_agent := [*filter(_Comparison.is_the_same_agent, equals)]:
            return max(same_agent, key=_reach) if len(same_agent) > 1 else same_agent[0]
    return None


def _unharmed(closest: _Comparison, number: int) -> int:
    """The bytes of that stretch ahead of its difference. A seal would have lost them too."""
    stretch = closest.start.head[number]
    if stretch.sealed or closest.has(stretch) or not closest.other.is_own:
        return 0
    (_, differing), _ = _differing_line(closest, number)
    return sum(len(line) for _, line in closest.start.lines[number][:differing])


def _reach(comparison: _Comparison) -> int:
    parting = comparison.parting()
    return parting[0] if parting else len(comparison.start.head)


def _reason(closest: _Comparison, number: int, instead: int) -> Break:
    start, other = closest.start, closest.other
    stretch, remark = start.head[number], ""
    place, line = _place(stretch), ""
    cause: Cause = "unshared_line"
    if closest.has(stretch):
        cause = "unshared_tools" if instead in other.head.tools else "unshared_context"
        place, remark = f"ahead of {'' if stretch.name else 'the '}{place}", _LACKING
        line = "" if stretch.name else next((text for _, text in start.lines[number]), "")
    elif stretch.name and (stretch.is_mcp or _is_extra(closest, number, instead)):
        cause, line = "unshared_tools", stretch.name
        if stretch.is_mcp:
            place += f", of the MCP server {stretch.name.split('__')[1][:64]}"
    else:
        at, is_sure = _differing_line(closest, number)
        stretch, lines = start.head[at[0]], [text for _, text in start.lines[at[0]]]
        line, place = lines[at[1]] if lines else "", _place(stretch)
        if file := _file_around(stretch.text, line):
            place += f", file {file}"
        if not is_sure:
            remark = _LIKELY if _varying(line) else _SOMEWHERE
        if stretch.place == "opening" and not _is_a_value(closest, line, at):
            cause = "unshared_context"
    if other.product != start.product and not start.head[number].is_mcp:
        cause = "unshared_release"
    return Break(cause, place + remark, now=_excerpt(line))


_LACKING = " (the warm head has something else here, or another order)"
_LIKELY = " (the likeliest line, since other keys' text is compared only whole)"
_SOMEWHERE = " (at or after this line, since other keys' text is compared only whole)"


def _is_a_value(closest: _Comparison, line: str, at: tuple[int, int]) -> bool:
    """Whether the line differs in a value, and is not the start of another file or entry."""
    if not _file_of([line]):
        return bool(_varying(line))
    known = set(closest.other.head.lines)
    heading, *text = (digest for digest, _ in closest.start.lines[at[0]][at[1] :][:_FILE_LINES])
    return heading not in known and bool(text) and known.issuperset(text)


def _place(stretch: Stretch) -> str:
    return _PLACES.get(stretch.place) or f"tool {stretch.name[:128]}"


def _is_extra(closest: _Comparison, number: int, instead: int) -> bool:
    """Whether the other head lacks this tool, and does not just word it differently."""
    later = closest.start.head[number:]
    return instead not in closest.other.head.tools or any(s.digest == instead for s in later)


def _differing_line(closest: _Comparison, number: int) -> tuple[tuple[int, int], bool]:
    """The numbers of its stretch and of the line, and whether it is known to be the first."""
    start = closest.start
    if closest.other.is_own:
        theirs, own = closest.other.head.lines, [digest for digest, _ in start.lines[number]]
        known, pairs = set(theirs), set(pairwise(theirs))
        differing = (
            n
            for n, digest in enumerate(own)
            if digest not in known or (n and (own[n - 1], digest) not in pairs)
        )
        return (number, next(differing, max(0, len(own) - 1))), True
    suspects = [
        (not _file_of([line]), found[0], at)
        for at, line in islice(_unknown_lines(closest, number), _MAX_SUSPECTS)
        if (found := _varying(line))
    ]
    return min(suspects)[2] if suspects else (number, 0), False


def _unknown_lines(closest: _Comparison, number: int) -> Iterator[tuple[tuple[int, int], str]]:
    """Those of that stretch. The rest of a system prompt that is not shared counts with it."""
    head = closest.start.head
    rest = range(number + 1, len(head))
    for n in (number, *takewhile(lambda n: head[n].place == "system" and not head[n].shared, rest)):
        yield from (((n, at), line) for at, (_, line) in enumerate(closest.start.lines[n]))


def _varying(line: str) -> tuple[int, int] | None:
    """For a value that tends to vary: its rank, with the likeliest first, and its offset."""
    line = line[:_SEARCHED]
    if wording.has_a_home(line):
        return 0, line.replace("\\", "/").find("/")
    if url := _NUMBERED_URL.search(line):
        return 1, url.start()
    if kinds := volatile.count(line):
        return 1 if kinds.keys() - {"date"} else 2, volatile.masked(line).find("\0")
    return None


def _file_around(text: str, line: str) -> str:
    """A file ends with the block that holds it."""
    ahead = f"\n{text}\n".partition(f"\n{line}\n")[0].rpartition(wording.CLOSE)[2]
    return _file_of([*ahead.split("\n"), line])


def _file_of(lines: list[str]) -> str:
    """The path in the last of these lines that is the heading of a file."""
    headings = (_FILE_HEADING.fullmatch(line) for line in reversed(lines))
    return next((heading[1] for heading in headings if heading), "")


def _excerpt(line: str) -> str:
    found = _varying(line) if len(line) > QUOTED else None
    return line[max(0, found[1] - QUOTED // 3) if found else 0 :][:QUOTED]
