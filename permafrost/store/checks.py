"""Tries the accounts' database, so that a fault is found before a request runs into it."""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass

from permafrost.store.database import Database, Sqlite
from permafrost.store.installation import Installation
from permafrost.store.interface import Damaged, Full, Replaced
from permafrost.store.migrations import ACCOUNTS

LEAST_FREE = 1 << 20

_TABLES = ("settings", "keys", "members", "audit", "ledger", "totals", "booked")


@dataclass(eq=False)
class Checks:
    """`database` is the connection that writes. Calls block, and raise what they find."""

    database: Database
    installation: Installation

    def verify(self) -> None:
        self.installation.verify(self.database)

    def pulse(self, node: str) -> None:
        """For the writer's thread. On SQLite it takes the lock, and changes nothing."""
        if isinstance(self.database, Sqlite):
            self._pulse_file(self.database)
            return
        self.verify()
        with self.database.transaction() as db:
            db.execute("DELETE FROM ledger WHERE id = ''")
            db.execute("UPDATE nodes SET seen_at = seen_at WHERE id = ?", (node,))

    def scan(self) -> None:
        """Reads every page, on a connection of its own. PostgreSQL is left to its operator."""
        if isinstance(self.database, Sqlite):
            own = Sqlite(self.database.path, ACCOUNTS, allow_new=self.installation.allow_new)
            with closing(own), own.transaction() as db:
                if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                    raise Damaged("it fails SQLite's check")

    def _pulse_file(self, file: Sqlite) -> None:
        file.drop_cache()
        try:
            self.verify()
        except Replaced as error:
            rescued = file.path.with_suffix(".rescued")
            if file.rescue(rescued):
                raise Replaced(f"{error}. What it held is saved as {rescued}") from None
            raise
        with file.transaction(exclusive=True) as db:
            for table in _TABLES:
                db.execute(f"SELECT * FROM {table} LIMIT 1").fetchall()
        with file.transaction() as db:  # or the next pulse would read the log, and not the file
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        with suppress(OSError):
            if shutil.disk_usage(file.path.parent).free < LEAST_FREE:
                raise Full(f"the disk of {file.path} is full")
