"""Copies of a SQLite installation: a backup, and a move to PostgreSQL."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from permafrost.store.accounts import DEAD_S
from permafrost.store.cache_file import aside
from permafrost.store.database import Connection, Sqlite, marks
from permafrost.store.interface import StoreError
from permafrost.store.migrations import ACCOUNTS, LINEAGES
from permafrost.store.stores import ACCOUNTS_FILE, LINEAGES_FILE

_AT_ONCE = 2000
_OF_RUNNING_NODES = ("nodes", "feed")
_IN_ORDER = ("keys", "members", "balances", "audit")


def back_up(folder: Path, target: Path) -> None:
    """A consistent copy, made without holding up a service that is writing."""
    source = _accounts_in(folder)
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


def move(folder: Path, url: str, now: float, say: Callable[[str], object]) -> dict[str, int]:
    """Copies every table, wholly or not at all, and returns the counts.

    The accounts are put aside. The lineages are deleted, since nothing would ever expire them.
    """
    from permafrost.store.postgres import Postgres

    files = {_accounts_in(folder): ACCOUNTS, folder / LINEAGES_FILE: LINEAGES}
    counts: dict[str, int] = {}
    with ExitStack() as stack:
        sources = []
        for path, migrations in files.items():
            source = stack.enter_context(
                closing(Sqlite(path, migrations, "locking_mode = EXCLUSIVE"))
            )
            try:
                sources.append(stack.enter_context(source.transaction(exclusive=True)))
            except StoreError as error:
                raise StoreError(
                    f"{path}: {error}. If the service is running, stop it first"
                ) from None
        with closing(Postgres(url)) as postgres, postgres.alone() as target:
            target.execute("SET LOCAL statement_timeout = 0")
            _check_unused(target, now)
            for db in sources:
                for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                    if table not in _OF_RUNNING_NODES and not table.startswith("sqlite_"):
                        say(table)
                        counts[table] = _copy(table, db, target)
            target.execute("SELECT setval('audit_id_seq', max(id)) FROM audit")
    accounts, lineages = files
    accounts.replace(accounts.with_suffix(".moved"))
    lineages.unlink()
    aside(lineages).unlink(missing_ok=True)
    return counts


def _accounts_in(folder: Path) -> Path:
    if not (path := folder / ACCOUNTS_FILE).is_file():
        raise StoreError(f"there is no {path}. For PostgreSQL, use pg_dump")
    return path


def _check_unused(target: Connection, now: float) -> None:
    if target.execute("SELECT 1 FROM nodes WHERE seen_at > ?", (now - DEAD_S,)).fetchall():
        raise StoreError("a node is running on that database. Stop it first")
    for table in ("keys", "members", "totals", "ledger"):
        if target.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall():
            raise StoreError(f"that database has rows in {table} already. Give an empty one")


def _copy(table: str, source: Connection, target: Connection) -> int:
    found = source.execute(f"SELECT * FROM {table}" + " ORDER BY rowid" * (table in _IN_ORDER))
    names = [column[0] for column in found.description]
    insert, count = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({marks(len(names))})", 0
    target.execute(f"DELETE FROM {table}")
    while some := found.fetchmany(_AT_ONCE):
        target.executemany(insert, some)
        count += len(some)
    return count
