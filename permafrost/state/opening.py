"""Opens the accounts' store: checks that it is the right one, books the spool, and reads spend."""

from contextlib import closing

from msgspec.structs import replace
from twisted.logger import LogLevel

from permafrost.config.schema import Config
from permafrost.ledger.rows import dollars
from permafrost.store.accounts import AccountStore
from permafrost.store.interface import Damaged, Standing
from permafrost.store.spool import Spool
from permafrost.store.stores import SPOOL_FILE, Stores
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants import periods
from permafrost.tenants.spending import Spending

# At the start, the spend of this many of the dearest sessions is read, from this far back.
SESSIONS, SESSION_DAYS = 10_000, 14

_DAY_S = 86_400


def read_standing(stores: Stores, config: Config, now: float, metrics: Metrics) -> Standing:
    """Blocks. Raises StoreError."""
    zone = config.time_zone
    today = periods.day_of(now, zone)
    month, _ = periods.span("monthly", today, zone)
    day, end = periods.span("daily", today, zone)
    stores.checks.verify()
    with closing(Spool(config.state_dir / SPOOL_FILE, stores.spool.reserve)) as spool:
        _book(spool, stores.accounts, metrics)
    standing = stores.accounts.open(now, ((month, day), (day, end)))
    stores.checks.verify()  # a first start has made its salt by now
    stores.spool.reserve.prepare()
    recent = now - SESSION_DAYS * _DAY_S, now + _DAY_S
    return replace(standing, sessions=stores.reports.sessions(recent, SESSIONS))


def count_afresh(spending: Spending, standing: Standing) -> None:
    spending.forget_settled()
    for at, rows in standing.spent.items():
        for row in rows:
            spending.add(row["developer"], row["team"], dollars(row["cost"]), at, row["tokens"])
    for at, rows in standing.replayed.items():
        for row in rows:
            spending.add_replay(row["developer"], dollars(row["cost"]), at)
    for row in reversed(standing.sessions):  # so a full table drops the cheapest first
        spending.add_to_session(row["key"], row["session"], dollars(row["cost"]))


def _book(spool: Spool, store: AccountStore, metrics: Metrics) -> None:
    try:
        spooled = spool.read()
    except Damaged:
        store.recover(spooled := spool.salvage())
        kept_as, reason = str(spool.set_aside()), "any other row in it is not in the ledger"
        metrics.store_errors.labels("spool").inc()
        log("spool_damaged", LogLevel.error, kept_as=kept_as, read=len(spooled), reason=reason)
    else:
        store.recover(spooled)
    spool.remove(spooled)
