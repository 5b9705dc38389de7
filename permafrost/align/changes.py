"""How the text of a head changed: in facts, which a note can carry, or in instructions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import commonprefix

from permafrost.align import listings, volatile, wording
from permafrost.align.examples import own_sections
from permafrost.align.head import Head
from permafrost.align.pieces import files_in
from permafrost.align.rules import BY_SHAPE, SHIPPED, Rule, Rules
from permafrost.align.state import Break, Cause

EXCERPT = 70  # characters on either side of a difference

_HEADING = re.compile(r"(#{1,6}) ")
_LIST_ITEM = re.compile(r"(?:[-*+]|\d+[.)]) ")
_WORD = re.compile(r"\w")
_MAX_DEPTH = 12
_MAX_TRIES, _LONGEST_TRIED = 200, 2000  # to find lines again among those that a file gained
_NO_RULES = Rules({})
_TAIL = Rule("attached context", "instruction", nested=True)
_SYSTEM = Rule("system prompt", "instruction")
UNKNOWN_OPENING = Rule("opening context", "instruction")
_FILES = Rule("instruction files", "rules", nested=True)  # known by their shape
UNKNOWN_SOURCES = frozenset({UNKNOWN_OPENING.source, _FILES.source, *listings.KINDS})


class _FileHeading(str):
    """A line that introduces a file."""


class _LeadIn(str):
    """The line above a listing. It may count the entries, so it is known by its `place`."""

    place: str


@dataclass(frozen=True)
class Line:
    text: str
    under: tuple[str, ...]  # the file, headings and lead-ins that it stands beneath
    before: str = ""  # for a line put into the midst of others, the old line that follows it
    drawn: str = ""  # as the client wrote it, if `text` lacks the branches of a tree
    is_example: bool = False  # or may be, so that a note would give it out as a fact

    @cached_property
    def meaning(self) -> tuple[str, ...]:
        """Where its file lies is no part of it."""
        under = (line for line in self.under if not isinstance(line, _FileHeading))
        return *(line.place if isinstance(line, _LeadIn) else line for line in under), self.text


@dataclass(frozen=True)
class Change:
    """What one source lost and gained. If it is `restated`, a note gives all of `now`.

    If only values changed, each new line is the `revalued` form of one that is gone.
    """

    rule: Rule
    gone: list[Line]
    new: list[Line]
    was: str
    now: str
    moved: list[Line] = field(default_factory=list)
    restated: bool = False
    revalued: bool = False
    redrawn: list[Line] = field(default_factory=list)

    @property
    def is_instruction(self) -> bool:
        if self.revalued:
            return False
        if self.rule.change == "rules":  # a file that has only moved has lost no rule
            return any(not isinstance(line.text, _FileHeading) for line in self.gone)
        return self.rule.change == "instruction"

    def as_break(self) -> Break:
        is_fact = self.revalued or self.rule.change in ("fact", "data")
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


def in_a_tail(was: str, now: str) -> tuple[list[Line], Change | None]:
    """The lines that have only new values, and all else that changed.

    Such a line says which it replaces, as no other is worded like it. The text is `restated` if
    it lost one of two equal lines.
    """
    if was == now:
        return [], None
    old, current = (list(_lines(_NO_RULES, _TAIL, text)) for text in (was, now))
    same = {line.text for line in old} & {line.text for line in current}
    gone, new = (_by_wording(lines, same) for lines in (old, current))
    values = {gone[words]: line for words, line in new.items() if words in gone}
    rest = next(_change(_TAIL, [values.get(line, line) for line in old], current), None)
    if rest and not rest.revalued:
        stayed = Counter(n.meaning for n in current) - Counter(n.meaning for n in rest.new)
        rest = replace(rest, restated=any(stayed[line.meaning] for line in rest.gone))
    return [*values.values()], rest


def _by_wording(lines: list[Line], same: set[str]) -> dict[tuple[str, ...], Line]:
    """Those that are not the `same`, have words, and have no other line's."""
    worded = [(volatile.skeleton(line.text), line) for line in lines if line.text not in same]
    starts = tuple({words.partition("\0")[0] for words, _ in worded[:_MAX_TRIES]})
    alike = (line.text for line in lines if line.text in same and line.text.startswith(starts))
    counts = Counter([*(words for words, _ in worded), *map(volatile.skeleton, alike)])
    worded = worded[:_MAX_TRIES]
    return {(*n.under, w): n for w, n in worded if counts[w] == 1 and _WORD.search(w)}


def is_passed_on(change: Change, *heads: Head) -> bool:
    """Whether it is to an attachment or a hook's output, which is never stored, even in a note."""
    if change.rule.source not in UNKNOWN_SOURCES:
        return False
    texts = (text for head in heads for text in head.opening_texts())
    passed_on = {
        line.rstrip() for text in texts for line in text[SHIPPED.passed_on_from(text) :].split("\n")
    }
    return any((line.drawn or line.text) in passed_on for line in change.gone + change.new)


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
        if change.revalued or change.rule.source in listings.KINDS:  # each line has its place
            noted.append(change)
            continue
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
    """Of a text that a note would give whole, so that its examples stay examples."""
    old, current = (
        {rule: [replace(n, is_example=False) for n in lines] for rule, lines in found.items()}
        for found in (_read(rules, [was], []), _read(rules, [now], []))
    )
    return not any(change.is_instruction for change in _compare(old, current))


def _read(rules: Rules, system: Sequence[str], opening: Sequence[str]) -> dict[Rule, list[Line]]:
    found: dict[Rule, list[Line]] = defaultdict(list)
    doubted = rules.in_doubt([*system, *opening])
    for unknown, texts, own in (
        (_SYSTEM, system, own_sections(rules, system, True, doubted)),
        (UNKNOWN_OPENING, opening, own_sections(rules, opening, False)),
    ):
        above = unknown
        for text, sections in zip(texts, own, strict=True):
            for rule, like, section in _sections(rules, text, sections):
                if like and like.source in listings.KINDS:
                    found[like] += _lines(rules, like, section, _lead_in(found[above], above))
                elif rule:
                    found[rule] += _lines(rules, rule, section)
                elif like:
                    lines = _lines(rules, unknown, section)
                    found[unknown] += (replace(line, is_example=True) for line in lines)
                else:
                    for piece in files_in(section, len(section)):
                        above = _FILES if piece.kind == "file" else unknown
                        found[above] += _lines(rules, above, piece.text)
    return found


def _sections(
    rules: Rules, text: str, own: list[tuple[Rule | None, str]]
) -> Iterator[tuple[Rule | None, Rule | None, str]]:
    """Each with its rule, and the rule that it is worded like.

    Data that fits its rule only in part, and is no example, is still read by its shape.
    """
    examples: list[bool] = []
    line = 0
    for (rule, section), (like, _) in zip(own, rules.sections(text), strict=True):
        in_part = not rule and like and like.change == "data" and like not in BY_SHAPE.values()
        if (
            in_part
            and not (examples := examples or [*listings.in_examples(text.split("\n"))])[line]
        ):
            done = 0
            for kind, start, end in listings.find(section):
                yield None, None, section[done:start]
                yield None, BY_SHAPE[kind], section[start:end]
                done = end
            yield None, None, section[done:]
        else:
            yield rule, like, section
        line += section.count("\n")


def _lead_in(prose: list[Line], source: Rule) -> tuple[str, ...]:
    said = (line.text for line in reversed(prose[-2:]) if not line.text.startswith(("```", "~~~")))
    lead_in = _LeadIn(next(said, ""))
    lead_in.place = f"{source.source} {len(prose)}"
    return (lead_in,)


def _lines(rules: Rules, rule: Rule, section: str, lead_in: tuple[str, ...] = ()) -> Iterator[Line]:
    above: list[tuple[int, str]] = []
    if rule.entry:
        section = "</".join(" ".join(part.split()) for part in section.split("</"))
        section = section.replace(f"<{rule.entry}>", f"\n<{rule.entry}>").replace(
            f"</{rule.entry}>", f"</{rule.entry}>\n"
        )
    texts = section.split("\n")
    for text, is_example in zip(texts, listings.in_examples(texts), strict=True):
        text = written = text.rstrip()
        if rule.nested and rule.change == "data":
            text = listings.undrawn(text)
        if (
            text.strip()
            and text not in (wording.OPEN, wording.CLOSE)
            and not rules.is_file_footer(text)
        ):
            heads_a_file = rules.is_file_heading(text) or (rule is _FILES and not above)
            text = _FileHeading(text) if heads_a_file else text
            level = (
                _level(text)
                if rule.nested
                else -(rule.change == "data" and listings.is_heading(text))
            )
            while above and above[-1][0] >= level:
                above.pop()
            under = *lead_in, *(line for _, line in above[:_MAX_DEPTH])
            yield Line(text, under, "", "" if text == written else written, is_example)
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
    """A file that gained lines and changed values has two changes."""
    changes = []
    for rule in {**was, **now}:
        old, current = was.get(rule, []), now.get(rule, [])
        grew = rule.change == "rules" and len(current) > len(old)
        midway = _without_additions(old, current) if grew else old
        changes += [*_change(rule, old, midway), *_change(rule, midway, current)]
    return changes


def _change(rule: Rule, old: list[Line], current: list[Line]) -> Iterator[Change]:
    if old == current:
        return
    revalued = _revalued(old, current) if rule.change in ("rules", "instruction") else None
    if rule.change == "data" or (rule.change == "fact" and not rule.nested):  # in any order
        gone, new = _lacking(old, current), _lacking(current, old)
    else:
        gone, new = revalued or _in_order(old, current)
    if new or (gone and not rule.lapses):
        before, after = ("\n".join(n.drawn or n.text for n in lines) for lines in (old, current))
        drawings = {line.meaning: line.drawn for line in old}
        redrawn = [n for n in current if drawings.get(n.meaning, n.drawn) != n.drawn]
        yield Change(rule, gone, new, before, after, revalued=bool(revalued), redrawn=redrawn)


def _without_additions(old: list[Line], current: list[Line]) -> list[Line]:
    """The old lines with their current values. `old` itself unless each of them is still there."""
    said, still_said = ({line.text for line in lines} for lines in (old, current))
    kept, tries = list[Line](), _MAX_TRIES
    for line in current:
        if len(kept) == len(old) or not tries:
            break
        was = old[len(kept)].text
        if was == line.text:
            kept.append(line)
        elif not (was in still_said or line.text in said):
            tries -= 1
            kept += [line] * (len(was) <= _LONGEST_TRIED and volatile.are_alike(was, line.text))
    values = _revalued(old, kept)
    return kept if values and any(not isinstance(n.text, _FileHeading) for n in values[0]) else old


def _revalued(old: list[Line], current: list[Line]) -> tuple[list[Line], list[Line]] | None:
    """The lines that differ, as they were and as they are, if all else is the same in them.

    One that the text has twice, or that has no words, is placed under the nearest line above
    that it has once.
    """
    if len(old) != len(current):
        return None
    counts = Counter(line.text for line in old) | Counter(line.text for line in current)
    still_said = {line.text for line in current}
    gone, new, landmark = [], [], tuple[str, ...]()
    for was, now in zip(old, current, strict=True):
        if was.text == now.text:
            landmark = (now.text,) if counts[now.text] == 1 else landmark
            continue
        if now.is_example or not volatile.are_alike(was.text, now.text):
            return None
        under, words = now.under, volatile.skeleton(was.text)
        if counts[was.text] > 1 or was.text in still_said or not _WORD.search(words):
            under += () if landmark and landmark[0] in under else landmark
        gone.append(replace(was, under=under))
        new.append(replace(now, under=under))
    return gone, new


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
    gone, kept = _matched(old, current)
    if len(gone) > 1:  # a line that moved far on would take all that it passed with it
        lost, found = _matched(old[::-1], current[::-1])
        if len(lost) < len(gone):
            gone, kept = lost[::-1], {len(current) - 1 - place for place in found}
    new, following = [], ""
    for place, line in reversed(list(enumerate(current))):
        if place not in kept:
            new.append(replace(line, before=following))
        else:
            following = "" if isinstance(line.text, _FileHeading) else line.text
    return gone, new[::-1]


def _matched(old: list[Line], current: list[Line]) -> tuple[list[Line], set[int]]:
    """The old lines that are not found in their turn, and the places of those that are."""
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
    return gone, kept
