"""Turns the ledger's sums into the rows of a report."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, tzinfo
from operator import attrgetter, itemgetter
from typing import Annotated, Any

import msgspec

from permafrost.ledger.rows import BUCKET_S, MONEY, Row, dollars, tokens_in
from permafrost.settings.reader import suggestion
from permafrost.settings.values import Name
from permafrost.tenants import periods, projects
from permafrost.tenants.directory import Payer

Sums = dict[str, Any]
Span = tuple[float, float]
# The sums of a span, grouped by some columns and filtered: all, or only so many of the dearest.
Read = Callable[[Sequence[str], Span, Mapping[str, str], int | None], list[Sums]]

BY = (
    *("developer", "team", "project", "key", "upstream", "model", "payer"),
    *("day", "session", "cause", "client", "outcome", "arm"),
)
PERIOD = ("period_start", "period_end")
MAX_ROWS = 10_000
MAX_ROWS_OF_ALL_DAYS = 50_000
OTHERS = "(others)"
# The sums that `figures` reads. Only the last four can be negative.
SHOWN = (
    *("requests", "estimated", "unpriced", "failed", "hit", "miss", "write", "unknown", "output"),
    *("searches", "avoidable_tokens", "keepalive_replays", "keepalive_tokens", "cost"),
    *("other_cost", "own_cost", "peak_cost", "avoidable_cost", "keepalive_cost", "probe_cost"),
    *("keepalive_saved", "forecast_cost"),
    *(SIGNED := ("proxy_saved", "hit_saved", "adjustment", "forecast_saved")),
)
# Replays are on the bill, but would flatter these.
WITHOUT_REPLAYS = (
    "requests",
    "estimated",
    "hit",
    "miss",
    "write",
    "unknown",
    "output",
    "hit_saved",
)

_PLAIN = (
    *("id", "at", "state", "key", "developer", "team", "payer", "upstream", "model", "kind"),
    *("cause", "client", "session", "lineage", "hit", "miss", "write", "output", "searches"),
    *("avoidable_tokens", "unpriced"),
)
_AMOUNTS = [name for name in MONEY[: MONEY.index("adjustment") + 1] if name != "hit_saved"]
_USD = [f"{name}_usd" for name in _AMOUNTS]
_plain, _usd = attrgetter(*_PLAIN), attrgetter(*_AMOUNTS)


def grouping(text: str) -> str:
    """Checks a list of things to group by, which has commas between them."""
    names = dict.fromkeys(text.lower().replace(",", " ").split())
    for name in names or [""]:
        if name not in BY:
            raise ValueError(f"cannot be {name[:24]!a}. {suggestion(name, BY)}")
    return ",".join(names)


@dataclass(frozen=True)
class Query:
    """`since` and `until` are days in the operator's time zone, and both are included."""

    by: Annotated[str, grouping] = "developer"
    since: date | None = None
    until: date | None = None
    developer: Name | None = None
    team: Name | None = None
    payer: Payer | None = None
    project: Name | None = None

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
        given["project"] = self.project and (projects.name_of(self.project) or self.project)
        return {name: value for name, value in given.items() if value}

    @property
    def columns(self) -> tuple[str, ...]:
        """A session is shown with its developer."""
        names = self.by.split(",")
        return tuple(dict.fromkeys([*names, *["developer"] * ("session" in names)]))


def rows(query: Query, read: Read, span: Span, zone: tzinfo | None) -> list[dict[str, Any]]:
    """Days in their order, and anything else with the dearest first."""
    others = [name for name in query.columns if name != "day"]
    if "day" in query.columns:
        days, ordered = _days(query, read, span, zone), list[Sums]()
        most = min(MAX_ROWS, max(2, MAX_ROWS_OF_ALL_DAYS // max(1, len(days))))
        for day, whole in days.items():
            within = periods.span("daily", day, zone)
            parts = _grouped(others, read, within, query.filters, most) if others else [whole]
            ordered += [part | {"day": str(day)} for part in parts]
    else:
        ordered = _grouped(others, read, span, query.filters, MAX_ROWS)
    return [{name: found[name] for name in query.columns} | figures(found) for found in ordered]


def period(query: Query, read: Read, now: float, zone: tzinfo | None) -> dict[str, date]:
    """The first and last days. An open start is the first booking, and an open end is today."""
    today, since, until = periods.day_of(now, zone), query.since, query.until
    if until and not since:
        since = min(_days(query, read, query.span(now, zone), zone), default=until)
    elif not since:
        since, until = periods.first_day("monthly", today), periods.last_day("monthly", today)
    return dict(zip(PERIOD, (since, until or today), strict=True))


def _days(query: Query, read: Read, span: Span, zone: tzinfo | None) -> dict[date, Sums]:
    days: dict[date, list[Sums]] = defaultdict(list)
    for found in read(["bucket"], span, query.filters, None):
        days[periods.day_of(found["bucket"] * BUCKET_S, zone)].append(found)
    return {day: added(days[day]) for day in sorted(days)}


def _grouped(
    names: Sequence[str], read: Read, span: Span, filters: Mapping[str, str], most: int
) -> list[Sums]:
    """Clients choose some of the values, so the cheapest beyond `most` are summed."""
    found, rest = read(names, span, filters, most + 1), list[Sums]()
    if len(found) > most:
        del found[most - 1 :]
        shown, whole = added(found), added(read(["kind"], span, filters, None))
        rest = [{name: n - shown[name] for name, n in whole.items()} | dict.fromkeys(names, OTHERS)]
    groups: dict[tuple[str, ...], list[Sums]] = defaultdict(list)
    for sums in found:  # the config may have changed a name's case
        group = (sums[n].casefold() if n in ("developer", "team") else sums[n] for n in names)
        groups[tuple(group)].append(sums)
    merged = (group[0] | added(group) if group[1:] else group[0] for group in groups.values())
    return sorted(merged, key=lambda sums: (-sums["cost"], -sums["tokens"])) + rest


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
        "project": msgspec.json.decode(row.labels).get("project", ""),
    }


def added(sums: list[Sums]) -> Sums:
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
