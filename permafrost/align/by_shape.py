"""Finds a request's own folders, and today's date or time, without knowing any client's sentences.

See `listings` for the output of tools.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from typing import Literal, NamedTuple

from permafrost.align import volatile
from permafrost.dialects.memo import memoised

Kind = Literal["home", "directory", "date", "time"]
MAX_FOLDERS = 16

_HOUR = 3600
_SEPARATOR = r"(?:/|\\{1,2})"
_WORD = r"[^\s/\\<>\"'`|*?:;,()\[\]{}$]{1,255}+"
_STARTS = r"(?<![\w./\\~}*-])(?<!\b[A-Za-z]:)(?<!\d>)(?<!<)"
_ROOT = rf"(?:[A-Za-z]:{_SEPARATOR}|/)"
# A name may have spaces if more of the path follows it.
_NAME = rf"{_WORD}(?:(?<!\.)(?: {_WORD}){{1,2}}(?={_SEPARATOR}))?"
_PATH = rf"{_ROOT}{_NAME}(?:{_SEPARATOR}{_NAME}){{0,40}}"
_ANY_PATH = re.compile(_STARTS + _PATH)
_MAY_HAVE_A_ROOT = re.compile(r"[/:](?:(?<=/)(?<![\w./\\~}*-]/)|(?<=:)(?=[/\\]))")
_PATH_STARTS, _PATH_GOES_ON = re.compile(_STARTS), re.compile(r"[\w-]|\.\w")
_HOME = re.compile(
    rf"/root(?![^/])|(?:(?:/mnt)?/[a-z]|/var|/usr|/export|[A-Za-z]:)?{_SEPARATOR}(?:home|Users)"
    rf"{_SEPARATOR}(?P<user>[^/\\]+)"
)
_NOBODY = frozenset({"user", "username", "name", "me", "you", "foo", "example", "shared", "..."})
# A tool's settings lie in a home or a project, and so does a file such as AGENTS.md.
_HOLDER = re.compile(rf"(.{{2,}}?){_SEPARATOR}(?:(\.[a-z]+){_SEPARATOR}|[A-Z]{{4,}}[.\w]*\.md$)")
_LABELLED = re.compile(
    r"(?i:(?:\b|_)(?:[cp]wd|work(?:ing)?[ _-]?(?:dir(?:ectory)?|folder|copy|tree|space)"
    r"|(?:current|project|repo(?:sitory)?|root)[ _-](?:dir(?:ectory)?|folder|root|path)"
    r"|(?:working|running|operating|checked out|started|launched) (?:in|at|from)"
    r"|checkout|repo(?:sitory)?|project|directory(?=:)|folder(?=:)|(?P<home>home))\b)"
    rf"[^/\\\n.,]{{0,30}}?{_STARTS}(?P<path>{_PATH}(?:(?: [A-Z\d][\w-]*){{1,2}}(?=[`\"'<]|\r?$))?)",
    re.MULTILINE,
)
_EXAMPLE = re.compile(r"(?i)\b(?:examples?|for instance|e\.g|such as)\b|/path/to\b")
_SYSTEM_FOLDER = re.compile(r"/(?:tmp|etc|usr|bin|dev|proc|var|opt|home|Users)|/(?:etc|dev)/.*")
_NOW = re.compile(
    r"(?i)\b(?:now|current(?:ly)?|clock|local time|time is|it is|it's)\b|time\W*[:=>]"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class Folder(NamedTuple):
    path: str
    kind: Kind


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


def folders_in(texts: Iterable[str]) -> tuple[Folder, ...]:
    """The homes and working directories that the texts of one head name, the longest first."""
    found: dict[str, Kind] = {}
    for text in texts:
        for path, kind in _in_a_text(text):
            if len(found) < MAX_FOLDERS:
                found.setdefault(path, kind)
    return tuple(Folder(path, found[path]) for path in sorted(found, key=lambda p: (-len(p), p)))


@memoised(lambda text: 2 * len(text))
def _in_a_text(text: str) -> tuple[tuple[str, Kind], ...]:
    found: dict[str, Kind] = {}
    for line in text.split("\n"):
        for path, kind in _in_a_line(line) if "/" in line or "\\" in line else ():
            if len(found) < MAX_FOLDERS:
                found.setdefault(path, kind)
    return tuple(found.items())


@memoised(lambda line: 8 * len(line))
def _in_a_line(line: str) -> tuple[tuple[str, Kind], ...]:
    """A text that differs from a colleague's, or from what is made of it, has the same lines."""
    found = _folders(line) if _has_a_path(line) else ()
    return tuple([(path, kind) for path, kind in found if not _SYSTEM_FOLDER.fullmatch(path)])


def _has_a_path(line: str) -> bool:
    """Where a path may begin is quick to find, and what labels one is slow."""
    starts = (root.start() - (root[0] != "/") for root in _MAY_HAVE_A_ROOT.finditer(line))
    return any(_ANY_PATH.match(line, max(start, 0)) for start in starts)


def _folders(line: str) -> Iterator[tuple[str, Kind]]:
    example = _EXAMPLE.search(line)
    line = line[: example.start()] if example else line
    for match in _LABELLED.finditer(line):
        path = match["path"].rstrip(".")
        if not re.search(r"\w\.[a-z]{1,4}$", path) or line[: match.start("path")].endswith(": "):
            if home := _HOME.match(path):
                yield home[0], "home"
            yield path, "home" if match["home"] else "directory"
    for match in _ANY_PATH.finditer(line):
        path = match[0].rstrip(".")
        home, holder = _HOME.match(path), _HOLDER.match(path)
        if home and not holder and (home["user"] or "").lower() in _NOBODY:
            continue
        if home:
            yield home[0], "home"
        if holder:
            yield holder[1], "home" if holder[2] and not home else "directory"


def spans(line: str, folders: Iterable[Folder], now: float) -> list[Span]:
    """In order, with no overlap. The result is the same for any `now` within one clock hour."""
    found = list(_of_today(line, now))
    taken = bytearray(len(line))
    for path, kind in folders:
        for start, end in _places(path, line):
            if not any(taken[start:end]):
                taken[start:end] = b"\1" * len(path)
                found.append(Span(start, end, kind))
    clear = (s for s in found if s.kind in ("home", "directory") or not any(taken[s.start : s.end]))
    return sorted(clear)


def _places(path: str, line: str) -> Iterator[tuple[int, int]]:
    """Where it stands whole. A pattern would have to be compiled for each developer."""
    start = line.find(path)
    while start >= 0:
        end = start + len(path)
        is_whole = _PATH_STARTS.match(line, start) and not _PATH_GOES_ON.match(line, end)
        if is_whole:
            yield start, end
        start = line.find(path, end if is_whole else start + 1)


def _of_today(line: str, now: float) -> Iterator[Span]:
    """A time of day alone is always now somewhere, so its line must say that it is a clock."""
    moments = volatile.moments_in(line)
    if not moments:
        return
    hour = now - now % _HOUR
    days = {datetime.fromtimestamp(hour + h * _HOUR, UTC).date() for h in (-12, 0, 14)}
    dates = [m for m in moments if m["date"] and any(_spells(m["date"], day) for day in days)]
    yield from (Span(*match.span(), "date") for match in dates)
    if dates or _NOW.search(line):
        yield from (Span(*match.span(), "time") for match in moments if not match["date"])


def _spells(text: str, day: date) -> bool:
    numbers = [int(number) for number in re.findall(r"\d+", re.sub(r"\d\d:[\d:]+", "", text))]
    numbers += [n for n, month in enumerate(_MONTHS, 1) if month in text.lower()]
    return sorted(numbers) in (sorted([y, day.month, day.day]) for y in (day.year, day.year % 100))
