"""Turns the ledger's sums into the rows of a report."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, tzinfo
from operator import attrgetter, itemgetter
from typing import Any, Literal

import msgspec

from permafrost.ledger.rows import BUCKET_S, MONEY, Row, dollars, tokens_in
from permafrost.settings.values import Name
from permafrost.tenants import periods
from permafrost.tenants.directory import Payer

By = Literal["developer", "team", "model", "day", "session", "cause", "client", "outcome", "arm"]
Sums = dict[str, Any]

MAX_ROWS = 10_000
OTHERS = "(others)"

_PLAIN = (
    *("id", "at", "state", "key", "developer", "team", "payer", "upstream", "model", "kind"),
    *("cause", "client", "session", "lineage", "hit", "miss", "write", "output", "searches"),
    *("avoidable_tokens", "unpriced"),
)
_AMOUNTS = [name for name in MONEY[: MONEY.index("adjustment") + 1] if name != "hit_saved"]
_USD = [f"{name}_usd" for name in _AMOUNTS]
_plain, _usd = attrgetter(*_PLAIN), attrgetter(*_AMOUNTS)


@dataclass(frozen=True)
class Query:
    """`since` and `until` are days in the operator's time zone, and both are included."""

    by: By = "developer"
    since: date | None = None
    until: date | None = None
    developer: Name | None = None
    team: Name | None = None
    payer: Payer | None = None

    def span(self, now: float, zone: tzinfo | None) -> tuple[float, float]:
        """With neither day, the current month. With one, the other end is open."""
        since = self.since
        if since is None and self.until is None:
            since = periods.first_day("monthly", periods.day_of(now, zone))
        first, last = date(1971, 1, 1), date(9000, 1, 1)
        since, until = (min(max(day, first), last) for day in (since or first, self.until or last))
        return periods.start_of(since, zone), periods.end_of(until, zone)

    @property
    def filters(self) -> dict[str, str]:
        given = {"developer": self.developer, "team": self.team, "payer": self.payer}
        return {name: value for name, value in given.items() if value}

    @property
    def columns(self) -> tuple[str, ...]:
        return {"day": ("bucket",), "session": ("session", "developer")}.get(self.by, (self.by,))


def rows(
    query: Query, read: Callable[[Sequence[str], int | None], list[Sums]], zone: tzinfo | None
) -> list[dict[str, Any]]:
    """Days in their order, and anything else with the dearest first.

    `read` gives the sums grouped by some columns: all of them, or only so many of the dearest.
    """
    names = ("day",) if query.by == "day" else query.columns
    groups: dict[str, list[Sums]] = defaultdict(list)
    if query.by == "day":
        for found in read(query.columns, None):
            groups[str(periods.day_of(found["bucket"] * BUCKET_S, zone))].append(found)
        ordered = [_added(groups[day]) | {"day": day} for day in sorted(groups)]
    elif query.by in ("developer", "team"):  # the config may have changed a name's case
        for found in read(query.columns, None):
            groups[found[query.by].casefold()].append(found)
        added = (group[0] | _added(group) for group in groups.values())
        ordered = sorted(added, key=lambda sums: (-sums["cost"], -sums["tokens"]))
    else:  # clients choose these values, so there is no end to them
        ordered = read(query.columns, MAX_ROWS + 1)
        if len(ordered) > MAX_ROWS:
            shown, whole = _added(ordered[: MAX_ROWS - 1]), _added(read(["kind"], None))
            rest = {name: amount - shown[name] for name, amount in whole.items()}
            ordered[MAX_ROWS - 1 :] = [rest | dict.fromkeys(names, OTHERS)]
    return [{name: found[name] for name in names} | figures(found) for found in ordered]


def listed(row: Row, zone: tzinfo | None) -> dict[str, Any]:
    """A single row. Fields keep their places, since a CSV file may be read by position."""
    shown = dict(zip(_PLAIN, _plain(row), strict=True))
    shown["at"], shown["unpriced"] = periods.spelt(row.at, zone), bool(row.unpriced)
    shown |= zip(_USD, map(dollars, _usd(row)), strict=True)
    return shown | {
        "first_cost_usd": dollars(row.cost - row.adjustment),
        "no_hit_cost_usd": dollars(row.cost + row.hit_saved) if row.basis else None,
        "failed": bool(row.failed),
        "labels": msgspec.Raw(row.labels),
        "priced_by": msgspec.Raw(row.basis) if row.basis else None,
        "unknown": row.unknown,
        "forecast_saved_usd": dollars(row.forecast_saved) if row.forecast_cost else None,
    }


def _added(sums: list[Sums]) -> Sums:
    counted = (name for name, value in sums[0].items() if isinstance(value, int))
    return {name: sum(map(itemgetter(name), sums)) for name in counted}


def figures(totals: Mapping[str, int]) -> dict[str, Any]:
    return {
        "requests": totals["requests"],
        "cache_hit_tokens": totals["hit"],
        "cache_miss_tokens": totals["miss"],
        "cache_write_tokens": totals["write"],
        "output_tokens": totals["output"],
        "searches": totals["searches"],
        "hit_rate": tokens_in(totals).shown_hit_rate(),
        "cost_usd": dollars(totals["cost"]),
        "other_cost_usd": dollars(totals["other_cost"]),
        "own_cost_usd": dollars(totals["own_cost"]),
        "peak_surcharge_usd": dollars(totals["peak_cost"]),
        "avoidable_tokens": totals["avoidable_tokens"],
        "avoidable_usd": dollars(totals["avoidable_cost"]),
        "proxy_saved_usd": dollars(totals["proxy_saved"]),
        "keepalive_cost_usd": dollars(totals["keepalive_cost"]),
        "keepalive_saved_usd": dollars(totals["keepalive_saved"]),
        "estimated_requests": totals["estimated"],
        "unpriced_requests": totals["unpriced"],
        "failed_calls": totals["failed"],
        "no_hit_cost_usd": dollars(totals["cost"] + totals["hit_saved"]),
        "adjustment_usd": dollars(totals["adjustment"]),
        "cache_unknown_tokens": totals["unknown"],
        "keepalive_replays": totals["keepalive_replays"],
        "keepalive_tokens": totals["keepalive_tokens"],
        "keepalive_net_usd": dollars(totals["keepalive_saved"] - totals["keepalive_cost"]),
        "probe_cost_usd": dollars(totals["probe_cost"]),
        "forecast_cost_usd": dollars(totals["forecast_cost"]),
        "forecast_saved_usd": dollars(totals["forecast_saved"]),
    }
