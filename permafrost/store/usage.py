"""The queries behind `ledger/usage.py`. Column names never come from a user's text."""

from collections import Counter, defaultdict
from typing import Any

from permafrost.ledger import conversations, report
from permafrost.ledger.conversations import CONTINUING, MAIN, Branch
from permafrost.ledger.report import Span, Sums
from permafrost.ledger.rows import BUCKET_S, Row
from permafrost.ledger.usage import ALL_TIME, Place, Query, Sort, Turn
from permafrost.store import money, rows
from permafrost.store.database import Connection, batches, marks, named

Clause = tuple[str, list[Any]]  # SQL, and its values

MAX_BRANCHES = 5000  # of one session. Later ones are numbered by themselves.

_ASIDE = rows.value_of("conversation")
IS_TURN = "kind = 'request' AND state != 'failed'"
_LAST = "coalesce(max(CASE kind WHEN 'request' THEN bucket END), min(bucket))"
# Only the rows can order sessions within a quarter of an hour, so only a page's quarters ask them.
_LAST_USED = (
    "CASE WHEN measure BETWEEN {:d} AND {:d} THEN (SELECT coalesce(max(at), 0) FROM ledger"
    f" WHERE key = a_key AND at >= measure * {BUCKET_S} AND at < (measure + 1) * {BUCKET_S}"
    " AND session = name AND kind = 'request' AND state != 'open') END"
)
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
    "cost_usd": rows.near("cost"),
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

    def whole(self, span: Span, place: Place) -> Sums:
        if (name := _name(span, place)) not in self._wholes:
            source, values = self.totals(span, place)
            (found,) = named(self.db.execute(f"SELECT {rows.SUMS} {source}", values))
            self._wholes[name] = money.joined({column: n or 0 for column, n in found.items()})
        return self._wholes[name]

    def quarters(self, span: Span, place: Place) -> list[Sums]:
        source, values = self.totals(span, place)
        query = f"SELECT bucket, {rows.SUMS} {source} GROUP BY bucket HAVING {rows.IS_USED}"
        return self._complete(span, place, self.sums(query, values))

    def groups(self, query: Query, span: Span) -> tuple[int, list[Sums]]:
        """The page is picked by one measure, and only its groups are summed in full."""
        source, values = self.totals(span, query.place)
        by, spellings = self._grouping(query.by, source, values)
        whose, more = (
            self._grouping("developer", source, values) if query.by == "session" else _NONE
        )
        searched = f"replace({by} || '\n' || {whose}, '_', ' ')"
        found, wanted = _containing(searched, query.search)
        wanted = [*spellings, *more, *wanted] if wanted else []
        measure = _OF_A_GROUP[query.sorted_by].format(name=rows.value_of(query.by))
        order = "DESC" if query.descending else "ASC"
        grouped = (
            f"SELECT {by} AS name, {whose} AS whose, {measure} AS measure, {rows.TOKENS} AS tokens,"
            f" max(key) AS a_key {source}{found} GROUP BY 1, 2 HAVING {rows.IS_USED}"
        )

        by_time = (query.by, query.sorted_by) == ("session", "at")

        def pick(tie: str) -> tuple[int, list[list[Any]]]:
            table = f"({grouped}) AS groups", [*spellings, *more, *values, *wanted]
            ordered = f"measure {order}, {tie} {order}, name, whose"
            return self._page(f"name, whose, {'measure' if by_time else 0}", table, ordered, query)

        count, page = pick("tokens")
        if page and by_time:
            quarters = [quarter for *_, quarter in page]
            count, page = pick(_LAST_USED.format(min(quarters), max(quarters)))
        if not page:
            return count, []
        names = [*{name for name, *_ in page}] if len(page) <= 1000 else []
        among = f" AND {by} IN ({marks(len(names))})" if names and len(page) < count else ""
        summed = (
            f"SELECT {by} AS name, {whose} AS developer, max(key) AS key, min(bucket) AS first,"
            f" {_LAST} AS last, min(client) AS a_client, max(client) AS client,"
            f" {rows.SUMS} {source}{among} GROUP BY 1, 2"
        )
        given = [*spellings, *more, *values, *([*spellings, *names] if among else [])]
        groups = {(sums["name"], sums["developer"]): sums for sums in self.sums(summed, given)}
        if not among:
            self._complete(span, query.place, [*groups.values()])
        shown = [groups[name, developer] for name, developer, _ in page]
        if query.by == "session":
            self._time(shown)
        for sums in shown if query.by == "cause" else ():
            if sums["a_client"].partition("/")[0] != sums["client"].partition("/")[0]:
                sums["client"] = ""  # advice for one client would mislead the others
        return count, shown

    def turns(
        self, query: Query, span: Span, lineage: str = "", numbered_only: bool = False
    ) -> tuple[int, list[Turn]]:
        """They are numbered over the whole session, whatever part of it is asked for."""
        owner = {n: v for n, v in query.place.items() if n in ("session", "developer", "key")}
        source, values = self.single_rows(owner)
        if lineage:
            source, values = f"{source} AND lineage = ?", [*values, lineage]
        continues = f"max(CASE WHEN cause IN ({marks(len(CONTINUING))}) THEN 1 ELSE 0 END)"
        first = f"min(CASE WHEN cause IN ({marks(len(CONTINUING))}) THEN at END)"
        found = self.db.execute(
            f"SELECT lineage, max({_ASIDE}), count(*), {continues} = 1 AND {first} = min(at)"
            f" {source} AND {IS_TURN} GROUP BY lineage ORDER BY min(at), lineage LIMIT ?",
            [*CONTINUING, *CONTINUING, *values, MAX_BRANCHES],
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
        order = "DESC" if query.descending else "ASC"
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
        one = (
            "(SELECT {}(at) FROM ledger WHERE key = ? AND at >= ? AND at < ? AND session = ?"
            " AND kind = 'request' AND state != 'open')"
        )
        for some in batches(sessions, 50):
            ends = [(s, end, s[end] * BUCKET_S) for s in some for end in ("first", "last")]
            values = [v for s, _, at in ends for v in (s["key"], at, at + BUCKET_S, s["name"])]
            query = "SELECT " + ", ".join([one.format("min"), one.format("max")] * len(some))
            found = self.db.execute(query, values).fetchone()
            for (session, end, quarter), at in zip(ends, found, strict=True):
                session[end] = at or quarter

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

    def _grouping(self, by: str, source: str, values: list[Any]) -> Clause:
        """The config may have changed a name's case, and databases fold only some letters."""
        column, spelt = rows.value_of(by), defaultdict[str, list[str]](list)
        if by in ("team", "developer"):
            for (name,) in self.db.execute(f"SELECT DISTINCT {column} {source}", values):
                spelt[name.casefold()].append(name)
        pairs = [
            v for all_ in spelt.values() for name in sorted(all_)[1:] for v in (name, min(all_))
        ]
        cases = " WHEN ? THEN ?" * (len(pairs) // 2)
        return f"CASE {column}{cases} ELSE {column} END" if pairs else column, pairs

    def _complete(self, span: Span, place: Place, parts: list[Sums]) -> list[Sums]:
        """These are all the parts of the place, so their total need not be read again."""
        self._wholes[_name(span, place)] = report.added(parts) if parts else Counter()
        return parts

    def sums(self, query: str, values: list[Any]) -> list[Sums]:
        return [*map(money.joined, named(self.db.execute(query, values)))]

    def totals(self, span: Span, place: Place) -> Clause:
        where, names = self.where(span, place)
        return f"FROM totals WHERE bucket >= ? AND bucket < ?{where}", [*rows.buckets(span), *names]

    def where(self, span: Span, place: Place) -> Clause:
        if (name := _name(span, place)) not in self._matching:
            self._matching[name] = rows.matching(self.db, span, place)
        return self._matching[name]


_NONE: Clause = "''", []


def _name(span: Span, place: Place) -> object:
    return span, frozenset(place.items())


def _containing(text: str, search: str) -> Clause:
    """An underscore and a space are alike, since a cause is shown with spaces."""
    pattern = search.replace("_", " ").replace("!", "!!").replace("%", "!%")
    return (
        (f" AND lower({text}) LIKE lower(?) ESCAPE '!'", [f"%{pattern}%"]) if search else ("", [])
    )
