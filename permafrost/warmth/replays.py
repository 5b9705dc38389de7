"""Which requests may be replayed, and when replaying one should stop."""

from decimal import Decimal
from typing import Literal

from permafrost.align import wording
from permafrost.dialects import rawjson
from permafrost.dialects.client import Client
from permafrost.dialects.dialect import REPLAY_TOKENS
from permafrost.dialects.messages import MESSAGES
from permafrost.dialects.names import DialectName
from permafrost.dialects.parts import text_of
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.usage import Usage
from permafrost.providers import Profile
from permafrost.providers.prices import Rates

Role = Literal["replayable", "supersedes", "aside"]
Stop = Literal[
    "newer_turn",
    "idle",
    "not_worth_it",
    "miss",
    "refused",
    "evicted",
    "switched_off",
    "ended",
    "cap",
    "budget",
]

# Fields that make the provider act, or keep state, beyond its cache.
_EFFECTS = ("container", "mcp_servers", "background", "web_search_options")


def role(prompt: Prompt, client: Client) -> Role:
    """One that `supersedes` ends the replays of its session, without being replayed itself."""
    if client.agent:
        return "aside"
    if client.compacting or _ends_with(prompt, wording.COMPACTING):
        return "supersedes"  # after this, the conversation's prefix is of no more use
    # Claude Code's titles, checks and searches come under the conversation's session.
    own_aside = client.is_claude_code and prompt.tools.at_the_provider == len(prompt.tools)
    if client.side_request or own_aside or _ends_with(prompt, wording.ASIDES):
        return "aside"
    # Gemini's automatic cache has no known lifetime, and its objects are renewed in another way.
    has_effects = prompt.dialect == "gemini" or any(name in prompt.fields for name in _EFFECTS)
    return "supersedes" if has_effects or prompt.tools.at_the_provider else "replayable"


def _ends_with(prompt: Prompt, openings: tuple[str, ...]) -> bool:
    last = prompt.history.roles.rfind(b"u")
    return last >= 0 and any(text_of(b).startswith(openings) for b in prompt.history[last].blocks)


def as_replay(body: bytes, dialect: DialectName, profile: Profile) -> tuple[bytes, bool]:
    """The cheapest form of a request that renews the cache, and whether its output is capped."""
    fields = rawjson.split_object(rawjson.mend_surrogates(body))
    least = rawjson.raw(REPLAY_TOKENS)
    if dialect == "messages":
        prewarming = MESSAGES.prewarming(fields)
        return (body, False) if prewarming is None else (rawjson.encode(prewarming), True)
    if dialect == "responses":
        return rawjson.encode({**fields, "max_output_tokens": least, "store": rawjson.FALSE}), True
    fields = rawjson.without(fields, "max_tokens", "max_completion_tokens", "n", "store")
    return rawjson.encode({**fields, profile.chat_limit: least}), True


def missed(usage: Usage, stored: int) -> bool:
    """Whether the provider had let the prompt go. A replay comes too late for that one."""
    return usage.hit < 0.9 * stored


def is_worth_another(spent: Decimal, last: Usage, stored: int, rates: Rates) -> bool:
    """Whether the replays, with one more like the last, would still cost less than the miss."""
    again = Usage(hit=stored, miss=last.prompt - stored, output=last.output)
    return spent + rates.cost(again) < rates.penalty(stored)
