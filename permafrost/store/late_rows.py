"""Books rows that a service could only write to its log."""

from collections.abc import Mapping
from contextlib import closing

from permafrost.config.schema import Config
from permafrost.ledger.rows import Row
from permafrost.store import rows
from permafrost.store.database import Database
from permafrost.store.interface import Locked, StoreError
from permafrost.store.stores import ACCOUNTS_FILE, stores_for

_DAY_S = 86_400


def book(config: Config, changes: Mapping[str, Row | None], now: float) -> dict[str, int]:
    """Counts those that were `booked`, were `there_already`, or are `too_old` to tell.

    Nodes on PostgreSQL hear of the spend. A service on SQLite would not, so it must be stopped.
    """
    if not (config.database or (config.state_dir / ACCOUNTS_FILE).is_file()):
        raise StoreError(f"there is no {config.state_dir / ACCOUNTS_FILE}")
    oldest = now - config.ledger_days * _DAY_S
    recent = {name: row for name, row in changes.items() if not row or row.at >= oldest}
    with closing(stores_for(config, alone=True)) as stores:
        try:
            stores.checks.verify()
        except Locked as error:
            raise StoreError(f"{error}. If the service is running, stop it first") from None
        before = _stored(stores.checks.database, recent)
        # One that has been repriced was booked before that.
        repriced = {name for name, row in before.items() if row.adjustment}
        stores.accounts.recover({n: row for n, row in recent.items() if n not in repriced})
        after = _stored(stores.checks.database, recent)
        if spooled := stores.spool.read().keys() & recent.keys():  # earlier forms of the same rows
            stores.spool.remove(spooled)
    booked = sum(before.get(name) != after.get(name) for name in recent)
    too_old = len(changes) - len(recent)
    return {"booked": booked, "there_already": len(recent) - booked, "too_old": too_old}


def _stored(database: Database, changes: Mapping[str, Row | None]) -> dict[str, Row]:
    with database.transaction() as db:
        return rows.by_id(db, list(changes))
