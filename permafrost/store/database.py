"""What the stores ask of a database, and the SQLite side of it.

The stores write SQL that both databases read, with `?` for each value.
"""

import random
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

import msgspec

from permafrost.store.interface import (
    BadValue,
    Conflict,
    Damaged,
    Full,
    Locked,
    Replaced,
    StoreError,
)
from permafrost.store.migrations import Migrations, migrate

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_S = 2
_FAULTS = {sqlite3.SQLITE_BUSY: Locked, sqlite3.SQLITE_FULL: Full}
_ATTEMPTS, _BACK_OFF_S = 20, 0.005


class Connection(Protocol):
    def execute(self, query: str, values: Sequence[Any] = (), /) -> Any: ...

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


class Optimistic(Connection, Protocol):
    """An exclusive transaction of a shared database."""

    def expect_none(self, query: str, values: Sequence[Any] = (), /) -> None:
        """Saves the round trip of a read: if the query finds a row, that is a Conflict."""


class Database(Protocol):
    """For one thread at a time. It opens when it is first needed, and again after a failure."""

    shared: bool  # other processes write to it too

    def transaction(
        self, exclusive: bool = False, synced: bool = True
    ) -> AbstractContextManager[Connection]:
        """Raises StoreError. One that is not `synced` may be lost to a power cut.

        Exclusive transactions come out as if they took turns, across all processes. One has to read
        before it writes, and is then `retried`. What it asks after a write is answered at its end.

        On a shared database, any other is only a batch, whose statements commit one by one. Those
        that are made before any of their answers is looked at share a round trip.
        """

    def snapshot(self) -> AbstractContextManager[Connection]:
        """For reads that must all see the same moment."""

    def scrub(self) -> None:
        """Erase what is left on disk of deleted rows, where that can be done."""

    def close(self) -> None: ...


class Sqlite:
    """`allow_new` is called before a schema is made in an empty database, and may raise."""

    shared = False

    def __init__(
        self,
        path: Path,
        migrations: Migrations,
        *pragmas: str,
        durable: bool = True,
        allow_new: Callable[[], None] = lambda: None,
    ) -> None:
        self._allow_new, self._inode, self._is_rescued = allow_new, 0, False
        self._durable, self._level = durable, ""
        self.path = path
        self._migrations = migrations
        self._pragmas = ("journal_mode = WAL", *pragmas)
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, exclusive: bool = False, synced: bool = True) -> Iterator[Connection]:
        try:
            self._db = self._db or self._open()
            if self._is_gone():  # SQLite would go on writing to a file that nobody can reach
                raise Replaced(f"{self.path} was deleted, emptied or replaced while it was open")
            if (level := "FULL" if synced and self._durable else "NORMAL") != self._level:
                self._db.execute(f"PRAGMA synchronous = {level}")
                self._level = level
            with self._db:
                if exclusive:
                    self._db.execute("BEGIN IMMEDIATE")
                yield self._db
        except (OverflowError, UnicodeError, sqlite3.IntegrityError) as error:
            raise BadValue(type(error).__name__) from error
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            damaged = type(error) is sqlite3.DatabaseError or isinstance(error, msgspec.DecodeError)
            if damaged:  # or it would go on failing after the file was mended
                self.drop_cache()
            kind = _FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, StoreError)
            raise (Damaged if damaged else kind)(str(error)) from error

    def drop_cache(self) -> None:
        """So that the next reads come from the disk."""
        if self._db:
            with suppress(sqlite3.Error):
                self._db.execute("PRAGMA shrink_memory")

    def rescue(self, target: Path) -> bool:
        """Copies a file that was deleted or replaced while it was open. Whether there is a copy."""
        if self._db and not self._is_rescued and not target.exists():
            with suppress(sqlite3.Error, OSError):
                if self.path.exists() and self.path.stat().st_ino == self._inode:
                    return False
                # Or the log would be played into whichever file has the name next.
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                try:
                    target.touch(mode=0o600)
                    self._db.execute("VACUUM INTO ?", (str(target),))
                    self._is_rescued = True
                except sqlite3.Error:
                    target.unlink()
        return self._is_rescued

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.transaction() as db:
            db.execute("BEGIN")
            yield db

    def scrub(self) -> None:
        with self.transaction() as db:  # the log still holds the pages as they were
            (busy, *_) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if busy:
            raise StoreError("another program has the database open, so its log was not erased")

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db, self._level = None, ""

    def _is_gone(self) -> bool:
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return True
        return found.st_ino != self._inode or not found.st_size

    def _open(self) -> sqlite3.Connection:
        if not (self.path.exists() and self.path.stat().st_size):
            self._allow_new()
        if not self.path.exists():  # closing any descriptor of it would drop this process's locks
            self.path.touch(mode=0o600)
        self._inode = self.path.stat().st_ino
        db = sqlite3.connect(self.path, timeout=_BUSY_S, check_same_thread=False)
        try:
            for pragma in self._pragmas:
                db.execute(f"PRAGMA {pragma}")
            migrate(db, self._migrations)
        except BaseException:
            db.close()
            raise
        return db


def retried(change: Callable[P, T]) -> Callable[P, T]:
    """After a Conflict it starts again, so it must do nothing else until it has committed."""

    @wraps(change)
    def attempts(*values: P.args, **names: P.kwargs) -> T:
        for attempt in range(_ATTEMPTS - 1):
            with suppress(Conflict):
                return change(*values, **names)
            time.sleep(random.uniform(0, attempt * _BACK_OFF_S))
        return change(*values, **names)

    return attempts


def expiry(database: Database, table: str, condition: str) -> str:
    """A delete that leaves the rows which another node is writing, and so cannot deadlock."""
    if database.shared:
        free = f"SELECT ctid FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED"
        condition = f"ctid = ANY (ARRAY({free}))"
    return f"DELETE FROM {table} WHERE {condition}"


def marks(count: int) -> str:
    return ", ".join("?" * count)


def upsert(table: str, key: Sequence[str], rest: Sequence[str], adding: bool = False) -> str:
    """An insert. In a row that has the key already, it replaces the rest, or adds to them."""
    update = "{0} = {1}.{0} + excluded.{0}" if adding else "{0} = excluded.{0}"
    updates = (update.format(name, table) for name in rest)
    return (
        f"INSERT INTO {table} ({', '.join([*key, *rest])}) VALUES ({marks(len(key) + len(rest))})"
        f" ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(updates)}"
    )


def batches(values: Sequence[Any], size: int = 400) -> Iterator[Sequence[Any]]:
    return (values[at : at + size] for at in range(0, len(values), size))


def named(cursor: Any) -> list[dict[str, Any]]:
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, values, strict=True)) for values in cursor]


def records(db: Connection, kind: Any, query: str, *values: object) -> list[Any]:
    return [msgspec.json.decode(record, type=kind) for (record,) in db.execute(query, values)]
