"""Experiments on the provider's cache. Each uses text of its own, so none disturbs another."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from permafrost.probe.client import ProbeClient, ProbeStopped, Rejected, Reply
from permafrost.probe.findings import LONGEST_INTERVAL, Findings
from permafrost.probe.requests import Requests, words

MARGIN = 128  # tokens, which is more than a template adds behind the system prompt
POLLS_S = (0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12, 20, 30, 60)
LIFETIME_STEPS = 8
COUNT_WAIT_S = 2  # for a first cached count, from a back end that may have them switched off


def hit(reply: Reply) -> bool:
    return reply.usage.hit > reply.usage.prompt // 2


class CacheProbe:
    def __init__(
        self, client: ProbeClient, requests: Requests, found: Findings, say: Callable[[str], None]
    ) -> None:
        self._client = client
        self._requests = requests
        self._body, self._size = requests.body, requests.size
        self._found = found
        self._say = say
        self._patience_s = 0.0
        self._is_delayed = False  # a repeat that was sent at once has missed

    async def run(self) -> None:
        self._say("Whether it caches, and how soon")
        # Twice, since a first reply is often slow, and then its write has had a head start.
        for _ in range(2):
            text = words(self._size)
            first = await self._write_delay(text)
            if not self._found.caches:
                break
        if self._found.caches:
            self._say("What splits the cache")
            await self._splits(text)
            self._say("The grain of a hit")
            grain = self._found.grain = await self._grain()
            if self._requests.profile.cache != "ephemeral":  # where only a marker stores a prefix
                self._say("How far apart stored prefixes are")
                if await self._stores_every_prefix(grain, first):
                    self._found.unit_interval = grain
                else:
                    with suppress(Rejected):  # the long prompt may not fit the context
                        await self._interval(first)
            self._say("Whether a request that is closed early is stored")
            body = self._small()
            await self.wait_for_write(await self._client.ask(body, close_early=True))
            self._found.closed_early_stores = hit(await self._client.ask(body))

    async def wait_for_write(self, reply: Reply) -> None:
        """Waits until what that request wrote can be read."""
        is_instant = self._requests.profile.self_hosted and not self._is_delayed
        await self._client.until(reply.begun_at + self._patience_s * (not is_instant))

    async def lifetime(self, longest: float) -> None:
        """Entries are written together, and each is read once, twice as late as the one before."""
        ages = [longest / 2**n for n in reversed(range(LIFETIME_STEPS))]
        bodies = {age: self._small() for age in ages if age >= self._patience_s or age == longest}
        begun = {age: (await self._client.ask(body)).begun_at for age, body in bodies.items()}
        alive = 0.0
        for age, body in bodies.items():
            self._say(f"Whether an entry lasts {age:g} s")
            await self._client.until(begun[age] + age)
            if not hit(await self._client.ask(body)):
                self._found.lifetime_s = alive, age
                break
            alive = age
            self._found.lifetime_s = alive, None
        if alive and alive < longest:
            self._say("Whether a replay that is closed early renews an entry")
            await self._renewal(alive)

    async def _renewal(self, alive: float) -> None:
        """The entry is read at 2.4 times an age that it survives, having lapsed by 2 times."""
        body = self._small()
        start = (await self._client.ask(body)).begun_at
        for step in (1, 2):
            await self._client.until(start + 0.8 * step * alive)
            await self._client.ask(body, close_early=True)
        await self._client.until(start + 2.4 * alive)
        self._found.closed_early_renews = hit(await self._client.ask(body))

    async def _write_delay(self, text: list[str]) -> Reply:
        body, missed_at = self._body(text), 0.0
        first = await self._client.ask(body)
        for delay in POLLS_S:
            await self._client.until(first.begun_at + delay)
            reply = await self._client.ask(body)
            age = round(reply.sent_at - first.begun_at, 2)
            if hit(reply):
                self._found.caches = self._found.gives_counts = True
                self._found.write_delay_s = max(
                    self._found.write_delay_s or (0, 0), (missed_at, age)
                )
                # The write may have begun as soon as the request came.
                longest = reply.begun_at - first.sent_at
                self._patience_s = max(self._patience_s, 1.25 * longest + 0.5)
                return first
            missed_at, profile, self._is_delayed = age, self._requests.profile, True
            always_counts = profile.omits_zero_count and not profile.count_advice
            self._found.gives_counts = reply.hit_given or always_counts
            if not self._found.gives_counts and delay >= COUNT_WAIT_S:
                return first
        self._found.caches = bool(self._found.caches)
        return first

    async def _splits(self, text: list[str]) -> None:
        body = self._body(text)
        other = {"user-agent": "permafrost-probe/2", "anthropic-beta": "claude-code-20250219"}
        attempts = {
            "user_id": partial(self._client.ask, self._body(text, user_id="permafrost-probe-2")),
            "headers": partial(self._client.ask, body, other),
        }
        if self._requests.dialect == "gemini":  # which has no such field
            del attempts["user_id"]
        if self._client.keys[1]:
            attempts["key"] = partial(self._client.ask, body, second_key=True)
        for name, attempt in attempts.items():
            try:
                self._found.split_by[name] = not hit(await attempt())
            except ProbeStopped as stop:  # no later experiment depends on this one
                self._say(f"The request with another {name} failed, so that is not tested: {stop}")

    async def _grain(self) -> int:
        """What divides every hit so far, and those of some prompts of uneven lengths."""
        bodies = [self._body(words(self._size + more)) for more in (1, 18, 67, 141, 290)]
        for body in bodies:
            written = await self._client.ask(body)
            if not self._is_delayed:  # an engine with one slot keeps only the last prompt
                await self._client.ask(body)
        if self._is_delayed:
            await self.wait_for_write(written)
            for body in bodies:
                await self._client.ask(body)
        return math.gcd(*(reply.usage.hit for reply in self._client.replies))

    async def _stores_every_prefix(self, grain: int, small: Reply) -> bool:
        """If so, prompts that part from another a grain apart each hit a different length."""
        step = math.ceil(grain * self._size / small.usage.prompt * 1.05) + 1
        text = words(self._size + 5 * step)
        await self.wait_for_write(await self._client.ask(self._body(text)))
        partings = (self._body([*text[: -n * step], "end"]) for n in range(1, 5))
        hits = {(await self._client.ask(body)).usage.hit for body in partings}
        return len(hits) == 4

    async def _interval(self, small: Reply) -> None:
        """A prompt that parts from a long one hits the last unit before that place. One that parts
        just short of that unit hits the unit before, and the two lie an interval apart."""
        count = LONGEST_INTERVAL + 800
        text = words(count)
        long = await self._client.ask(self._body(text))
        await self.wait_for_write(long)
        per_word = (long.usage.prompt - small.usage.prompt) / (count - self._size)

        async def parting_at(tokens: int) -> int:
            kept = text[: len(text) - round((long.usage.prompt - tokens) / per_word)]
            return (await self._client.ask(self._body([*kept, "end"]))).usage.hit

        last = await parting_at(long.usage.prompt - 2 * MARGIN)
        self._found.unit_interval = last and last - await parting_at(last - MARGIN // 4)

    def _small(self) -> dict[str, Any]:
        return self._body(words(self._size))
