"""Drops Claude Code's periodic nudge towards its task tools. A task list beside it stays."""

from msgspec.structs import replace

from permafrost.align import credit, wording
from permafrost.align.head import is_context
from permafrost.align.rules import Rules
from permafrost.align.state import Context, Draft
from permafrost.dialects.parts import Block, Turn, text_of, with_text


def drop(draft: Draft, context: Context) -> Draft:
    def without_nudges(turn: Turn) -> list[Turn]:
        rest = (without_nudge(turn, block, context.rules) for block in turn.blocks)
        if blocks := [block for block in rest if block is not None]:
            return [turn.with_blocks(blocks)]
        # It cannot be empty, and only a bare system turn can go.
        return [] if turn.role == "system" and not turn.extras else [turn]

    history = draft.prompt.history
    found = {rule: history.having(words) for rule, words in context.rules.nudge_words.items()}
    if not (nudged := sorted({number for turns in found.values() for number in turns})):
        return draft
    # What a note saves in the same request is far more, and is not the nudge's.
    acted = draft.acted or credit.of_rules(rule for rule, turns in found.items() if turns)
    return replace(draft.edited(history=history.edited(nudged, without_nudges)), acted=acted)


def without_nudge(turn: Turn, block: Block, rules: Rules) -> Block | None:
    """None if the block holds nothing else. A user's words and a tool's output are left alone."""
    if turn.role == "assistant" or not is_context(turn, block):
        return block
    was = text_of(block)
    if (text := rules.without_nudges(was)) == was:
        return block
    return None if wording.is_only_wrapping(text) else with_text(block, text)
