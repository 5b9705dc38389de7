"""The cache objects that are being paid for, and which node looks after each."""

import msgspec

from permafrost.store.database import Database, records
from permafrost.warmth.cache_objects import CacheObject

_OF_NO_NODE = "node NOT IN (SELECT id FROM nodes)"


class CacheObjectStore:
    def __init__(self, database: Database, node: str) -> None:
        self._database, self._node = database, node

    def adopt(self) -> tuple[list[CacheObject], set[str]]:
        """Takes the cache objects of dead nodes. Gives this node's, and the names of the rest."""
        with self._database.transaction(exclusive=True) as db:
            db.execute(f"UPDATE cache_objects SET node = ? WHERE {_OF_NO_NODE}", (self._node,))
        with self._database.transaction() as db:
            ours = "SELECT record FROM cache_objects WHERE node = ?"
            theirs = db.execute("SELECT name FROM cache_objects WHERE node != ?", (self._node,))
            names = {name for (name,) in theirs}
            return records(db, CacheObject, ours, self._node), names

    def take(self, head: str) -> CacheObject | None:
        """The latest for this head becomes this node's. Only a shared database is asked."""
        query = "SELECT record FROM cache_objects WHERE record LIKE ?"
        with self._database.transaction() as db:
            found = records(db, CacheObject, query, b'%%"head":"%s"%%' % head.encode())
            if cached := max(found, key=lambda cached: cached.expires_at, default=None):
                move = "UPDATE cache_objects SET node = ? WHERE name = ?"
                db.execute(move, (self._node, cached.name))
            return cached

    def keep(self, cached: CacheObject, in_place_of: str = "") -> None:
        """One that another node has taken is left as it is."""
        with self._database.transaction(exclusive=True) as db:
            db.execute("DELETE FROM cache_objects WHERE name = ?", (in_place_of,))
            db.execute(
                "INSERT INTO cache_objects VALUES (?, ?, ?) ON CONFLICT (name)"
                " DO UPDATE SET record = excluded.record WHERE cache_objects.node = excluded.node",
                (cached.name, msgspec.json.encode(cached), self._node),
            )

    def drop(self, name: str) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM cache_objects WHERE name = ?", (name,))
