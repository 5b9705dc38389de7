"""The PostgreSQL side of a database. Its schema is the SQLite one, in its own spelling."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import IntLoader

from permafrost.store.database import Connection
from permafrost.store.interface import BadValue, Full, StoreError
from permafrost.store.migrations import ACCOUNTS, LINEAGES, steps_after

_LOCK = 0x7065726D61  # an advisory lock's number, which only has to differ from other programs'
# A peer that has gone silent is given up on, and one that has frozen cannot keep the lock.
_CONNECTING = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "application_name": "permafrost",
}
_SESSION = ("idle_in_transaction_session_timeout = '10s'", "statement_timeout = '60s'", "jit = off")
_SPELLINGS = (
    (r"\bid INTEGER PRIMARY KEY", "id BIGSERIAL PRIMARY KEY"),
    (r"(CREATE TABLE (?:keys|members|balances) \(.*)\)", r"\1, rowid BIGSERIAL)"),
    (r"\bINTEGER\b", "BIGINT"),
    (r"\bREAL\b", "DOUBLE PRECISION"),
    (r"\bBLOB\b", "BYTEA"),
    (r" WITHOUT ROWID", ""),
)
_JSON_FIELD = re.compile(r"json_extract\((\w+), '\$\.(\w+)'\)")


class Postgres:
    shared = True

    def __init__(
        self, url: str, durable: bool = True, allow_new: Callable[[], None] = lambda: None
    ) -> None:
        self._allow_new = allow_new
        self._url = url
        self._settings = _SESSION if durable else (*_SESSION, "synchronous_commit = off")
        self._db: psycopg.Connection[Any] | None = None

    @contextmanager
    def transaction(self, exclusive: bool = False, synced: bool = True) -> Iterator[Connection]:
        try:
            with self._begun() as db:
                if exclusive:
                    db.execute("SELECT pg_advisory_xact_lock(%s)", (_LOCK,))
                yield _Translating(db)
        except (psycopg.DataError, psycopg.IntegrityError, UnicodeError) as error:
            raise BadValue(type(error).__name__) from error
        except psycopg.Error as error:  # the lines after the first may quote a row
            kind = Full if isinstance(error, psycopg.errors.DiskFull) else StoreError
            raise kind(str(error).partition("\n")[0]) from error
        except msgspec.DecodeError as error:
            raise StoreError(str(error)) from error

    def scrub(self) -> None:
        """That is left to the server's vacuum."""

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    @contextmanager
    def _begun(self) -> Iterator[psycopg.Connection[Any]]:
        """A connection that was lost while it was idle is replaced, and nobody is told."""
        if self._db:
            try:
                self._db.execute("BEGIN")
            except psycopg.Error:
                self.close()
        if self._db is None:
            self._db = self._open()
            self._db.execute("BEGIN")
        db = self._db
        try:
            yield db
            db.execute("COMMIT")
        except BaseException:
            self.close()  # which rolls back, whatever state the connection is in
            raise

    def _open(self) -> psycopg.Connection[Any]:
        try:
            given: dict[str, Any] = _CONNECTING | conninfo_to_dict(self._url)
        except psycopg.Error:  # its message would quote the password
            raise StoreError("the database's URL is not valid") from None
        db = psycopg.connect(autocommit=True, **given | {"client_encoding": "utf8"})
        try:
            db.adapters.register_loader("numeric", IntLoader)  # every sum is of whole numbers
            if db.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
                raise StoreError("the database's encoding must be UTF8")
            _migrate(db, self._allow_new)
            for setting in self._settings:
                db.execute(f"SET {setting}")
        except BaseException:
            db.close()
            raise
        return db


class _Translating:
    def __init__(self, db: psycopg.Connection[Any]) -> None:
        self._db = db

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Any:
        if "json_extract" in query:
            query = _JSON_FIELD.sub(r"(\1::json ->> '\2')", query)
        return self._db.execute(query.replace("?", "%s"), values)

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        if rows := list(rows):
            self._db.cursor().executemany(query.replace("?", "%s"), rows)


def _migrate(db: psycopg.Connection[Any], allow_new: Callable[[], None]) -> None:
    """Nodes that start at once take turns, and all but the first find nothing to do."""
    with db.transaction():
        db.execute("SELECT pg_advisory_xact_lock(%s)", (_LOCK + 1,))
        db.execute("CREATE TABLE IF NOT EXISTS versions (name TEXT PRIMARY KEY, version INTEGER)")
        versions = dict(db.execute("SELECT name, version FROM versions").fetchall())
        if not versions:
            allow_new()
        for name, migrations in (("accounts", ACCOUNTS), ("lineages", LINEAGES)):
            version = versions.get(name, 0)
            for statement in steps_after(version, migrations):
                for pattern, spelling in _SPELLINGS:
                    statement = re.sub(pattern, spelling, statement, flags=re.DOTALL)
                db.execute(statement)
            if version < max(migrations):
                db.execute("DELETE FROM versions WHERE name = %s", (name,))
                db.execute("INSERT INTO versions VALUES (%s, %s)", (name, max(migrations)))
