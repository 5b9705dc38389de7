"""The queries behind `ledger/usage.py`. Column names never come from a user's text."""

from collections import defaultdict
from datetime import date, tzinfo
from itertools import product
from typing import Any

from permafrost.ledger import conversations, report
from permafrost.ledger.conversations import CONTINUING, MAIN, Branch
from permafrost.ledger.report import Span, Sums
from permafrost.ledger.rows import BUCKET_S, Row
from permafrost.ledger.usage import ALL_TIME, Place, Query, Sort, Turn
from permafrost.store import money, rows
from permafrost.store.database import Connection, batches, marks, named
from permafrost.tenants import periods

Clause = tuple[str, list[Any]]  # SQL, and its values

MAX_BRANCHES = 5000  # of one session. Later ones are numbered by themselves.

_ASIDE = rows.value_of("conversation")
IS_TURN = "kind = 'request' AND state != 'failed'"
_LAST = "coalesce(max(CASE kind WHEN 'request' THEN bucket END), min(bucket))"
# One pass over each key's quarter of an hour that is `asked` for, however many sessions it has.
_LAST_USED = (
    "SELECT key, measure AS quarter, session, max(at) AS at FROM asked CROSS JOIN ledger"
    f" WHERE key = a_key AND at >= measure * {BUCKET_S} AND at < (measure + 1) * {BUCKET_S}"
    " AND kind = 'request' AND state != 'open' GROUP BY 1, 2, 3"
)
_OF_A_SESSION = f"max(key) AS key, min(bucket) AS first, {_LAST} AS last, max(client) AS client, "
_OF_A_CAUSE = "".join(
    f"min({n}) AS a_{n}, max({n}) AS {n}, " for n in ("client", "upstream", "model")
)
_FEW = ("team", "cause", "model")  # most of their rows are on the first page
_MAX_NAMED, _FEW_SESSIONS = 1000, 8
_ENDS = "first", "last"
_NOTHING: Sums = dict.fromkeys(report.SHOWN, 0)
_KNOWN = "hit + miss + write"
_OF_A_TURN: dict[Sort, str] = {
    "name": "at",
    "at": "at",
    "requests": "at",
    "hit_rate": f"coalesce(1.0 * hit / nullif({_KNOWN}, 0), 0)",
    "prompt_tokens": f"{_KNOWN} + unknown",
    "output_tokens": "output",
    "cost_usd": "cost",
    "avoidable_tokens": "avoidable_tokens",
    "avoidable_usd": "avoidable_cost",
    "proxy_saved_usd": "proxy_saved",
    "failed_calls": "failed",
}


def _asked(amount: str) -> str:
    return f"sum(CASE kind WHEN 'keepalive' THEN 0 ELSE {amount} END)"


_OF_A_GROUP: dict[Sort, str] = {
    "name": "lower(min({name}))",
    "at": _LAST,
    "requests": _asked("requests"),
    "hit_rate": f"coalesce(1e0 * {_asked('hit')} / nullif({_asked(_KNOWN)}, 0), 0)",
    "prompt_tokens": _asked(f"{_KNOWN} + unknown"),
    "output_tokens": _asked("output"),
    "cost_usd": f"{rows.near('cost')} + {rows.TOKENS} / 1e15",  # tokens, where nothing is priced
    "avoidable_tokens": "sum(avoidable_tokens)",
    "avoidable_usd": rows.near("avoidable_cost"),
    "proxy_saved_usd": rows.near("proxy_saved"),
    "failed_calls": "sum(failed)",
}


class LedgerReading:
    """It lasts for one transaction, so it may remember what it has read."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self._matching: dict[object, Clause] = {}
        self._wholes: dict[object, Sums] = {}
        self._days: dict[object, dict[date, Sums]] = {}

    def whole(self, span: Span, place: Place) -> Sums:
        if (name := _name(span, place)) not in self._wholes:
            self._wholes[name] = self._summed(*self.totals(span, place))
        return self._wholes[name]

    def days(self, span: Span, place: Place, zone: tzinfo | None) -> dict[date, Sums]:
        """Only the zone knows where a day ends, so each day that has anything is read by itself."""
        if (name := _name(span, place)) not in self._days:
            source, (first, end, *names) = self.totals(span, place)
            following, found = f"SELECT bucket {source} ORDER BY bucket LIMIT 1", dict[date, Sums]()
            while start := self.db.execute(following, [first, end, *names]).fetchone():
                day = periods.day_of(start[0] * BUCKET_S, zone)
                first = max(start[0] + 1, int(periods.end_of(day, zone) // BUCKET_S))
                sums = self._summed(source, [start[0], min(first, end), *names])
                if any(sums.values()):
                    found[day] = report.added([found[day], sums]) if day in found else sums
            self._days[name] = found
            self._wholes[name] = report.added([_NOTHING, *found.values()])
        return self._days[name]

    def groups(self, query: Query, span: Span) -> tuple[int, list[Sums]]:
        """Each sum costs time on every row, so one that is nil for the whole is not asked for."""
        source, values = self.totals(span, query.place)
        whole = self.whole(span, query.place)
        wanted = rows.sums_of(n for n in report.SHOWN if whole[n] or n in report.SIGNED)
        by, spellings = self._grouping(query.by, span)
        whose, more = self._grouping("developer", span) if query.by == "session" else ("''", [])
        found, sought = _containing(f"replace({by} || '\n' || {whose}, '_', ' ')", query.search)
        names, source = [*spellings, *more], source + " AND cause != ''" * query.caused + found
        values = [*names, *values, *([*names, *sought] if sought else [])]
        measure = _OF_A_GROUP[query.sorted_by].format(name=rows.value_of(query.by))
        about = {"session": _OF_A_SESSION, "cause": _OF_A_CAUSE}.get(query.by, "")
        # As expressions, they cannot tempt SQLite to read every row by way of an index.
        select = f"SELECT {by} || '' AS name, {whose} || '' AS whose"
        grouping = f"GROUP BY 1, 2 HAVING {rows.IS_USED}"
        if query.by in _FEW and query.limit:
            ranked = f"{measure} {_order(query)}, 1"
            shown = self.sums(
                f"{select}, count(*) OVER () AS count, {about}{wanted} {source} {grouping}"
                f" ORDER BY {ranked} LIMIT ? OFFSET ?",
                [*values, query.limit, query.offset],
            )
            if shown or not query.offset:
                return shown[0]["count"] if shown else 0, [_NOTHING | sums for sums in shown]

        # The page is picked by one measure, and only its groups are summed in full.
        key = ", max(key) AS a_key" * _is_by_time(query)
        light = f"{select}, {measure} AS measure{key} {source} {grouping}"
        count, page = self._picked((light, values), query)
        if not page:
            return count, []
        if len(page) < count and len(page) <= _MAX_NAMED:
            source += f" AND {by} IN ({marks(len(page))})"
            values = [*values, *spellings, *(name for name, _ in page)]
        summed = self.sums(f"{select}, {about}{wanted} {source} GROUP BY 1, 2", values)
        groups = {(sums["name"], sums["whose"]): _NOTHING | sums for sums in summed}
        shown = [groups[name, developer] for name, developer in page]
        if query.by == "session":
            self._time(shown)
        return count, shown

    def _picked(self, groups: Clause, query: Query) -> tuple[int, list[list[Any]]]:
        (light, values), order = groups, _order(query)
        if not _is_by_time(query):
            table = f"({light}) AS light", values
            return self._page("name, whose", table, f"measure {order}, name, whose", query)
        # Only the rows can order sessions within a quarter of an hour, so the page's quarters ask.
        quarters = f"SELECT measure FROM light ORDER BY measure {order} LIMIT ? OFFSET ?"
        asked = f"SELECT DISTINCT a_key, measure FROM light WHERE measure IN ({quarters})"
        timed = (
            f"(WITH light AS ({light}), asked AS ({asked}), used AS ({_LAST_USED})"
            " SELECT name, whose, measure, coalesce(at, 0) AS last FROM light LEFT JOIN used"
            " ON key = a_key AND quarter = measure AND session = name) AS t",
            [*values, query.limit, query.offset],
        )
        return self._page(
            "name, whose", timed, f"measure {order}, last {order}, name, whose", query
        )

    def turns(
        self, query: Query, span: Span, lineage: str = "", numbered_only: bool = False
    ) -> tuple[int, list[Turn]]:
        """They are numbered over the whole session, whatever part of it is asked for."""
        owner = {n: v for n, v in query.place.items() if n in ("session", "developer", "key")}
        source, values = self.single_rows(owner)
        if lineage:
            source, values = f"{source} AND lineage = ?", [*values, lineage]
        first = f"min(CASE WHEN cause IN ({marks(len(CONTINUING))}) THEN at END)"
        found = self.db.execute(
            f"SELECT lineage, max({_ASIDE}), count(*), {rows.TOKENS},"
            f" coalesce({first} = min(at), false)"
            f" {source} AND {IS_TURN} GROUP BY lineage ORDER BY min(at), lineage LIMIT ?",
            [*CONTINUING, *values, MAX_BRANCHES],
        )
        branches = [*map(Branch._make, found)]
        names = conversations.names(branches, has_main=bool(owner["session"]))
        main = [lineage for lineage, name in names.items() if name == MAIN]
        chain = f"CASE WHEN lineage IN ({marks(len(main))}) THEN '' ELSE '.' || lineage END"
        number = (
            f"sum(CASE WHEN {IS_TURN} THEN 1 ELSE 0 END)"
            f" OVER (PARTITION BY developer, {chain if main else 'lineage'} ORDER BY at, id)"
        )
        where, place = self.where(span, query.place)
        searched = "replace(cause || ' ' || model || ' ' || id, '_', ' ')"
        containing, wanted = _containing(searched, query.search)
        numbered = (
            f"(SELECT *, {number} AS number {source}) AS turns WHERE at >= ? AND at < ?{where}"
            + containing
            + " AND cause != ''" * query.caused
            + f" AND {IS_TURN}" * numbered_only
        )
        order = _order(query)
        count, page = self._page(
            f"number, {', '.join(Row.__struct_fields__)}",
            (numbered, [*main, *values, *span, *place, *wanted]),
            f"{_OF_A_TURN[query.sorted_by]} {order}, at {order}, id {order}",
            query,
        )
        gone, turns = self._expired_turns(owner, branches) if main else 0, []
        for nth, *fields in page:
            row = Row(*fields)
            name = names.get(row.lineage, conversations.OTHER if row.lineage else "")
            is_turn = row.kind == "request" and row.state != "failed"
            turns.append(Turn(row, name, nth + gone * (name == MAIN) if is_turn else None))
        return count, turns

    def expired_before(self, span: Span, place: Place) -> float | None:
        """Rows expire oldest first, so any total from before the oldest row has lost its own."""
        oldest = "SELECT at FROM ledger WHERE state != 'open' ORDER BY at LIMIT 1"
        (kept_from,) = self.db.execute(oldest).fetchone() or (None,)
        source, values = self.totals(span, place)
        last = int((kept_from or ALL_TIME[1]) // BUCKET_S)
        counted = f"SELECT sum(requests), max(bucket) {source} AND bucket <= ?"
        booked, bucket = self.db.execute(counted, [*values, last]).fetchone()
        if not booked:
            return None
        where, names = self.where(span, place)
        kept = (
            f"SELECT count(*) FROM ledger WHERE at >= ? AND at < ? AND {rows.BILLED}"
            f" AND kind != 'cache'{where}"
        )
        until = min(span[1], (last + 1) * BUCKET_S)
        (left,) = self.db.execute(kept, [span[0], until, *names]).fetchone()
        return (kept_from or (bucket + 1) * BUCKET_S) if left < booked else None

    def _expired_turns(self, owner: Place, branches: list[Branch]) -> int:
        """Those of a session that the totals have and the rows have not, but for any sent aside."""
        source, values = self.totals(ALL_TIME, owner)
        query = f"SELECT sum(requests) {source} AND kind = 'request' AND {_ASIDE} = ''"
        (booked,) = self.db.execute(query, values).fetchone()
        kept = sum(branch.requests for branch in branches if not branch.aside)
        return int(booked or 0) - kept if len(branches) < MAX_BRANCHES else 0

    def single_rows(self, owner: Place, span: Span = ALL_TIME) -> Clause:
        """The ledger has no index of sessions, so the totals say where in it to look."""
        source, values = self.totals(span, owner)
        query = f"SELECT key, min(bucket), max(bucket) {source} GROUP BY key LIMIT 5000"
        keys, firsts, lasts = zip(*[*self.db.execute(query, values)] or [("", 0, 0)], strict=True)
        where, names = self.where(span, owner)
        return (
            f"FROM ledger WHERE key IN ({marks(len(keys))}) AND at >= ? AND at < ?"
            f" AND state != 'open'{where}",
            [*keys, min(firsts) * BUCKET_S, (max(lasts) + 1) * BUCKET_S, *names],
        )

    def _time(self, sessions: list[Sums]) -> None:
        """Puts times in place of their quarters of an hour. They are exact while the rows last."""
        wanted = defaultdict[tuple[str, int], set[str]](set)
        for session, end in product(sessions, _ENDS):
            wanted[session["key"], session[end]].add(session["name"])
        times = {}
        for some in batches(list(wanted), 50):
            parts = [_times_in(n, key, at, wanted[key, at]) for n, (key, at) in enumerate(some)]
            query = " UNION ALL ".join(sql for sql, _ in parts)
            for n, name, *ends in self.db.execute(query, [v for _, its in parts for v in its]):
                if name in wanted[some[n]]:
                    times[*some[n], name] = ends
        for session, (n, end) in product(sessions, enumerate(_ENDS)):
            found = times.get((session["key"], session[end], session["name"]))
            session[end] = found[n] if found else session[end] * BUCKET_S

    def _page(
        self, columns: str, source: Clause, order: str, query: Query
    ) -> tuple[int, list[list[Any]]]:
        table, values = source
        select = f"SELECT count(*) OVER (), {columns} FROM {table} ORDER BY {order}"
        found = [
            *self.db.execute(f"{select} LIMIT ? OFFSET ?", [*values, query.limit, query.offset])
        ]
        if not found and (query.offset or not query.limit):
            return self.db.execute(f"SELECT count(*) FROM {table}", values).fetchone()[0], []
        return found[0][0] if found else 0, [row for _, *row in found]

    def _grouping(self, by: str, span: Span) -> Clause:
        """The config may have changed a name's case, and databases fold only some letters."""
        column, spelt = rows.value_of(by), defaultdict[str, list[str]](list)
        if by in ("team", "developer"):
            for name in rows.spellings_of(self.db, by, span):
                spelt[name.casefold()].append(name)
        pairs = [
            v for all_ in spelt.values() for name in sorted(all_)[1:] for v in (name, min(all_))
        ]
        cases = " WHEN ? THEN ?" * (len(pairs) // 2)
        return f"CASE {column}{cases} ELSE {column} END" if pairs else column, pairs

    def _summed(self, source: str, values: list[Any]) -> Sums:
        (found,) = named(self.db.execute(f"SELECT {rows.sums_of(report.SHOWN)} {source}", values))
        return money.joined({column: amount or 0 for column, amount in found.items()})

    def sums(self, query: str, values: list[Any]) -> list[Sums]:
        return [*map(money.joined, named(self.db.execute(query, values)))]

    def totals(self, span: Span, place: Place) -> Clause:
        where, names = self.where(span, place)
        return f"FROM totals WHERE bucket >= ? AND bucket < ?{where}", [*rows.buckets(span), *names]

    def where(self, span: Span, place: Place) -> Clause:
        if (name := _name(span, place)) not in self._matching:
            self._matching[name] = rows.matching(self.db, span, place)
        return self._matching[name]


def _order(query: Query) -> str:
    return "DESC" if query.descending else "ASC"


def _times_in(number: int, key: str, quarter: int, sessions: set[str]) -> Clause:
    """One pass over a key's quarter of an hour serves all its sessions, however many there are."""
    names = sorted(sessions) if len(sessions) <= _FEW_SESSIONS else []
    only = f" AND session IN ({marks(len(names))})" * bool(names)
    return (
        f"SELECT {number}, session, min(at), max(at) FROM ledger WHERE key = ? AND at >= ?"
        f" AND at < ? AND kind = 'request' AND state != 'open'{only} GROUP BY session",
        [key, quarter * BUCKET_S, (quarter + 1) * BUCKET_S, *names],
    )


def _is_by_time(query: Query) -> bool:
    return (query.by, query.sorted_by) == ("session", "at")


def _name(span: Span, place: Place) -> object:
    return span, frozenset(place.items())


def _containing(text: str, search: str) -> Clause:
    """An underscore and a space are alike, since a cause is shown with spaces."""
    pattern = search.replace("_", " ").replace("!", "!!").replace("%", "!%")
    return (
        (f" AND lower({text}) LIKE lower(?) ESCAPE '!'", [f"%{pattern}%"]) if search else ("", [])
    )
