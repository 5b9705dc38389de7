"""One period's figures for one place, and the parts that they are made of."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from typing import Annotated, Any, Literal, NamedTuple, Protocol, get_args

import msgspec

from permafrost.doctor.clients import kind_of
from permafrost.ledger import report, shown
from permafrost.ledger.advising import Adviser
from permafrost.ledger.report import Span, Sums, figures
from permafrost.ledger.rows import MEASURES, Row
from permafrost.settings.values import between
from permafrost.tenants import periods

By = Literal["team", "project", "developer", "session", "cause", "model", "day", "turn"]
# `name` is the row's own. `at` is when a turn was sent, or when a group was last used.
Sort = Literal[
    "name",
    "at",
    "requests",
    "hit_rate",
    "prompt_tokens",
    "output_tokens",
    "cost_usd",
    "avoidable_tokens",
    "avoidable_usd",
    "proxy_saved_usd",
    "failed_calls",
]
Place = Mapping[str, str]  # an empty name is that of the group with no team, no project and so on
Findings = Mapping[str, Mapping[str, Any]]

BY: tuple[By, ...] = get_args(By)
SORTS: tuple[Sort, ...] = get_args(Sort)
PLACES = ("team", "project", "developer", "key", "session", "cause", "model")
MAX_ROWS = 100_000
ALL_TIME: Span = 0.0, 2.0**38


@dataclass(frozen=True)
class Period:
    """`since` and `until` are days in the operator's zone, both included. They override `period`.

    With only one of them, the other end is open.
    """

    period: Literal["today", "month"] = "month"
    since: date | None = None
    until: date | None = None

    def days(self, now: float, zone: tzinfo | None) -> tuple[date | None, date | None]:
        if self.since or self.until:
            return self.since, self.until
        today = periods.day_of(now, zone)
        length: periods.Period = "daily" if self.period == "today" else "monthly"
        return periods.first_day(length, today), periods.last_day(length, today)

    def span(self, now: float, zone: tzinfo | None) -> Span:
        return report.Query("day", *self.days(now, zone)).span(now, zone)

    def described(self, now: float, zone: tzinfo | None) -> dict[str, Any]:
        since, until = self.days(now, zone)
        if not (self.since or self.until):
            name = "today" if self.period == "today" else "this month"
        elif since and until:
            name = str(since) if since == until else f"{since} to {until}"
        else:
            name = f"since {since}" if since else f"up to {until}"
        where = str(zone) if zone else datetime.fromtimestamp(now).astimezone().tzname()
        return {"since": since, "until": until, "name": name, "zone": where}


@dataclass(frozen=True)
class Query(Period):
    """With no `sort`, days and turns are in their order, and the rest have the dearest first.

    `caused` leaves out the requests that have no cause. A `limit` of 0 gives the totals alone.
    """

    by: By = "day"
    sort: Sort | None = None
    order: Literal["asc", "desc"] | None = None
    search: str = ""
    caused: bool = False
    offset: Annotated[int, between(0, 10**9)] = 0
    limit: Annotated[int, between(0, 1000)] = 50
    place: Place = field(default_factory=dict)

    @property
    def sorted_by(self) -> Sort:
        return self.sort or ("at" if self.by in ("day", "turn") else "cost_usd")

    @property
    def descending(self) -> bool:
        if self.order:
            return self.order == "desc"
        return self.sorted_by != "name" and not (
            self.sorted_by == "at" and self.by in ("day", "turn")
        )


class Turn(NamedTuple):
    """A call that is no turn, such as a replay or one that failed, has no number."""

    row: Row
    conversation: str
    number: int | None


class Ledger(Protocol):
    """The ledger at one moment. A page of rows comes with the number on all pages."""

    def whole(self, span: Span, place: Place) -> Sums: ...

    def days(self, span: Span, place: Place, zone: tzinfo | None) -> Mapping[date, Sums]: ...

    def groups(self, query: Query, span: Span) -> tuple[int, list[Sums]]: ...

    def turns(self, query: Query, span: Span) -> tuple[int, list[Turn]]: ...

    def expired_before(self, span: Span, place: Place) -> float | None: ...


def view(
    query: Query,
    ledger: Ledger,
    now: float,
    zone: tzinfo | None,
    adviser: Adviser,
    findings: Findings | None = None,
) -> dict[str, Any]:
    """`totals` are of the whole place, whatever is searched for."""
    span, rows = query.span(now, zone), list[dict[str, Any]]()
    days = ledger.days(span, query.place, zone)  # they give the totals too, in the same pass
    if query.by == "day":
        count, rows = _days(query, days)
    elif query.by == "turn":
        count, turns = ledger.turns(query, span)
        rows = [_turn(turn, zone, adviser, findings or {}) for turn in turns]
    else:
        count, groups = ledger.groups(query, span)
        rows = [_group(query.by, sums, zone, adviser) for sums in groups]
    totals = figures(ledger.whole(span, query.place))
    expired = ledger.expired_before(span, query.place)
    before = None if expired is None else periods.spelt(expired, zone)
    return {
        "period": query.described(now, zone),
        "as_of": periods.spelt(now, zone),
        "by": query.by,
        "sort": query.sorted_by,
        "order": "desc" if query.descending else "asc",
        "offset": query.offset,
        "totals": totals,
        "remarks": shown.remarks(totals, before and before[:16].replace("T", " ")),
        "count": count,
        "rows": rows,
        "rows_expired_before": before,
    }


def _group(by: By, sums: Sums, zone: tzinfo | None, adviser: Adviser) -> dict[str, Any]:
    row: Sums = {by: sums["name"]}
    if by == "session":
        row |= {"developer": sums["whose"], "client": sums["client"]}
        row |= {name: periods.spelt(sums[name], zone) for name in ("first", "last")}
    if by != "cause":
        return row | figures(sums)
    # Advice for one client or provider would mislead the others.
    is_one = kind_of(sums["a_client"]) == kind_of(sums["client"])
    upstream, model = (sums[n] * (sums[f"a_{n}"] == sums[n]) for n in ("upstream", "model"))
    about = adviser.about(sums["name"], sums["client"] * is_one, upstream, model)
    return row | figures(sums) | about


def _days(query: Query, days: Mapping[date, Sums]) -> tuple[int, list[Sums]]:
    rows = [{"day": str(d)} | figures(sums) for d, sums in days.items() if query.search in str(d)]

    def measure(row: Sums) -> Any:
        if query.sorted_by == "prompt_tokens":
            return shown.prompt_tokens(row)
        return row.get(query.sorted_by, row["day"]) or 0

    rows.sort(key=measure, reverse=query.descending)
    return len(rows), rows[query.offset : query.offset + query.limit]


def _turn(turn: Turn, zone: tzinfo | None, adviser: Adviser, findings: Findings) -> dict[str, Any]:
    """The doctor keeps the excerpts of only its latest findings, and only in memory."""
    row, labels = turn.row, msgspec.json.decode(turn.row.labels)
    return {
        "number": turn.number,
        "conversation": turn.conversation,
        "at": periods.spelt(row.at, zone),
        **{name: getattr(row, name) for name in ("id", "lineage", "kind", "state", "model")},
        "outcome": labels.get("outcome", "ok"),
        "status": int(labels.get("status", 0)) or None,
        "cause": row.cause,
        **figures(_alone(row)),
        **adviser.about(row.cause, row.client, row.upstream, row.model),
        **{name: findings.get(row.id, {}).get(name) for name in ("where", "was", "now")},
    }


def _alone(row: Row) -> Mapping[str, int]:
    """The sums of a group that has only this row."""
    sums = Counter({name: getattr(row, name) for name in MEASURES})
    sums["requests"] = int(row.kind != "cache" and row.state != "failed")
    sums["estimated"] = int(row.state == "estimate")
    sums[f"{row.payer}_cost"] = sums[f"{row.kind}_cost"] = row.cost
    if row.kind == "keepalive":
        sums["keepalive_replays"], sums["keepalive_tokens"] = sums["requests"], row.tokens
        for name in report.WITHOUT_REPLAYS:
            sums[name] = 0
    return sums
