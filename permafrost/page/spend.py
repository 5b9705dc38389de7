"""The view of the ledger: one period and one place, and the parts that its totals are made of."""

from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any

from permafrost.api import usage
from permafrost.api.stats import Stats
from permafrost.ledger.rows import label
from permafrost.ledger.usage import MAX_ROWS, Query
from permafrost.page import charts
from permafrost.page.limits import limits_at
from permafrost.page.listing import ROWS_A_PAGE, Listing, Row
from permafrost.page.places import Place, in_order, name_of, turn_name
from permafrost.page.views import Reading, Values, View, Visit
from permafrost.state.accounts import Accounts
from permafrost.tenants import periods

MAX_CAUSES = 5
MAX_MISSES = 12

_ONLY_THE_PAGES = ("view", "turn", "limit")
_SIDE_BY_SIDE = 812  # the width from which the chart shares its row, as in style.css


@dataclass
class Spend:
    accounts: Accounts
    usage: usage.UsageViews
    stats: Stats

    @property
    def view(self) -> View:
        return View("usage", "Usage", lambda viewer: True, self._prepare)

    async def _prepare(self, visit: Visit) -> Reading:
        reader = visit.viewer.reader
        place = Place(visit, reader.filters)
        given = {name: value for name, value in visit.place.items() if name not in _ONLY_THE_PAGES}
        query = usage.query_in(given | {"by": given.get("by") or place.usual_tab})
        query = replace(query, limit=charts.MAX_BARS if query.by == "turn" else ROWS_A_PAGE)
        found = await self.usage.read(reader, partial(_read, query, visit.place.get("turn", "")))
        table = found["table"]
        sessions = [row["session"] for row in (query.place, *table["rows"]) if "session" in row]
        limits = await limits_at(place, sessions, self.accounts, self.stats)
        caller, directory = visit.viewer.caller, self.accounts.directory
        has_other_keys = caller is not None and len(directory.keys_of(caller.developer)) > 1
        today = periods.day_of(visit.now, self.accounts.config.time_zone)
        is_shared = visit.width >= _SIDE_BY_SIDE and (found["causes"] or found["cause"])

        def values() -> Values:
            if "session" in query.place:
                chart = charts.of_turns(found["charted"], visit, visit.width)
            else:
                width = visit.width * 3 // 5 if is_shared else visit.width
                chart = charts.over_time(found["charted"], table["period"], today, visit, width)
            paging = table["count"], table["sort"], table["order"], table["offset"], query.limit
            return {
                **found,
                **{name: table[name] for name in ("period", "totals", "remarks", "by")},
                "listing": Listing(table["rows"], *paging),
                "is_expired": bool(table["rows_expired_before"]),
                "place": place,
                "limits": limits,
                "has_other_keys": has_other_keys,
                "chart": chart,
                "name_of": name_of,
                "turn_name": turn_name,
                "commonprefix": commonprefix,
            }

        return values


def _read(query: Query, turn_id: str, view: usage.View) -> dict[str, Any]:
    """The days come first, since the totals are then known without another reading."""
    whole = Query(query.period, query.since, query.until, place=query.place)
    in_session = "session" in query.place

    def rows(**asked: Any) -> list[dict[str, Any]]:
        return list(view(replace(whole, **asked))["rows"])

    charted = [] if in_session else rows(by="day", limit=MAX_ROWS)
    table = view(query)
    causes = rows(by="cause", caused=True, sort="avoidable_usd")
    misses, turn = list[Row](), None
    if in_session:
        charted = table["rows"] if query.by == "turn" else rows(by="turn", limit=charts.MAX_BARS)
        dearest = rows(by="turn", caused=True, sort="avoidable_tokens", limit=MAX_MISSES)
        misses = in_order(t for t in dearest if t["avoidable"])
        turn = next((t for t in dearest if t["avoidable"]), None)
    if in_session and turn_id:
        named = (t for t in rows(by="turn", search=label(turn_id)) if t["id"] == turn_id)
        turn = next(named, None)
    avoidable = [cause for cause in causes if cause["avoidable_tokens"]]
    avoidable.sort(key=lambda cause: (-cause["avoidable_usd"], -cause["avoidable_tokens"]))
    return {
        "table": table,
        "charted": charted,
        "causes": [] if "cause" in query.place else avoidable[:MAX_CAUSES],
        "cause": causes[0] if causes and query.place.get("cause") else None,
        "misses": misses,
        "turn": turn,
    }
