"""Reads the ledger and the audit trail, on a connection of its own, so that no request waits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from permafrost.ledger import drift
from permafrost.ledger.reconcile import Reading, adjusted
from permafrost.ledger.rows import BUCKET_S, Row
from permafrost.store import audit, money, rows
from permafrost.store.database import Connection, Database, marks, named, records
from permafrost.store.usage import LedgerReading
from permafrost.tenants.records import Event

Span = tuple[float, float]
Place = tuple[float, str]  # a row's time and id

_AT_ONCE = 500  # rows that one query fetches of a long list
_LISTED = "WHERE at >= ? AND at < ? AND state != 'failed'"


class Reports:
    """Column names must never be a user's text."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reading: LedgerReading | None = None

    @contextmanager
    def reading(self) -> Iterator[LedgerReading]:
        """The ledger as it stands at one moment, so that parts add up. Calls may be nested."""
        if self._reading:
            yield self._reading
            return
        with self._database.snapshot() as db:
            self._reading = LedgerReading(db)
            try:
                yield self._reading
            finally:
                self._reading = None

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self.reading() as reading:
            yield reading.db

    def sums(
        self,
        columns: Sequence[str],
        span: Span,
        filters: Mapping[str, str],
        dearest: int | None = None,
        only: Sequence[str] = (),
    ) -> list[dict[str, Any]]:
        """With `dearest`, only that many groups are given, the dearest first."""
        with self._transaction() as db:
            return rows.sums(db, columns, span, filters, dearest, only)

    def sessions(self, span: Span, dearest: int) -> list[dict[str, Any]]:
        """The cost of each key's sessions. A conversation that names none goes by its lineage."""
        unnamed = (
            f"SELECT key, lineage AS session, {money.summed('cost')} FROM ledger"
            " WHERE key IN (SELECT key FROM totals WHERE session = '' AND bucket >= ?) AND at >= ?"
            f" AND session = '' AND lineage != '' AND {rows.BILLED} GROUP BY key, lineage"
            " ORDER BY sum(cost / 1e6) DESC LIMIT ?"
        )
        with self._transaction() as db:
            found = named(db.execute(unnamed, (rows.buckets(span)[0], span[0], dearest)))
            sums = rows.sums(db, ("key", "session"), span, {}, dearest, ("cost",))
        return [*map(money.joined, found), *(row for row in sums if row["session"])]

    def rows(self, span: Span, filters: Mapping[str, str], limit: int) -> Iterator[Row]:
        """The newest, in order."""
        with self._transaction() as db:
            matches, names = rows.matching(db, span, filters)
            query = f"SELECT at, id FROM ledger {_LISTED}{matches} ORDER BY at DESC, id DESC"
            before = db.execute(f"{query} LIMIT 1 OFFSET ?", (*span, *names, limit)).fetchone()
        yield from self.rows_after(span, filters, (before[0], before[1]) if before else None, limit)

    def rows_after(
        self, span: Span, filters: Mapping[str, str], after: Place | None, limit: int
    ) -> Iterator[Row]:
        """The oldest that come after that place, in order. No transaction stays open meanwhile."""
        at, name = max(after or (0, ""), (span[0], ""))
        with self._transaction() as db:
            matches, names = rows.matching(db, span, filters)
        where = f"{_LISTED} AND (at > ? OR id > ?){matches} ORDER BY at, id LIMIT ?"
        for left in range(limit, 0, -_AT_ONCE):
            with self._transaction() as db:
                found = rows.select(db, where, at, span[1], at, name, *names, min(left, _AT_ONCE))
            yield from found
            if len(found) < _AT_ONCE:
                return
            at, name = found[-1].at, found[-1].id

    def starts(self, now: float, filters: Mapping[str, str] | None = None) -> list[drift.Starts]:
        """The sums of the last weeks' first requests."""
        group = "client, developer, bucket, cause"
        query = (
            f"SELECT {group}, sum(requests), sum(miss + write), sum(avoidable_tokens) FROM totals"
            f" WHERE bucket >= ? AND cause IN ({marks(len(drift.CAUSES))}){{}}"
            f" GROUP BY {group} ORDER BY bucket DESC, {group} LIMIT ?"
        )
        since = int((now - drift.WINDOW_S) // BUCKET_S)
        with self._transaction() as db:
            matches, names = rows.matching(db, (since * BUCKET_S, now + BUCKET_S), filters or {})
            values = since, *drift.CAUSES, *names, drift.MAX_SUMS
            found = db.execute(query.format(matches), values)
            return [drift.Starts._make([*row[:4], *map(int, row[4:])]) for row in found]

    def audit(self, limit: int, team: str = "") -> list[Event]:
        return list(self.each_event(limit, team))

    def each_event(self, limit: int, team: str = "") -> Iterator[Event]:
        """The newest, in order. No transaction stays open meanwhile."""
        with self._transaction() as db:
            after = audit.before_newest(db, limit, team)
        for left in range(limit, 0, -_AT_ONCE):
            with self._transaction() as db:
                found = audit.following(db, after, min(left, _AT_ONCE), team)
            yield from found.values()
            if len(found) < _AT_ONCE:
                return
            after = max(found)

    def readings(self, upstream: str, span: Span) -> list[Reading]:
        """Those in the span, after the last one before it, at the prices that stand now."""
        opening = "SELECT coalesce(max(at), 0) FROM balances WHERE upstream = ? AND at <= ?"
        query = (
            f"SELECT record FROM balances WHERE upstream = ? AND at >= ({opening}) AND at <= ?"
            " ORDER BY at, rowid"
        )
        since = (
            "SELECT at, model, tokens, other FROM adjustments"
            " WHERE upstream = ? AND payer = 'org' AND at >= ? AND at < ? ORDER BY at"
        )
        with self._transaction() as db:
            found = records(db, Reading, query, upstream, upstream, *span)
            return found and adjusted(found, db.execute(since, (upstream, found[0].at, span[1])))

    def close(self) -> None:
        self._database.close()
