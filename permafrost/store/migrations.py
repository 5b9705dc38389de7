"""The schema, as the steps that build it. A released step is never edited: add another."""

import sqlite3
from collections.abc import Sequence

from permafrost.store.interface import NewerSchema

MIGRATIONS: tuple[Sequence[str], ...] = (
    (
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
        """CREATE TABLE visits (
            key TEXT NOT NULL,
            id BLOB NOT NULL,
            lineage TEXT NOT NULL,
            root BLOB NOT NULL,
            handle BLOB NOT NULL,
            session_handle BLOB,
            used_at REAL NOT NULL,
            size INTEGER NOT NULL,
            record BLOB NOT NULL,
            PRIMARY KEY (key, id)
        )""",
        "CREATE INDEX visits_by_handle ON visits (key, handle, used_at)",
        "CREATE INDEX visits_by_session_handle ON visits (key, session_handle, used_at)",
        "CREATE INDEX visits_by_root ON visits (key, root, used_at)",
        "CREATE INDEX visits_by_age ON visits (used_at, size)",
        """CREATE TABLE texts (
            key TEXT NOT NULL,
            digest BLOB NOT NULL,
            used_at REAL NOT NULL,
            size INTEGER NOT NULL,
            body BLOB NOT NULL,
            PRIMARY KEY (key, digest)
        )""",
        "CREATE INDEX texts_by_age ON texts (used_at, size)",
    ),
)


def migrate(db: sqlite3.Connection, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    """Bring the schema up to date, wholly or not at all."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise NewerSchema(
                f"its schema is version {version}, and this release knows only {len(migrations)}"
            )
        for number, statements in enumerate(migrations[version:], version + 1):
            for statement in statements:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {number}")
