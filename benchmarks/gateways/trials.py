"""The measurements, each of one running gateway."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import aiohttp

from benchmarks.gateways.contenders import Running
from benchmarks.gateways.traffic import KEYS, Conversation, huge_bodies, stretches
from benchmarks.gateways.upstream import EVENTS

KB, MB = 1000, 1_000_000
PACE_S = 0.01


@dataclass
class Trials:
    """`one_key` is for a gateway that needs a database to know more."""

    client: aiohttp.ClientSession
    gateway: Running
    upstream: str
    one_key: bool
    trace: Path | None = None

    async def at_once(self, size, conversations, requests):
        """One request at a time. A conversation's first is measured apart."""
        waits, cpu_s, first_s = [], 0, 0
        for _ in range(conversations):
            more, first, later = await self._converse(size, 1, requests, 0)
            waits, first_s, cpu_s = waits + more, first_s + first, cpu_s + later
        return self._figures(cpu_s, waits) | {"first_cpu_ms": 1000 * first_s / conversations}

    async def paced(self, size, streams, requests):
        """This many streams stay open, and they begin at even intervals."""
        waits, _, cpu_s = await self._converse(size, streams, requests, PACE_S)
        return self._figures(cpu_s, waits)

    async def recorded(self, bodies, keys, requests):
        """Paced, with a stream for each key. A key's first request is counted with the rest."""
        talks = [(talk, iter(talk)) for talk in stretches(self.trace, bodies, keys, requests)]
        await self._pace(PACE_S)
        before = await self._cpu_when_idle()
        waits = await self._side_by_side(talks, PACE_S)
        cpu_s = await self._cpu_when_idle() - before
        return self._figures(cpu_s, waits) | {"first_sights": keys / len(waits)}

    async def _converse(self, size, streams, requests, pace_s):
        """The waits for a first byte; the CPU for the opening requests, and for the rest."""
        await self._pace(0)
        talks = [(talk := Conversation(size, requests + 1), iter(talk)) for _ in range(streams)]
        before = await self._cpu_when_idle()
        for talk, bodies in talks:
            await self._ask(talk, next(bodies))
        await self._pace(pace_s)
        between = await self._cpu_when_idle()
        waits = await self._side_by_side(talks, pace_s)
        after = await self._cpu_when_idle()
        return waits, between - before, after - between

    async def _side_by_side(self, talks, pace_s):
        async def go_on(number, talk, bodies):
            await asyncio.sleep(EVENTS * pace_s * number / len(talks))
            return [await self._ask(talk, body) for body in bodies]

        waits = await asyncio.gather(*(go_on(n, *talk) for n, talk in enumerate(talks)))
        return [wait for some in waits for wait in some]

    async def held_open(self, size, streams):
        """Each request is of a conversation of its own, and is answered with only a first event."""
        await self._pace(3600)
        peak = 0
        async with AsyncExitStack() as stack:
            for talk in (Conversation(size, 1) for _ in range(streams)):
                response = await stack.enter_async_context(self._post(talk, next(iter(talk))))
                assert b"message_start" in await response.content.readany()
                peak = max(peak, self.gateway.process.memory_info().rss / 1e6)
            return {"memory_mb": self.gateway.memory_mb(), "peak_mb": peak}

    async def stalled(self, size, streams):
        """The longest that any stream's next event is late while a huge request passes."""
        found, pace_s = {}, 0.05
        for name, body in huge_bodies(size).items():
            await self._pace(pace_s)
            async with AsyncExitStack() as stack:
                flowing = []
                for talk in [Conversation(100 * KB, 1) for _ in range(streams)]:
                    response = await stack.enter_async_context(self._post(talk, next(iter(talk))))
                    flowing.append(asyncio.create_task(_arrivals(response)))
                await self._pace(0)
                began = time.perf_counter()
                wait = await self._ask(Conversation(100 * KB, 1), body)
                flows = await asyncio.gather(*flowing)
            assert all(times[-1] > began + wait for times in flows), "the streams ended too soon"
            gaps = [
                b - a
                for times in flows
                for a, b in pairwise(times)
                if began < b and a < began + wait
            ]
            found |= {f"{name}_stall_ms": 1000 * (max(gaps) - pace_s), f"{name}_ms": 1000 * wait}
        return found

    def _figures(self, cpu_s, waits):
        return {
            "requests": len(waits),
            "cpu_ms": 1000 * cpu_s / len(waits),
            "p50_ms": 1000 * median(waits),
            "p99_ms": 1000 * quantiles(waits, n=100, method="inclusive")[98],
            "memory_mb": self.gateway.memory_mb(),
        }

    async def _cpu_when_idle(self):
        """Work that a gateway leaves until after the reply counts too."""
        now, before = self.gateway.cpu_s(), -1
        while now - before > 0.015:
            await asyncio.sleep(0.05)
            now, before = self.gateway.cpu_s(), now
        return now

    async def _pace(self, seconds):
        async with self.client.post(f"{self.upstream}/pace", data=str(seconds)) as response:
            response.raise_for_status()

    def _post(self, talk, body):
        headers = talk.headers | ({"x-api-key": KEYS[0]} if self.one_key else {})
        data = BytesIO(body) if len(body) > 20 * MB else aiohttp.BytesPayload(body)
        return self.client.post(f"{self.gateway.url}/v1/messages", data=data, headers=headers)

    async def _ask(self, talk, body):
        """The seconds to the first byte of the reply's body."""
        began = time.perf_counter()
        async with self._post(talk, body) as response:
            return (await _arrivals(response))[0] - began


async def _arrivals(response):
    pieces, times = [], []
    async for piece in response.content.iter_any():
        pieces.append(piece)
        times.append(time.perf_counter())
    reply = b"".join(pieces)
    assert response.status == 200 and b"message_stop" in reply, reply[:500]
    return times
