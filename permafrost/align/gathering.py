"""Brings context that follows the model's first turns into the opening, where it can be shared.

After compaction, a client may keep the last turns and attach its lists and instruction files behind
them. A new conversation has the same text in its opening.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from permafrost.align import wording
from permafrost.align.head import is_context
from permafrost.align.pieces import Piece, cut_texts, joined
from permafrost.align.rules import Rules
from permafrost.align.state import Cut, Places
from permafrost.dialects.parts import Block, Turn, is_text, text_block, text_of
from permafrost.dialects.prompt import Prompt

_MAX_POSITIONS = 256  # that are searched


class _Attached(NamedTuple):
    position: int
    role: str
    block: Block


def gathered(prompt: Prompt, places: Places, rules: Rules) -> tuple[Prompt, tuple[Cut, ...]]:
    """The prompt with a copy of that context in its opening, and what to cut from its history.

    Only text that a rule knows is taken, since a head is stored.
    """
    first = next((n for n, turn in enumerate(prompt.opening) if turn.role == "user"), None)
    if first is None or not (attached := _first_context(prompt, places)):
        return prompt, ()
    own = [text_of(b) for turn in prompt.opening for b in turn.blocks if is_context(turn, b)]
    texts = [*own, *(text_of(one.block) for one in attached)]
    cut = [text.pieces for text in cut_texts(texts, "opening", rules, rules.in_doubt(texts))]
    if _has_a_list(cut[: len(own)]) or not _has_a_list(cut[len(own) :]):
        return prompt, ()
    reminders, sections, cuts = list[Block](), list[str](), list[Cut]()
    for (position, role, _), pieces in zip(attached, cut[len(own) :], strict=True):
        if role == "system" and (spans := tuple(_spans_of_lists(pieces))):
            sections += [piece.text for piece in pieces if _moves(piece)]
            cuts.append(Cut(position, spans))
        elif role == "user" and _is_all_known(pieces) and any(map(_instructs, pieces)):
            reminders.append(text_block(joined(pieces)))
            cuts.append(Cut(position, ((0, len(joined(pieces))),)))
    opening = list(prompt.opening)
    opening[first] = opening[first].with_blocks([*reminders, *opening[first].blocks])
    opening += [Turn.new("system", [text_block("\n\n".join(sections))])] if sections else []
    return replace(prompt, opening=opening), tuple(cuts)


def _first_context(prompt: Prompt, places: Places) -> list[_Attached]:
    """Of the first turns between two replies that have any, so that it overtakes no other."""
    found: list[_Attached] = []
    last = min(len(places), _MAX_POSITIONS)
    for number, turn in islice(prompt.history.since(0), places.at(last)[0] + 1 if last else 0):
        if not (found or (turn.role != "assistant" and any(map(is_text, turn.blocks)))):
            continue
        within = range(places.before(number) + 1, min(places.before(number + 1), last) + 1)
        if not within:
            continue
        if turn.role == "assistant" and found:
            break
        blocks = [_Attached(at, turn.role, turn.blocks[places.at(at)[1]]) for at in within]
        context = [one for one in blocks if is_context(turn, one.block)]
        # A turn that the model answers must not be left empty.
        must_stay = turn.extras or turn.role != "system"
        if must_stay and len(context) == len(blocks):
            context[-1] = context[-1]._replace(role="")
        found += context if turn.role != "assistant" else []
    return found


def _has_a_list(texts: Sequence[Sequence[Piece]]) -> bool:
    return any(_moves(piece) for pieces in texts for piece in pieces)


def _is_known(piece: Piece) -> bool:
    return piece.kind != "quoted" and bool(piece.rule and piece.rule.name)


def _is_all_known(pieces: Sequence[Piece]) -> bool:
    return all(_is_known(piece) or wording.is_only_wrapping(piece.text) for piece in pieces)


def _instructs(piece: Piece) -> bool:
    """Facts alone, such as a git status, would only stand behind the marker."""
    return bool(piece.rule and piece.rule.change in ("rules", "instruction"))


def _moves(piece: Piece) -> bool:
    return piece.kind == "list" and bool(piece.rule and piece.rule.moves_from == "opening")


def _spans_of_lists(pieces: Sequence[Piece]) -> Iterator[tuple[int, int]]:
    """Each with the line ends before it."""
    at = said_until = 0
    for piece in pieces:
        if _moves(piece):
            yield said_until, at + len(piece.text)
            said_until = at + len(piece.text)
        elif piece.text.strip("\n"):
            said_until = at + len(piece.text.rstrip("\n"))
        at += len(piece.text)
