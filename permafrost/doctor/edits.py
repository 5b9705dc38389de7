"""Lists exactly what Permafrost added to, and moved in, a lineage's latest prompt."""

from collections import Counter
from typing import Any

from permafrost.align.head import Head
from permafrost.align.wording import CLOSE, OPEN
from permafrost.dialects.parts import parse_tools, parse_turns, text_of
from permafrost.lineage.snapshot import Snapshot


def edits(snapshot: Snapshot) -> dict[str, Any]:
    pins, added = snapshot.pins, snapshot.pins.added()
    told, sent = _lines(pins.told), _lines(pins.sent)
    everywhere = {line for lines in told.values() for line in lines}
    moved = [
        {"from": place, "to": "the first user message", "text": "\n".join(lines)}
        for place in ("system", "a system message")
        if (lines := _moved(told[place], sent[place], sent["user"]))
    ]
    offered = {tool.name for tool in parse_tools(pins.told.tools)}
    declared = [tool.name for tool in parse_tools(pins.sent.tools)]
    return {
        "lineage": snapshot.lineage,
        "session": snapshot.session,
        "agent": snapshot.agent,
        "at": round(snapshot.at, 3),
        "mode": pins.plan.mode,
        "steps": sorted(pins.plan.steps),
        "moved": moved,
        # Labels on moved text, and pinned lines that the client has since changed.
        "only_in_sent_head": [
            line
            for lines in sent.values()
            for line in lines
            if line not in everywhere and line not in (OPEN, CLOSE)
        ],
        "notes": [
            {"message": note.message, "text": note.text, "tools_introduced": list(note.tools)}
            for note in added.notes
        ]
        + [
            {"message": note.message, "text": note.text, "tools_introduced": []}
            for note in added.attached
            if not note.is_copy
        ],
        "tool_order": declared,
        "tools_kept_declared": [name for name in declared if name not in offered],
        "tools_given_as_text": sorted(added.inlined),
    }


def _lines(head: Head) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {
        "system": head.system_texts(),
        "a system message": [],
        "user": [],
    }
    for turn in parse_turns(head.opening):
        texts["a system message" if turn.role == "system" else "user"] += map(text_of, turn.blocks)
    return {
        place: [line for text in found for line in text.split("\n") if line.strip()]
        for place, found in texts.items()
    }


def _moved(before: list[str], after: list[str], destination: list[str]) -> list[str]:
    left = (Counter(before) - Counter(after)) & Counter(destination)
    return [line for line in before if line in left]
