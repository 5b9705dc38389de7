"""Lineages on SQLite.

A visit's row holds digests in place of its texts, and each distinct text is one row per key. Saving
a visit renews its texts, so no text is older than a visit that needs it, and both expire by age.
"""

import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from permafrost.lineage.ancestry import digest
from permafrost.lineage.table import PER_HANDLE
from permafrost.lineage.visit import Visit
from permafrost.store.database import Database
from permafrost.store.interface import StoreError
from permafrost.store.migrations import LINEAGES

_ROW_BYTES = 512  # a row's other columns, and its entries in the indexes
_HANDLES_LOADED = 6


class SqliteLineages:
    def __init__(self, path: Path, max_bytes: int, retention_s: float) -> None:
        self._database = Database(path, LINEAGES, "synchronous = NORMAL", "secure_delete = ON")
        self._max_bytes = max_bytes
        self._retention_s = retention_s
        self._size = 0  # never less than the truth; counted afresh by each sweep

    def open(self) -> None:
        with self._database.transaction():
            pass

    def save(self, visit: Visit) -> None:
        record = msgspec.msgpack.encode(replace(visit, pins=visit.pins.map_texts(digest)))
        handle, session_handle, *_ = (*visit.handles, None)
        with self._database.transaction() as db:
            for text in set(visit.pins.texts()):
                self._keep(db, visit, text)
            size = len(record) + _ROW_BYTES
            names = visit.key, visit.id, visit.lineage, visit.root, handle, session_handle
            db.execute(
                "INSERT OR REPLACE INTO visits VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*names, visit.at, size, record),
            )
            self._size += size
        if self._size > self._max_bytes:
            self.sweep(visit.at)

    def find(self, key: str, handles: Sequence[bytes], root: bytes) -> list[Visit]:
        with self._database.transaction() as db:

            def newest(column: str, value: bytes) -> list[tuple[float, bytes]]:
                query = f"SELECT used_at, record FROM visits WHERE key = ? AND {column} = ?"
                order = " ORDER BY used_at DESC LIMIT ?"
                return db.execute(query + order, (key, value, PER_HANDLE)).fetchall()

            def under(handle: bytes) -> list[tuple[float, bytes]]:
                return newest("handle", handle) + newest("session_handle", handle)

            rows = newest("root", root)
            if rows:  # every ancestor has the same root
                hits = islice(filter(None, map(under, handles)), _HANDLES_LOADED)
                rows += [row for found in hits for row in found]
            return self._load(db, key, [record for _, record in sorted(set(rows))])

    def latest(self, key: str, limit: int) -> list[Visit]:
        with self._database.transaction() as db:
            rows = db.execute(
                "SELECT record, max(used_at) AS at FROM visits WHERE key = ?"
                " GROUP BY lineage ORDER BY at DESC LIMIT ?",
                (key, limit),
            )
            return self._load(db, key, [record for record, _ in rows])

    def forget(self, key: str) -> int:
        with self._database.transaction() as db:
            count = db.execute("DELETE FROM visits WHERE key = ?", (key,)).rowcount
            db.execute("DELETE FROM texts WHERE key = ?", (key,))
        with self._database.transaction() as db:  # the log still holds the pages as they were
            (busy, *_) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if busy:
            raise StoreError("another program has the database open, so its log was not erased")
        return count

    def sweep(self, now: float) -> int:
        sizes = "SELECT used_at, size FROM visits UNION ALL SELECT used_at, size FROM texts"
        total = f"SELECT coalesce(sum(size), 0) FROM ({sizes})"
        with self._database.transaction() as db:
            cutoff = now - self._retention_s
            (size,) = db.execute(total).fetchone()
            if size > self._max_bytes:  # go well under, or the next save would sweep again
                for used_at, freed in db.execute(f"{sizes} ORDER BY used_at"):
                    cutoff, size = max(cutoff, used_at), size - freed
                    if size <= 0.9 * self._max_bytes:
                        break
            db.execute("DELETE FROM visits WHERE used_at <= ?", (cutoff,))
            db.execute("DELETE FROM texts WHERE used_at <= ?", (cutoff,))
            (self._size,) = db.execute(total).fetchone()
        return self._size

    def close(self) -> None:
        self._database.close()

    def _keep(self, db: sqlite3.Connection, visit: Visit, text: bytes) -> None:
        names = visit.key, digest(text)
        renew = "UPDATE texts SET used_at = max(used_at, ?) WHERE key = ? AND digest = ?"
        if not db.execute(renew, (visit.at, *names)).rowcount:
            size = len(text) + _ROW_BYTES
            db.execute("INSERT INTO texts VALUES (?, ?, ?, ?, ?)", (*names, visit.at, size, text))
            self._size += size

    def _load(self, db: sqlite3.Connection, key: str, records: list[bytes]) -> list[Visit]:
        @cache
        def text(name: bytes) -> bytes:
            query = "SELECT body FROM texts WHERE key = ? AND digest = ?"
            row = db.execute(query, (key, name)).fetchone()
            if row is None:
                raise StoreError("a stored head is missing")
            return bytes(row[0])

        visits = (msgspec.msgpack.decode(record, type=Visit) for record in records)
        return [replace(visit, pins=visit.pins.map_texts(text)) for visit in visits]
