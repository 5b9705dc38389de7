"""The admin routes that read the ledger. None of them gives any text of a prompt."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import islice
from typing import Annotated, Any, Literal

from permafrost.api.answers import answer_json, answer_read, json_list
from permafrost.api.arguments import (
    Limit,
    confined,
    query_of,
    span_of,
)
from permafrost.dialects.refusal import Refusal
from permafrost.ledger import drift, focus, report, saving
from permafrost.ledger.report import Query
from permafrost.settings.values import Name, between
from permafrost.state.accounts import Accounts
from permafrost.tenants import periods
from permafrost.transport.listener import Handler, Request, as_json


@dataclass(frozen=True)
class _ReportQuery(Query):
    form: Literal["plain", "dated", "focus"] = "plain"


@dataclass(frozen=True)
class _RowsQuery(Query):
    limit: Limit = 100


@dataclass(frozen=True)
class _PageQuery(Query):
    limit: Annotated[int, between(1, 10_000)] = 1000
    after: Name | None = None


@dataclass(frozen=True)
class _TimelineQuery:
    by: Literal["team", "developer"] = "team"
    days: Annotated[int, between(1, 92)] = 30


@dataclass
class ReportViews:
    accounts: Accounts
    seconds: Callable[[], float]

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "report": {b"GET": self._report},
            "saving": {b"GET": self._saving},
            "drift": {b"GET": self._drift},
            "timeline": {b"GET": self._timeline},
            "ledger": {b"GET": self._ledger},
            "export": {b"GET": self._export},
        }

    async def _report(self, request: Request) -> None:
        query, sums = query_of(_ReportQuery, request), self.accounts.reports.sums
        span, config, now = span_of(query, self.accounts), self.accounts.config, self.seconds()
        zone, providers = config.time_zone, {n: u.profile.name for n, u in config.upstreams.items()}

        def read() -> list[dict[str, Any]]:
            if query.form == "focus":
                rows = report.rows(dataclasses.replace(query, by=focus.BY), sums, span, zone)
                billed = (row for row in rows if row["cost_usd"] or focus.tokens_of(row))
                return [focus.charge(row, providers, zone) for row in billed]
            period = report.period(query, sums, now, zone) if query.form == "dated" else {}
            return [row | period for row in report.rows(query, sums, span, zone)]

        await answer_read(request, self.accounts, read)

    async def _saving(self, request: Request) -> None:
        query, store = query_of(Query, request), self.accounts.reports
        span, zone = span_of(query, self.accounts), self.accounts.config.time_zone

        def read(columns: Sequence[str], only: Mapping[str, str]) -> list[report.Sums]:
            return store.sums(columns, span, {**query.filters, **only}, saving.MAX_SUMS + 1)

        await answer_read(request, self.accounts, lambda: saving.measured(read, zone))

    async def _drift(self, request: Request) -> None:
        store, now = self.accounts.reports, self.seconds()
        filters = request.actor.filters
        await answer_read(
            request, self.accounts, lambda: drift.alarms(store.starts(now, filters), now)
        )

    async def _timeline(self, request: Request) -> None:
        query, store = query_of(_TimelineQuery, request), self.accounts.reports
        zone = self.accounts.config.time_zone
        today = periods.day_of(self.seconds(), zone)

        def spend(day: date) -> dict[str, Any]:
            span = periods.span("daily", day, zone)
            rows = report.rows(confined(Query(query.by), request.actor), store.sums, span, zone)
            return {"day": day, "cost_usd": {row[query.by]: row["cost_usd"] for row in rows}}

        days = [today - timedelta(days=back) for back in reversed(range(query.days))]
        await answer_read(request, self.accounts, lambda: [*map(spend, days)])

    async def _ledger(self, request: Request) -> None:
        query, store = query_of(_RowsQuery, request), self.accounts.reports
        span, zone = span_of(query, self.accounts), self.accounts.config.time_zone

        rows = store.rows(span, query.filters, query.limit)
        await answer_read(request, self.accounts, lambda: (report.listed(r, zone) for r in rows))

    async def _export(self, request: Request) -> None:
        query, store = query_of(_PageQuery, request), self.accounts.reports
        span, zone = span_of(query, self.accounts), self.accounts.config.time_zone
        place = _place(query.after) if query.after else None

        rows, last = store.rows_after(span, query.filters, place, query.limit + 1), ""

        def page() -> Iterator[dict[str, Any]]:
            nonlocal last
            for row in islice(rows, query.limit):
                last = f"{row.at!r}_{row.id}"
                yield report.listed(row, zone)

        def parts() -> Iterator[bytes]:
            yield b'{\n  "rows": '
            yield from (part.replace(b"\n", b"\n  ") for part in json_list(page()))
            yield b',\n  "next": %b}\n' % as_json(last if next(rows, None) else None)

        await answer_json(request, self.accounts, parts())


def _place(after: str) -> tuple[float, str]:
    if not (found := re.fullmatch(r"([0-9]+\.?[0-9]*)_(.+)", after)):
        raise Refusal(400, "after must be the `next` of the page before.")
    return float(found[1]), found[2]
