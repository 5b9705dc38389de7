"""Keeps the spool in step with the rows that the ledger has not been able to store."""

from collections.abc import Mapping, Set
from itertools import islice

from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.ledger import unbooked
from permafrost.ledger.rows import Row
from permafrost.state.worker import Worker
from permafrost.store.database import batches
from permafrost.store.spool import Spool
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics

WAIT_S, CLOSING_S = 1, 3
AT_ONCE = 1000  # rows in one write, of those that the disk has refused


class Spooler:
    def __init__(self, spool: Spool, worker: Worker, clock: IReactorTime, metrics: Metrics) -> None:
        self.healthy = True
        self._spool = spool
        self._worker = worker
        self._clock = clock
        self._metrics = metrics
        self._ids: set[str] = set()
        self._unkept: dict[str, Row | None] = {}  # those whose latest form is not on disk
        metrics.watch("ledger_spooled_rows", "Rows on this node's disk.", lambda: self.kept)

    @property
    def kept(self) -> int:
        return len(self._ids) - len(self._unkept)

    def has(self, row_id: str) -> bool:
        return row_id in self._ids

    def put(self, changes: Mapping[str, Row | None]) -> Deferred[None]:
        """Fires when these and all before them are on disk. A failing disk is not waited for."""
        written = self._write(changes)
        if self.healthy:
            return written.addTimeout(WAIT_S, self._clock).addErrback(self._failed)
        written.addErrback(self._failed)
        return succeed(None)

    def retry(self) -> Deferred[None]:
        """Like `put`, with some of what the disk has refused."""
        is_due = not (self.healthy or self._worker.pending)
        return self.put(dict(islice(self._unkept.items(), AT_ONCE if is_due else 0)))

    def remove(self, ids: Set[str]) -> None:
        """One that is left behind does no harm, since a row is booked once."""
        if spooled := self._ids.intersection(ids):
            self._ids -= spooled
            for name in spooled:
                self._unkept.pop(name, None)
            self._worker.run(lambda: self._spool.remove(spooled)).addErrback(self._failed)

    async def hand_over(self, changes: Mapping[str, Row | None]) -> None:
        """At a stop. What the disk does not take goes to the log, for `permafrost book`."""
        left = [(n, row) for n, row in changes.items() if n in self._unkept or n not in self._ids]
        for some in batches(left, AT_ONCE):
            self._write(dict(some), at_a_stop=True).addErrback(self._failed)
        await self._write({}).addTimeout(CLOSING_S, self._clock).addErrback(self._failed)
        if self.kept:
            log("ledger_rows_spooled", LogLevel.error, rows=self.kept)
        for count, word in unbooked.words(self._unkept):
            remedy = "give this log to `permafrost book` before the next start"
            log(unbooked.EVENT, LogLevel.error, rows=count, remedy=remedy, data=word)

    async def close(self) -> None:
        await (
            self._worker.run(self._spool.close)
            .addTimeout(WAIT_S, self._clock)
            .addErrback(self._failed)
        )

    def _write(self, changes: Mapping[str, Row | None], at_a_stop: bool = False) -> Deferred[None]:
        def written(_: None) -> None:
            for name, row in changes.items():
                if self._unkept.get(name, row) is row:
                    self._unkept.pop(name, None)
            self.healthy |= not self._unkept

        self._ids.update(changes)
        self._unkept.update(changes)
        return self._worker.run(lambda: self._spool.put(changes, at_a_stop)).addCallback(written)

    def _failed(self, failure: Failure) -> None:
        if failure.check(CancelledError):
            failure.raiseException()
        self._metrics.store_errors.labels("spool").inc()
        if self.healthy:
            log("spool_failing", LogLevel.error, reason=str(failure.value))
        self.healthy = False
