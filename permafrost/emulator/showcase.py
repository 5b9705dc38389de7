"""A service that is full of a synthetic team's traffic, to look at in the page or in Grafana."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from random import Random
from typing import Any

from treq.client import HTTPClient
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock, deferLater
from twisted.web.client import Agent

from permafrost.dialects.trace import Record
from permafrost.emulator import stage
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.day import team_day
from permafrost.providers.settings import Upstream
from permafrost.tenants.admin import Admin
from permafrost.tenants.key_admin import KeyAdmin, NewKey
from permafrost.tenants.roles import the_service

DAYS = 7

_DAY_S = 86_400
_TEAMS = {
    "dev1": "billing",
    "dev2": "billing",
    "dev3": "storefront",
    "dev4": "storefront",
    "dev5": "platform",
}


@dataclass(frozen=True)
class ServiceInfo:
    url: str
    metrics_port: int
    admin_token: str
    keys: dict[str, str]


async def serve(
    reactor: Any,
    endpoints: tuple[str, str],
    pace_s: float | None,
    requests: int,
    progress: Callable[[list[Record]], Iterable[Record]],
    announce: Callable[[ServiceInfo], None],
) -> None:
    """Runs until it is cancelled. With `pace_s` requests keep coming; else a week is played."""
    past, http = Clock(), HTTPClient(Agent(reactor))
    midnight = reactor.seconds() // _DAY_S * _DAY_S
    past.advance(midnight - (DAYS - 1) * _DAY_S)
    clock = reactor if pace_s else past
    async with (
        stage.emulator(reactor, clock, CacheRule(lifetime_s=4 * 3600)) as (emulator, behind),
        stage.service(reactor, clock, Upstream(url=behind, api_key="sk-emulated"), *endpoints) as (
            service,
            url,
        ),
    ):
        accounts = service.accounts
        keys = await accounts.administer(
            the_service("demo"), lambda admin: _enrol(admin, 500 if pace_s else 1)
        )

        async def play(record: Record) -> None:
            developer = dict(record.headers)["x-claude-code-session-id"].partition("-")[0]
            await stage.play(http, url, record, emulator, keys[developer])

        for record in progress([] if pace_s else list(_week(past.seconds()))):
            past.advance(record.t - past.seconds())
            await play(record)
        metrics_port = service.ports[1].getHost().port
        announce(ServiceInfo(url, metrics_port, accounts.admin_token.decode(), keys))
        live = (record for seed in count() for record in team_day(seed))
        for record, _ in zip(live, range(requests if pace_s else 0), strict=False):
            await play(record)
            await deferLater(reactor, pace_s or 0)
        await Deferred()


def _week(start: float) -> Iterator[Record]:
    """Not everybody works every day."""
    for day in range(DAYS):
        away = Random(day).sample(list(_TEAMS), 0 if day == DAYS - 1 else day % 4)
        for record in team_day(day + 1, start + day * _DAY_S + 8 * 3600):
            if not dict(record.headers)["x-claude-code-session-id"].startswith(tuple(away)):
                yield record


def _enrol(admin: Admin, scale: int) -> dict[str, str]:
    """The budgets are small enough for the traffic to show against them."""
    daily, monthly = Decimal("0.05") * scale, Decimal("0.25") * scale
    return {
        name: KeyAdmin(admin).add(NewKey(name, team, daily, monthly))["key"]
        for name, team in _TEAMS.items()
    }
