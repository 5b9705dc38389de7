"""What each node says that it has in force, and for how long its word holds."""

import msgspec

from permafrost.store import registry
from permafrost.store.database import Connection, Database
from permafrost.tenants.leases import Lease

_LEASE = "lease "  # and a node's id, as the name of a setting


class LeaseStore:
    def __init__(self, database: Database, node: str) -> None:
        self._database, self._name = database, _LEASE + node

    def renew(self, lease: Lease, now: float, first: bool = False) -> None:
        """The first lease of a process ends those of the same node's earlier processes."""
        with self._database.transaction() as db:
            over = [
                (name, record)
                for name, (other, record) in _leases(db).items()
                if other.until <= now or (first and other.name == lease.name)
            ]
            db.execute(registry.PUT_SETTING, (self._name, msgspec.json.encode(lease)))
            # One that has been renewed since it was read stays.
            db.executemany("DELETE FROM settings WHERE name = ? AND value = ?", over)

    def others(self) -> tuple[list[Lease], bytes]:
        """Those of the other nodes, and the registry's version."""
        with self._database.transaction() as db:
            others = [one for name, (one, _) in _leases(db).items() if name != self._name]
            return others, registry.version(db)


def end_lease(db: Connection, node: str) -> None:
    db.execute("DELETE FROM settings WHERE name = ?", (_LEASE + node,))


def _leases(db: Connection) -> dict[str, tuple[Lease, bytes]]:
    found = db.execute("SELECT name, value FROM settings WHERE name LIKE ?", (f"{_LEASE}%",))
    return {name: (msgspec.json.decode(value, type=Lease), value) for name, value in found}
