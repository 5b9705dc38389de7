"""The schemas, as the steps that build them. A released step is never edited: add another.

They are written for SQLite, and `postgres.py` respells them.
"""

import sqlite3
from collections.abc import Mapping, Sequence

from permafrost.store.interface import UnknownSchema

Migrations = Mapping[int, Sequence[str]]  # each version, and the statements that lead to it

LINEAGES: Migrations = {
    1: (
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
    2: (
        """CREATE TABLE unredacted (
            key TEXT NOT NULL, digest BLOB NOT NULL, PRIMARY KEY (key, digest)
        )""",
        "INSERT INTO unredacted SELECT key, digest FROM texts",
    ),
    3: (
        """CREATE TABLE lessons (
            name BLOB NOT NULL,
            key TEXT NOT NULL,
            shared_by TEXT NOT NULL,
            used_at REAL NOT NULL,
            size INTEGER NOT NULL,
            record BLOB NOT NULL,
            PRIMARY KEY (name, key)
        )""",
        "CREATE INDEX lessons_by_key ON lessons (key, size)",
        "CREATE INDEX lessons_by_group ON lessons (shared_by, size)",
    ),
}

_DIMENSIONS_4 = """
    key TEXT NOT NULL, developer TEXT NOT NULL, team TEXT NOT NULL, payer TEXT NOT NULL,
    upstream TEXT NOT NULL, model TEXT NOT NULL, kind TEXT NOT NULL, cause TEXT NOT NULL,
    client TEXT NOT NULL, session TEXT NOT NULL"""
_MEASURES_4 = """
    hit INTEGER NOT NULL, miss INTEGER NOT NULL, write INTEGER NOT NULL, output INTEGER NOT NULL,
    searches INTEGER NOT NULL, cost INTEGER NOT NULL, other_cost INTEGER NOT NULL,
    peak_cost INTEGER NOT NULL, avoidable_tokens INTEGER NOT NULL, avoidable_cost INTEGER NOT NULL,
    proxy_saved INTEGER NOT NULL, keepalive_saved INTEGER NOT NULL, unpriced INTEGER NOT NULL"""

_GROUPS_4 = "bucket, key, developer, team, payer, upstream, model, kind, cause, client, session"
_COUNTS_4 = "requests, estimated, hit, miss, write, output, searches, avoidable_tokens, unpriced"
_MONEY_4 = ("cost", "other_cost", "peak_cost", "avoidable_cost", "proxy_saved", "keepalive_saved")
_COUNTS_7 = ("conversations", "tool_calls", "tool_errors", "refused")
_MONEY_7 = ("forecast_cost", "forecast_saved", "likely_cost", "brief_cost", "unshared_cost")


def _added(table: str, *names: str) -> list[str]:
    return [f"ALTER TABLE {table} ADD COLUMN {name} INTEGER NOT NULL DEFAULT 0" for name in names]


def _in_two_parts(*names: str) -> str:
    parts = (f"{name}_{unit}" for name in names for unit in ("micro", "pico"))
    return ", ".join(f"{part} INTEGER NOT NULL DEFAULT 0" for part in parts)


ACCOUNTS: Migrations = {
    4: (
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
        "CREATE TABLE keys (id TEXT PRIMARY KEY, record BLOB NOT NULL)",
        """CREATE TABLE members (
            scope TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (scope, name)
        )""",
        "CREATE TABLE audit (id INTEGER PRIMARY KEY, record BLOB NOT NULL)",
        f"""CREATE TABLE ledger (
            id TEXT PRIMARY KEY, at REAL NOT NULL, state TEXT NOT NULL, lineage TEXT NOT NULL,
            {_DIMENSIONS_4}, {_MEASURES_4},
            node TEXT NOT NULL DEFAULT '', reserved INTEGER NOT NULL DEFAULT 0
        ) WITHOUT ROWID""",
        "CREATE INDEX ledger_by_time ON ledger (at)",
        "CREATE INDEX ledger_by_key ON ledger (key, at)",
        "CREATE INDEX ledger_open ON ledger (id) WHERE state = 'open'",
        f"""CREATE TABLE totals (
            bucket INTEGER NOT NULL, {_DIMENSIONS_4},
            requests INTEGER NOT NULL, estimated INTEGER NOT NULL, {_MEASURES_4},
            PRIMARY KEY (
                bucket, key, developer, team, payer, upstream, model, kind, cause, client, session
            )
        ) WITHOUT ROWID""",
        """CREATE TABLE booked (
            upstream TEXT NOT NULL, model TEXT NOT NULL,
            tokens INTEGER NOT NULL, other INTEGER NOT NULL, PRIMARY KEY (upstream, model)
        )""",
        "CREATE TABLE balances (upstream TEXT NOT NULL, at REAL NOT NULL, record BLOB NOT NULL)",
        "CREATE INDEX balances_by_time ON balances (upstream, at)",
        """CREATE TABLE stored_ids (
            key TEXT NOT NULL, id TEXT NOT NULL, served_by TEXT NOT NULL, at REAL NOT NULL,
            PRIMARY KEY (key, id)
        ) WITHOUT ROWID""",
        "CREATE INDEX stored_ids_by_age ON stored_ids (at)",
        """CREATE TABLE cache_objects (
            name TEXT PRIMARY KEY, record BLOB NOT NULL, node TEXT NOT NULL DEFAULT ''
        )""",
        "CREATE TABLE nodes (id TEXT PRIMARY KEY, seen_at REAL NOT NULL)",
        "CREATE TABLE feed (id INTEGER PRIMARY KEY, at REAL NOT NULL, record BLOB NOT NULL)",
    ),
    5: (
        "ALTER TABLE ledger ADD COLUMN labels TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE ledger ADD COLUMN basis TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE ledger ADD COLUMN hit_saved INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE ledger ADD COLUMN adjustment INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE ledger ADD COLUMN failed INTEGER NOT NULL DEFAULT 0",
        f"""CREATE TABLE sums (
            bucket INTEGER NOT NULL, {_DIMENSIONS_4}, labels TEXT NOT NULL DEFAULT '{{}}',
            {_COUNTS_4.replace(",", " INTEGER NOT NULL,")} INTEGER NOT NULL,
            failed INTEGER NOT NULL DEFAULT 0,
            {_in_two_parts(*_MONEY_4, "hit_saved", "adjustment")},
            PRIMARY KEY ({_GROUPS_4}, labels)
        ) WITHOUT ROWID""",
        f"""INSERT INTO sums (
            {_GROUPS_4}, {_COUNTS_4}, {", ".join(f"{n}_micro, {n}_pico" for n in _MONEY_4)}
        ) SELECT {_GROUPS_4}, {_COUNTS_4},
            {", ".join(f"CAST({n} / 1000000 AS INTEGER), {n} % 1000000" for n in _MONEY_4)}
        FROM totals""",
        "DROP TABLE totals",
        "ALTER TABLE sums RENAME TO totals",
        # It is worked out anew, since it may have overflowed.
        "DROP TABLE booked",
        f"""CREATE TABLE booked (
            upstream TEXT NOT NULL, model TEXT NOT NULL, {_in_two_parts("tokens", "other")},
            PRIMARY KEY (upstream, model)
        )""",
        """INSERT INTO booked SELECT upstream, model,
            sum(cost_micro - other_cost_micro), sum(cost_pico - other_cost_pico),
            sum(other_cost_micro), sum(other_cost_pico)
        FROM totals WHERE payer = 'org' GROUP BY upstream, model""",
        """CREATE TABLE adjustments (
            id TEXT NOT NULL, at REAL NOT NULL, made_at REAL NOT NULL,
            upstream TEXT NOT NULL, payer TEXT NOT NULL, model TEXT NOT NULL,
            was INTEGER NOT NULL, tokens INTEGER NOT NULL, other INTEGER NOT NULL
        )""",
        "CREATE INDEX adjustments_by_time ON adjustments (upstream, at)",
    ),
    6: (
        "ALTER TABLE ledger ADD COLUMN unknown INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD COLUMN unknown INTEGER NOT NULL DEFAULT 0",
    ),
    7: (
        *_added("ledger", *_COUNTS_7, *_MONEY_7),
        *_added("totals", *_COUNTS_7, *(f"{n}_{u}" for n in _MONEY_7 for u in ("micro", "pico"))),
    ),
    8: (
        "ALTER TABLE audit ADD COLUMN team TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE audit ADD COLUMN former_team TEXT NOT NULL DEFAULT ''",
    ),
    9: (
        *_added("ledger", "expected_tokens", "expected_cost"),
        *_added("totals", "expected_tokens", "expected_cost_micro", "expected_cost_pico"),
        "CREATE INDEX totals_by_key ON totals (key, bucket)",
        "CREATE INDEX totals_by_session ON totals (session, key, bucket)",
    ),
    10: ("CREATE INDEX totals_by_developer ON totals (developer, bucket)",),
}

SPOOL: Migrations = {1: ("CREATE TABLE spool (id TEXT PRIMARY KEY, record BLOB NOT NULL)",)}

REVOCATIONS: Migrations = {
    1: (
        """CREATE TABLE revocations (
            installation TEXT NOT NULL, id TEXT NOT NULL, record BLOB NOT NULL,
            PRIMARY KEY (installation, id)
        )""",
    ),
    2: (
        """CREATE TABLE stops (
            installation TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL,
            PRIMARY KEY (installation, name)
        )""",
    ),
}


def steps_after(version: int, migrations: Migrations) -> list[str]:
    """The statements that bring a schema up to date. An empty database has version 0."""
    if version > max(migrations):
        raise UnknownSchema(
            f"its schema is version {version}, and this release knows only {max(migrations)}"
        )
    if version and version not in migrations:
        raise UnknownSchema(
            f"its schema is version {version}, which is from before the first release. "
            "Start with an empty database"
        )
    return [line for number, step in migrations.items() if number > version for line in step]


def migrate(db: sqlite3.Connection, migrations: Migrations) -> None:
    """Bring the schema up to date, wholly or not at all."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        for statement in steps_after(version, migrations):
            db.execute(statement)
        if version < max(migrations):
            db.execute(f"PRAGMA user_version = {max(migrations)}")
