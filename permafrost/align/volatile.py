"""Tokens that tend to differ from one run to the next: dates, times, ids and hashes."""

import re
from collections import Counter

from permafrost.learning.values import looks_random

_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    "|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6}"
_KINDS = {
    "iso8601": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "date": rf"\d{{4}}-\d\d-\d\d|\d\d?/\d\d?/\d{{4}}|\d\d?:\d\d(?::\d\d)?"
    rf"|(?:{_DAY},? )?(?:\d\d? )?{_MONTH} (?:\d\d?,? )?\d{{4}}",
    "hexhash": r"(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,64}|\d{10,64}",
}
_TOKEN = re.compile(
    r"(?=[0-9A-Fa-fJMNOSTW])(?<![0-9A-Za-z])(?:"  # the first part only makes the search quicker
    + "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items())
    + ")(?![0-9A-Za-z])"
)
_DIGIT = re.compile(r"\d")  # every such token has one
_ZONE = r"(?:Z| ?[+-]\d\d:?\d\d| (?:UTC|GMT)(?:[+-]\d\d?(?::?\d\d)?)?| [A-Z]{1,4}T\b)"
_TIME = rf"\d\d?:\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?(?:\s?[AaPp]\.?[Mm]\b)?{_ZONE}?"
_NAMED_MONTH = rf"(?:{_MONTH}|Sept)\.?"
_NTH = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d{4}\u5e74\d\d?\u6708\d\d?\u65e5"
    rf"|{_NTH}(?: of |[ -]){_NAMED_MONTH},?[ -]\d{{4}}"
    rf"|{_NAMED_MONTH} {{1,2}}{_NTH},? (?:{_TIME} )?\d{{4}}"
)
MOMENT = re.compile(
    rf"(?=[\dADFJMNOSTW])(?<![0-9A-Za-z])(?:(?:{_DAY},? )?(?P<date>{_DATE})"
    rf"(?:(?:T|,? |,? at ){_TIME})?|{_TIME})(?![0-9A-Za-z])"
)
_TWO_DIGITS = re.compile(r"\d\d")  # every date and time has them
_BRANCH = re.compile(r"(?i)(\bbranch(?: \([^()]{0,80}\))?\**[:=>] ?|\bon (?:the )?branch )[^\s<]+")
_MONTH_OF_A_YEAR = re.compile(rf"\b{_MONTH} \d+")
_SPACED_FOLDER = re.compile(r"[/\\][\w.-]*\w(?: [A-Z\d][\w.-]*+){1,3}(?=[/\\])")
_LETTERS = r"[^\s\"'`<>()\[\]{},;|=*.:!?]++"
_WORD = re.compile(rf"\.{{0,2}}{_LETTERS}(?:[.:?=]{{1,2}}{_LETTERS})*+")
# "and/or" is no path.
_VALUE = re.compile(
    r"\d|^(?:~|\.{1,2}|[A-Za-z]:|[a-z]+:/)?[/\\]\S|\w[/\\]$|\w\w\.[a-z]{1,5}$"
    r"|^(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day$"
)
_COUNTER = re.compile(r"(?<![\w/\\-])\d{1,10}(?:\.\d{1,9})?(?:m?s|[mhkK])?(?![\w\\@-])")
_RUN_OF_LETTERS = re.compile("([A-Za-z]+)")
_LONGEST_VALUE = 300
_VALUES = re.compile(r"\0(?:[ ,:]{0,2}\0)*(?:( [a-z]+?)s?\b)?")


def moments_in(line: str) -> list[re.Match[str]]:
    return list(MOMENT.finditer(line)) if _TWO_DIGITS.search(line) else []


def masked(text: str) -> str:
    return _TOKEN.sub("\0", text)


def skeleton(line: str) -> str:
    """The line's words, without its ids, numbers, dates, URLs, paths and git branch.

    Two lines that have the same skeleton differ only in such values.
    """

    def mask(word: re.Match[str]) -> str:
        return "\0" if len(word[0]) <= _LONGEST_VALUE and _VALUE.search(word[0]) else word[0]

    line = _SPACED_FOLDER.sub(lambda folder: folder[0].replace(" ", "_"), line)
    line = _WORD.sub(mask, _BRANCH.sub("\\1\0", _MONTH_OF_A_YEAR.sub("\0", MOMENT.sub("\0", line))))
    return _VALUES.sub("\0\\1", line)  # "1 file" is like "2 files", and "59s" like "1m 2s"


def are_alike(was: str, now: str) -> bool:
    """Whether two lines differ only in values. A nonce of letters keeps its length."""
    old, new = (_RUN_OF_LETTERS.split(skeleton(line)) for line in (was, now))
    return len(old) == len(new) and all(
        a == b or (len(a) == len(b) and (looks_random(a) or looks_random(b)))
        for a, b in zip(old, new, strict=True)
    )


def without_clocks(text: str) -> str:
    """Without its dates, times and counters. Ids and paths stay."""
    return _VALUES.sub("\0\\1", _COUNTER.sub("\0", MOMENT.sub("\0", text)))


def count(text: str) -> Counter[str]:
    lines = filter(_DIGIT.search, text.split("\n"))
    return Counter(match.lastgroup or "" for line in lines for match in _TOKEN.finditer(line))
