"""Runs the experiments in order, and keeps what was found if they have to stop."""

from collections.abc import Callable

from permafrost.probe.cache import CacheProbe
from permafrost.probe.client import ProbeClient, ProbeStopped
from permafrost.probe.findings import Findings
from permafrost.probe.model import probe_model
from permafrost.probe.template import late_system_turn


async def investigate(
    client: ProbeClient,
    lifetime_s: float | None,
    found: Findings,
    say: Callable[[str], None],
) -> None:
    requests = client.requests
    cache = CacheProbe(client, requests, found, say)
    try:
        await cache.run()
        if requests.dialect != "gemini":  # which has no system turns
            say("What becomes of a late system turn")
            found.late_system_turn = await late_system_turn(client, requests, cache)
        if requests.dialect == "messages":
            await probe_model(client, requests.model, requests.profile, cache, found, say)
        if lifetime_s and found.caches:
            await cache.lifetime(lifetime_s)
    except ProbeStopped as stop:
        found.stopped = str(stop)
