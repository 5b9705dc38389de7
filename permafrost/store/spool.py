"""Ledger rows on this node's own disk, while the database cannot take them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from permafrost.ledger.rows import Row
from permafrost.store.database import Sqlite
from permafrost.store.interface import StoreError
from permafrost.store.migrations import SPOOL


class Spool:
    """The file is made only when it is first needed. None stands for a row that was taken out."""

    def __init__(self, path: Path) -> None:
        self._database = Sqlite(path, SPOOL)

    def put(self, changes: Mapping[str, Row | None]) -> None:
        with self._database.transaction() as db:
            encoded = [(name, msgspec.json.encode(row)) for name, row in changes.items()]
            db.executemany("INSERT OR REPLACE INTO spool VALUES (?, ?)", encoded)

    def remove(self, ids: Collection[str]) -> None:
        if ids:
            with self._database.transaction() as db:
                db.executemany("DELETE FROM spool WHERE id = ?", [(name,) for name in ids])

    def read(self) -> dict[str, Row | None]:
        if not self._database.path.exists():
            return {}
        with self._database.transaction() as db:
            decode = msgspec.json.Decoder(Row | None).decode
            return {name: decode(record) for name, record in db.execute("SELECT * FROM spool")}

    def set_aside(self) -> Path:
        self.close()
        path = self._database.path
        try:
            return path.replace(path.with_suffix(".damaged"))
        except OSError as error:
            raise StoreError(f"cannot move {path} aside: {error.strerror}") from None

    def close(self) -> None:
        self._database.close()
