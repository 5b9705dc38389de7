"""Which requests may be replayed, and when replaying one should stop."""

from decimal import Decimal
from typing import Literal

from permafrost.align import wording
from permafrost.dialects import rawjson
from permafrost.dialects.client import Client
from permafrost.dialects.prompt import Prompt, Tool, text_of
from permafrost.ledger.prices import Rates
from permafrost.ledger.usage import Usage

Stop = Literal["newer_turn", "idle", "not_worth_it", "miss", "refused", "evicted", "switched_off"]

# Fields that make the provider act, or keep state, beyond its cache.
_EFFECTS = ("container", "mcp_servers", "thread")


def _is_main(prompt: Prompt, client: Client) -> bool:
    """Claude Code's titles, checks and searches come under the conversation's session."""
    own_aside = client.is_claude_code and all(map(_is_server_tool, prompt.tools))
    aside = client.side_request or own_aside or _ends_with(prompt, wording.ASIDES)
    return not (client.agent or aside or _is_compaction(prompt, client))


def _is_compaction(prompt: Prompt, client: Client) -> bool:
    """After this, the conversation's prefix is of no more use."""
    return not client.agent and (client.compacting or _ends_with(prompt, wording.COMPACTING))


def _ends_with(prompt: Prompt, openings: tuple[str, ...]) -> bool:
    last = next((turn for turn in reversed(prompt.history) if turn.role == "user"), None)
    return last is not None and any(text_of(block).startswith(openings) for block in last.blocks)


Role = Literal["replayable", "supersedes", "aside"]


def role(prompt: Prompt, client: Client) -> Role:
    """One that `supersedes` ends the replays of its session, without being replayed itself."""
    if _is_main(prompt, client):
        return "replayable" if _is_harmless(prompt) else "supersedes"
    return "supersedes" if _is_compaction(prompt, client) else "aside"


def _is_harmless(prompt: Prompt) -> bool:
    has_effects = any(name in prompt.fields for name in _EFFECTS)
    return not (has_effects or any(map(_is_server_tool, prompt.tools)))


def _is_server_tool(tool: Tool) -> bool:
    return rawjson.string_at(tool.fields, "type") not in ("", "custom")


def missed(usage: Usage, tokens: int, grain: int) -> bool:
    """Whether the provider had let the prompt go. A replay comes too late for that one."""
    return usage.hit < 0.9 * (tokens - tokens % grain)


def is_worth_another(spent: Decimal, last: Usage, rates: Rates, grain: int) -> bool:
    """Whether the replays, with one more like the last, would still cost less than the miss."""
    kept = last.prompt - last.prompt % grain
    again = Usage(hit=kept, miss=last.prompt - kept, output=last.output)
    return spent + rates.cost(again) < rates.penalty(kept)
