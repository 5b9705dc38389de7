"""Lifts the lifetime that a request's markers ask for into the one field that is read for it."""

from permafrost.align.state import Context, Draft
from permafrost.dialects import rawjson
from permafrost.dialects.parts import MARKER, MARKER_HINT

_AN_HOUR = rawjson.raw({"type": "ephemeral", "ttl": "1h"})


def lift(draft: Draft, context: Context) -> Draft:
    prompt = draft.prompt
    if rawjson.is_given(prompt.fields, MARKER):
        return draft
    tools = [tool.fields for tool in prompt.tools] if prompt.tools.markers else []
    holders = [*prompt.system, *tools, *prompt.blocks_near(MARKER_HINT)]
    if any(rawjson.string_at(rawjson.object_at(each, MARKER), "ttl") == "1h" for each in holders):
        return draft.edited(fields={**prompt.fields, MARKER: _AN_HOUR})
    return draft
