"""Finds a list of the skills, agents or tools on offer, whatever the words of its title."""

import re
from collections.abc import Iterator
from itertools import islice

from permafrost.align.listings import in_examples
from permafrost.dialects.memo import memoised

DESCRIBED = re.compile(r"^- [\w:.-]+(?:: |$)", re.MULTILINE)
NAME = re.compile(r"^[\w.-]+$", re.MULTILINE)

_MAX_CHARS, _MAX_TITLES, _LONGEST_TITLE, _FEWEST_ENTRIES = 128 * 1024, 32, 600, 3
_END_OF_A_TITLE = re.compile(r":\n\n?(?=- [\w:.-]{1,100}: |[\w.-]{1,100}\n)")
_END = re.compile(r"\n\n|\n</[\w-]+>\s*\Z|\n?\Z")
_ON_OFFER = re.compile(r"(?i)\b(?:skill|(?:sub-?)?agent|tool|command|playbook|plugin)s?\b")
# The entries under such a title are instructions, whose order and place may matter.
_BINDS = re.compile(r"(?i)\b(?:never|always|must|not|only|order|steps?|rules?|avoid|run)\b|n't\b")


@memoised(lambda text: 2 * len(text))
def find(text: str) -> tuple[tuple[int, int], ...]:
    """The start and end of each: a title, and one paragraph of names or of named entries."""
    return tuple(_found(text)) if len(text) <= _MAX_CHARS else ()


def _found(text: str) -> Iterator[tuple[int, int]]:
    done, made_up = 0, list[bool]()
    for title in islice(_END_OF_A_TITLE.finditer(text), _MAX_TITLES):
        start = text.rfind("\n", 0, title.start()) + 1
        if start < done or not _is_a_title(text[start : title.start()]):
            continue
        end = _end_of_the_paragraph(text, title.end())
        if _are_entries(text[title.end() : end]) and not _goes_on(text, end):
            made_up = made_up or [*in_examples(text.split("\n"))]
            is_fenced = text.count("```", 0, start) % 2
            if not (is_fenced or made_up[text.count("\n", 0, title.end())]):
                yield start, end
                done = end


def _is_a_title(line: str) -> bool:
    sentence = line.partition(". ")[0]
    stands_alone = len(line) <= _LONGEST_TITLE and not line.startswith((" ", "- ", "* "))
    return stands_alone and bool(_ON_OFFER.search(sentence)) and not _BINDS.search(sentence)


def _end_of_the_paragraph(text: str, start: int) -> int:
    end = _END.search(text, start)
    return end.start() if end else len(text)


def _are_entries(paragraph: str) -> bool:
    if paragraph.startswith("- "):
        return len(DESCRIBED.findall(paragraph)) >= _FEWEST_ENTRIES
    return len(NAME.findall(paragraph)) == paragraph.count("\n") + 1 >= _FEWEST_ENTRIES


def _goes_on(text: str, end: int) -> bool:
    """Whether the next paragraph has entries and no title. They must not lose this one."""
    following = text[end + 2 : _end_of_the_paragraph(text, end + 2)]
    first = following.partition("\n")[0]
    return bool(DESCRIBED.search(following)) and not (first.endswith(":") or first.startswith("#"))
