"""Runs the experiments in order, and keeps what was found if they have to stop."""

from collections.abc import Callable
from decimal import ROUND_UP, Decimal

from permafrost.dialects.usage import Usage
from permafrost.probe.cache import CacheProbe
from permafrost.probe.client import ProbeClient, ProbeStopped
from permafrost.probe.findings import Findings
from permafrost.probe.model import probe_late_tools, probe_notes
from permafrost.probe.requests import Requests
from permafrost.probe.template import late_system_turn
from permafrost.providers.prices import Rates

# A default cap pays for this many small prompts, all missed.
ALL_PROMPTS, ESSENTIAL_PROMPTS = 215, 105


def cap_for(requests: Requests, rates: Rates, prompts: int = ALL_PROMPTS) -> Decimal:
    return rates.cost(Usage(miss=prompts * requests.size)).quantize(Decimal("0.01"), ROUND_UP)


async def investigate(
    client: ProbeClient,
    lifetime_s: float | None,
    found: Findings,
    say: Callable[[str], None],
    essentials: bool = False,
) -> None:
    """With `essentials`, it asks only what the service acts on."""
    requests = client.requests
    cache = CacheProbe(client, requests, found, say)
    try:
        await cache.essentials()
        if found.caches and not essentials:
            await cache.details()
        has_system_turns = requests.dialect != "gemini"
        if has_system_turns and not (essentials and requests.profile.kind == "vendor"):
            say("What becomes of a late system turn")
            found.late_system_turn = await late_system_turn(client, requests, cache)
        if requests.dialect == "messages" and found.caches is not False:
            await probe_late_tools(client, cache, found, say)
            if not essentials:
                await probe_notes(client, cache, found, say)
        if lifetime_s and found.caches:
            await cache.lifetime(lifetime_s)
    except ProbeStopped as stop:
        found.stopped = str(stop)
