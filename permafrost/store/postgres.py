"""The PostgreSQL side of a database. Its schema is the SQLite one, in its own spelling."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import IntLoader

from permafrost.store.database import Connection, retried
from permafrost.store.interface import BadValue, Full, StoreError
from permafrost.store.migrations import ACCOUNTS, LINEAGES, steps_after
from permafrost.store.round_trips import Line
from permafrost.store.transactions import LOCK, Batch, Exclusive

# A peer that has gone silent is given up on, and one that has frozen cannot keep a snapshot.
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
        self._line: Line | None = None

    @contextmanager
    def transaction(self, exclusive: bool = False, synced: bool = True) -> Iterator[Connection]:
        with self._connected() as line:
            batch = Exclusive(line, synced) if exclusive else Batch(line)
            yield batch
            batch.send()

    def snapshot(self) -> AbstractContextManager[Connection]:
        return self._begun("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def alone(self) -> AbstractContextManager[Connection]:
        """A transaction of any length, for a database on which no node runs. It keeps the lock."""
        return self._begun(f"BEGIN; SELECT pg_advisory_xact_lock({LOCK})")

    def scrub(self) -> None:
        """That is left to the server's vacuum."""

    def close(self) -> None:
        if self._line:
            self._line.db.close()
            self._line = None

    @contextmanager
    def _begun(self, begin: str) -> Iterator[Connection]:
        with self._connected() as line:
            line.db.execute(begin)
            yield _Translating(line.db)
            line.db.execute("COMMIT")

    @contextmanager
    def _connected(self) -> Iterator[Line]:
        """A connection that was lost while it was idle is replaced, and nobody is told."""
        try:
            if self._line and self._line.is_lost:
                self.close()
            self._line = self._line or self._open()
            yield self._line
        except (psycopg.DataError, psycopg.IntegrityError, UnicodeError) as error:
            raise BadValue(type(error).__name__) from error
        except psycopg.Error as error:  # the lines after the first may quote a row
            kind = Full if isinstance(error, psycopg.errors.DiskFull) else StoreError
            raise kind(str(error).partition("\n")[0]) from error
        except msgspec.DecodeError as error:
            raise StoreError(str(error)) from error
        finally:
            if self._line and not self._line.is_idle:
                self.close()  # which rolls back, whatever state the connection is in

    def _open(self) -> Line:
        try:
            given: dict[str, Any] = _CONNECTING | conninfo_to_dict(self._url)
        except psycopg.Error:  # its message would quote the password
            raise StoreError("the database's URL is not valid") from None
        db = psycopg.connect(autocommit=True, **given | {"client_encoding": "utf8"})
        try:
            db.adapters.register_loader("numeric", IntLoader)  # every sum is of whole numbers
            if db.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
                raise StoreError("the database's encoding must be UTF8")
            _migrate(line := Line(db), self._allow_new)
            line.script([f"SET {setting}".encode() for setting in self._settings])
        except BaseException:
            db.close()
            raise
        return line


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


@retried
def _migrate(line: Line, allow_new: Callable[[], None]) -> None:
    """Of nodes that start at once, one migrates, and the others then find nothing to do."""
    db, versions = Exclusive(line, synced=True), {}
    tables = (
        "SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
        " WHERE relname = 'versions' AND nspname = ANY (current_schemas(false))"
    )
    if db.execute(tables).fetchall():
        versions = dict(db.execute("SELECT name, version FROM versions").fetchall())
    else:
        db.execute("CREATE TABLE versions (name TEXT PRIMARY KEY, version INTEGER)")
    if not versions:
        allow_new()
    for name, migrations in (("accounts", ACCOUNTS), ("lineages", LINEAGES)):
        version = versions.get(name, 0)
        for statement in steps_after(version, migrations):
            for pattern, spelling in _SPELLINGS:
                statement = re.sub(pattern, spelling, statement, flags=re.DOTALL)
            db.execute(statement)
        if version < max(migrations):
            db.execute("DELETE FROM versions WHERE name = ?", (name,))
            db.execute("INSERT INTO versions VALUES (?, ?)", (name, max(migrations)))
    db.send()
