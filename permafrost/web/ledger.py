"""Writes ledger rows in batches, a transaction at a time, and keeps them until they are stored."""

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.ledger.rows import Row
from permafrost.store.interface import AccountStore, StoreError
from permafrost.web.logs import log
from permafrost.web.metrics import Metrics
from permafrost.web.worker import Worker

WAIT_S = 5  # the longest that a request waits for its row
RETRY_S = 1
MAX_PENDING = 50_000


class Ledger:
    """While the store is failing nobody waits for it, and rows gather here until it is `full`."""

    def __init__(
        self, store: AccountStore, worker: Worker, clock: IReactorTime, metrics: Metrics
    ) -> None:
        self.healthy = False
        self._store = store
        self._worker = worker
        self._clock = clock
        self._metrics = metrics
        self._started = False
        self._pending: dict[str, Row | None] = {}
        self._writing: dict[str, Row | None] = {}
        self._waiting: list[Deferred[None]] = []
        self._retry: IDelayedCall | None = None
        metrics.watch("ledger_pending_rows", "Rows that are not stored yet.", lambda: self.behind)

    @property
    def behind(self) -> int:
        return len(self._pending) + len(self._writing)

    @property
    def full(self) -> bool:
        return self.behind >= MAX_PENDING

    def start(self) -> None:
        """Call once the store is open."""
        self._started = self.healthy = True
        self._write()

    def put(self, row_id: str, row: Row | None) -> Deferred[None]:
        """None takes the row out. The result fires when that is durable, or cannot be made so."""
        self._pending[row_id] = row
        if not self.healthy:
            self._write()
            return defer.succeed(None)
        return self.flushed()

    def flushed(self) -> Deferred[None]:
        if not self._started:
            return defer.succeed(None)
        stored: Deferred[None] = Deferred()
        self._waiting.append(stored)
        self._write()
        return stored.addTimeout(WAIT_S, self._clock, self._late)

    async def close(self) -> None:
        self._cancel_retry()
        await self.flushed()
        self._started = False
        self._cancel_retry()
        if self.behind:
            log("ledger_rows_lost", LogLevel.error, rows=self.behind)

    def _write(self) -> None:
        if self._writing or self._retry or not self._started:
            return
        batch, waiting = self._pending, self._waiting
        self._writing, self._pending, self._waiting = batch, {}, []
        if not batch:
            _release(waiting)
            return
        rows = [row for row in batch.values() if row]
        dropped = [row_id for row_id, row in batch.items() if not row]
        self._worker.run(lambda: self._store.write(rows, dropped)).addBoth(self._written, waiting)

    def _written(self, result: int | Failure, waiting: list[Deferred[None]]) -> None:
        batch, self._writing = self._writing, {}
        if isinstance(result, Failure):
            self._pending = batch | self._pending
            self._failed(
                str(result.value) if result.check(StoreError) else type(result.value).__name__
            )
            waiting, self._waiting = waiting + self._waiting, []
            if self._started:
                self._retry = self._clock.callLater(RETRY_S, self._try_again)
        else:
            if result:
                self._metrics.store_errors.labels("ledger").inc(result)
                log("ledger_rows_lost", LogLevel.error, rows=result)
            if not self.healthy:
                log("ledger_recovered")
            self.healthy = True
            self._write()
        _release(waiting)

    def _late(self, result: object, seconds: float) -> None:
        self._failed("the store did not answer in time")

    def _failed(self, reason: str) -> None:
        self._metrics.store_errors.labels("ledger").inc()
        if self.healthy:
            log("ledger_failing", LogLevel.error, reason=reason)
        self.healthy = False

    def _try_again(self) -> None:
        self._retry = None
        self._write()

    def _cancel_retry(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None


def _release(waiting: list[Deferred[None]]) -> None:
    for stored in waiting:
        if not stored.called:
            stored.callback(None)
