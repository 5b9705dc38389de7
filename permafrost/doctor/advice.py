"""What to do about each cause of a miss."""

from permafrost.align.state import Cause

# These follow from starting a conversation, and are no sign of a fault.
EXPECTED: frozenset[Cause] = frozenset({"cold_start", "compaction"})
# A first request has missed text that a warm head held.
UNSHARED: frozenset[Cause] = frozenset(
    {"unshared_line", "unshared_tools", "unshared_context", "unshared_release"}
)

_ADVICE: dict[Cause, str] = {
    "cold_start": "Nothing: a new conversation pays once for whatever no earlier one has sent.",
    "compaction": "Nothing: the summary is new text. Compacting less often pays for it less often.",
    "unshared_line": (
        "Make that line the same in every conversation, or move it into the first user message. "
        "An output style or an appended system prompt is best shared by the whole team."
    ),
    "unshared_tools": (
        "Use the same tools and MCP servers as your team and your other conversations, in the "
        "same order. A project's .mcp.json gives everyone the same servers."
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
        "Connect MCP servers before the first prompt. On deepseek-v4-pro, set "
        "ENABLE_TOOL_SEARCH=false, or have the operator run `permafrost probe --apply`."
    ),
    "tool_removed": "Keep a conversation's tools until it ends, or change them in a new one.",
    "tool_changed": "Keep each tool's schema and description the same until the conversation ends.",
    "instruction_changed": (
        "Edit the system prompt, or delete from CLAUDE.md, between conversations; "
        "or say it in a message instead."
    ),
    "fact_changed": "Send a new date, directory or git status in a message, not in the head.",
    "history_edited": "Only append to a conversation: all after an edited message is billed again.",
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
_REPAIRABLE: frozenset[Cause] = frozenset(
    {"fact_changed", "tool_added", "tool_removed", "unshared_line", "unshared_context"}
)


def advice(cause: Cause, mode: str) -> str:
    if cause in _REPAIRABLE and mode != "aggressive":
        return f"`mode: aggressive` repairs most of these. Or else: {_ADVICE[cause]}"
    return _ADVICE[cause]
