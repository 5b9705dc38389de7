"""Says how a history was edited, from sizes and hashes. It quotes nothing, so it can be stored."""

from permafrost.align.state import Break
from permafrost.dialects.parts import Turn, readable_bytes
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot
from permafrost.settings.spelling import counted

_ONLY_HASHED = "of which only a hash was kept"
_SPEAKERS = {"user": "the user's", "assistant": "the model's", "tool": "a tool's"}


def edit_of_the_task(request: ParsedRequest, earlier: Snapshot) -> Break:
    turns, was = request.ancestry.turns, f"another first message, {_ONLY_HASHED}"
    if turns and turns[0] in earlier.turns[1:]:
        dropped = counted(earlier.turns.index(turns[0], 1), "message")
        was = f"the start of the conversation, from which {dropped} have been dropped"
    return Break("history_edited", "message 1", f"({was})", _outline(request.prompt.opening))


def edit_of_a_turn(request: ParsedRequest, earlier: Snapshot, number: int) -> Break:
    prompt = request.prompt
    where, was = f"message {len(prompt.opening) + number + 1}", _was(request, earlier, number)
    return Break("history_edited", where, f"({was})", _outline([prompt.history[number]]))


def _was(request: ParsedRequest, earlier: Snapshot, number: int) -> str:
    old, new, history = earlier.turns, request.ancestry.turns, request.prompt.history
    if old[number + 1 : number + 2] != new[number + 1 : number + 2]:
        if new[number] in old[number + 1 :]:
            return f"{counted(old.index(new[number], number) - number, 'message')}, now removed"
        if old[number] in new[number + 1 :]:
            place = len(request.prompt.opening) + new.index(old[number], number) + 1
            return f"what is now message {place}"
    if len(new) < len(old) or not earlier.newest.history:
        return f"another text, {_ONLY_HASHED}"
    later = [block for n in range(len(old), len(new)) for block in history[n].blocks]
    longer = earlier.newest.history - (history.readable_bytes() - readable_bytes(later))
    size = f"{counted(abs(longer), 'byte')} {'longer' if longer > 0 else 'shorter'}"
    others = sum(was != now for was, now in zip(old, new, strict=False)) - 1
    together = f" together with {counted(others, 'later message')} that changed" * bool(others)
    return f"a text, {size if longer else 'just as long'}{together}, {_ONLY_HASHED}"


def _outline(turns: list[Turn]) -> str:
    blocks = [block for turn in turns for block in turn.blocks]
    whose = _SPEAKERS.get(turns[-1].role if turns else "", "the client's")
    size = counted(readable_bytes(blocks), "byte")
    return f"({whose} message, with {size} in {counted(len(blocks), 'block')})"
