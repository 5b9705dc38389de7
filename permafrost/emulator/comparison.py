"""Plays the same traffic to two emulators over loopback: straight, and through the real service."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from treq.client import HTTPClient
from twisted.internet.defer import maybeDeferred
from twisted.internet.task import Clock
from twisted.web.client import Agent
from twisted.web.http_headers import Headers

from permafrost import tap
from permafrost.config.settings import Config
from permafrost.config.upstream import Upstream
from permafrost.dialects.trace import Record
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.replay import Totals
from permafrost.emulator.server import Emulator
from permafrost.ledger.prices import FREE
from permafrost.profiles import DEEPSEEK

RULE = CacheRule(write_delay_s=DEEPSEEK.write_delay_s, lifetime_s=4 * 3600)

_ANY_PORT = "tcp:0:interface=127.0.0.1"


async def compare(reactor: Any, records: Iterable[Record]) -> dict[str, Any]:
    """The day passes on a simulated clock, which the emulators and the service share."""
    clock, http = Clock(), HTTPClient(Agent(reactor))
    direct, proxied, keys = Totals(), Totals(), set()
    async with (
        _emulator(reactor, clock) as (alone, alone_url),
        _emulator(reactor, clock) as (behind, behind_url),
        _service(reactor, clock, behind_url) as service_url,
    ):
        for record in records:
            clock.advance(record.t - clock.seconds())
            keys.add(dict(record.headers)["authorization"])
            await _play(http, f"{alone_url}/anthropic", record, alone, direct)
            await _play(http, service_url, record, behind, proxied)

        estimate, missed = 0.0, Counter[str]()
        for key in keys:
            views, headers = f"{service_url}/permafrost", Headers({"authorization": [key]})
            stats = await http.get(f"{views}/stats", headers=headers)
            estimate += (await stats.json())["proxy_saved_usd"]
            doctor = await http.get(f"{views}/doctor", headers=headers)
            missed.update({c["cause"]: c["missed_tokens"] for c in (await doctor.json())["causes"]})
    return {
        "emulated": True,
        "developers": len(keys),
        "direct": direct.report(),
        "proxied": proxied.report(),
        "proxy_saved_usd": round(estimate, 6),
        "missed_tokens": dict(missed.most_common()),
    }


async def _play(
    http: HTTPClient, base: str, record: Record, emulator: Emulator, totals: Totals
) -> None:
    emulator.provider.script = lambda request: record.reply or []
    headers = Headers({name: [value] for name, value in record.headers})
    response = await http.post(base + record.path, data=record.body.encode(), headers=headers)
    reply = await response.content()
    if response.code != 200:
        raise RuntimeError(f"a synthetic request got status {response.code}: {reply[:200]!r}")
    answer = emulator.answers[-1]
    rates = DEEPSEEK.rates(DEEPSEEK.model(answer.model), record.t) or FREE
    totals.add(answer.usage, rates.cost(answer.usage))


@asynccontextmanager
async def _emulator(reactor: Any, clock: Clock) -> AsyncIterator[tuple[Emulator, str]]:
    emulator = Emulator(Provider(RULE), clock)
    port = reactor.listenTCP(0, emulator.site(), interface="127.0.0.1")
    try:
        yield emulator, f"http://127.0.0.1:{port.getHost().port}"
    finally:
        await maybeDeferred(port.stopListening)


@asynccontextmanager
async def _service(reactor: Any, clock: Clock, upstream: str) -> AsyncIterator[str]:
    with TemporaryDirectory() as state:
        upstreams = {"emulator": Upstream(url=upstream)}
        config = Config(_ANY_PORT, _ANY_PORT, Path(state), upstreams=upstreams)
        service = tap.build(config, reactor, clock, {}, lambda: config)
        service.privilegedStartService()
        service.startService()
        try:
            yield f"http://127.0.0.1:{service.ports[0].getHost().port}"
        finally:
            await service.stopService()
