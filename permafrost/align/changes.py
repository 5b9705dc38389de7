"""How the text of a head changed: in facts, which a note can carry, or in instructions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from os.path import commonprefix

from permafrost.align import wording
from permafrost.align.examples import own_sections
from permafrost.align.head import Head
from permafrost.align.rules import Rule, Rules
from permafrost.align.state import Break, Cause

EXCERPT = 70  # characters on either side of a difference

_BRANCH = re.compile(r"[ \u2502]*[\u251c\u2514]\u2500+")
_HEADING = re.compile(r"(#{1,6}) ")
_LIST_ITEM = re.compile(r"(?:[-*+]|\d+[.)]) ")
_GIT_HEADINGS = ("Status:", "Recent commits:", "git: Status:", "git: Recent commits:")
_MAX_DEPTH = 12
_SYSTEM = Rule("system prompt", "instruction")
UNKNOWN_OPENING = Rule("opening context", "instruction")


class _FileHeading(str):
    """A line that introduces a file."""


@dataclass(frozen=True)
class Line:
    text: str
    under: tuple[str, ...]  # the file, headings and lead-ins that it stands beneath
    before: str = ""  # for a line put into the midst of others, the old line that follows it

    @property
    def meaning(self) -> tuple[str, ...]:
        """Where its file lies is no part of it."""
        return *(line for line in self.under if not isinstance(line, _FileHeading)), self.text


@dataclass(frozen=True)
class Change:
    """What one source lost and gained. If it is `restated`, a note gives all of `now`."""

    rule: Rule
    gone: list[Line]
    new: list[Line]
    was: str
    now: str
    moved: list[Line] = field(default_factory=list)
    restated: bool = False

    @property
    def is_instruction(self) -> bool:
        if self.rule.change == "rules":  # a file that has only moved has lost no rule
            return any(not isinstance(line.text, _FileHeading) for line in self.gone)
        return self.rule.change == "instruction"

    def as_break(self) -> Break:
        is_fact = self.rule.change in ("fact", "data")
        cause: Cause = "fact_changed" if is_fact else "instruction_changed"
        return divergence(cause, self.rule.source, self.was, self.now)


def divergence(cause: Cause, where: str, was: str, now: str) -> Break:
    at = len(commonprefix([was, now]))  # noqa: RUF071 (these are not paths)
    around = slice(max(0, at - EXCERPT), at + EXCERPT)
    return Break(cause, where, was[around], now[around], len(was[:at].encode()))


def between(was: Head, now: Head, rules: Rules) -> list[Change]:
    return _compare(
        _read(rules, was.system_texts(), was.opening_texts()),
        _read(rules, now.system_texts(), now.opening_texts()),
    )


def to_be_noted(
    changed: list[Change], head: Head, earlier: Sequence[str], newest: Sequence[str], rules: Rules
) -> list[Change] | Break:
    """The changes, with no denial of what the prompt still says in the head or its other texts.

    A source that lost such a line is restated, unless it has only moved to the `newest` texts.
    Data, and prose under headings, mean something else in another place, such as a tool's result.
    """
    texts = [*head.system_texts(), *head.opening_texts(), *earlier, *newest]
    anywhere = {line.strip() for text in texts for line in text.split("\n")}
    in_place, arrived = _read(rules, [], texts), _read(rules, [], newest)
    noted = []
    for change in changed:
        rule, moved, new = change.rule, list[Line](), list[Line]()
        gone = Counter(line.meaning for line in change.gone)
        for line in change.new:
            gone[line.meaning] -= 1
            (moved if gone[line.meaning] >= 0 else new).append(line)
        meant = {line.meaning for line in in_place[rule]}
        said = anywhere if rule.change == "fact" and not rule.nested else ()
        denied = [
            line
            for line in change.gone
            if line.text.strip() not in said and line.meaning not in meant
        ]
        elsewhere = [] if change.now else arrived[rule]
        if len(_lacking(change.gone, moved + elsewhere)) > len(denied):
            now = change.now or "\n".join(line.text for line in elsewhere)
            if not now:
                return change.as_break()
            noted.append(replace(change, gone=denied, now=now, restated=True))
        elif denied or new or moved:
            noted.append(replace(change, gone=denied, new=new, moved=moved))
    return noted


def only_facts_differ(was: str, now: str, rules: Rules) -> bool:
    return not any(
        c.is_instruction for c in _compare(_read(rules, [was], []), _read(rules, [now], []))
    )


def _read(rules: Rules, system: Sequence[str], opening: Sequence[str]) -> dict[Rule, list[Line]]:
    found: dict[Rule, list[Line]] = defaultdict(list)
    doubted = rules.in_doubt([*system, *opening])
    for unknown, texts in (
        (_SYSTEM, own_sections(rules, system, True, doubted)),
        (UNKNOWN_OPENING, own_sections(rules, opening, False)),
    ):
        for rule, section in chain.from_iterable(texts):
            found[rule or unknown] += _lines(rules, rule or unknown, section)
    return found


def _lines(rules: Rules, rule: Rule, section: str) -> Iterator[Line]:
    above: list[tuple[int, str]] = []
    if rule.entry:
        section = "</".join(" ".join(part.split()) for part in section.split("</"))
        section = section.replace(f"<{rule.entry}>", f"\n<{rule.entry}>").replace(
            f"</{rule.entry}>", f"</{rule.entry}>\n"
        )
    for text in section.split("\n"):
        text = text.rstrip()
        if branch := _BRANCH.match(text):  # how a tree is drawn changes with an entry's neighbours
            text = " " * branch.end() + text[branch.end() :]
        if text and text not in (wording.OPEN, wording.CLOSE) and not rules.is_file_footer(text):
            text = _FileHeading(text) if rules.is_file_heading(text) else text
            level = _level(text) if rule.nested else -int(text in _GIT_HEADINGS)
            while above and above[-1][0] >= level:
                above.pop()
            yield Line(text, tuple(line for _, line in above[:_MAX_DEPTH]))
            above.append((level, text))


def _level(line: str) -> int:
    """A file holds headings, which hold paragraphs, which lead into lists."""
    if isinstance(line, _FileHeading):
        return -20
    if heading := _HEADING.match(line):
        return -10 + len(heading[1])
    indent = len(line) - len(line.lstrip())
    return indent if indent or _LIST_ITEM.match(line) else -1


def _compare(was: dict[Rule, list[Line]], now: dict[Rule, list[Line]]) -> list[Change]:
    changes = []
    for rule in {**was, **now}:
        old, current = was.get(rule, []), now.get(rule, [])
        if rule.change == "data" or (rule.change == "fact" and not rule.nested):  # in any order
            gone, new = _lacking(old, current), _lacking(current, old)
        else:
            gone, new = _in_order(old, current)
        if new or (gone and not rule.lapses):
            before, after = ("\n".join(line.text for line in lines) for lines in (old, current))
            changes.append(Change(rule, gone, new, before, after))
    return changes


def _lacking(lines: list[Line], others: list[Line]) -> list[Line]:
    left = Counter(line.meaning for line in others)
    lacking = []
    for line in lines:
        left[line.meaning] -= 1
        if left[line.meaning] < 0:
            lacking.append(line)
    return lacking


def _in_order(old: list[Line], current: list[Line]) -> tuple[list[Line], list[Line]]:
    """Order is part of the meaning of prose, so a line that moved is both gone and new."""
    places: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for place in reversed(range(len(current))):
        places[current[place].meaning].append(place)
    gone, kept, reached = [], set(), -1
    for line in old:
        ahead = places[line.meaning]
        while ahead and ahead[-1] <= reached:
            ahead.pop()
        if ahead:
            reached = ahead.pop()
            kept.add(reached)
        else:
            gone.append(line)
    new, following = [], ""
    for place, line in reversed(list(enumerate(current))):
        if place not in kept:
            new.append(replace(line, before=following))
        else:
            following = "" if isinstance(line.text, _FileHeading) else line.text
    return gone, new[::-1]
