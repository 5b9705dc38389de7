"""Strips cache markers. An automatic cache has no use for them, and they slide on every turn."""

import re

from msgspec.structs import replace

from permafrost.align.state import Context, Draft
from permafrost.dialects import rawjson
from permafrost.dialects.parts import MARKER, MARKER_HINT, Turn, unmarked
from permafrost.dialects.prompt import Prompt

# In a string these quotes would be escaped, and a schema's property of that name has another type.
_A_MARKER = re.compile(rb'"cache_control"\s*:\s*\{[^{}]{0,200}?"type"\s*:\s*"ephemeral"')


def has_a_marker(body: bytes) -> bool:
    """For a request that has been written."""
    return _A_MARKER.search(body) is not None


def markers_in(prompt: Prompt) -> int:
    holders = [prompt.fields, *prompt.system, *prompt.blocks_near(MARKER_HINT)]
    return prompt.tools.markers + sum([MARKER in holder for holder in holders])


def strip(draft: Draft, context: Context) -> Draft:
    prompt, found = draft.prompt, markers_in(draft.prompt)
    if not found:
        return draft
    is_read = "lift_lifetime" in context.plan.steps  # the top-level one picks the lifetime
    stripped = replace(
        prompt,
        fields=prompt.fields if is_read else rawjson.without(prompt.fields, MARKER),
        system=[unmarked(block) for block in prompt.system],
        tools=prompt.tools.unmarked(),
        opening=[_unmarked(turn) if MARKER_HINT in turn.json else turn for turn in prompt.opening],
        history=prompt.history.edited(prompt.history.having(MARKER_HINT), lambda t: [_unmarked(t)]),
    )
    return replace(draft, prompt=stripped, counts={**draft.counts, "cache_control_stripped": found})


def _unmarked(turn: Turn) -> Turn:
    return turn.with_blocks([unmarked(block) for block in turn.blocks])
