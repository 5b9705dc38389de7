"""Drops Claude Code's periodic nudge towards its task tools. A task list beside it stays."""

from dataclasses import replace

from permafrost.align import wording
from permafrost.align.head import is_context
from permafrost.align.state import Context, Draft
from permafrost.dialects.prompt import Block, Turn, text_of, with_text


def drop(draft: Draft, context: Context) -> Draft:
    history: list[Turn] = []
    for turn in draft.prompt.history:
        if wording.NUDGE_HINT not in turn.json:
            history.append(turn)
            continue
        rest = (without_nudge(turn, block, context.plan.rules_version) for block in turn.blocks)
        blocks = [block for block in rest if block is not None]
        if blocks:
            history.append(turn.with_blocks(blocks))
        elif turn.role != "system" or turn.extras:  # it cannot be empty, and it cannot go
            history.append(turn)
    return replace(draft, prompt=replace(draft.prompt, history=history))


def without_nudge(turn: Turn, block: Block, rules_version: int) -> Block | None:
    """None if the block holds nothing else. A user's words and a tool's output are left alone."""
    if turn.role == "assistant" or not is_context(turn, block):
        return block
    text, found = wording.NUDGES[rules_version].subn("", text_of(block))
    if not found:
        return block
    if not text.replace(wording.OPEN, "").replace(wording.CLOSE, "").strip():
        return None
    return with_text(block, text)
