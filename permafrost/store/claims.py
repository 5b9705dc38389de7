"""Which key made each of the files, responses and the like that a provider keeps."""

from collections.abc import Collection

from permafrost.store.database import Database, batches, expiry, marks


class ClaimStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, key: str, ids: Collection[str], served_by: str, at: float) -> None:
        """Notes that the provider keeps these for the key."""
        with self._database.transaction() as db:
            db.executemany(
                "INSERT INTO stored_ids VALUES (?, ?, ?, ?)"
                " ON CONFLICT (key, id) DO UPDATE SET at = excluded.at",
                [(key, name, served_by, at) for name in sorted(ids)],
            )

    def held(self, key: str, ids: Collection[str]) -> dict[str, str]:
        """Those of the ids that are the key's, with the upstream and credential of each."""
        query = "SELECT id, served_by FROM stored_ids WHERE key = ? AND id IN ({})"
        with self._database.transaction() as db:
            found = (db.execute(query.format(marks(len(b))), (key, *b)) for b in batches(list(ids)))
            return {name: where for cursor in found for name, where in cursor}

    def expire(self, before: float) -> None:
        with self._database.transaction() as db:
            db.execute(expiry(self._database, "stored_ids", "at < ?"), (before,))
