"""A SQLite file that opens when it is first needed, and again after a failure to open."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from permafrost.store.interface import StoreError
from permafrost.store.migrations import migrate

_BUSY_S = 2


class Database:
    """For one thread at a time."""

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]], *pragmas: str) -> None:
        self.path = path
        self._migrations = migrations
        self._pragmas = ("journal_mode = WAL", *pragmas)
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._db = self._db or self._open()
            with self._db:
                yield self._db
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StoreError(str(error)) from error

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _open(self) -> sqlite3.Connection:
        self.path.touch(mode=0o600)
        db = sqlite3.connect(self.path, timeout=_BUSY_S, check_same_thread=False)
        try:
            db.create_function("casefold", 1, str.casefold, deterministic=True)
            for pragma in self._pragmas:
                db.execute(f"PRAGMA {pragma}")
            migrate(db, self._migrations)
        except BaseException:
            db.close()
            raise
        return db
