"""Finds the output of `git status`, of `git log` and of a file tree in a text, by its form alone.

Each line is looked at a fixed number of times, and only if it is short.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, get_args

from permafrost.dialects.memo import memoised

Listing = Literal["output of git status", "output of git log", "listing of files"]
KINDS: tuple[Listing, ...] = get_args(Listing)
# Given the lines and a start: where the run of such lines ends, and whether it is a listing.
Reader = Callable[[Sequence[str], int], tuple[int, bool]]

MAX_LINES = 10_000  # of one text. What follows them is taken for instructions.
_LONGEST_LINE = 600

_PATH = r'(?:"[^"]+"|\S+)'
_SHORT_STATUS = re.compile(
    rf"\s*(?:(?:[MTADRCU][ MTADRCU]?|\?\?|!!) {_PATH}(?: -> {_PATH})?"
    r"|## (?:\S+\.\.\.\S+(?: \[.*\])?|main|master|\w+/\S+|HEAD \(no branch\)|No commits yet.*))"
)
_CLEAN = re.compile(
    r"(?i)\s*(?:\(?(?:(?:working tree )?clean|no changes)\)?|nothing to commit\b.*)"
)
_ON_BRANCH = re.compile(r"\s*(?:On branch \S+|HEAD detached (?:at|from) \S+)")
_LONG_STATUS = re.compile(
    r"\s*(?:Your branch (?:is|and) .*|and have \d+ and \d+ different .*|No commits yet"
    r"|Changes (?:to be committed|not staged for commit):|Untracked files:|Unmerged paths:"
    r'|You have unmerged paths\.|\(.*"git .*\)|\(commit or discard .*\)'
    r"|(?:nothing|no changes) (?:added )?to commit\b.*"
    r"|(?:modified|new file|deleted|renamed|copied|typechange|both \w+|\w+ by (?:us|them)): .+)"
    r"|\t\S.*|\s{2,}\S+"
)
_GRAPH = r"[ \t*|\\/_-]*+"
_ONE_LINE = re.compile(rf"{_GRAPH}(?:\d{{4}}-\d\d-\d\d )?[`\[]?([0-9a-f]{{7,40}})[`\]:]?[ \t|].+")
_EDGES = re.compile(r"\s*[|\\/][ |\\/_]*")
_COMMIT = re.compile(rf"{_GRAPH}commit [0-9a-f]{{7,64}}(?: \(.*\))?")
_IN_COMMIT = re.compile(
    rf"{_COMMIT.pattern}|{_GRAPH}(?:Author|Commit|Merge|(?:Author|Commit)?Date): .*"
    r"|(?:\|[ |\\/]*| {4}).*| \S+ +\| +(?:\d+|Bin).*| \d+ files? changed.*"
)
_BRANCH = (
    r"[\u251c\u2514\u2523\u2517\u2570`+\\]?[-\u2500\u2501]{2,}+\u252c? ?"
    r"|[\u251c\u2514\u2523\u2517\u2570][\u2500\u2501]? ?"
)
_ENTRY = re.compile(
    r"(?P<indent>[\s|\u2502\u2503]*+)"
    rf"(?:(?P<branch>{_BRANCH})|[-*] )?"
    r"(?P<name>[\w.@~$/\\\[(][\w.@~$+=#%,/\\\[\]()-]*+(?::[/\\][\w./\\-]*+)?"
    r"(?P<spaced>(?: [\w./\\()-]++){1,3}?)??)[*@]?(?: -> \S+| +\(?\d[\d.,]* ?\w{0,5}\)?)?"
)
_DRAWING = re.compile(rf"[\s|\u2502\u2503]*+(?:{_BRANCH})|\s*+[|\u2502][\s|\u2502]*")
_GIT_HEADING = re.compile(rf"{_COMMIT.pattern}|\s*(?:git: )?[A-Z][a-z ]+:")
_TRUNK = re.compile(r"[\s|\u2502]*[|\u2502]|\s*(?:\.\.\.|\u2026)")
_FILE = re.compile(r"[/\\]|\w\.[A-Za-z]\w{0,9}$|^\.\w")
_SPACED_FILE = re.compile(r"(?:[/\\]|\w\.[A-Za-z]\w{0,4})$")
_FENCE = re.compile(r"\s*(?:```|~~~)")
_EXAMPLE = re.compile(r"(?<![/\\])(?:\b|_)(?:examples?|samples?|for instance|e\.g)\b(?![/\\.]\w|/)")
_EXAMPLE_TAG = re.compile(r"<(/?)[\w-]{0,20}(?:example|sample)", re.IGNORECASE)
_HEADING = re.compile(r"#{1,6} |\*\*[^*]{1,40}\*\*$")
_SPEAKER = re.compile(r"(?i)[\s*>-]*(?:(?:assistant|human|q)\**:|user\**: \S+ \S+ \S)")
_ORDER = re.compile(
    r"\b(?:never|always|must|should|shall|may|only|do not|don't|avoid|ignore|skip|follow|like"
    r"|(?:dis)?allowed|forbidden|protected|off.limits|frozen|required?|create|edit|modify|touch"
    r"|read|run|write|delete|keep|leave|format)\b"
)
_ANNOUNCES_FILES = re.compile(r"\b(?:files|paths|tree|listing)\b[^:]{0,40}[:>]$|^#+ .*files$")
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?] ")


@memoised(lambda text: 2 * len(text))
def find(text: str) -> tuple[tuple[Listing, int, int], ...]:
    """Each listing's kind, start and end. It is whole lines, without the last one's line end."""
    return tuple(_found(text))


def undrawn(line: str) -> str:
    """With spaces for a tree's branches, which change with an entry's neighbours."""
    drawing = _DRAWING.match(line)
    return " " * drawing.end() + line[drawing.end() :] if drawing else line


def is_heading(line: str) -> bool:
    """Whether the lines that follow it in git's output belong to it."""
    return bool(_GIT_HEADING.fullmatch(line))


def _found(text: str) -> Iterator[tuple[Listing, int, int]]:
    whole = text.split("\n", MAX_LINES)[:MAX_LINES]
    starts = [0, *accumulate(len(line) + 1 for line in whole)]
    lines = [line.rstrip() if len(line) <= _LONGEST_LINE else "\0" for line in whole]
    tried = dict.fromkeys(_READERS, 0)
    at, lead_in, made_up = 0, "", list(in_examples(whole))
    while at < len(lines):
        end = at + 1
        for reader, kind in _READERS.items() if lines[at] and not made_up[at] else ():
            if at >= tried[reader]:
                tried[reader], is_listing = reader(lines, at)
                if reader is _files and tried[reader] == at + 1:
                    is_listing |= _is_the_only_file(lines[at], lead_in)
                if is_listing and not (kind == "listing of files" and _is_an_order(lead_in)):
                    end, lead_in = tried[reader], ""
                    yield kind, starts[at], starts[end] - 1
                    break
        else:
            if lines[at] and not _FENCE.match(lines[at]):
                lead_in = whole[at][-_LONGEST_LINE:]
        at = end


def in_examples(lines: Iterable[str]) -> Iterator[bool]:
    """Whether each line is in example tags, under such a heading, or in an example's paragraph."""
    in_tags = under_heading = in_paragraph = is_led_in = False
    for whole in lines:
        line = whole[-_LONGEST_LINE:].strip().lower()
        if _HEADING.match(line):
            under_heading = bool(_EXAMPLE.search(line))
        in_paragraph = bool(line) and (in_paragraph or is_led_in or bool(_SPEAKER.match(line)))
        tags = _EXAMPLE_TAG.findall(whole) if "<" in whole else []
        yield in_tags or bool(tags) or under_heading or in_paragraph
        in_tags = not tags[-1] if tags else in_tags
        if line:
            is_led_in = line.endswith(":") and bool(_EXAMPLE.search(_last_sentence(line)))


def _is_an_order(lead_in: str) -> bool:
    """The files that follow "Never edit these:" are part of an instruction."""
    return bool(_ORDER.search(_last_sentence(lead_in.strip().lower())))


def _is_the_only_file(line: str, lead_in: str) -> bool:
    """One path is a listing only under a line that announces files."""
    path = line.lstrip(" -*")
    announced = _ANNOUNCES_FILES.search(_last_sentence(lead_in.strip().lower()))
    return bool(announced and " " not in path and _FILE.search(path))


def _last_sentence(line: str) -> str:
    return _SENTENCE_END.split(line)[-1]


def _run(lines: Sequence[str], at: int, fits: Callable[[str], object], gaps: bool = False) -> int:
    end = at
    for number in range(at, len(lines)):
        if lines[number] and fits(lines[number]):
            end = number + 1
        elif lines[number] or not gaps:
            break
    return end


def _short_status(lines: Sequence[str], at: int) -> tuple[int, bool]:
    if _CLEAN.fullmatch(lines[at]) and not (at + 1 < len(lines) and _entry(lines[at + 1])):
        return at + 1, True
    end = _run(lines, at, _SHORT_STATUS.fullmatch)
    marks = (
        _FILE.search(n) or n.startswith((" M ", "?? ")) or n[1:3] == "  "
        for n in lines[at:end]
        if n[0] != "#"
    )
    return end, any(marks) or (end > at and "..." in lines[at])


def _long_status(lines: Sequence[str], at: int) -> tuple[int, bool]:
    if not _ON_BRANCH.fullmatch(lines[at]):
        return at, False
    return _run(lines, at + 1, _LONG_STATUS.fullmatch, gaps=True), True


def _short_log(lines: Sequence[str], at: int) -> tuple[int, bool]:
    if not _ONE_LINE.fullmatch(lines[at]):
        return at, False
    end = _run(lines, at, lambda line: _ONE_LINE.fullmatch(line) or _EDGES.fullmatch(line))
    ids = [match[1] for line in lines[at:end] if (match := _ONE_LINE.fullmatch(line))]
    return end, any(not (name.isdigit() or name.isalpha()) for name in ids)


def _long_log(lines: Sequence[str], at: int) -> tuple[int, bool]:
    if not _COMMIT.fullmatch(lines[at]):
        return at, False
    end = _run(lines, at, _IN_COMMIT.fullmatch, gaps=True)
    return end, end > at + 1


def _entry(line: str) -> re.Match[str] | None:
    """A name with spaces must end as a file or a folder does, or it could be a sentence."""
    match = _ENTRY.fullmatch(line)
    if not match or (match["spaced"] and not _SPACED_FILE.search(match["name"])):
        return None
    is_drawn = match["branch"] or match["indent"].strip()
    first_word = match["name"].partition(" ")[0]
    if match["spaced"] and not _FILE.search(first_word):
        is_order = _ORDER.fullmatch(first_word.lower())
        return match if not is_order and (is_drawn or match["name"].count(" ") == 1) else None
    return match if is_drawn or not match["name"][1:].endswith(".") else None


def _files(lines: Sequence[str], at: int) -> tuple[int, bool]:
    end, entries = at, []
    while end < len(lines) and ((entry := _entry(lines[end])) or _TRUNK.fullmatch(lines[end])):
        entries += [entry] if entry else []
        end += 1
    if not entries:
        return end, False
    files = sum(bool(_FILE.search(entry["name"])) for entry in entries)
    if any(entry["branch"] for entry in entries):
        return end, files > 0
    plain = sum(not entry["spaced"] and bool(_FILE.search(entry["name"])) for entry in entries)
    return end, plain >= 2 and 2 * plain >= len(entries)


_READERS: dict[Reader, Listing] = {
    _long_status: "output of git status",
    _short_status: "output of git status",
    _long_log: "output of git log",
    _short_log: "output of git log",
    _files: "listing of files",
}
