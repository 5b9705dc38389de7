"""Learns which values of a text vary, from two texts that have the same frame."""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress, count
from operator import ne

from msgspec.structs import replace

from permafrost.learning.lessons import TRIES, Lesson
from permafrost.learning.sighting import SeenText
from permafrost.learning.values import Span, is_identifier

# A line with a varying value is sent twice, so these bound what learning can add to a prompt.
KEY_LINES, KEY_CHARS = 16, 6000  # of one text, for what one key teaches
ALL_LINES, ALL_CHARS = 48, 12_000
_SHORT_LINE, _ALONGSIDE = 120, 8


def known(text: SeenText, lessons: Iterable[Lesson]) -> set[int]:
    """The numbers of the values that have been seen to vary. The oldest lessons count first."""
    varying: set[int] = set()
    for lesson in lessons:
        if lesson.varying and _fits(
            text, more := varying | {*lesson.varying}, ALL_LINES, ALL_CHARS
        ):
            varying = more
    return varying


def has_never_varied(text: SeenText, lessons: Collection[Lesson]) -> bool:
    """Whether it has been seen, and only as it is now. That holds for nearly all of a head."""
    for lesson in lessons:
        if lesson.varying or lesson.seen != text.hashes:
            return False
    return bool(lessons)


def study(text: SeenText, own: Lesson, lessons: Sequence[Lesson]) -> Lesson | None:
    """The key's lesson as it is now, or None if the text tells nothing new."""
    earlier = [lesson for lesson in lessons if len(lesson.seen) == len(text.hashes)]
    if not earlier:
        return replace(own, seen=text.hashes)
    if own.tries >= TRIES:
        return None
    varying = known(text, lessons)
    differences = []
    for lesson in earlier:
        differences.append({*compress(count(), map(ne, lesson.seen, text.hashes))} - varying)
        if not differences[-1]:
            return None
    new = min(differences, key=len)
    own = replace(own, seen=text.hashes, tries=own.tries + 1)
    for more in (new | _identifiers(text), new):
        if _fits(text, wider := more.union(own.varying), KEY_LINES, KEY_CHARS):
            return replace(own, varying=tuple(sorted(wider)))
    return own


def by_line(text: SeenText, varying: Iterable[int]) -> dict[str, set[Span]]:
    lines: dict[str, set[Span]] = {}
    for number in varying:
        (start, end), (first, last) = text.spans[number], _line(text, number)
        lines.setdefault(text.text[first:last], set()).add((start - first, end - first))
    return lines


def _identifiers(text: SeenText) -> set[int]:
    """Those on short lines. They are taken to vary as soon as anything in their text does.

    If one were left alone for being the same as another developer's, that would confirm a guess.
    """
    found = set[int]()
    for number, (start, end) in enumerate(text.spans):
        if len(found) < _ALONGSIDE and is_identifier(text.text[start:end]):
            around = (
                text.text[max(0, start - _SHORT_LINE) : start],
                text.text[end : end + _SHORT_LINE],
            )
            if len(around[0].rpartition("\n")[2] + around[1].partition("\n")[0]) < _SHORT_LINE:
                found.add(number)
    return found


def _fits(text: SeenText, varying: Collection[int], max_lines: int, max_chars: int) -> bool:
    lines, chars, last = 0, 0, -1
    for number in sorted(varying):
        if text.spans[number][0] > last:
            first, last = _line(text, number)
            lines, chars = lines + 1, chars + last - first
            if lines > max_lines or chars > max_chars:
                return False
    return True


def _line(text: SeenText, number: int) -> Span:
    start, end = text.spans[number]
    last = text.text.find("\n", end)
    return text.text.rfind("\n", 0, start) + 1, len(text.text) if last < 0 else last
