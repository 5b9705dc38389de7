"""Tells the database that a state folder has run with from an empty one, or another's.

The folder keeps a hash of the store's salt. A backup has the same salt, and so has a move.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from permafrost.store.database import Connection, Database
from permafrost.store.interface import Replaced, StoreError

INSTALLATION_FILE = "installation"


class Installation:
    """`where` names the database in messages. Calls block, and only `refuse_if_lost` does not."""

    def __init__(self, folder: Path, where: str) -> None:
        self.lost = ""  # how, as the last look found it
        self._path, self._where = folder / INSTALLATION_FILE, where
        self._name = ""

    def allow_new(self) -> None:
        """Raises Replaced unless this is a first start. It is asked before any table is made."""
        if self._known():
            raise self._loss("is missing or empty")

    def verify(self, database: Database) -> None:
        """Raises Replaced if the database is not the known one. Else it is known from now on."""
        try:
            with database.transaction() as db:
                found = _name_in(db)
            if (known := self._known()) and found != known:
                raise self._loss("belongs to another installation" if found else "is empty")
        except Replaced as error:
            self.lost = str(error)
            raise
        self.lost, self._name = "", found
        if found and not self._noted():
            with suppress(OSError):  # the next look tries again
                new = self._path.with_suffix(".new")
                new.touch(mode=0o600)
                new.write_text(f"{found}\n")
                new.replace(self._path)

    def refuse_if_lost(self) -> None:
        """What is written to the wrong database would be lost with it."""
        if self.lost:
            raise Replaced(self.lost)

    def _known(self) -> str:
        return self._name or self._noted()

    def _noted(self) -> str:
        try:
            return self._path.read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise StoreError(f"cannot read {self._path}: {error.strerror}") from None

    def _loss(self, how: str) -> Replaced:
        return Replaced(
            f"{self._where} {how}, but this state folder has run with keys, budgets and a ledger. "
            "Put that database back, or restore a backup of it. To start without them, delete "
            f"{self._path}"
        )


def _name_in(db: Connection) -> str:
    salt = db.execute("SELECT value FROM settings WHERE name = 'salt'").fetchone()
    return hashlib.sha256(bytes(salt[0])).hexdigest() if salt else ""
