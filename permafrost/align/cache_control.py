"""Strips cache markers. An automatic cache has no use for them, and they slide on every turn."""

from dataclasses import replace

from permafrost.align.state import Context, Draft
from permafrost.dialects.prompt import MARKER, Prompt, Turn, results_of, unmarked

_HINT = MARKER.encode()


def markers_in(prompt: Prompt) -> int:
    blocks = [block for turn in prompt.turns if _HINT in turn.json for block in turn.blocks]
    results = [result for block in blocks for result in results_of(block)]
    holders = [prompt.fields, *prompt.system, *(tool.fields for tool in prompt.tools)]
    return sum(MARKER in holder for holder in holders + blocks + results)


def strip(draft: Draft, context: Context) -> Draft:
    prompt, found = draft.prompt, markers_in(draft.prompt)
    if not found:
        return draft
    stripped = replace(
        prompt,
        fields={name: value for name, value in prompt.fields.items() if name != MARKER},
        system=[unmarked(block) for block in prompt.system],
        tools=[tool.unmarked() for tool in prompt.tools],
        opening=[_unmarked(turn) for turn in prompt.opening],
        history=[_unmarked(turn) for turn in prompt.history],
    )
    return replace(draft, prompt=stripped, counts={**draft.counts, "cache_control_stripped": found})


def _unmarked(turn: Turn) -> Turn:
    return turn.with_blocks([unmarked(b) for b in turn.blocks]) if _HINT in turn.json else turn
