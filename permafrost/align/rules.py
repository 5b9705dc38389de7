"""The rules of wording that are in force, and what they recognise in a text.

Rules go by wording and never by path, match whole lines, and stop at the first line that they do
not know. Text that no rule matches is an instruction: it is never moved, and never pinned.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from operator import itemgetter

import msgspec

from permafrost.align import lines, listings, rule_settings, wording
from permafrost.align.lines import Form, Matcher, Scan, decoded, encoded
from permafrost.align.rule_settings import Changes, Definition
from permafrost.align.wording import Rule
from permafrost.dialects.memo import recall_sized
from permafrost.settings.reader import Invalid, Verbatim

__all__ = ["BY_SHAPE", "SHIPPED", "Rule", "Rules", "configured", "restored"]

# These hold whatever the rules of wording are.
BY_SHAPE = {
    kind: Rule(kind, "data", nested=kind == "listing of files", personal=True)
    for kind in listings.KINDS
}

Found = tuple[Rule, int, int]
Sections = tuple[tuple[Rule | None, str], ...]

_MAX_FILES = 256  # whatever follows that many in one text is held to be personal
_OWN_PATH = re.compile(rb" (?:[/\\~]|[A-Za-z]:[/\\])")


def _quote(starts: str, ends_with: str = "", ends_before: str = "") -> Form:
    last, stop = Verbatim(ends_with), Verbatim(ends_before)
    return Form(starts=Verbatim(starts), ends_with=last, ends_before=stop)


# What is quoted is nobody's context, however it is worded.
_QUOTES = [_quote(f" {{0,3}}{fence}[^`]*", f" {{0,3}}{fence}.*") for fence in ("```", "~~~")]
for _tag in ("example", "examples"):
    _QUOTES.append(_quote(rf"[ \t]*<{_tag}\b.*</{_tag}>.*"))
    _QUOTES.append(_quote(rf"[ \t]*<{_tag}\b.*", f".*</{_tag}>.*", rf".*<{_tag}\b.*"))


class _Finder:
    def __init__(self, rules: Iterable[tuple[Rule, Definition]], quotes: bool = False) -> None:
        forms = [(rule, form) for rule, definition in rules for form in definition.forms]
        self._rules = [rule for rule, _ in forms]
        self._matcher = Matcher([form for _, form in forms], _QUOTES if quotes else ())

    def __call__(self, scan: Scan, start: int, end: int) -> list[Found]:
        return [(self._rules[n], a, b) for n, a, b in scan.find(self._matcher, start, end)]


class _Reading(msgspec.Struct, frozen=True):
    """`once` are its rules that the client uses only once. The numbers are places in the text."""

    sections: Sections
    once: list[Rule]
    personal: int
    passed_on: int


class Rules:
    """A value. `stored` is all of it, and is what a lineage keeps."""

    def __init__(self, definitions: Mapping[str, Definition]) -> None:
        self.definitions = definitions
        self.stored = msgspec.json.encode(definitions)
        self._all = [(_meaning(name, each), each) for name, each in definitions.items()]
        # Where a shipped rule and another both fit, the other wins.
        self._own = [p for p in self._all if p[1] != rule_settings.SHIPPED.get(p[0].name)]
        self.nudge_words = {rule: each.words.encode() for rule, each in self._of("nudge")}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self.stored == other.stored

    def __hash__(self) -> int:
        return hash(self.stored)

    @property
    def are_all_shipped(self) -> bool:
        """What any other pattern costs for each byte is known only within wide bounds."""
        return not self._own

    def sections(self, text: str) -> Sections:
        """Cuts the text into stretches that join to the whole, each with its rule if it has one."""
        return self._read(text).sections

    def personal_from(self, text: str) -> int:
        """Where the first line that may be personal begins, quoted or not; else the text's end.

        Other rules can only add to what the shipped ones hold to be personal.
        """
        return min(self._read(text).personal, SHIPPED._read(text).personal)

    def passed_on_from(self, text: str) -> int:
        """Where an attachment or a hook's output begins; else the text's end."""
        return self._read(text).passed_on

    def in_doubt(self, texts: Iterable[str]) -> set[Rule]:
        """What the client says once and the texts say twice. Which is its own is unknown."""
        found = [rule for text in texts for rule in self._read(text).once]
        return {rule for rule in set(found) if found.count(rule) > 1}

    def without_nudges(self, text: str) -> str:
        data, kept, done = encoded(text), [], 0
        for _, start, end in self._nudges(Scan(data), 0, len(data)):
            kept.append(data[done:start])
            done = end
        kept.append(data[done:])
        return decoded(b"".join([kept[0], *(rest.lstrip(b"\n") for rest in kept[1:])]))

    @cached_property
    def is_file_heading(self) -> lines.Sieve:
        """Whether a line introduces an instruction file or a memory, and gives its path."""
        return lines.Sieve(lines.each_line(form.starts)[-1] for form in self._files)

    @cached_property
    def is_file_footer(self) -> lines.Sieve:
        return lines.Sieve(end for form in self._files for end in lines.each_line(form.ends_with))

    def compile(self) -> None:
        """Now, and not for the first request."""
        _ = self._anywhere, self._after_a_hook, self._nudges, self._passed_on, self._guards

    def _of(self, *kinds: str) -> list[tuple[Rule, Definition]]:
        return [pair for pair in dict.fromkeys(self._own + self._all) if pair[1].kind in kinds]

    @cached_property
    def _files(self) -> list[Form]:
        return [form for _, each in self._all for form in each.forms if form.file]

    @cached_property
    def _anywhere(self) -> _Finder:
        return _Finder(self._of("section"), quotes=True)

    @cached_property
    def _after_a_hook(self) -> _Finder:
        return _Finder([pair for pair in self._of("section") if pair[0].hooks], quotes=True)

    @cached_property
    def _nudges(self) -> _Finder:
        return _Finder(self._of("nudge"))

    @cached_property
    def _passed_on(self) -> _Finder:
        return _Finder(self._of("passed_on"))

    @cached_property
    def _guards(self) -> tuple[lines.Pattern, lines.Pattern]:
        """The first lines of personal text, and the headings of files."""
        personal = [each for rule, each in self._all if rule.personal and each.kind != "nudge"]
        return lines.any_start(f for e in personal for f in e.forms), lines.any_start(self._files)

    def _read(self, text: str) -> _Reading:
        return recall_sized((Rules, self.stored, text), _size, lambda: self._read_anew(text))

    def _read_anew(self, text: str) -> _Reading:
        data = encoded(text)
        known, passed_on, personal = self._by_wording(data, wording.is_reminder(text))
        personal = min(personal, self._personal(data))
        if len(data) > len(text):
            edges = [edge for _, *span in known for edge in span]
            at = _in_characters(data, [personal, passed_on, *edges])
            known = [(rule, at[start], at[end]) for rule, start, end in known]
            personal, passed_on = at[personal], at[passed_on]
        shaped = _by_shape(text[:passed_on], known)
        found = sorted(known + shaped, key=itemgetter(1))
        once = [rule for rule, _, _ in found if rule.once]
        personal = min([personal, *[start for _, start, _ in shaped]])
        return _Reading(_sections(text, found), once, personal, passed_on)

    def _by_wording(self, data: bytes, is_reminder: bool) -> tuple[list[Found], int, int]:
        """The sections, where text is first passed on, and how far the text could be read.

        A hook's output runs to the end of its reminder, or else to a paragraph that the client puts
        after one. If the text has that paragraph twice, either may be the hook's.
        """

        def begins_a_paragraph(rule: Rule, at: int) -> bool:
            before = data[max(0, at - 300) : at].decode(errors="replace")
            return rule.without_lead_in(before) is not None if rule.after else before[-2:] == "\n\n"

        for_hooks, scan = Scan(data), Scan(data)
        hooks = [start for _, start, _ in self._passed_on(for_hooks, 0, len(data))]
        ends = [*hooks, len(data) + 1] if for_hooks.steps else hooks or [0]
        known = self._anywhere(scan, 0, ends[0] - 1)
        passed_on = min(ends[0], len(data))
        read_to = passed_on if scan.steps else max([0, *(end for _, _, end in known)])
        if is_reminder or len(ends) == 1:
            return known, passed_on, read_to
        later = [
            each for at, end in pairwise(ends) for each in self._after_a_hook(scan, at, end - 1)
        ]
        later = [each for each in later if begins_a_paragraph(each[0], each[1])]
        counts = Counter(rule for rule, _, _ in known + later)
        twice = {rule for rule, _, _ in later if counts[rule] > 1}
        return [each for each in known + later if each[0] not in twice], passed_on, read_to

    def _personal(self, data: bytes) -> int:
        starts, headings = self._guards
        first = starts.search(data)
        end = min(first.start() if first else len(data), wording.line_with_a_home(data))
        for number, heading in enumerate(islice(headings.finditer(data, 0, end), _MAX_FILES + 1)):
            if number == _MAX_FILES or _OWN_PATH.search(heading[0]):
                return int(heading.start())
        return int(end)


def _sections(text: str, found: list[Found]) -> Sections:
    sections, done = list[tuple[Rule | None, str]](), 0
    for rule, start, end in found:
        if start > done:
            sections.append((None, text[done:start]))
        sections.append((rule, text[start:end]))
        done = end
    if done < len(text):
        sections.append((None, text[done:]))
    return tuple(sections)


def _size(reading: _Reading) -> int:
    return sum([120 + 3 * len(section) for _, section in reading.sections])


def _by_shape(text: str, known: list[Found]) -> list[Found]:
    """The listings between the known sections."""
    edges = [0, *(edge for _, *span in known for edge in span), len(text)]
    return [
        (BY_SHAPE[kind], at + start, at + end)
        for at, until in zip(edges[::2], edges[1::2], strict=True)
        for kind, start, end in listings.find(text[at:until])
    ]


def _in_characters(data: bytes, offsets: list[int]) -> dict[int, int]:
    found = {0: 0}
    for start, end in pairwise(sorted({0, *offsets})):
        found[end] = found[start] + len(decoded(data[start:end]))
    return found


def _meaning(name: str, definition: Definition) -> Rule:
    return Rule(
        rule_settings.title_of(name, definition),
        definition.change,
        name=name,
        moves_from=definition.moves_from,
        after=definition.after,
        until=definition.until,
        hooks=definition.after_hooks,
        once=definition.once,
        nested=definition.nested,
        entry=definition.entry_tag or "",
        lapses=definition.lapses,
        personal=not definition.shared or definition.kind in rule_settings.GUARDS,
    )


SHIPPED = Rules(rule_settings.SHIPPED)


def configured(changes: Changes) -> Rules:
    if not changes:
        return SHIPPED
    rules = restored(msgspec.json.encode(rule_settings.in_force(changes)))
    try:
        rules.compile()
    except lines.PatternError:
        raise Invalid(["rules"], "are too large together. Shorten their long repeats.") from None
    return rules


@lru_cache(16)
def restored(stored: bytes) -> Rules:
    """A lineage that was stored with no rules has the shipped ones."""
    if stored in (b"", SHIPPED.stored):
        return SHIPPED
    return Rules(msgspec.json.decode(stored, type=dict[str, Definition]))
