"""Gauges of what the ledger holds for today and this month.

Counters start again with each process and belong to one node. These agree with `permafrost
report`, and are the same on every node.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from twisted.internet.interfaces import IReactorTime

from permafrost.config.schema import Config
from permafrost.dialects.client import product_label
from permafrost.ledger import drift
from permafrost.ledger.report import OTHERS
from permafrost.state.accounts import Accounts
from permafrost.store.reports import Reports
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants import keys, periods

REFRESH_S = 15
MAX_SERIES = 1500  # of one family and period; the cheapest beyond that are summed

Series = dict[tuple[str, ...], float]

_PICO = 10**12
_NONE = "(none)"
_TOKENS = ("hit", "miss", "write", "unknown", "output")
_OF_SPEND = (
    *("cost", "requests", "proxy_saved", *_TOKENS),
    *("keepalive_replays", "keepalive_cost", "keepalive_saved"),
)
_FAMILIES = {
    "booked_usd": ("Spend in the ledger.", ("team", "developer", "model")),
    "booked_requests": ("Requests in the ledger.", ("team",)),
    "booked_tokens": ("Tokens in the ledger, without replays.", ("team", "kind")),
    "booked_proxy_saved_usd": ("Estimated savings against direct, in the ledger.", ("team",)),
    "booked_keepalive_replays": ("Replays in the ledger.", ("team",)),
    "booked_keepalive_cost_usd": ("The part of the spend that is replays.", ("team",)),
    "booked_keepalive_net_usd": ("The most that replays saved, less their cost.", ("team",)),
    "booked_avoidable_usd": ("Avoidable misses in the ledger.", ("cause", "client")),
}
_OF_VERSIONS = {
    "booked_start_missed_tokens": ("What a first request misses on average.", ("client",)),
    "booked_start_drift_tokens": (
        "What a first request misses over the last version's, if it has drifted.",
        ("client", "previous"),
    ),
}


class Booked:
    def __init__(self, accounts: Accounts, clock: IReactorTime, metrics: Metrics) -> None:
        self._accounts = accounts
        self._clock = clock
        self._series: dict[str, Series] = {}
        self.versions: list[drift.Version] = []
        for name, (text, labels) in _FAMILIES.items():
            metrics.watch_each(name, text, ("period", *labels), partial(self._samples, name))
        for name, (text, labels) in _OF_VERSIONS.items():
            metrics.watch_each(name, text, labels, partial(self._samples, name))

    async def refresh(self) -> None:
        """After a failure there are no series, or this node's old figures could hide new ones."""
        config, now = self._accounts.config, self._clock.seconds()
        try:
            read = partial(self._read, config, now)
            self._series, self.versions = await self._accounts.readers.survey(read)
        except Exception:
            self._series = {}
            raise

    def _samples(self, name: str) -> Iterator[tuple[tuple[str, ...], float]]:
        return iter(self._series.get(name, {}).items())

    def _read(
        self, config: Config, now: float, reports: Reports
    ) -> tuple[dict[str, Series], list[drift.Version]]:
        """Blocks."""
        zone, sums = config.time_zone, reports.sums
        models = {m.name for upstream in config.upstreams.values() for m in upstream.profile.models}
        today, result = periods.day_of(now, zone), defaultdict[str, Series](dict)
        for period in periods.PERIODS:
            span = periods.span(period, today, zone)
            found: dict[str, Series] = defaultdict(lambda: defaultdict(float))
            for row in sums(("team", "developer", "model"), span, {}, only=_OF_SPEND):
                team = row["team"] or _NONE
                model = row["model"] if row["model"] in models else "other"
                who = "(own keys)" if keys.is_fingerprint(row["developer"]) else row["developer"]
                found["booked_usd"][team, who, model] += row["cost"] / _PICO
                found["booked_requests"][team,] += row["requests"]
                found["booked_proxy_saved_usd"][team,] += row["proxy_saved"] / _PICO
                found["booked_keepalive_replays"][team,] += row["keepalive_replays"]
                found["booked_keepalive_cost_usd"][team,] += row["keepalive_cost"] / _PICO
                net = row["keepalive_saved"] - row["keepalive_cost"]
                found["booked_keepalive_net_usd"][team,] += net / _PICO
                for kind in _TOKENS:
                    found["booked_tokens"][team, kind] += row[kind]
            for row in sums(("cause", "client"), span, {}, only=["avoidable_cost"]):
                if row["avoidable_cost"]:
                    cause, client = row["cause"], product_label(row["client"])
                    found["booked_avoidable_usd"][cause, client] += row["avoidable_cost"] / _PICO
            for name, series in found.items():
                ranked = sorted(series.items(), key=lambda pair: -abs(pair[1]))
                for labels, amount in ranked[:MAX_SERIES]:
                    result[name][period, *labels] = amount
                if rest := ranked[MAX_SERIES:]:
                    result[name][period, *[OTHERS] * len(rest[0][0])] = sum(n for _, n in rest)
        versions = drift.versions(reports.starts(now), now)
        for version in versions:
            result["booked_start_missed_tokens"][version.client,] = version.missed_tokens
            if version.previous:
                pair = version.client, version.previous
                result["booked_start_drift_tokens"][pair] = version.extra_tokens
        return result, versions
