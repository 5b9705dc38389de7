"""Finds what could be a value in a text: an id, a number, a URL, a path or a name.

What is left is the text's frame. Only texts with the same frame are ever compared, so a line that
was reworded, added or deleted is never taken for a value that changed.
"""

import re
from collections.abc import Iterator, Sequence

from permafrost.dialects.memo import memoised

Span = tuple[int, int]

EXPLAINED = "\x01"
MAX_VALUE = 200
_AT_ONCE = 8000
_WORTH_REMEMBERING = 200  # characters

_BREAKS = rf"\s<>\"'`(),;=#*|\[\]{{}}{EXPLAINED}"
_PART = rf"[^{_BREAKS}]"
_WORD = rf"{_PART}{{0,{MAX_VALUE}}}[^{_BREAKS}.:!?](?=[.:!?]*+(?!{_PART}))"
_NAMED_BY = ("user", "branch", "named", "host", "id", "nonce", "session", "repository", "project")
_LABEL_ENDS = "".join(sorted({word[-1] for word in _NAMED_BY}))
_LABELS = "|".join(rf"(?<=\b(?i:{word}) )" for word in _NAMED_BY)
_AFTER_A_LABEL = rf"(?<=(?i:[{_LABEL_ENDS}]) )(?:{_LABELS})"
# Letters that English seldom puts side by side. Of random words of eight letters, 98% have a pair.
_ODD_PAIR = (
    "(?:a[aq]|b[cdfghkmnpqvwxz]|c[bdfgjmnpvwxz]|d[cfhkpqtxz]|f[bcdghjkmnpqvwxz]|g[bcdfjkpqvwxz]"
    "|h[cdfghjkpqvxz]|i[hijwy]|j[b-df-np-tv-z]|k[bcdfghjkmpqtvxz]|l[hjqxz]|m[cdghjkqrtvwxz]|n[xz]"
    "|oq|p[bcfgjknqvwxz]|q[a-tv-z]|r[jqxz]|s[gjrvxz]|t[dgjkqvxz]|u[hjquvw]|v[b-df-hj-np-tv-xz]"
    "|w[bcfgjkmpqt-z]|x[bdfgj-nq-sv-xz]|y[fghjkquvxyz]|z[b-df-hjkmnp-x])"
)
_SMALL_TO_ITS_END = r"[a-z]++(?!\w)"
# Ignoring case is slow, so it is done only where it matters.
_RANDOM = re.compile(
    rf"(?=[A-Za-z]{{6}})(?:(?={_SMALL_TO_ITS_END})[a-z]{{0,64}}?{_ODD_PAIR}"
    rf"|(?!{_SMALL_TO_ITS_END})[A-Za-z]{{0,64}}?(?i:{_ODD_PAIR}))"
)
_PLAIN_WORD = rf"[A-Z]?[a-z]*+[.:!?]*+(?!{_PART})"  # is ruled out first, which is quick
# A title is free text, so only what stands around it says where it ends. Each form is what comes
# before a mark, and what follows from it. The mark is looked for first, which is quick.
_TITLED = r"(?i:title|subject|summary|description|message|topic|labels|name)\**"
_TEXT = rf"(?P<text>(?![\s{EXPLAINED}]).{{1,{MAX_VALUE}}}?)"
_LOOK_BACK = 16
_TITLES = [
    (re.compile(rf"(?:{before})\Z"), re.compile(following, re.MULTILINE))
    for before, following in (
        (_TITLED, rf":(?=\** {_TEXT}\r?$)"),
        (_TITLED, rf">(?={_TEXT}</)"),
        (r"(?:\d|(?i:titled?|named|called))[,:]? \(?", rf'["\u201c](?={_TEXT}["\u201d])'),
        ("", rf"#(?=\d+(?::| [-\u2013\u2014]) {_TEXT}\r?$)"),
        ("", rf"#(?=\d+ \({_TEXT}\)(?!\)))"),
    )
]
_A_MARK = re.compile(r'[:>"\u201c#]')
_VALUE = re.compile(
    rf"(?<!{_PART})(?={_PART})(?:https?://[^\s<>\"'`){EXPLAINED}]{{1,{MAX_VALUE}}}(?<![.,;:!?])"
    rf"|(?!{_PLAIN_WORD})(?={_PART}{{0,{MAX_VALUE}}}?(?:[\d/\\@_]|[a-z][A-Z]|\w\.\w)){_WORD}"
    # A capital in mid-sentence begins a name. A word that is all in capitals is emphasis.
    rf"|(?<=[^\W_A-Z] |[,:] |.[(\"`>])(?=[^\W\d_a-z][^\W\dA-Z]){_WORD}"
    rf"|(?<=[:=] ){_WORD}(?=\.?[ \t]*(?:[\r\n,;)\]]|-->|\Z))"
    rf"|(?<=[=#]){_WORD}|(?<=[\"'`>]){_WORD}(?=[\"'`]|</)"
    rf"|(?:{_AFTER_A_LABEL}|(?<=ed by )|(?={_RANDOM.pattern})){_WORD}"
    rf"|(?<=from ){_WORD}(?= into )|(?<= into ){_WORD}(?=\.?\r?(?:\n|\Z)))"
)
_RUN_OF_EXPLAINED = re.compile(f"{EXPLAINED}+")
_IDENTIFIER = re.compile(r"\d{4}|\b(?=[a-f]*\d)[0-9a-f]{7}|\w@\w")
_YEAR = re.compile(r"(?<!\d)20\d\d(?:[01]\d[0-3]\d)?(?!\d)")


@memoised(lambda text: 8 * len(text))
def cut(text: str) -> tuple[str, tuple[Span, ...]]:
    """The frame, and the values. Neighbours, such as a first and a last name, are one value."""
    spans: list[Span] = []
    for start, end in _candidates(text):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
            continue
        if spans and text[spans[-1][1] : start] == " " and end - spans[-1][0] <= MAX_VALUE:
            start = spans.pop()[0]
        spans.append((start, end))
    return _RUN_OF_EXPLAINED.sub(EXPLAINED, _masked(text, spans)), tuple(spans)


def _candidates(text: str) -> Iterator[Span]:
    """Some lines at a time, since a search holds up all threads. A very long line has no values."""
    start = 0
    while start < len(text):
        end = (
            len(text)
            if len(text) - start <= _AT_ONCE
            else text.rfind("\n", start, start + _AT_ONCE)
        )
        if end >= 0:
            at = start
            for part in text[start:end].split("\n\n"):
                found = _remembered(part) if len(part) >= _WORTH_REMEMBERING else _in_lines(part)
                yield from ((at + first, at + last) for first, last in found)
                at += len(part) + 2
        start = (end if end >= 0 else text.find("\n", start)) + 1 or len(text)


def _in_lines(text: str) -> list[Span]:
    """No pattern looks beyond its line."""
    return sorted([*(match.span() for match in _VALUE.finditer(text)), *_titles(text)])


_remembered = memoised(lambda text: 8 * len(text))(_in_lines)


def _titles(text: str) -> Iterator[Span]:
    for before, following in _TITLES if _A_MARK.search(text) else ():
        for match in following.finditer(text):
            if before.search(text, max(0, match.start() - _LOOK_BACK), match.start()):
                yield match.span("text")


def looks_random(word: str) -> bool:
    return bool(_RANDOM.match(word))


def is_identifier(value: str) -> bool:
    """Whether it looks like something that is issued to one person or one run."""
    return bool(_IDENTIFIER.search(_YEAR.sub("", value)))


def _masked(text: str, spans: Sequence[Span]) -> str:
    starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return "\0".join(text[start:end] for start, end in zip(starts, ends, strict=True))
