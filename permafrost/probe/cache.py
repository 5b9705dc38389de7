"""Experiments on the provider's cache. Each uses text of its own, so none disturbs another."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from permafrost.probe.client import ProbeClient, ProbeStopped, Rejected, Reply
from permafrost.probe.findings import LONGEST_INTERVAL, Findings
from permafrost.probe.requests import Requests, words

MARGIN = 128  # tokens, which is more than a template adds behind the system prompt
POLLS_S = (0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12, 20, 30, 60)
LIFETIME_STEPS = 8
REPEATS = 3  # of a measurement that one stray miss would spoil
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

    async def essentials(self) -> None:
        self._say("Whether it caches, and how soon")
        # A slow first reply gives its write a head start, and a stray miss makes one seem late.
        delays: list[tuple[float, float]] = []
        while len(delays) < REPEATS and (delay := await self._write_delay()):
            delays.append(delay)
        if len(delays) == REPEATS:
            self._found.write_delay_s = sorted(delays, key=max)[REPEATS // 2]
        if self._found.caches:
            self._say("The grain of a hit")
            self._found.grain = await self._grain() or None

    async def details(self) -> None:
        self._say("What splits the cache")
        await self._splits()
        first, grain = self._client.replies[0], self._found.grain
        if grain and self._requests.profile.cache != "ephemeral":  # there only a marker stores
            self._say("How far apart stored prefixes are")
            if await self._stores_every_prefix(grain, first):
                self._found.unit_interval = grain
            else:
                with suppress(Rejected):  # the long prompt may not fit the context
                    await self._interval(first)
        self._say("Whether a request that is closed early is stored")
        self._found.closed_early_stores = await self._ever_hits(
            lambda text: self._client.ask(self._body(text)), close_early=True
        )

    async def _ever_hits(
        self, read: Callable[[list[str]], Awaitable[Reply]], close_early: bool = False
    ) -> bool:
        """A hit cannot be luck, but a miss can."""
        for _ in range(REPEATS):
            text = words(self._size)
            written = await self._client.ask(self._body(text), close_early=close_early)
            await self.wait_for_write(written)
            if hit(await read(text)):
                return True
        return False

    async def wait_for_write(self, reply: Reply) -> None:
        """Waits until what that request wrote can be read."""
        if self._is_delayed or not (reply.whole or self._requests.profile.self_hosted):
            await self._client.until(reply.begun_at + self._patience_s)

    async def lifetime(self, longest: float) -> None:
        """Entries are written together, and each is read once. Each age is twice the one before."""
        ages = [longest / 2**n for n in reversed(range(LIFETIME_STEPS))]
        ages = [age for age in ages if age >= self._patience_s or age == longest]
        written = {age: await self._write_some() for age in ages}
        alive = 0.0
        for age, entries in written.items():
            self._say(f"Whether an entry lasts {age:g} s")
            if not await self._most_hit(entries, age):
                self._found.lifetime_s = alive, age
                break
            alive = age
            self._found.lifetime_s = alive, None
        if alive and alive < longest:
            self._say("Whether a replay that is closed early renews an entry")
            await self._renewal(alive)

    async def _write_some(self) -> list[tuple[dict[str, Any], float]]:
        bodies = [self._small() for _ in range(REPEATS)]
        return [(body, (await self._client.ask(body)).begun_at) for body in bodies]

    async def _most_hit(self, entries: list[tuple[dict[str, Any], float]], age: float) -> bool:
        hits = 0
        for body, begun_at in entries:
            await self._client.until(begun_at + age)
            hits += hit(await self._client.ask(body))
        return 2 * hits > len(entries)

    async def _renewal(self, alive: float) -> None:
        """An entry is read at 2.4 times an age that it survives, having lapsed by 2 times."""
        entries = await self._write_some()
        for step in (1, 2):
            for body, begun_at in entries:
                await self._client.until(begun_at + 0.8 * step * alive)
                await self._client.ask(body, close_early=True)
        self._found.closed_early_renews = await self._most_hit(entries, 2.4 * alive)

    async def _write_delay(self) -> tuple[float, float] | None:
        body, missed_at = self._small(), 0.0
        first = await self._client.ask(body)
        for delay in POLLS_S:
            await self._client.until(first.begun_at + delay)
            reply = await self._client.ask(body)
            age = round(reply.sent_at - first.begun_at, 2)
            if hit(reply):
                self._found.caches = self._found.gives_counts = True
                # The write may have begun as soon as the request came.
                longest = reply.begun_at - first.sent_at
                self._patience_s = max(self._patience_s, 1.25 * longest + 0.5)
                return missed_at, age
            missed_at, profile, self._is_delayed = age, self._requests.profile, True
            always_counts = profile.omits_zero_count and not profile.count_advice
            self._found.gives_counts = self._found.caches or reply.hit_given or always_counts
            if not self._found.gives_counts and delay >= COUNT_WAIT_S:
                return None
        self._found.caches = bool(self._found.caches)
        return None

    async def _splits(self) -> None:
        ask, body = self._client.ask, self._body
        other = {"user-agent": "permafrost-probe/2", "anthropic-beta": "claude-code-20250219"}
        reads: dict[str, Callable[[list[str]], Awaitable[Reply]]] = {
            "user_id": lambda text: ask(body(text, user_id="permafrost-probe-2")),
            "headers": lambda text: ask(body(text), other),
        }
        if self._requests.dialect == "gemini":  # which has no such field
            del reads["user_id"]
        if self._client.has_second_key:
            reads["key"] = lambda text: ask(body(text), second_key=True)
        for name, read in reads.items():
            try:
                self._found.split_by[name] = not await self._ever_hits(read)
            except ProbeStopped as stop:  # no later experiment depends on this one
                self._say(f"The request with another {name} failed, so that is not tested: {stop}")

    async def _grain(self) -> int:
        """What divides the hits of prompts of uneven lengths. A count must be seen twice."""
        bodies = [self._body(words(self._size + more)) for more in (1, 18, 36, 67, 141, 290)]
        for body in bodies:
            written = await self._client.ask(body)
            if not self._is_delayed:  # an engine with one slot keeps only the last prompt
                await self._client.ask(body)
                await self._client.ask(body)
        if self._is_delayed:
            await self.wait_for_write(written)
            for body in 2 * bodies:
                await self._client.ask(body)
        seen = Counter(reply.usage.hit for reply in self._client.replies if reply.usage.hit)
        counts = [count for count, times in seen.items() if times > 1]
        return math.gcd(*counts) if len(counts) > 1 else 0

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
