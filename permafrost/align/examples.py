"""Tells the client's own context from a worked example that is worded like it."""

import re
from collections.abc import Collection, Iterable, Iterator

from permafrost.align import wording
from permafrost.align.rules import Rule, Rules
from permafrost.dialects.memo import memoised

_WORD = r"\b(?i:examples?|samples?|for instance|e\.g)\b"
_BEGINS = (
    rf"^(?=(?:#.*|.*:\**|[*_\[]*\w+(?: \d+)?[*.\]]*) *\r?$)(?=.*{_WORD}).*"
    rf"|^{wording.SPEAKER}|<[\w-]{{0,20}}(?i:example|sample)"
)
_CLOSING_TAG = r"</[\w-]{0,20}(?i:example|sample).*"
# In a system prompt an example may run on to the next main heading. In the opening, the client
# puts its own paragraphs straight after others' text.
_IN_SYSTEM, _IN_OPENING = (
    re.compile(rf"{_CLOSING_TAG}|(?P<begins>{_BEGINS})\s*#?|{end}", re.MULTILINE)
    for end in ("^# ", r"\n\n")
)


@memoised(lambda text, *_: len(text))
def _ends_in_one(text: str, in_system: bool, in_example: bool) -> bool:
    """`in_example` says whether it begins in an example."""
    for edge in (_IN_SYSTEM if in_system else _IN_OPENING).finditer(text):
        in_example = bool(edge["begins"])
    return in_example


def own_sections(
    rules: Rules, texts: Iterable[str], in_system: bool, doubted: Collection[Rule] = ()
) -> Iterator[list[tuple[Rule | None, str]]]:
    """Each text's sections. A fact that is not known to be the client's own has no rule."""
    before, in_example = list[str](), False
    for text in texts:
        found, end = list[tuple[Rule | None, str]](), 0
        for rule, section in rules.sections(text):
            end += len(section)
            if rule is None:
                found.append((None, section))
                before.append(section)
                continue
            ahead, before = "".join(before), []
            prose = rule.without_lead_in(ahead) if rule.after else ahead
            in_example = _ends_in_one(ahead if prose is None else prose, in_system, in_example)
            own = not in_example or rule.change in ("rules", "instruction")
            if in_system and rule.once:
                led_in = prose is not None and not prose.rstrip().endswith(":")
                own = own and led_in and rule.may_end_at(text, end)
            found.append((rule if own and rule not in doubted else None, section))
        before.append("\n\n")
        yield found
