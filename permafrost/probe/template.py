"""What the back end does with a system turn that comes late in a conversation."""

from permafrost.probe.cache import REPEATS, CacheProbe
from permafrost.probe.client import ProbeClient, Rejected
from permafrost.probe.requests import Requests, words
from permafrost.providers.findings import LateSystem

LATE_WORDS = 100


async def late_system_turn(
    client: ProbeClient, requests: Requests, cache: CacheProbe
) -> LateSystem | None:
    """The tries must agree."""
    answers = {await _try(client, requests, cache) for _ in range(REPEATS)}
    return answers.pop() if len(answers) == 1 else "unclear"


async def _try(client: ProbeClient, requests: Requests, cache: CacheProbe) -> LateSystem | None:
    """None if the turn is rendered, but no cached count shows where.

    The system prompt is short and the first turn is long, so a hoisted turn loses nearly every hit.
    """
    system, turns = words(10), [("user", " ".join(words(requests.size)))]
    await cache.wait_for_write(first := await client.ask(requests.body(system, turns)))
    turns += [("assistant", "OK"), ("user", "Say OK.")]
    await cache.wait_for_write(plain := await client.ask(requests.body(system, turns)))
    turns.append(("system", " ".join(words(LATE_WORDS))))
    try:
        late = await client.ask(requests.body(system, turns))
    except Rejected:
        return "refused"
    if late.usage.prompt - plain.usage.prompt < LATE_WORDS // 2:
        return "dropped"
    half = first.usage.prompt // 2
    return "kept" if late.usage.hit > half else "hoisted" if plain.usage.hit > half else None
