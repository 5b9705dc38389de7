"""Cuts the texts of a head into prose, known sections, files and lists."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from msgspec import Struct

from permafrost.align import catalogues, wording
from permafrost.align.examples import own_sections
from permafrost.align.rules import Rule, Rules
from permafrost.dialects import memo

# `quoted` is worded like a section of the client's, but may be an example.
Kind = Literal["prose", "quoted", "section", "file", "list"]
Place = Literal["system", "opening"]

_ROOT = r"(?<![\w./\\>-])(?:~?[/\\]|[A-Za-z]:[/\\])"
_ABSOLUTE_PATH = re.compile(rf"{_ROOT}[^\s<>\"'`]+")
# A heading's folder may hold spaces and brackets, so it runs to the line's last file name.
FOLDER = re.compile(rf"{_ROOT}(?:.{{0,1024}}[/\\])?(?=[\w.-]+)")
_A_PATH = re.compile(rf"{_ROOT}|<folder \d+>(?=/)")
_FILE_NAME = re.compile(
    r"[/\\](?:[A-Z]{4}[\w.-]{0,60}\.md|[\w.-]{1,60}\.mdc|[\w.-]{0,60}(?i:rules|instructions))"
)
# Any other Markdown file counts only if the line introduces its text, as "Open file:" does not.
_MARKDOWN = re.compile(r"\w\.md\b")
_INTRODUCES = re.compile(r"(?i)^(?:#|==|--|\*\*)|\b(?:from|of|loaded|rules|instructions|guide)\b")
_MAX_FILES = 64  # that are known by shape in one stretch of text
_LIKE_A_HEADING = re.compile(
    r"(?:[#<\[=]|--|\*\*).*|\w.*[:>]|\w[\w ]{0,40}: (?:\S+|[^\s/\\]*[/\\].*\w)"
    r"|\w[\w ]{0,40} (?:from|of) (?:<folder \d+>|[^\s/\\]*)[/\\].*\.mdc?(?: \([^()]*\))?"
)
_WITH_A_SEPARATOR = re.compile(r"^[^\n/\\]*+[/\\].*+\n", re.MULTILINE)
_LONGEST_HEADING = 600
# A file that nothing else marks the end of stops at its wrapper, or at a heading that is a key.
_AFTER_A_FILE = re.compile(r"\n</[\w-]+>\s*\Z|\n# [a-z]+[A-Z]\w*$", re.MULTILINE)
_OWN_FOLDER = re.compile(
    r"(?:~|/root|[/\\](?:home|Users)[/\\][^/\\]+)[/\\](?:\.|[^/\\]*$)|\.local\.\w+(?![\w/\\.])"
)
_OWN_WORD = re.compile(r"(?i)\b(?:private|personal|global|memory)\b")


class Piece(Struct, frozen=True):
    """The first line of a file is its heading. `entries` are a list's, as spans of whole lines."""

    kind: Kind
    text: str
    rule: Rule | None = None
    entries: tuple[tuple[int, int], ...] = ()

    def saying(self, text: str) -> "Piece":
        return Piece(self.kind, text, self.rule, self.entries)

    @property
    def heading(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def personal(self) -> bool:
        """Whether it is known at first sight to be one developer's."""
        if self.rule and self.rule.personal:
            return True
        return self.kind == "file" and _heads_an_own_file(self.heading)

    @property
    def members(self) -> tuple[str, ...]:
        """The file, or each entry, in a form that is the same in any checkout."""
        return _members(self)


@memo.memoised(lambda piece: 2 * len(piece.text) + 150 * len(piece.entries))
def _members(piece: Piece) -> tuple[str, ...]:
    texts = [piece.text[start:end] for start, end in piece.entries]
    texts += [piece.text.partition("\n")[2]] if piece.kind == "file" else []
    return tuple([_without_paths(text).strip() for text in texts])


@memo.memoised(len)
def _heads_an_own_file(heading: str) -> bool:
    return bool(_OWN_FOLDER.search(heading) or _OWN_WORD.search(FOLDER.sub("", heading)))


def _without_paths(text: str) -> str:
    return _without_absolute_paths(text) if "/" in text or "\\" in text else text


@memo.memoised(lambda text: 2 * len(text))
def _without_absolute_paths(text: str) -> str:
    return _ABSOLUTE_PATH.sub("", text)


class Text(Struct, frozen=True):
    """A block of the system prompt or the opening, and its pieces."""

    place: Place
    text: str
    pieces: tuple[Piece, ...]


def cut_texts(
    texts: Sequence[str], place: Place, rules: Rules, doubted: set[Rule]
) -> tuple[Text, ...]:
    """One for each of `texts`, which follow one another."""

    def work_out() -> tuple[Text, ...]:
        found = own_sections(rules, texts, place == "system", doubted)
        owned = [tuple([rule for rule, _ in sections]) for sections in found]
        return tuple(
            [_cut(text, place, rules, own) for text, own in zip(texts, owned, strict=True)]
        )

    name = cut_texts, tuple(texts), place, rules.stored, frozenset(doubted)
    return memo.recall_sized(name, lambda cut: _size([p for t in cut for p in t.pieces]), work_out)


def _size(pieces: Iterable[Piece]) -> int:
    return sum([2 * len(piece.text) + 150 * (1 + len(piece.entries)) for piece in pieces])


def _cut(text: str, place: Place, rules: Rules, own: tuple[Rule | None, ...]) -> Text:
    """`own` has each section's rule, if it is the client's. Nothing else depends on other texts."""

    def work_out() -> tuple[Piece, ...]:
        pieces, passed_on, at = list[Piece](), rules.passed_on_from(text), 0
        # Further into a reminder, a list may be part of a document that the client quotes.
        may_list = not wording.is_reminder(text) or _begins_with_a_list(text)
        for (worded, section), rule in zip(rules.sections(text), own, strict=True):
            if rule:
                pieces += _worded(rule, section, rules)
            elif worded and worded.after and worded.may_end_at(text, at + len(section)):
                pieces.append(Piece("prose", section))  # only its lead-in is unknown
            elif worded:
                pieces.append(Piece("quoted", section, worded))
            else:
                pieces += _unworded(section, min(passed_on - at, len(section)), may_list)
            at += len(section)
        return tuple(pieces)

    return Text(place, text, memo.recall_sized((_cut, text, rules.stored, own), _size, work_out))


def joined(pieces: Iterable[Piece]) -> str:
    return "".join([piece.text for piece in pieces])


def _worded(rule: Rule, text: str, rules: Rules) -> list[Piece]:
    """A colleague's text that differs still has mostly the same sections."""
    name = _worded, rule, text, rules.stored
    return memo.recall_sized(name, _size, lambda: _files(rule, text, rules) or [_known(rule, text)])


def _unworded(text: str, limit: int, may_list: bool) -> list[Piece]:
    name = _unworded, text, limit, may_list
    return memo.recall_sized(name, _size, lambda: [*_by_shape(text, limit, may_list)])


def _files(rule: Rule, text: str, rules: Rules) -> list[Piece]:
    """Empty unless the section begins with a file. It may hold several."""
    if not rules.is_file_heading(text.partition("\n")[0]):
        return []
    files: list[list[str]] = []
    for line in text.split("\n"):
        if not files or rules.is_file_heading(line):
            files.append([])
        files[-1].append(line)
    found = [p for f in files for p in (Piece("prose", "\n"), Piece("file", "\n".join(f), rule))]
    return found[1:]


def _known(rule: Rule, text: str) -> Piece:
    if rule.entry:
        tag = re.escape(rule.entry)
        entries = re.finditer(rf"^[ \t]*<{tag}>(?:[^<]|<(?!/?{tag}>))*+</{tag}>$", text, re.M)
        return Piece("list", text, rule, tuple(entry.span() for entry in entries))
    if rule.moves_from == "opening" and not rule.personal:
        return Piece("list", text, rule, _entries(text))
    return Piece("section", text, rule)


def _entries(text: str) -> tuple[tuple[int, int], ...]:
    """An entry runs to the next one, and the last to the end of its paragraph."""
    body = text.find("\n") + 1 or len(text)
    starts = [match.start() for match in catalogues.DESCRIBED.finditer(text, body)]
    if not starts:
        return tuple(match.span() for match in catalogues.NAME.finditer(text, body))
    last = text.find("\n\n", starts[-1])
    ends = [*(start - 1 for start in starts[1:]), len(text) if last < 0 else last]
    return tuple(zip(starts, ends, strict=True))


def _begins_with_a_list(reminder: str) -> bool:
    return any(wording.is_only_wrapping(reminder[:at]) for at, _ in catalogues.find(reminder)[:1])


def _by_shape(text: str, limit: int, may_list: bool) -> Iterator[Piece]:
    for piece in files_in(text, limit):
        done = 0
        for start, end in catalogues.find(piece.text) if may_list and piece.kind == "prose" else ():
            if end <= limit:
                listed = piece.text[start:end]
                yield from [Piece("prose", piece.text[done:start])] * (start > done)
                yield Piece("list", listed, None, _entries(listed))
                done = end
        if done < len(piece.text):
            yield piece.saying(piece.text[done:])
        limit -= len(piece.text)


def files_in(text: str, limit: int) -> Iterator[Piece]:
    """A file is known by its shape: a heading that gives the path of an instruction file.

    None begins past `limit`.
    """
    lines = _WITH_A_SEPARATOR.finditer(text, 0, max(limit, 0))
    starts = [*islice((n.start() for n in lines if _is_a_heading(n[0].rstrip())), _MAX_FILES + 1)]
    if len(starts) > _MAX_FILES:
        starts = []
    done = 0
    for start, following in zip(starts, [*starts[1:], len(text)], strict=False):
        after = _AFTER_A_FILE.search(text, start, following)
        last = following == len(text) or (after and after[0].startswith("\n#"))
        end = after.start() if after and last else following - (following < len(text))
        if start > done:
            yield Piece("prose", text[done:start])
        yield Piece("file", text[start:end])
        done = end
    if done < len(text):
        yield Piece("prose", text[done:])


def _is_a_heading(line: str) -> bool:
    path = len(line) <= _LONGEST_HEADING and _A_PATH.search(line)
    if not (path and _LIKE_A_HEADING.fullmatch(line)):
        return False
    introduced = _MARKDOWN.search(line, path.start()) and _INTRODUCES.search(line[: path.start()])
    return bool(introduced or _FILE_NAME.search(line, path.start()))
