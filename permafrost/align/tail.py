"""Finds a known tail among the texts of a request, and words what has changed in it.

A tail is context that the client takes off one turn and puts on the next. What stands beside it
may be the user's own words, so text counts as the tail only if it is plainly the same block.
"""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from msgspec.structs import replace

from permafrost.align import changes, notes, volatile
from permafrost.align.rules import SHIPPED
from permafrost.align.state import Additions, Attached, Sighted, TailPart

MAX_CHARS = 256 * 1024
_LEAST_SHARED = 96  # characters. Unrelated texts have short lines in common.
_MAX_EDGES, _MAX_TRIES, _MAX_LINES, _LONGEST_EDGE = 8, 400, 4096, 2000


class Text(NamedTuple):
    """A block of the turns between two replies. It is `own` if it is text and no tool's result."""

    turn: int
    block: int
    role: str
    own: bool
    text: str


class Span(NamedTuple):
    """Characters of the text with that number."""

    number: int
    start: int
    end: int


def is_system(role: str) -> bool:
    return role in ("system", "developer")


def shared(text: str, known: str) -> int:
    """The characters of the lines that both have."""
    return _among(text, _lines(known))


def _lines(text: str) -> set[str]:
    return {*map(str.strip, text.split("\n"))}


def _among(text: str, lines: set[str]) -> int:
    return sum(map(len, _lines(text) & lines))


class _Known(NamedTuple):
    """A part's last copy, read once for all the texts that it is compared with."""

    first: str
    last: str
    lines: set[str]
    size: int


def find(part: TailPart, texts: Sequence[Text], taken: set[int]) -> Span | None:
    """`taken` are the numbers of the texts that hold other parts."""
    free = [
        (number, one)
        for number, one in reversed(list(enumerate(texts)))
        if number not in taken and is_system(one.role) == part.system and one.text
        if len(one.text) <= MAX_CHARS or not one.own
    ]
    known = _Known(*_ends(part.text), _lines(part.text), len(part.text))
    has_company = len(texts) > len(taken) + 1  # all that a turn says is never its context
    for number, one in free if has_company and not part.side else ():
        if one.own and _is_like(one.text, known):
            return Span(number, 0, len(one.text))
    for number, one in free:
        if not (one.own or number == len(texts) - 1):
            continue
        start, end = _stretch(part, known, one.text)
        is_whole = end - start == len(one.text)
        if end - start > MAX_CHARS or (is_whole and not (one.own and has_company)):
            continue
        if start < end and _is_like(one.text[start:end], known):
            return Span(number, start, end)
    return None


def _stretch(part: TailPart, known: _Known, text: str) -> tuple[int, int]:
    """From the tail's inner edge to the text's end. Of equally good edges, the least is taken."""
    first, last, lines, _ = known
    if part.side == "before":
        ends = (end for _, end in _edges(last, text, backwards=False))
        end = max(ends, key=lambda at: _among(text[:at], lines), default=0)
        return 0, end + len(part.gap) * (end > 0 and text.startswith(part.gap, end))
    starts = (start for start, _ in _edges(first, text, backwards=True))
    start = max(starts, key=lambda at: _among(text[at:], lines), default=len(text))
    if start == len(text):
        return 0, 0
    ahead = text[:start].removesuffix(part.gap) if part.side else text[:start].rstrip()
    return len(ahead), len(text)


def _edges(line: str, text: str, backwards: bool) -> list[tuple[int, int]]:
    """Where the text has that line, or else one that differs only in its values."""
    found, at = list[tuple[int, int]](), len(text) if backwards else 0
    while len(found) < _MAX_EDGES:
        if (start := text.rfind(line, 0, at) if backwards else text.find(line, at)) < 0:
            break
        found.append((start, start + len(line)))
        at = start if backwards else start + len(line)
    lead, has_values, _ = volatile.skeleton(line[:_LONGEST_EDGE]).partition("\0")
    if found or not has_values:
        return found
    lines = text.split("\n")
    placed = list(zip(accumulate((len(n) + 1 for n in lines), initial=0), lines, strict=False))
    near = (placed[::-1] if backwards else placed)[:_MAX_LINES]
    near = [(at, n) for at, n in near if n.lstrip().startswith(lead)][:_MAX_TRIES]
    alike = ((at, at + len(n.rstrip())) for at, n in near if _are_alike(line, n.strip()))
    return list(islice(alike, _MAX_EDGES))


def _ends(text: str) -> tuple[str, str]:
    text = text.strip()
    return text.partition("\n")[0].strip(), text.rpartition("\n")[2].strip()


def _are_alike(was: str, now: str) -> bool:
    return was == now or (max(len(was), len(now)) <= _LONGEST_EDGE and volatile.are_alike(was, now))


def _is_like(text: str, known: _Known) -> bool:
    """An attachment or a hook's output is never stored, and so is never a tail."""
    first, last = known.first, known.last
    begins, ends = map(_are_alike, (first, last), _ends(text))
    # What stands outside the block's own edges may have been typed.
    if not begins and ("\n" if first.startswith("<") else "\n\n") + first in text:
        return False
    if not ends and last + ("\n" if last.startswith("</") else "\n\n") in text:
        return False
    if not (begins and ends):
        common = _among(text, known.lines)
        size = min(len(text), known.size) if begins else len(text)
        if common < max(_LEAST_SHARED, size // 2):
            return False
    return SHIPPED.passed_on_from(text) >= len(text)


def noted(added: Additions, now: Sequence[Sighted | None]) -> tuple[Additions, list[str], int]:
    """With a note in the place of each part that has changed.

    Also gives a paragraph for each part that has gone, and the number of lines noted.
    """
    attached, parts, paragraphs, lines = list[Attached](), [], [], 0
    for was, seen in zip(added.tail, now, strict=True):
        begins = _ends(was.text)[0]
        if seen is None:
            paragraphs += [notes.tail_withdrawn(begins)] * (not was.gone)
            parts.append(replace(was, gone=True))
            continue
        parts.append(part := seen.part)
        values, rest = changes.in_a_tail(was.text, part.text)
        if not (values or rest or was.gone):
            continue
        text = notes.tail_restated(begins, part.text)
        if not (rest and rest.restated):
            text = min(text, notes.about_a_tail(begins, values, rest, was.gone), key=len)
        gap = part.gap if seen.how in ("before", "after") else ""
        text = text + gap if seen.how == "before" else gap + text
        attached.append(Attached(seen.position, seen.how, seen.role, text, seen.message))
        lines += len(values) + (len(rest.gone) + len(rest.new) if rest else 0)
    added = replace(added, tail=tuple(parts), attached=(*added.attached, *attached))
    return added, paragraphs, lines
