"""How a rule of wording is written, in the shipped file and in a config, and what is refused."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from permafrost.align import lines
from permafrost.align.lines import Form, Part
from permafrost.settings.reader import Invalid, Verbatim, open_shipped, suggestion
from permafrost.settings.spelling import misspelt
from permafrost.settings.values import Id, Name

SHIPPED_FILE = Path(__file__).with_name("rules.yaml")
MAX_RULES = 64
MAX_PARTS = 16
MAX_PROGRAM = 8000  # of RE2's instructions, which bound what a byte of text can cost
GUARDS = ("passed_on", "personal")

_UNSET = Verbatim("")
_ESCAPE = re.compile(r"\\.")
_WORDS = re.compile(r"[A-Za-z0-9 ]{8,100}")  # which every writer of JSON spells alike
_ANY_TEXT = ("", "Qzx vwk jjq, xqz.")


@dataclass(frozen=True, kw_only=True)
class Definition(Form):
    kind: Literal["section", "nudge", "passed_on", "personal"] = "section"
    title: Name | None = None
    also: tuple[Form, ...] = ()
    shared: bool = False
    change: Literal["fact", "data", "rules", "instruction"] = "fact"
    moves_from: Literal["system", "opening"] | None = None
    once: bool = False
    after: Verbatim = _UNSET
    until: Verbatim = _UNSET
    after_hooks: bool = False
    nested: bool = False
    entry_tag: Id | None = None
    lapses: bool = False
    words: Verbatim = _UNSET

    @property
    def forms(self) -> tuple[Form, ...]:
        return self, *self.also


SHIPPED = open_shipped(SHIPPED_FILE).read(dict[Id, Definition])


@dataclass(frozen=True, kw_only=True)
class OwnRule(Definition):
    """An operator's. It has the other fields of the shipped rule that it replaces or is `like`."""

    like: Id | None = None

    @classmethod
    def implied(cls, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        like = values.get("like")
        if like and like not in SHIPPED:
            raise ValueError(f"no shipped rule is named {like!r}. {suggestion(like, SHIPPED)}")
        if not (like or name in SHIPPED):
            if meant := misspelt(name, SHIPPED):
                raise ValueError(f"the name is nearly that of a shipped rule. Is it {meant!r}?")
            return {}
        model = SHIPPED[like or name]
        given = {key: value for key, value in _fields(model).items() if key not in values}
        if values.get("shared") and not model.shared:
            raise ValueError("this text is personal, and no rule can make it shared")
        if like:
            given = {key: value for key, value in given.items() if key not in ("starts", "also")}
            given |= {} if "title" in values else {"title": title_of(like, model)}
        return given

    def __post_init__(self) -> None:
        if len(self.also) > MAX_PARTS or any(len(form.then) > MAX_PARTS for form in self.forms):
            raise ValueError(f"`also` and `then` may each list at most {MAX_PARTS}")
        for form in self.forms:
            _check_form(form)
        for name in ("after", "until"):
            _check_pattern(name, getattr(self, name), across_lines=True)
        if self.kind != "nudge":
            return
        if not _WORDS.fullmatch(self.words) or any(self.words not in f.starts for f in self.forms):
            raise ValueError(
                "a nudge needs `words`: 8 to 100 letters, digits and spaces that stand in `starts`"
            )


Changes = dict[Id, OwnRule | Literal["off"]] | Literal["none"]


def title_of(name: str, definition: Definition) -> str:
    return definition.title or name.replace("-", " ")


def in_force(changes: Changes) -> dict[str, Definition]:
    """The shipped rules with a config's changes. A new rule follows the one that it is like."""
    if isinstance(changes, str):
        return {name: rule for name, rule in SHIPPED.items() if rule.kind in GUARDS}
    if len(changes) > MAX_RULES:
        raise Invalid(["rules"], f"may name at most {MAX_RULES} rules")
    for name, change in changes.items():
        if name in SHIPPED and SHIPPED[name].kind in GUARDS:
            problem = "guards privacy, and cannot be changed. Add a rule that is `like` it."
            raise Invalid(["rules", name], problem)
        if change == "off" and name not in SHIPPED:
            raise Invalid(["rules", name], f"is no shipped rule. {suggestion(name, SHIPPED)}")
    own = {name: rule for name, rule in changes.items() if isinstance(rule, OwnRule)}

    def names() -> Iterator[str]:
        for shipped in SHIPPED:
            yield from [] if changes.get(shipped) == "off" else [shipped]
            yield from (n for n, rule in own.items() if rule.like == shipped and n not in SHIPPED)
        yield from own

    return {n: Definition(**_fields(own[n])) if n in own else SHIPPED[n] for n in names()}


def _fields(definition: Definition) -> dict[str, Any]:
    return {field.name: getattr(definition, field.name) for field in fields(Definition)}


def _check_form(form: Form) -> None:
    for part in (form, *form.then):
        _check_part(part)
    for name in ("entries", "other_text", "ends_before", "ends_with", "needs"):
        for pattern in lines.each_line(getattr(form, name)):
            _check_pattern(name, pattern)
    first = lines.compiled(lines.each_line(form.starts)[0])
    if any(first.fullmatch(text.encode()) for text in _ANY_TEXT):
        raise ValueError("starts fits a blank line or any line. Begin it with the client's words")
    if form.entries and not form.continues:
        raise ValueError("entries needs `continues` beside it")
    try:
        lines.Matcher([form])
    except lines.PatternError as error:
        raise ValueError(f"its patterns cannot be put together: {_reason(error)}") from None


def _check_part(part: Part) -> None:
    if len(lines.each_line(part.starts)) > lines.MAX_STARTS:
        raise ValueError(f"starts may have at most {lines.MAX_STARTS} lines")
    for name in ("starts", "continues"):
        for pattern in lines.each_line(getattr(part, name)):
            _check_pattern(name, pattern)


def _check_pattern(name: str, pattern: str, across_lines: bool = False) -> None:
    if not across_lines and {r"\n", r"\C"}.intersection(_ESCAPE.findall(pattern)):
        raise ValueError(f"{name} is matched against one line at a time, so it cannot hold \\n")
    try:
        lines.compiled(pattern, across_lines)
        size = lines.compiled(f"(?:{pattern})", across_lines).programsize
    except lines.PatternError as error:
        looks = re.search(r"\(\?<?[=!]|\\[1-9]", pattern)
        hint = ". RE2 has no look-ahead, look-behind or back-reference" if looks else ""
        raise ValueError(f"{name} is not a valid pattern: {_reason(error)}{hint}") from None
    if size > MAX_PROGRAM:
        raise ValueError(f"{name} is too large a pattern. Write + or * for a long repeat")


def _reason(error: Exception) -> str:
    (reason,) = error.args
    return (reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason))[:200]
