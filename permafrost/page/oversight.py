"""The views for those who answer for others' spend: the measured saving, notices and drift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from permafrost.api.usage import period_of
from permafrost.jobs.notices import Notices
from permafrost.ledger import drift, saving, shown
from permafrost.ledger.report import Sums
from permafrost.ledger.spreadsheet import as_csv
from permafrost.ledger.usage import Period
from permafrost.page.listing import ROWS_A_PAGE, Listing, listing
from permafrost.page.views import PERIOD, Reading, View, Viewer, Visit
from permafrost.state.accounts import Accounts
from permafrost.tenants import periods
from permafrost.tenants.roles import Actor
from permafrost.transport.listener import Handler, Request

_COLUMNS = ("at", "kind", "team", "text", "delivery")
_MOST_NOTICES = 1_000_000


@dataclass
class Oversight:
    accounts: Accounts
    notices: Notices

    @property
    def views(self) -> list[View]:
        def is_for(viewer: Viewer) -> bool:
            """One developer's days are too few for a saving or for drift."""
            return viewer.may("GET admin/notices")

        return [
            View("saving", "Saving", is_for, self._saving),
            View("notices", "Notices", is_for, self._notices),
        ]

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"notices.csv": {b"GET": self._export}}

    async def _saving(self, visit: Visit) -> Reading:
        period = period_of(Period, {n: v for n, v in visit.place.items() if n in PERIOD})
        zone, filters = self.accounts.config.time_zone, visit.viewer.reader.filters
        span, store = period.span(visit.now, zone), self.accounts.reports

        def read(columns: Sequence[str], only: Mapping[str, str]) -> list[Sums]:
            return store.sums(columns, span, {**filters, **only}, saving.MAX_SUMS + 1)

        return lambda: {
            "period": period.described(visit.now, zone),
            "found": saving.measured(read, zone),
            "harms": shown.HARM_FORMS,
        }

    async def _notices(self, visit: Visit) -> Reading:
        assert visit.viewer.actor is not None  # or the view would not be theirs
        rows, filters = await self._rows(visit.viewer.actor), visit.viewer.actor.filters
        return lambda: {
            "listing": _listed(rows, visit.place, ROWS_A_PAGE),
            "has_receivers": bool(self.accounts.config.notices.addresses),
            "drift": drift.alarms(self.accounts.reports.starts(visit.now, filters), visit.now),
        }

    async def _export(self, request: Request) -> None:
        rows, place = await self._rows(request.actor), request.arguments
        body = await self.accounts.readers.read(
            lambda: as_csv(_listed(rows, place, _MOST_NOTICES).rows, _COLUMNS)
        )
        request.answer(200, body, "text/csv; charset=utf-8")

    async def _rows(self, actor: Actor) -> list[dict[str, Any]]:
        zone = self.accounts.config.time_zone
        return [
            {
                "at": periods.spelt(entry.notice.at, zone),
                "kind": entry.notice.kind,
                "team": entry.notice.team,
                "text": entry.notice.text,
                "delivery": ", ".join(sorted({each.state for each in entry.deliveries.values()})),
            }
            for entry in await self.notices.recent()
            if actor.sees("", entry.notice.team)
        ]


def _listed(rows: list[dict[str, Any]], place: Mapping[str, str], limit: int) -> Listing:
    return listing(rows, place, _COLUMNS, "at", "desc", limit)
