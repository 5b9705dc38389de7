"""Which databases a config stands for."""

from dataclasses import dataclass

from permafrost.config.schema import MIB, Config
from permafrost.store.accounts import AccountStore
from permafrost.store.cache_file import CacheFile
from permafrost.store.cache_objects import CacheObjectStore
from permafrost.store.checks import Checks
from permafrost.store.claims import ClaimStore
from permafrost.store.database import Database, Sqlite
from permafrost.store.findings import FindingStore
from permafrost.store.installation import INSTALLATION_FILE, Installation
from permafrost.store.leases import LeaseStore
from permafrost.store.lineages import LineageStore
from permafrost.store.migrations import ACCOUNTS, LINEAGES
from permafrost.store.notices import NoticeStore
from permafrost.store.reports import Reports
from permafrost.store.revocations import Revocations
from permafrost.store.spool import Spool

ACCOUNTS_FILE, LINEAGES_FILE, SPOOL_FILE = "accounts.db", "lineages.db", "spool.db"
REVOCATIONS_FILE = "revocations.db"


@dataclass
class Stores:
    accounts: AccountStore
    reports: Reports
    lineages: LineageStore
    spool: Spool
    findings: FindingStore
    notices: NoticeStore
    glances: Reports  # for short reads, which must not wait for a report
    surveys: Reports  # for the long reads of the metrics, for which no report must wait
    checks: Checks
    leases: LeaseStore
    claims: ClaimStore
    cache_objects: CacheObjectStore

    def close(self) -> None:
        readers = self.reports, self.glances, self.surveys
        for store in (self.accounts, *readers, self.lineages, self.spool):
            store.close()


def mix_up(config: Config) -> str | None:
    """What is wrong, if starting would leave an installation's keys and ledger behind."""
    accounts = config.state_dir / ACCOUNTS_FILE
    if config.database and accounts.exists():
        return (
            f"`database` is set, but the keys and the ledger are in {accounts}. Run `permafrost "
            f"move-to-postgres` first, or take away that file and `{INSTALLATION_FILE}` beside it "
            "to start without them"
        )
    moved = accounts.with_suffix(".moved")
    if not (config.database or accounts.exists()) and moved.exists():
        return (
            f"this installation has moved to PostgreSQL. Set `database`, or take away {moved} and "
            f"`{INSTALLATION_FILE}` beside it"
        )
    return None


def stores_for(config: Config, alone: bool = False) -> Stores:
    """Nothing is opened yet. If `alone`, a SQLite file that a service has open is Locked."""
    where = "the database" if config.database else str(config.state_dir / ACCOUNTS_FILE)
    installation = Installation(config.state_dir, where)
    writer, reader, glancer, surveyor = (_accounts(config, installation, alone) for _ in range(4))
    kept = config.lineages
    accounts = AccountStore(writer, Revocations(config.state_dir / REVOCATIONS_FILE))
    return Stores(
        accounts,
        Reports(reader),
        LineageStore(_lineages(config, installation), kept.disk_mib * MIB, kept.retention_s),
        Spool(config.state_dir / SPOOL_FILE),
        FindingStore(writer, reader),
        NoticeStore(writer, reader),
        Reports(glancer),
        Reports(surveyor),
        Checks(writer, installation),
        LeaseStore(writer, accounts.node),
        ClaimStore(writer),
        CacheObjectStore(writer, accounts.node),
    )


def _accounts(config: Config, installation: Installation, alone: bool) -> Database:
    if config.database:
        return _postgres(config.database, installation, durable=True)
    path, pragmas = config.state_dir / ACCOUNTS_FILE, ["locking_mode = EXCLUSIVE"] * alone
    return Sqlite(path, ACCOUNTS, *pragmas, allow_new=installation.allow_new)


def _lineages(config: Config, installation: Installation) -> Database:
    """Lineages are a cache, so their writes do not wait for the disk."""
    if config.database:
        return _postgres(config.database, installation, durable=False)
    path = config.state_dir / LINEAGES_FILE
    return CacheFile(path, LINEAGES, "secure_delete = ON", durable=False)


def _postgres(url: str, installation: Installation, durable: bool) -> Database:
    from permafrost.store.postgres import Postgres

    return Postgres(url, durable=durable, allow_new=installation.allow_new)
