# ruff: noqa: E501
"""The one table of client text that Permafrost recognises.

Rules go by wording and never by path, match whole lines, and stop at the first line that they do
not know. Text that no rule matches is an instruction: it is never moved, and never pinned.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from permafrost.align import listings, scope

OPEN, CLOSE = "<system-reminder>", "</system-reminder>"
REMINDER_TAG = re.compile(r"<[\s/]{0,8}system-reminder", re.IGNORECASE)
COMPACTED = "This session is being continued from a previous conversation"
# How the last message begins when the client asks for a summary, or on the side.
COMPACTING = ("CRITICAL: Respond with TEXT ONLY", "Your task is to create a detailed summary of")
ASIDES = (f"{OPEN}This is a side question from the user", "[SUGGESTION MODE")

# The nudge towards the task tools, by the rules version that a lineage was born with.
NUDGES = {
    1: re.compile(
        r"^The (?:task tools haven't|TodoWrite tool hasn't) been used recently\. .{0,600}"
        r"ignore if not applicable\.?"
        r"(?: Make sure that you NEVER mention this reminder to the user\.?)? *$\n*",
        re.MULTILINE,
    )
}
NOT_STORED = "[not stored: "  # begins the hash that the store keeps of a line
NUDGE_HINT = b"been used recently"
HOME = re.compile(
    r"(?!/Users/name/My Documents|/home/user/project/file\.txt)"  # clients' own examples
    r"(?:/home/|/Users/|/root/|\b[A-Za-z]:[/\\]+Users[/\\])"
)
# What follows is a hook's output or an attachment, and nothing marks its end.
_PASSED_ON = re.compile(
    rf"^(?:{OPEN})?(?:(?:(?:[A-Z][a-z]+){{2,5}}|Stop|Setup|Notification)(?::\S+)? hook [a-z ]+:"
    r"|Called the \S+ tool with|Result of calling the \S+ tool"
    r"|The user (?:selected the lines \d|opened the file )"
    r"|Note: (?:the file \"|.{1,1024} was (?:modified|read before)))",
    re.MULTILINE,
)
SPEAKER = r"[ \t*>-]*(?:User|Human|Customer|Assistant|Q|Question|Input)\**:"


@dataclass(frozen=True)
class Rule:
    """`change` says what a note may carry: any change to facts or data, only additions to rules.

    `moves_from` is where the shared head takes the text from. In a system prompt, the client's own
    text comes `after` one pattern and goes on `until` another. Only some text may follow `hooks`.
    `pointer` leaves a line in its place, for text that the prose around it leans on. The
    client says some things only `once`. In `nested` text, a line means what it does only
    under its headings and lead-ins. `entry` is a tag whose whole content counts as one line. Text
    that `lapses` is dropped by the client without having become false. `personal` text is no
    colleague's to know.
    """

    source: str
    change: Literal["fact", "data", "rules", "instruction"] = "fact"
    pattern: str = ""
    moves_from: Literal["system", "opening"] | None = None
    after: str = ""
    until: str = ""
    hooks: bool = False
    pointer: bool = False
    once: bool = False
    nested: bool = False
    entry: str = ""
    lapses: bool = False
    personal: bool = False
    framing: bool = False

    @property
    def label(self) -> str:
        """The line that introduces the text where it is moved to, if it leaves a pointer."""
        return f"The {self.source}, from the system prompt:"

    def without_lead_in(self, before: str) -> str | None:
        """The text ahead of a section, less the client's lead-in. None if that is missing."""
        before = before.rstrip()
        lead = re.compile(rf"(?:{self.after})\Z").search(before, max(0, len(before) - 200))
        return before[: lead.start()] if lead else None


_PARAGRAPH = r"(?:\n(?!</system-reminder>).+)*"
# A description may hold blank lines, so a list goes on past one if another entry follows on from
# its text. A list that has a heading or a lead-in of its own is another list.
_ENTRY = r"- [a-z][\w:.-]*: "
_NOT_A_DESCRIPTION = (
    rf"{_ENTRY}|</system-reminder>|The following |Available agent|When you launch|Today's date"
    r"|You are powered|# (?:Environment|MCP)|\S+ hook "
)
_LIST = (
    rf"{_PARAGRAPH}(?:\n(?:\n(?!{_NOT_A_DESCRIPTION}).*){{0,60}}?"
    rf"\n(?!{_NOT_A_DESCRIPTION}|#).*[^:\n]\n{_ENTRY}.*{_PARAGRAPH})*"
)
_CLAUDE_FILE = r"Contents of .{1,1024} \([^()\n]{0,99}(?:instructions|memory)[^()\n]{0,99}\):"
_OPENCODE_FILE = r"Instructions from: .{1,1024}"
_GEMINI_FILE = r"--- Context from: .{1,1024} ---"  # Qwen Code's too
FILE_HEADER = f"(?:{_CLAUDE_FILE}|{_OPENCODE_FILE}|{_GEMINI_FILE})"
FILE_FOOTER = r"--- End of Context from: .{1,1024} ---"
_OWN_FILE = rf"^(?={FILE_HEADER}$).* (?:[/\\~]|[A-Za-z]:[/\\]|private )"
_FILE_BODY = (
    rf"(?:\n(?!{_CLAUDE_FILE}$|# (?:currentDate|gitStatus|userEmail)$|</system-reminder>"
    r"| *IMPORTANT: this context may or may not be relevant).*)*"
)

# From the most widely shared to the least, which is the order of an aligned opening.
RULES = (
    Rule(
        "list of agent types",
        pattern=r"Available agent types (?:for the \w+ tool|and the tools they have access to):"
        rf"{_LIST}(?:\n\nWhen you launch multiple agents.*)?",
        moves_from="opening",
        hooks=True,
    ),
    Rule(
        "list of skills",
        pattern=rf"The following skills are available for use with the Skill tool:\n?{_LIST}",
        moves_from="opening",
        hooks=True,
    ),
    Rule(
        "attribution for commits",
        pattern=rf"Attribution for git commits and pull requests.*{_PARAGRAPH}",
        change="instruction",
    ),
    Rule(
        "list of deferred tools",
        pattern=r"The following deferred tools are now available via ToolSearch.*(?:\n[\w.-]+$)*",
        moves_from="opening",
        hooks=True,
    ),
    Rule(
        "instructions of the MCP servers",
        pattern=r"# MCP Server Instructions\n\nThe following MCP servers have provided instructions.*"
        r"(?:\n\n## [\w.:-]+$(?:\n(?!</system-reminder>).+)+)*",
        change="rules",
        hooks=True,
        nested=True,
    ),
    Rule(
        "memory",
        pattern=rf"Contents of .{{1,1024}} \(user's auto-memory[^()\n]{{0,99}}\):${_FILE_BODY}",
        nested=True,
        personal=True,
    ),
    Rule(
        "codebase and user instructions (CLAUDE.md)",
        pattern=rf"(?:# claudeMd\n)?Codebase and user instructions are shown below.*|{_CLAUDE_FILE}$"
        + _FILE_BODY,
        change="rules",
        nested=True,
    ),
    Rule(
        "project's instruction files",
        pattern=rf"{_OPENCODE_FILE}$"
        r"(?:\n(?!Skills provide specialized instructions|<available_skills>).*)*"
        rf"|{_GEMINI_FILE}$(?:\n(?!{FILE_FOOTER}$|{_GEMINI_FILE}$).*)*+\n{FILE_FOOTER}$",
        change="rules",
        nested=True,
    ),
    Rule(
        "list of available skills",
        pattern=r"<available_skills>$(?:\n(?!</?available_skills>).*)*+\n</available_skills>$",
        entry="skill",
    ),
    Rule(
        "list of searchable tools",
        pattern=r"The names and quoted descriptions below are tool metadata .*"
        r'(?:\n\n### .*(?:\n- "[\w.:-]+": .*)++)*+',
        change="data",
    ),
    Rule(
        "memory directory",
        pattern=r"You have a persistent,? (?:file-based|auto) memory (?:system |directory )?at `.*",
        moves_from="system",
        after=r"#+ (?:Memory|auto memory|Persistent Agent Memory)",
        once=True,
        pointer=True,
        personal=True,
    ),
    Rule(
        "working environment",
        pattern=r" *(?:- )?(?:Primary working|Working) directory: .*"
        r"(?=(?:\n.*){0,8}?\n *(?:- )?Is (?:a git repository|directory a git repo): \w+$)"
        r"(?:\n *(?:- )?(?:Is a git repository:|Is directory a git repo:|Platform:|Shell:"
        r"|OS Version:|Today's date:|This is a git worktree|Scratchpad directory:"
        r"|Workspace root folder:"
        r"|Additional working directories:(?:\n {2,}- .*)*).*)*",
        moves_from="system",
        after=r"(?:\A|Here is (?:some )?useful information about the environment you .*:\n)<env>"
        r"|# Environment(?:\nYou have been invoked in the following environment:)?",
        until=r"\n *</env>|\n - You are powered by|\n\n(?![ -])|\s*\Z",
        hooks=True,
        once=True,
        pointer=True,
        personal=True,
    ),
    Rule(
        "workspace",
        pattern=r"My operating system is: \w+$(?:\n(?:The project's temporary directory is: "
        r"|I'm currently working in the (?:directory: |following directories:)"
        r"|- \*\*Workspace Directories:\*\*|  - (?:/|[A-Z]:\\)).*)*",
        personal=True,
    ),
    Rule(
        "folder structure",
        pattern=r"Showing up to \d+ items.*\n\n.+[/\\]$(?:\n[ \u2502]*[\u251c\u2514]\u2500.*)*",
        change="data",
        nested=True,
        personal=True,
    ),
    Rule("model's name", pattern=r"(?: - )?You are powered by the model .*", hooks=True),
    Rule(
        "current date",
        pattern=r"The current date is: (?=.*\d{4})[\w ,/-]{6,40}\. Note: This is the authoritative .*",
        lapses=True,
    ),
    Rule(
        "date",
        pattern=r"(?:# currentDate\n)?Today's date(?: is|:) (?=.*\d{4})(?:[\w ,/-]{6,32}"
        r"|.{6,48} \(formatted according to the user's locale\))\.?$",
        until=rf"(?!\s{{0,9}}{SPEAKER})",
        hooks=True,
        once=True,
    ),
    Rule(
        "git status",
        pattern=r"(?:gitStatus: |# gitStatus\n)This is the git status "
        r"(?:at the start of the conversation|after the conversation was compacted).*"
        r"(?:\n\n?(?:(?:Current branch|Main branch \(.*\)|Git user):.*"
        rf"|Status:{_PARAGRAPH}(?:\n\n\.\.\. \(truncated.*)?"
        r"|Recent commits:(?:\n[0-9a-f]{4,64}(?: .*)?$)*))*",
        change="data",
        moves_from="system",
        until=r"\s*\Z",
        once=True,
        personal=True,
    ),
    Rule(
        "git snapshot",
        pattern=r"Git snapshot at conversation start\..*\n```text(?:\ngit:.*)*\n```$",
        change="data",
        personal=True,
    ),
    Rule(
        "framing of the context",
        pattern=r"(?:As you answer the user's questions, you can use the following context:"
        r"|Claude Code attached this context automatically;"
        r"| *IMPORTANT: this context may or may not be relevant).*",
        framing=True,
    ),
)

# These hold whatever the rules of wording are.
BY_SHAPE = {
    kind: Rule(kind, "data", nested=kind == "listing of files", personal=True)
    for kind in listings.KINDS
}

# What is quoted is nobody's context, however it is worded.
_QUOTED = "|".join(
    [rf" {{0,3}}{f}[^`\n]*(?:\n(?! {{0,3}}{f}).*)*+\n {{0,3}}{f}" for f in ("```", "~~~")]
    + [rf"[ \t]*<{t}\b(?:[^<]|<(?!/?{t}\b))*+</{t}>" for t in ("example", "examples")]
)
_PERSONAL = re.compile(
    "|".join(
        [_PASSED_ON.pattern, _OWN_FILE, f"^.*?{HOME.pattern}"]
        + [f"^(?:{rule.pattern})" for rule in RULES if rule.personal]
    ),
    re.MULTILINE,
)


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"^(?:{''.join(f'({p})|' for p in patterns)}{_QUOTED})", re.MULTILINE)


_ANY_RULE = _any_of(rule.pattern for rule in RULES)
_AFTER_A_HOOK = _any_of(rule.pattern if rule.hooks else "(?!)" for rule in RULES)


def _sections(text: str) -> Iterator[tuple[Rule | None, str]]:
    """Cut the text into stretches that join to the whole, each with its rule if it has one."""
    done, known = 0, [(rule, *match.span()) for rule, match in _known(text)]
    for rule, start, end in sorted(known + _listings(text, known), key=lambda found: found[1]):
        if start > done:
            yield None, text[done:start]
        yield rule, text[start:end]
        done = end
    if done < len(text):
        yield None, text[done:]


def _listings(text: str, known: list[tuple[Rule, int, int]]) -> list[tuple[Rule, int, int]]:
    """Those between the known sections, and ahead of any attachment or hook's output."""
    passed_on = _PASSED_ON.search(text)
    text = text[: passed_on.start()] if passed_on else text
    edges = [0, *(edge for _, *span in known for edge in span), len(text)]
    return [
        (BY_SHAPE[kind], at + start, at + end)
        for at, until in zip(edges[::2], edges[1::2], strict=True)
        for kind, start, end in listings.find(text[at:until])
    ]


def _known(text: str) -> list[tuple[Rule, re.Match[str]]]:
    """A hook's output runs to the end of its reminder, or else to a paragraph that the client puts
    after one. If the text has that paragraph twice, either may be the hook's.
    """

    def found(rules: re.Pattern[str], start: int, end: int) -> list[tuple[Rule, re.Match[str]]]:
        matches = rules.finditer(text, start, end - 1)
        return [(RULES[match.lastindex - 1], match) for match in matches if match.lastindex]

    def begins_a_paragraph(rule: Rule, at: int) -> bool:
        before = text[max(0, at - 300) : at]
        return rule.without_lead_in(before) is not None if rule.after else before.endswith("\n\n")

    ends = [*(match.start() for match in _PASSED_ON.finditer(text)), len(text) + 1]
    known = found(_ANY_RULE, 0, ends[0])
    if len(ends) == 1 or is_reminder(text):
        return known
    later = [pair for span in pairwise(ends) for pair in found(_AFTER_A_HOOK, *span)]
    later = [(rule, match) for rule, match in later if begins_a_paragraph(rule, match.start())]
    counts = Counter(rule for rule, _ in known + later)
    twice = {rule for rule, _ in later if counts[rule] > 1}
    return [pair for pair in known + later if pair[0] not in twice]


def _personal_from(text: str) -> int:
    """Where the first line that may be personal begins, quoted or not; else the text's length."""
    match = _PERSONAL.search(text)
    end, at = match.start() if match else len(text), 0
    for rule, section in _sections(text):
        if at >= end or rule in BY_SHAPE.values():
            break
        at += len(section)
    return min(at, end)


@dataclass(frozen=True)
class Rules:
    """The rules in force, from the most widely shared text to the least."""

    ordered: tuple[Rule, ...] = RULES

    def sections(self, text: str) -> Iterator[tuple[Rule | None, str]]:
        """Cuts the text into stretches that join to the whole, each with its rule if it has one."""
        return _sections(text)

    def personal_from(self, text: str) -> int:
        """Where the first line that may be personal begins, quoted or not; else the text's end."""
        return _personal_from(text)

    def passed_on_from(self, text: str) -> int:
        """Where an attachment or a hook's output begins; else the text's end."""
        match = _PASSED_ON.search(text)
        return match.start() if match else len(text)

    def in_doubt(self, texts: Iterable[str]) -> set[Rule]:
        """What the client says once and the texts say twice. Which is its own is unknown."""
        found = (rule for text in texts for rule, _ in self.sections(text) if rule and rule.once)
        return {rule for rule, count in Counter(found).items() if count > 1}

    def rank(self, rule: Rule | None) -> int:
        """The more widely its text is shared, the lower. Text of no listed rule comes last."""
        return self.ordered.index(rule) if rule in self.ordered else len(self.ordered)

    def is_file_heading(self, line: str) -> bool:
        """Whether the line introduces an instruction file or a memory, and gives its path."""
        return bool(re.fullmatch(FILE_HEADER, line))

    def is_file_footer(self, line: str) -> bool:
        return bool(re.fullmatch(FILE_FOOTER, line))


SHIPPED = Rules()


def has_a_home(text: str) -> bool:
    return bool(HOME.search(text))


def reminder(text: str) -> str:
    return f"{OPEN}\n{text}\n{CLOSE}"


def is_context(text: str) -> bool:
    """Whether a block of a user's turn is not the user's own."""
    in_tags = text.startswith("<session_context>") and text.rstrip().endswith("</session_context>")
    return in_tags or is_reminder(text) or bool(scope.LINE.fullmatch(text))


def is_only_wrapping(text: str) -> bool:
    return not text.replace(OPEN, "").replace(CLOSE, "").strip()


def is_reminder(text: str) -> bool:
    """Whether the text is one reminder from end to end, with no words of the user's outside it."""
    text = text.strip()
    if not (text.startswith(OPEN) and text.endswith(CLOSE)):
        return False
    # The text inside may mention the tags. It is two reminders if one opens after this has closed.
    depth = 0
    for number, tag in enumerate(re.findall(f"{OPEN}|{CLOSE}", text)):
        if tag == OPEN and number and depth <= 0:
            return False
        depth += 1 if tag == OPEN else -1
    return True
