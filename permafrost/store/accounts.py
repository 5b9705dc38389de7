"""Keys, budgets, the ledger and the audit trail on SQLite. This file holds no prompt text.

A row is added to `totals` in the transaction that closes it, so reports never read the rows, and
old rows can be deleted without changing any total.
"""

import secrets
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from permafrost.ledger.reconcile import Balance, Reading
from permafrost.ledger.rows import BUCKET_S, DIMENSIONS, MEASURES, Row
from permafrost.store.database import Database
from permafrost.store.interface import StoreError
from permafrost.store.migrations import ACCOUNTS
from permafrost.tenants.records import Change, Event, Key, Member, Registry
from permafrost.warmth.cache_objects import CacheObject

FILE_NAME = "accounts.db"

_DELETED_AT_ONCE = 5000
_COUNTED = ("requests", "estimated", *MEASURES)
_ROW_COLUMNS = ", ".join(Row.__struct_fields__)
_GROUP = ", ".join(("bucket", *DIMENSIONS))
_SESSION = "coalesce(nullif(session, ''), lineage)"
_RECENT = (
    "(SELECT * FROM ledger WHERE key = ? AND kind = 'request' AND state != 'open'"
    " ORDER BY at DESC LIMIT 20000) AS recent"
)


def _marks(count: int) -> str:
    return ", ".join("?" * count)


_INSERT_ROW = f"INSERT INTO ledger ({_ROW_COLUMNS}) VALUES ({_marks(len(Row.__struct_fields__))})"
_ADD_TO_TOTALS = (
    f"INSERT INTO totals ({_GROUP}, {', '.join(_COUNTED)})"
    f" VALUES ({_marks(1 + len(DIMENSIONS) + len(_COUNTED))}) ON CONFLICT ({_GROUP}) DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTED)
)
_ADD_TO_BOOKED = (
    "INSERT INTO booked VALUES (?, ?, ?, ?) ON CONFLICT (upstream, model) DO UPDATE"
    " SET tokens = tokens + excluded.tokens, other = other + excluded.other"
)


class SqliteAccounts:
    def __init__(self, folder: Path) -> None:
        self._writer = Database(folder / FILE_NAME, ACCOUNTS, "synchronous = FULL")
        self._reader = Database(folder / FILE_NAME, ACCOUNTS)

    def open(self) -> tuple[bytes, Registry]:
        with self._writer.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO settings VALUES ('salt', ?)", (secrets.token_bytes(32),)
            )
            (salt,) = db.execute("SELECT value FROM settings WHERE name = 'salt'").fetchone()
            for row in _rows(db, "WHERE state = 'open'"):
                _put(db, replace(row, state="estimate"))
            keys = _records(db, Key, "SELECT record FROM keys ORDER BY rowid")
            members = _records(db, Member, "SELECT record FROM members ORDER BY rowid")
        return bytes(salt), Registry().after(Change(keys, members))

    def apply(self, change: Change) -> None:
        encode = msgspec.json.encode
        replacing = "DO UPDATE SET record = excluded.record"
        with self._writer.transaction() as db:
            db.executemany(
                f"INSERT INTO keys VALUES (?, ?) ON CONFLICT (id) {replacing}",
                [(key.id, encode(key)) for key in change.keys],
            )
            db.executemany(
                f"INSERT INTO members VALUES (?, ?, ?) ON CONFLICT (scope, name) {replacing}",
                [(m.scope, m.name.casefold(), encode(m)) for m in change.members],
            )
            db.executemany(
                "INSERT INTO audit (record) VALUES (?)", [(encode(e),) for e in change.events]
            )

    def write(self, rows: Sequence[Row], dropped: Collection[str]) -> int:
        refused = 0
        with self._writer.transaction() as db:
            db.execute("BEGIN IMMEDIATE")
            for row_id in dropped:
                _remove(db, row_id)
            for row in rows:
                db.execute("SAVEPOINT one")
                try:
                    _put(db, row)
                except (OverflowError, UnicodeError, sqlite3.IntegrityError):
                    db.execute("ROLLBACK TO one")
                    refused += 1
                db.execute("RELEASE one")
        return refused

    def roll_up(self, before: float) -> bool:
        old = "SELECT id FROM ledger WHERE at < ? AND state != 'open' LIMIT ?"
        with self._writer.transaction() as db:
            done = db.execute(f"DELETE FROM ledger WHERE id IN ({old})", (before, _DELETED_AT_ONCE))
            return done.rowcount == _DELETED_AT_ONCE

    def note_balance(self, upstream: str, at: float, balances: tuple[Balance, ...]) -> None:
        with self._writer.transaction() as db:
            found = db.execute(
                "SELECT model, tokens, other FROM booked WHERE upstream = ?", (upstream,)
            )
            reading = Reading(
                at, balances, {model: (tokens, other) for model, tokens, other in found}
            )
            record = msgspec.json.encode(reading)
            db.execute("INSERT INTO balances VALUES (?, ?, ?)", (upstream, at, record))

    def claim(self, key: str, ids: Collection[str], served_by: str, at: float) -> None:
        with self._writer.transaction() as db:
            db.executemany(
                "INSERT INTO stored_ids VALUES (?, ?, ?, ?)"
                " ON CONFLICT (key, id) DO UPDATE SET at = excluded.at",
                [(key, name, served_by, at) for name in ids],
            )

    def claimed(self, key: str, ids: Collection[str]) -> dict[str, str]:
        query = "SELECT id, served_by FROM stored_ids WHERE key = ? AND id = ?"
        with self._writer.transaction() as db:
            return dict(row for name in ids for row in db.execute(query, (key, name)))

    def expire_claims(self, before: float) -> None:
        with self._writer.transaction() as db:
            db.execute("DELETE FROM stored_ids WHERE at < ?", (before,))

    def cache_objects(self) -> list[CacheObject]:
        with self._writer.transaction() as db:
            return _records(db, CacheObject, "SELECT record FROM cache_objects")

    def keep_object(self, held: CacheObject) -> None:
        with self._writer.transaction() as db:
            db.execute(
                "INSERT INTO cache_objects VALUES (?, ?)"
                " ON CONFLICT (name) DO UPDATE SET record = excluded.record",
                (held.name, msgspec.json.encode(held)),
            )

    def drop_object(self, name: str) -> None:
        with self._writer.transaction() as db:
            db.execute("DELETE FROM cache_objects WHERE name = ?", (name,))

    def sums(
        self,
        columns: Sequence[str],
        span: tuple[float, float],
        filters: Mapping[str, str],
        dearest: int | None = None,
    ) -> list[dict[str, Any]]:
        group = ", ".join(columns)
        measures = ", ".join(f"sum({name}) AS {name}" for name in _COUNTED)
        query = (
            f"SELECT {group}, {measures}, sum(cost * (payer = 'own')) AS own_cost,"
            " sum(cost * (kind = 'keepalive')) AS keepalive_cost FROM totals"
            f" WHERE bucket >= ? AND bucket < ?{_matching(filters)}"
            f" GROUP BY {group} HAVING sum(requests) > 0 OR sum(cost) > 0"
        )
        query += f" ORDER BY sum(cost) DESC LIMIT {dearest:d}" if dearest else ""
        with self._reader.transaction() as db:
            return _named(db.execute(query, (*(at // BUCKET_S for at in span), *filters.values())))

    def rows(self, span: tuple[float, float], filters: Mapping[str, str], limit: int) -> list[Row]:
        where = f"WHERE at >= ? AND at < ?{_matching(filters)} ORDER BY at DESC LIMIT ?"
        with self._reader.transaction() as db:
            return _rows(db, where, *span, *filters.values(), limit)[::-1]

    def sessions(self, key: str, limit: int) -> list[dict[str, Any]]:
        measures = ", ".join(f"sum({name}) AS {name}" for name in MEASURES)
        query = (
            f"SELECT {_SESSION} AS session, min(at) AS first, max(at) AS last,"
            f" count(*) AS requests, max(client) AS client, {measures} FROM {_RECENT}"
            " GROUP BY 1 ORDER BY last DESC LIMIT ?"
        )
        with self._reader.transaction() as db:
            return _named(db.execute(query, (key, limit)))

    def turns(self, key: str, session: str, limit: int) -> list[Row]:
        where = f"WHERE {_SESSION} = ? ORDER BY at DESC LIMIT ?"
        with self._reader.transaction() as db:
            return _rows(db, where, key, session, limit, table=_RECENT)[::-1]

    def audit(self, limit: int) -> list[Event]:
        with self._reader.transaction() as db:
            return _records(db, Event, "SELECT record FROM audit ORDER BY id DESC LIMIT ?", limit)[
                ::-1
            ]

    def readings(self, upstream: str, span: tuple[float, float]) -> list[Reading]:
        opening = "SELECT coalesce(max(at), 0) FROM balances WHERE upstream = ?1 AND at <= ?2"
        query = (
            f"SELECT record FROM balances WHERE upstream = ?1 AND at >= ({opening}) AND at <= ?3"
        )
        with self._reader.transaction() as db:
            return _records(db, Reading, f"{query} ORDER BY at, rowid", upstream, *span)

    def close_reader(self) -> None:
        self._reader.close()

    def close(self) -> None:
        self._writer.close()


def back_up(folder: Path, target: Path) -> None:
    """A consistent copy, made without holding up a service that is writing."""
    source = folder / FILE_NAME
    if not source.is_file():
        raise StoreError(f"there is no {source}")
    try:
        target.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise StoreError(f"cannot create {target}: {error.strerror}") from None
    try:
        with closing(sqlite3.connect(source)) as db:
            db.execute("VACUUM INTO ?", (str(target),))
    except sqlite3.Error as error:
        target.unlink()
        raise StoreError(str(error)) from None


def _matching(filters: Mapping[str, str]) -> str:
    return "".join(f" AND casefold({name}) = casefold(?)" for name in filters)


def _named(found: sqlite3.Cursor) -> list[dict[str, Any]]:
    names = [column[0] for column in found.description]
    return [dict(zip(names, values, strict=True)) for values in found]


def _records(db: sqlite3.Connection, kind: Any, query: str, *values: object) -> list[Any]:
    return [msgspec.json.decode(record, type=kind) for (record,) in db.execute(query, values)]


def _rows(db: sqlite3.Connection, where: str, *values: object, table: str = "ledger") -> list[Row]:
    found = db.execute(f"SELECT {_ROW_COLUMNS} FROM {table} {where}", values)
    return [Row(**dict(zip(Row.__struct_fields__, row, strict=True))) for row in found]


def _put(db: sqlite3.Connection, row: Row) -> None:
    """Replaces any earlier form of the row, so writing it twice books it once."""
    _remove(db, row.id)
    db.execute(_INSERT_ROW, astuple(row))
    _count(db, row, 1)


def _remove(db: sqlite3.Connection, row_id: str) -> None:
    for row in _rows(db, "WHERE id = ?", row_id):
        _count(db, row, -1)
        db.execute("DELETE FROM ledger WHERE id = ?", (row_id,))


def _count(db: sqlite3.Connection, row: Row, sign: int) -> None:
    if row.state != "open":
        amounts = (
            row.kind != "cache",
            row.state == "estimate",
            *(getattr(row, name) for name in MEASURES),
        )
        group = int(row.at // BUCKET_S), *(getattr(row, name) for name in DIMENSIONS)
        db.execute(_ADD_TO_TOTALS, (*group, *(sign * amount for amount in amounts)))
        if row.payer == "org":
            parts = sign * (row.cost - row.other_cost), sign * row.other_cost
            db.execute(_ADD_TO_BOOKED, (row.upstream, row.model, *parts))
