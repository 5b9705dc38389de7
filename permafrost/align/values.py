"""Finds the values in a head's lines that differ between developers, jobs or days."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from permafrost.align import by_shape, volatile, wording
from permafrost.align.head import Head, head_of
from permafrost.align.pieces import FOLDER, Piece, Place, cut_texts
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.state import Context
from permafrost.dialects import memo
from permafrost.dialects.parts import Tools, parse_tools
from permafrost.dialects.prompt import Prompt
from permafrost.learning.learned import Learned

NAME = re.compile(r"<(?:folder|path|name|date|time|value|text) \d{1,6}>")
_IN_A_PATH = r"[^\s<>\"'`|()\[\]{},;]"
# A path goes on past a space if the next word has a separator in it.
_REST_OF_A_PATH = re.compile(
    rf"{_IN_A_PATH}*(?:(?<![.:]) (?=\w{_IN_A_PATH}{{0,255}}[/\\]){_IN_A_PATH}+)*(?<![.:])|"
)
_SOMEBODY = "branch|user|author|committer|assignee|login|e-?mail|host"
_WHO = re.compile(
    rf"[ \t*<-]*(?=[\w ()'-]{{0,40}}?(?i:{_SOMEBODY})(?i:_?name)?\b)"
    r"(?P<label>[\w ()'-]{1,80})\**(?::\**[ \t]|>)"
    r"(?P<value>[^\s<]+(?: [A-Z<(]\S*){0,3})(?<![.:])(?:</.*)?\s*"
)
_MAY_HAVE_A_VALUE = re.compile(r"[/\\\d:>]")
_MAX_BYTES, _MAX_LINES = 512 * 1024, 8000
_HOUR = 3600
_LONGEST_LABELLED = 240
MAX_IN_A_LINE = 32


class Value(NamedTuple):
    start: int
    end: int
    kind: str

    @property
    def personal(self) -> bool:
        return self.kind in ("folder", "path", "name")


class Finder(Struct, frozen=True):
    """`folders` are the head's own. In a head that is `too_large`, no value is looked for."""

    rules: Rules
    folders: tuple[by_shape.Folder, ...]
    now: float
    learned: Learned
    too_large: bool = False

    def in_lines(self, piece: Piece) -> Iterator[tuple[str, list[Value]]]:
        """Each line, with its values in order."""
        found = self.in_piece(piece)
        return ((line, found.get(n, [])) for n, line in enumerate(piece.text.split("\n")))

    def in_piece(self, piece: Piece) -> Mapping[int, list[Value]]:
        """By the numbers of their lines. Most pieces have none, for anybody."""
        text = piece.text
        if self.too_large or not (piece.kind == "file" or _shaped_lines(text) or self._knows(text)):
            return {}
        return memo.recall(
            (Finder, self.rules.stored, self.folders, self.now, self.learned.lines, piece),
            lambda: 3 * len(text) + 300 * len(self.learned.lines),
            lambda: self._find(piece),
        )

    def tools_to_read(self, tools: Tools) -> Sequence[int]:
        """The numbers of those whose descriptions may have values. Mostly there are none."""
        if self.too_large:
            return ()
        descriptions, shaped = _described(tools.json)
        return range(len(tools)) if self._knows(descriptions) else shaped

    def _knows(self, text: str) -> bool:
        """Whether it has one of this head's folders, or a line that was seen to vary."""
        for path, _ in self.folders:
            if path in text:
                return True
        return self.learned.has_a_line_of(text)

    def _find(self, piece: Piece) -> dict[int, list[Value]]:
        """Where two overlap, the first found is kept."""
        by_line, lines = {}, piece.text.split("\n")
        for number in self._worth_reading(piece, lines):
            line = lines[number]
            if not (_MAY_HAVE_A_VALUE.search(line) or self.learned.spans(line)):
                continue
            found: list[Value] = []
            for value in self._candidates(line, piece, number):
                if not found or all(value.end <= v.start or v.end <= value.start for v in found):
                    found.append(value)
                if len(found) > MAX_IN_A_LINE:
                    break
            if found:
                by_line[number] = sorted(found)
        return by_line

    def _worth_reading(self, piece: Piece, lines: list[str]) -> Iterable[int]:
        """The numbers of the lines for which `_candidates` may have something."""
        if piece.kind == "file":  # only its heading differs between checkouts
            numbers = {0, *[n + 1 for n in _shaped_lines(piece.text.partition("\n")[2])]}
            numbers.update([n for n, line in enumerate(lines) if "/" in line or "\\" in line])
        else:
            numbers = set(_shaped_lines(piece.text))
        for path in (folder.path for folder in self.folders if folder.path in piece.text):
            numbers.update([n for n, line in enumerate(lines) if path in line])
        if self.learned.has_a_line_of(piece.text):
            numbers.update(n for n, line in enumerate(lines) if self.learned.spans(line))
        return numbers

    def _candidates(self, line: str, piece: Piece, number: int) -> Iterator[Value]:
        in_file = piece.kind == "file"
        frames = in_file and (number == 0 or self.rules.is_file_footer(line))
        if frames and (folder := FOLDER.search(line)):
            yield Value(*folder.span(), "folder")
        # All who have a file have the same text, though it may name one's folder or today's date.
        shaped = [] if in_file and piece.rule else by_shape.spans(line, self.folders, self.now)
        for start, end, kind in shaped:
            if kind in ("date", "time"):
                yield Value(start, end, kind)
            elif not in_file:
                yield _path(line, start, end)
        for start, end in wording.homes_in(line) if "/" in line or "\\" in line else ():
            yield _path(line, start, end)
        who = None if in_file else _labelled(line)
        if who and self._names_somebody(who):
            yield Value(*who.span("value"), "name")
        yield from (Value(*span, "value") for span in self.learned.spans(line))

    def _names_somebody(self, who: re.Match[str]) -> bool:
        """A bare "User:" may begin a line of a dialogue."""
        is_speaker = who["label"].strip().lower() == "user"
        return not is_speaker or any(f.path.endswith(who["value"]) for f in self.folders)

    def names_a_home(self, text: str) -> bool:
        """Whether it has a path in a home that is not in the working directory."""
        if not (homes := wording.homes_in(text)):
            return False
        checkouts = tuple(folder.path for folder in self.folders if folder.kind == "directory")
        return any(not text.startswith(checkouts, start) for start, _ in homes)

    def personal_from(self, text: str, place: Place) -> int:
        """Where the first line begins that no colleague may hit; else the text's length."""
        end, at = _personal_by_wording(text, self.rules), 0
        (cut,) = cut_texts([text], place, self.rules, set())
        for piece in cut.pieces:
            if at >= end or piece.personal:
                return min(end, text.rfind("\n", 0, at) + 1 if piece.personal else end)
            found = self.in_piece(piece)
            if found and (own := [n for n in found if any(v.personal for v in found[n])]):
                ahead = piece.text.split("\n")[: min(own)]
                return min(end, at + sum(map(len, ahead)) + len(ahead))
            at += len(piece.text)
        return end


@memo.memoised(lambda text: len(text) + 40 * text.count("\n"))
def _shaped_lines(text: str) -> tuple[int, ...]:
    """Those that have a date, a time, a home or a label for somebody, whoever's head it is."""
    return tuple(
        number
        for number, line in enumerate(text.split("\n"))
        if _MAY_HAVE_A_VALUE.search(line)
        and (volatile.moments_in(line) or wording.homes_in(line) or _labelled(line))
    )


@memo.memoised(lambda tools: 2 * len(tools))
def _described(tools: bytes) -> tuple[str, tuple[int, ...]]:
    """All their descriptions, and the numbers of those that have such a line."""
    texts = [tool.description for tool in parse_tools(tools)]
    return "\n".join(texts), tuple(n for n, text in enumerate(texts) if _shaped_lines(text))


def _labelled(line: str) -> re.Match[str] | None:
    may_be = len(line) <= _LONGEST_LABELLED and (":" in line or ">" in line)
    return _WHO.fullmatch(line) if may_be else None


@memo.memoised(lambda text, _: len(text))
def _personal_by_wording(text: str, rules: Rules) -> int:
    return min(rules.personal_from(_unworded(text)), rules.passed_on_from(text))


def _unworded(text: str) -> str:
    """A line or a section whose values have been lifted is worded as a personal one still."""
    if not NAME.search(text):
        return text
    parts = []
    for rule, section in SHIPPED.sections(text):
        first, newline, rest = section.partition("\n")
        lifted = rule and rule.personal and not SHIPPED.is_file_heading(first) and NAME.search(rest)
        parts.append("-" * len(first) + newline + rest if lifted else section)
    lines = "".join(parts).split("\n")
    return "\n".join("-" * len(line) if NAME.search(line) else line for line in lines)


def finder_for(prompt: Prompt, context: Context) -> Finder:
    head = head_of(prompt)
    head = Head(head.system, b"[]", head.opening)
    too_large = head.size > _MAX_BYTES or head.lines > _MAX_LINES
    folders = () if too_large else _folders(head)
    return Finder(context.rules, folders, context.now // _HOUR * _HOUR, context.learned, too_large)


@memo.memoised(lambda head: head.size)
def _folders(head: Head) -> tuple[by_shape.Folder, ...]:
    return by_shape.folders_in([*head.system_texts(), *head.opening_texts()])


def _path(line: str, start: int, end: int) -> Value:
    rest = _REST_OF_A_PATH.match(line, end, end + 1024)
    return Value(start, rest.end() if rest else end, "path")
