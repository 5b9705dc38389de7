"""What a rule of wording means, and the framing of a prompt that no rule can change.

The tags that part a client's context from the user's own words, and what a home directory looks
like, guard privacy. The clients' sentences are in rules.yaml.
"""

import re
from typing import Literal

from msgspec import Struct

from permafrost.align import lines, scope
from permafrost.dialects.memo import memoised

OPEN, CLOSE = "<system-reminder>", "</system-reminder>"
REMINDER_TAG = re.compile(r"<[\s/]{0,8}system-reminder", re.IGNORECASE)
COMPACTED = "This session is being continued from a previous conversation"
# How the last message begins when the client asks for a summary, or on the side.
COMPACTING = ("CRITICAL: Respond with TEXT ONLY", "Your task is to create a detailed summary of")
ASIDES = (f"{OPEN}This is a side question from the user", "[SUGGESTION MODE")

NOT_STORED = "[not stored: "  # begins the hash that the store keeps of a line
SPEAKER = r"[ \t*>-]*(?:User|Human|Customer|Assistant|Q|Question|Input)\**:"

_HOME = r"/home/|/Users/|/root/|\b[A-Za-z]:[/\\]+Users[/\\]"
_A_HOME = re.compile(_HOME)
_IN_A_HOME = "/home/", "Users", "/root/"  # each match has one, and they are quick to look for
_NOBODYS = (b"/Users/name/My Documents", b"/home/user/project/file.txt")  # in tools' descriptions
_SPACE = re.compile(r"\s*")
_SPOKEN = re.compile(rf"\s{{0,9}}{SPEAKER}")
_NEAR = 200  # characters on either side of a section in which `after` and `until` are looked for


class Rule(Struct, frozen=True, cache_hash=True):
    """`change` says what a note may carry: any change to facts or data, only additions to rules.

    `moves_from` is where the shared head takes the text from. In a system prompt, the client's own
    text comes `after` one pattern and goes on `until` another. Only some text may follow `hooks`.
    The client says some things only `once`. In `nested` text, a line means what it does only
    under its headings and lead-ins. `entry` is a tag whose whole content counts as one line. Text
    that `lapses` is dropped by the client without having become false. `personal` text is no
    colleague's to know.
    """

    source: str
    change: Literal["fact", "data", "rules", "instruction"] = "fact"
    name: str = ""
    moves_from: Literal["system", "opening"] | None = None
    after: str = ""
    until: str = ""
    hooks: bool = False
    once: bool = False
    nested: bool = False
    entry: str = ""
    lapses: bool = False
    personal: bool = False

    def without_lead_in(self, before: str) -> str | None:
        """The text ahead of a section, less the client's lead-in. None if that is missing."""
        before = before.rstrip()
        lead_in = _lead_in(self.after, before[-_NEAR - 1 :])
        return None if lead_in is None else before.removesuffix(lead_in)

    def may_end_at(self, text: str, end: int) -> bool:
        """Whether what follows is what the client puts there, and no turn of a quoted dialogue."""
        space = _SPACE.match(text, end)
        return _may_follow(self.until, text[end : (space.end() if space else end) + _NEAR])


@memoised(lambda _, near: 2 * len(near))
def _lead_in(after: str, near: str) -> str | None:
    pattern = lines.compiled(rf"(?:{after})\z", across_lines=True)
    lead = pattern.search(lines.encoded(near), int(len(near) > _NEAR))
    return lead[0].decode(errors="ignore") if lead else None


@memoised(lambda _, near: len(near))
def _may_follow(until: str, near: str) -> bool:
    pattern = lines.compiled(until, across_lines=True)
    return bool(pattern.match(lines.encoded(near))) and not _SPOKEN.match(near)


def homes_in(line: str) -> list[tuple[int, int]]:
    """Where each path in a home begins, up to the user's name."""
    if not any(map(line.__contains__, _IN_A_HOME)):
        return []
    for example in _NOBODYS:
        line = line.replace(example.decode(), "-" * len(example))
    return [match.span() for match in _A_HOME.finditer(line)]


def line_with_a_home(data: bytes) -> int:
    """Where the first such line begins; else the end."""
    if not any(map(data.__contains__, map(str.encode, _IN_A_HOME))):
        return len(data)
    for example in _NOBODYS:
        data = data.replace(example, b"-" * len(example))
    found = lines.compiled(_HOME).search(data)
    return data.rfind(b"\n", 0, found.start()) + 1 if found else len(data)


def has_a_home(text: str) -> bool:
    data = lines.encoded(text)
    return line_with_a_home(data) < len(data)


def reminder(text: str) -> str:
    return f"{OPEN}\n{text}\n{CLOSE}"


def is_context(text: str) -> bool:
    """Whether a block of a user's turn is not the user's own."""
    in_tags = text.startswith("<session_context>") and text.rstrip().endswith("</session_context>")
    return in_tags or is_reminder(text) or bool(scope.LINE.fullmatch(text))


def is_only_wrapping(text: str) -> bool:
    if "<" not in text:
        return not text.strip()
    return not text.replace(OPEN, "").replace(CLOSE, "").strip()


def is_reminder(text: str) -> bool:
    """Whether the text is one reminder from end to end, with no words of the user's outside it."""
    text = text.strip()
    if not (text.startswith(OPEN) and text.endswith(CLOSE)):
        return False
    # The text inside may mention the tags. It is two reminders if one opens after this has closed.
    if text.count(OPEN) == 1:
        return True
    depth = 0
    for number, tag in enumerate(re.findall(f"{OPEN}|{CLOSE}", text)):
        if tag == OPEN and number and depth <= 0:
            return False
        depth += 1 if tag == OPEN else -1
    return True
