"""Mends a history that a provider would refuse, however the rest of the request is aligned.

A turn is mended in the same way in every request, so each request still extends the last.
"""

import re
from collections.abc import Iterator

from msgspec import Raw
from msgspec.structs import replace

from permafrost.align.state import Places
from permafrost.dialects import rawjson
from permafrost.dialects.chat import CHAT
from permafrost.dialects.history import History, Spelt
from permafrost.dialects.parts import Block, Turn
from permafrost.dialects.prompt import Prompt
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot
from permafrost.providers import Profile

_DEEPSEEKS_SIGNATURE = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# In a history's roles: from a turn of the model to the last of the next batch of outputs, if any.
_ROUND = re.compile(rb"a[^t]*+(?:[^at]*+t)*+")
_MESSAGE = re.compile(rb"[^at]")
_REPLY = re.compile(rb"a")
_REASONING = re.compile(rb'"reasoning_content"\s*:\s*("?)')


def foreign_thinking(
    request: ParsedRequest, parent: Snapshot | None, profile: Profile, is_guest: bool
) -> tuple[int, ...] | None:
    """The position of each turn with thinking that another provider signed.

    None if this provider does not check. `is_guest`: the conversation belongs to another provider.
    """
    if not profile.checks_signatures or request.prompt.dialect != "messages":
        return None
    history, places = request.prompt.history, request.ancestry.places
    found: list[int] = []
    checked, all_are_foreign = 0, is_guest
    if parent and parent.foreign_thinking is not None:
        found, checked = list(parent.foreign_thinking), parent.pins.position
        all_are_foreign = parent.answered_elsewhere
    first = places.at(checked + 1)[0] if checked < len(places) else len(history)
    for number in range(first, len(history)):
        thoughts = filter(_is_thinking, history[number].blocks)
        if any(all_are_foreign or _is_deepseeks(block) for block in thoughts):
            found.append(places.before(number) + 1)
    return tuple(found)


def repaired(
    prompt: Prompt, places: Places, profile: Profile, foreign: tuple[int, ...] | None
) -> Prompt:
    turns = [places.at(position)[0] for position in foreign or ()]
    history = prompt.history.edited(turns, _without_thinking)
    if profile.outputs_follow_calls and prompt.dialect == "responses":
        history = _outputs_first(history)
    if profile.needs_reasoning and prompt.dialect == "chat" and prompt.tools:
        history = history if CHAT.effort(prompt.fields) == "none" else _with_reasoning(history)
    return prompt if history is prompt.history else replace(prompt, history=history)


def _is_thinking(block: Block) -> bool:
    return rawjson.string_at(block, "type") in ("thinking", "redacted_thinking")


def _is_deepseeks(block: Block) -> bool:
    return bool(_DEEPSEEKS_SIGNATURE.fullmatch(rawjson.string_at(block, "signature")))


def _without_thinking(turn: Turn) -> list[Turn]:
    blocks = [block for block in turn.blocks if not _is_thinking(block)]
    return [turn.with_blocks(blocks)] if blocks else []


def _with_reasoning(history: History) -> History:
    """Each reply that has no `reasoning_content` gets an empty one, which adds no token."""
    first, patched, parsed = len(history.indexed.roles), dict(history.patched), []
    for number in (reply.start() for reply in _REPLY.finditer(history.roles)):
        if number >= first or number in history.edits or number in patched:
            parsed.append(number)
        elif not (found := _REASONING.search(json := history.between(number, number + 1))):
            patched[number] = Spelt(_reasoned(bytes(json)), 0)
        elif not found[1]:
            parsed.append(number)
    history = history if patched == history.patched else replace(history, patched=patched)
    return history.edited(parsed, lambda turn: [_mended_reply(turn)])


def _reasoned(json: bytes) -> bytes:
    return json.removesuffix(b"}") + b',"reasoning_content":""}'


def _mended_reply(turn: Turn) -> Turn:
    if turn.role != "assistant" or rawjson.is_given(turn.fields, "reasoning_content"):
        return turn
    json = turn.json if turn.foreign else bytes(CHAT.respell(turn))
    if "reasoning_content" not in turn.fields:
        return CHAT.turn(Raw(_reasoned(json)))
    fields = {**rawjson.split_object(json), "reasoning_content": rawjson.raw("")}
    return CHAT.turn(Raw(rawjson.join_object(fields)))


def _outputs_first(history: History) -> History:
    """A message that stands between a call and its output goes after the batch's last output."""
    roles, edits = history.roles, dict[int, list[Turn]]()
    for found in _ROUND.finditer(roles):
        if found[0].endswith(b"t") and (early := list(_too_early(history, roles, *found.span()))):
            last = found.end() - 1
            edits |= {number: [] for number in early}
            edits[last] = [turn for number in (last, *early) for turn in history.at(number)]
    return replace(history, edits={**history.edits, **edits}) if edits else history


def _too_early(history: History, roles: bytes, start: int, end: int) -> Iterator[int]:
    """The messages among these turns that come after a call which is answered among them."""

    def call_ids(role: str, until: int) -> dict[str, int]:
        numbers = [n for n in reversed(range(start, until)) if roles[n] == ord(role)]
        ids = {rawjson.string_at(b, "call_id"): n for n in numbers for b in history[n].blocks}
        return {name: number for name, number in ids.items() if name}

    messages = [found.start() for found in _MESSAGE.finditer(roles, start, end)]
    if messages and (calls := call_ids("a", messages[-1])):
        first = min((calls[name] for name in call_ids("t", end) if name in calls), default=end)
        yield from (number for number in messages if number > first)
