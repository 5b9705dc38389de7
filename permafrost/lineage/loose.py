"""The text after the model's reply, held in memory in case the client takes some of it off.

It may be the user's own words, so it is never stored, and is held only for a while.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from permafrost.align.head import Head, is_context, task_of
from permafrost.align.tail import MAX_CHARS, Span, Text
from permafrost.dialects import rawjson, texts
from permafrost.dialects.parts import Block, Turn, is_text, parse_turns, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.lineage.ancestry import digest
from permafrost.lineage.newest import OPENING, span

HELD_S = 3600
_MAX_BLOCKS = 64
_LEAST_BYTES = 32
_STEM = 24  # characters

_Held = tuple[int, int, str, bool, bytes]  # as `Text`, with the text still in JSON
_decode = msgspec.msgpack.Decoder(list[_Held]).decode


class Loose(Struct, frozen=True):
    """The blocks of `turns` turns from `start`. An opening is also filed under its `stems`."""

    start: int
    turns: int
    held: bytes
    stems: tuple[bytes, ...] = ()

    def texts(self, told: Head) -> list[Text]:
        """The context of an opening is not held twice: it is in the head."""
        found = [Text(*one[:4], _read(one[4])) for one in _decode(self.held)]
        if self.start != OPENING:
            return found
        blocks = [block for turn in parse_turns(told.opening) for block in turn.blocks]
        if len(blocks) != len(found):
            return []
        return [t._replace(text=t.text or text_of(b)) for t, b in zip(found, blocks, strict=True)]


def hold(prompt: Prompt, roles: bytes, with_results: bool) -> Loose | None:
    """None if there is no text that could be a tail."""
    start = roles.rfind(b"a") + 1 or OPENING
    turns = span(prompt, roles, start)
    places = [(n, b, t, block) for n, t in enumerate(turns) for b, block in enumerate(t.blocks)]
    if len(places) > _MAX_BLOCKS:
        return None
    held: list[_Held] = []
    for number, place, turn, block in places:
        own = is_own(prompt, turn, block)
        is_wanted = own or (with_results and len(held) == len(places) - 1)
        is_wanted = is_wanted and not (start == OPENING and is_context(turn, block))
        json = texts.text_in(block) if is_wanted else None
        held.append((number, place, turn.role, own, bytes(json) if json else b""))
    size = sum(len(one[-1]) for one in held)
    if not (0 if start == OPENING else _LEAST_BYTES) < size <= 2 * MAX_CHARS:
        return None
    stems = stems_of(prompt) if start == OPENING else ()
    return Loose(start, len(turns) * (start != OPENING), msgspec.msgpack.encode(held), stems)


def is_own(prompt: Prompt, turn: Turn, block: Block) -> bool:
    """Only Chat spells a result as a block of text."""
    return is_text(block) and (turn.role != "tool" or prompt.dialect != "chat")


def texts_of(prompt: Prompt, turns: Sequence[Turn]) -> list[Text]:
    return [
        Text(number, place, turn.role, is_own(prompt, turn, block), _read(texts.text_in(block)))
        for number, turn in enumerate(turns)
        for place, block in enumerate(turn.blocks)
    ]


def stems_of(prompt: Prompt) -> tuple[bytes, ...]:
    """Names of how the task begins and ends. One stays the same when a tail is taken off it."""
    task = [*filter(is_text, task_of(prompt))]
    if not task:
        return ()
    first = text_of(task[0]).lstrip()[:_STEM].partition("\n")[0]
    last = text_of(task[-1]).rstrip()[-_STEM:].rpartition("\n")[2]
    return digest(b"begins", rawjson.encode(first)), digest(b"ends", rawjson.encode(last))


def taken_off(was: Sequence[Text], now: Sequence[Text]) -> list[Span]:
    """What the texts have lost: whole blocks, or one end of a block. Empty for any other edit."""
    spans, kept = [], 0
    for number, old in enumerate(was):
        new = now[kept] if kept < len(now) else None
        size = len(old.text)
        if new is None or (old.role, old.own) != (new.role, new.own):
            left = None
        else:
            left = new.text if old.own or old.text else ""
        if left == old.text:
            kept += 1
        elif left and old.text.startswith(left):
            spans.append(Span(number, len(left), size))
            kept += 1
        elif left and old.text.endswith(left):
            spans.append(Span(number, 0, size - len(left)))
            kept += 1
        elif old.own:
            spans.append(Span(number, 0, size))
        else:
            return []
    is_text_lost = all(was[number].text[start:end].strip() for number, start, end in spans)
    return spans if now and kept == len(now) and is_text_lost else []


def _read(json: bytes | msgspec.Raw | None) -> str:
    return rawjson.read_string(msgspec.Raw(json)) if json else ""
