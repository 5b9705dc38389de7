"""Ledger rows on this node's own disk, while the database cannot take them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from permafrost.ledger.rows import Row
from permafrost.store.database import Sqlite
from permafrost.store.interface import BadValue, Damaged, Replaced, StoreError
from permafrost.store.migrations import SPOOL
from permafrost.store.reserve import Reserve

_decode = msgspec.json.Decoder(Row | None).decode


class Spool:
    """The file is made only when it is first needed. None stands for a row that was taken out.

    What the file refuses goes to the reserve. Where both have a row, the reserve's is the later.
    """

    def __init__(self, path: Path, reserve: Reserve | None = None) -> None:
        self._database = Sqlite(path, SPOOL)
        self.reserve = reserve or Reserve(path.with_suffix(".reserve"))

    def put(self, changes: Mapping[str, Row | None], at_a_stop: bool = False) -> None:
        if not changes:
            return None
        if self.reserve.is_in_use():
            with suppress(StoreError):
                return self.reserve.put(changes, at_a_stop)
        held = self.reserve.read()
        try:
            with self._database.transaction() as db:
                encoded = ((n, msgspec.json.encode(row)) for n, row in {**held, **changes}.items())
                db.executemany("INSERT OR REPLACE INTO spool VALUES (?, ?)", encoded)
        except StoreError as error:
            if isinstance(error, Replaced):  # the next try makes a new file
                self.close()
            self.reserve.put(changes, at_a_stop)
        else:
            self.reserve.remove(held)

    def remove(self, ids: Collection[str]) -> None:
        self.reserve.remove(ids)
        if ids and self._database.path.exists():
            with self._database.transaction() as db:
                db.executemany("DELETE FROM spool WHERE id = ?", [(name,) for name in ids])

    def read(self) -> dict[str, Row | None]:
        if not self._database.path.exists():
            return self.reserve.read()
        with self._database.transaction() as db:
            if db.execute("PRAGMA quick_check").fetchall() != [("ok",)]:
                raise Damaged("it fails SQLite's check")
            found = {name: _decode(record) for name, record in db.execute("SELECT * FROM spool")}
        return found | self.reserve.read()

    def salvage(self) -> dict[str, Row | None]:
        """What a damaged file still gives. The table and its index each list the rows."""
        places: set[int] = set()
        for order in ("rowid", "id"):
            with suppress(Damaged), self._database.transaction() as db:
                places.update(n for (n,) in db.execute(f"SELECT rowid FROM spool ORDER BY {order}"))
        found = {}
        for place in places:
            with suppress(Damaged, BadValue), self._database.transaction() as db:
                for name, record in db.execute("SELECT * FROM spool WHERE rowid = ?", (place,)):
                    found[name] = _decode(record)
        return found | self.reserve.read()

    def set_aside(self) -> Path:
        self.close()
        path = self._database.path
        try:
            return path.replace(path.with_suffix(".damaged"))
        except OSError as error:
            raise StoreError(f"cannot move {path} aside: {error.strerror}") from None

    def close(self) -> None:
        self._database.close()
