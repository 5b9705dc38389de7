"""What to do about each cause of a miss."""

from collections.abc import Set

from permafrost.align.state import Cause
from permafrost.doctor.clients import OTHER, Kind
from permafrost.providers.steps import StepName

# These follow from having something new to say, and are no sign of a fault.
EXPECTED: frozenset[Cause] = frozenset({"cold_start", "compaction", "changing_tail"})
# A first request has missed text that a warm head held.
UNSHARED: frozenset[Cause] = frozenset(
    {"unshared_line", "unshared_tools", "unshared_context", "unshared_release"}
)

_ADVICE: dict[Cause, str] = {
    "cold_start": "Nothing: a new conversation pays once for whatever no earlier one has sent.",
    "compaction": "Nothing: the summary is new text. Compacting less often pays for it less often.",
    "changing_tail": "Nothing: text that changes on every turn is cheapest at the prompt's end.",
    "unshared_line": (
        "Make that line the same in every conversation, or move it into the first user message."
    ),
    "unshared_tools": (
        "Use the same tools and MCP servers as your team and your other conversations, in the "
        "same order."
    ),
    "unshared_context": (
        "A personal instruction file, skill or agent, or another version of the team's, stands "
        "ahead of shared text. Check it in for the team, remove it, or bring your copy up to date."
    ),
    "unshared_release": (
        "The warm head came from another release of the client. After an upgrade this happens "
        "once. If it goes on, have the team use one release."
    ),
    "tool_added": (
        "Have every tool and MCP server in place before the first prompt, or have the operator "
        "run `permafrost probe --apply`."
    ),
    "tool_removed": "Keep a conversation's tools until it ends, or change them in a new one.",
    "tool_changed": "Keep each tool's schema and description the same until the conversation ends.",
    "instruction_changed": (
        "Edit the system prompt, or delete from {instructions}, between conversations; "
        "or say it in a message instead."
    ),
    "fact_changed": "Send a new date, directory or git status in a message, not in the head.",
    "history_edited": "Only append to a conversation: all after an edited message is billed again.",
    "resent_text": (
        "Put the sections that never change in `system`, once. Send only what changes, as a short "
        "tail. Leaving each copy in the history saves nothing, since each is billed as new."
    ),
    "moving_tail": (
        "Put the tail after the newest message on every request, with the cache marker ahead of "
        "it if the provider takes one. Or leave so short a tail in the history once it is sent."
    ),
    "model_changed": "Each model has its own cache. Switch models in a new conversation.",
    "effort_changed": "Effort is the first thing in the prompt. Change it in a new conversation.",
    "client_version_changed": "Finish long conversations before upgrading the client.",
    "upstream_changed": "Nothing, if it is rare: another upstream or key may have its own cache.",
    "rewrite_dropped": "Nothing, if it is rare: the conversation goes on from your own text.",
    "no_marker": (
        "The provider caches only up to a marker. Mark the last turn, or send no marker at all "
        "and let `mode: safe` add them."
    ),
    "lapsed_while_idle": "After a long pause, start afresh unless the history is needed.",
    "provider_miss": "Nothing, if it is rare: the provider's cache is best effort.",
}
_REPAIRED_BY: dict[Cause, StepName] = {
    "fact_changed": "pins",
    "resent_text": "pins",
    "tool_added": "late_tools",
    "tool_removed": "late_tools",
    "unshared_line": "shared_head",
    "unshared_context": "shared_head",
}
# For the user of a ready-made client, who cannot change how it builds its prompts.
_NOT_YOURS = "If no setting, hook or plugin of yours does it, tell the makers of {name}."
_FOR_A_USER: dict[Cause, str] = {
    "unshared_line": (
        "Make that line the same in every conversation. What you add to the system prompt is best "
        "shared by the whole team."
    ),
    "fact_changed": "Start a new conversation rather than resume one after the project changed.",
    "history_edited": f"All after an edited message is billed again. {_NOT_YOURS}",
    "resent_text": (
        "Move the sections that never change into {instructions}, and have whatever adds the block "
        f"send only what changes. {_NOT_YOURS}"
    ),
    "moving_tail": f"Text is taken off an earlier message, which then misses. {_NOT_YOURS}",
    "no_marker": (
        "The provider caches only up to a marker. See that prompt caching is on in {name}. If it "
        "sends no marker at all, `mode: safe` adds them."
    ),
}


def repaired_by(steps: Set[StepName]) -> frozenset[Cause]:
    return frozenset(cause for cause, step in _REPAIRED_BY.items() if step in steps)


def advice(cause: Cause, mode: str, client: Kind, repaired: Set[Cause]) -> str:
    plain = _ADVICE[cause] if client is OTHER else _FOR_A_USER.get(cause, _ADVICE[cause])
    said = plain.format(name=client.name, instructions=client.instructions)
    said = f"{said} {client.tips.get(cause, '')}".rstrip()
    if cause in repaired and mode != "aggressive":
        return f"`mode: aggressive` repairs most of these. Or else: {said}"
    return said
