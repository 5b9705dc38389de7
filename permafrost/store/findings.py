"""The probe's findings, and the runs that the service has begun. Both are rows of `settings`."""

from collections.abc import Sequence
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from permafrost.providers import probe_runs
from permafrost.providers.findings import Finding
from permafrost.providers.probe_runs import Run
from permafrost.store import audit
from permafrost.store.database import Connection, Database, records, retried, upsert
from permafrost.tenants.records import Event

MAX_FINDINGS = 500  # beyond which the oldest go

_FINDINGS, _RUNS = "findings", "probe runs"
_GET = "SELECT value FROM settings WHERE name = ?"
_PUT = upsert("settings", ["name"], ["value"])


class FindingStore:
    """`read` is for the thread of the reports, and the rest for that of the accounts."""

    def __init__(self, writer: Database, reader: Database) -> None:
        self._writer, self._reader = writer, reader

    def read(self) -> tuple[list[Finding], list[Run]]:
        with self._reader.transaction() as db:
            return _findings(db), _runs(db)

    @retried
    def keep(self, new: Finding, event: Event) -> None:
        with self._writer.transaction(exclusive=True) as db:
            known = {(found.upstream, found.model): found for found in _findings(db)}
            merged = new.over(known.pop((new.upstream, new.model), None))
            _put(db, _FINDINGS, [*known.values(), merged][-MAX_FINDINGS:])
            audit.append(db, [event])

    @retried
    def drop(self, upstream: str | None, model: str | None, event: Event) -> list[Finding]:
        """None stands for all. Gives those that were dropped."""
        with self._writer.transaction(exclusive=True) as db:
            known = _findings(db)
            gone = [f for f in known if upstream in (None, f.upstream) and model in (None, f.model)]
            _put(db, _FINDINGS, [found for found in known if found not in gone])
            for found in gone:
                audit.append(db, [replace(event, subject=f"{found.upstream} {found.model}")])
            return gone

    @retried
    def begin(self, run: Run, cap: Decimal) -> bool:
        """Whether this node may make the run. Of nodes that ask together, one may."""
        with self._writer.transaction(exclusive=True) as db:
            runs, subject = probe_runs.recent(_runs(db), run.at), (run.upstream, run.model)
            found = (f for f in _findings(db) if (f.upstream, f.model) == subject)
            is_known = any(f.server == run.server and f.is_fresh(run.at) for f in found)
            if is_known or probe_runs.obstacle(run, runs, cap):
                return False
            _put(db, _RUNS, [*runs, run])
            return True

    @retried
    def end(self, run: Run, spent: Decimal) -> None:
        with self._writer.transaction(exclusive=True) as db:
            _put(db, _RUNS, [replace(r, usd=spent) if r == run else r for r in _runs(db)])


def _findings(db: Connection) -> list[Finding]:
    return next(iter(records(db, list[Finding], _GET, _FINDINGS)), [])


def _runs(db: Connection) -> list[Run]:
    return next(iter(records(db, list[Run], _GET, _RUNS)), [])


def _put(db: Connection, name: str, values: Sequence[object]) -> None:
    db.execute(_PUT, (name, msgspec.json.encode(values)))
