"""Writes ledger rows in batches, a transaction at a time, and keeps them until they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.ledger.rows import Row
from permafrost.state.spooler import Spooler
from permafrost.state.worker import Worker
from permafrost.store.accounts import AccountStore
from permafrost.store.interface import News, StoreError
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.transport.clocks import steady
from permafrost.warmth.timers import cancel

WAIT_S = 5  # the longest that a request waits for its row
RETRY_S = 1
MAX_PENDING = 50_000


@dataclass(eq=False)
class LedgerWriter:
    """While the store is failing, rows gather here and on the spool, and requests wait for that."""

    store: AccountStore
    worker: Worker
    spooler: Spooler
    hear: Callable[[News], None]
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self.healthy = False
        self.error: BaseException | None = None  # of the last write, if it failed
        self.before_write: Callable[[], None] = lambda: None  # which may raise StoreError
        self.on_close: Callable[[Row], object] = lambda row: None
        self.failing_since = steady(self.clock).seconds()
        self._started = False
        self._pending: dict[str, Row | None] = {}
        self._writing: dict[str, Row | None] = {}
        self._waiting: list[Deferred[None]] = []
        self._due: dict[Deferred[None], float] = {}
        self._watchdog: IDelayedCall | None = None
        self._retry: IDelayedCall | None = None
        self.metrics.watch(
            "ledger_pending_rows", "Rows that are not stored yet.", lambda: self.behind
        )

    @property
    def behind(self) -> int:
        return len(self._pending) + len(self._writing)

    def is_full(self, payer: str) -> bool:
        """Own keys cost the organisation nothing, so they go on for longer."""
        return self.behind >= MAX_PENDING * (1 if payer == "org" else 2)

    def start(self) -> None:
        """Call once the store is open."""
        self._started = self.healthy = True
        self._write()

    def put(self, row_id: str, row: Row | None) -> Deferred[None]:
        """None takes the row out. The result fires when that is durable, or cannot be made so."""
        change = {row_id: row and replace(row, node=self.store.node)}
        self._pending |= change
        if row and row.state != "open":
            self.on_close(row)
        if self.healthy and not self.spooler.has(row_id):
            return self.flushed()
        self._write()
        return self.spooler.put(change)

    def flushed(self) -> Deferred[None]:
        if not self._started:
            return defer.succeed(None)
        stored: Deferred[None] = Deferred()
        self._waiting.append(stored)
        self._due[stored] = steady(self.clock).seconds() + WAIT_S
        self._watchdog = self._watchdog or self.clock.callLater(WAIT_S, self._watch)
        self._write()
        return stored

    async def close(self) -> None:
        cancel(self._retry)
        await self.flushed()
        self._started = False
        cancel(self._retry)
        cancel(self._watchdog)
        if self.behind:
            await self.spooler.hand_over(self._writing | self._pending)

    def _write(self) -> None:
        if self._writing or (self._retry and self._retry.active()) or not self._started:
            return
        batch, waiting = self._pending, self._waiting
        self._writing, self._pending, self._waiting = batch, {}, []
        if not batch:
            self._release(waiting)
            return
        self.worker.run(lambda: self._store_rows(batch)).addBoth(self._written, waiting)

    def _store_rows(self, batch: Mapping[str, Row | None]) -> tuple[int, News | None]:
        """Blocks. A request that has just reserved has to see what other nodes have reserved."""
        self.before_write()
        reserving = any(row and row.state == "open" for row in batch.values())
        heard: list[News] = []
        refused = self.store.write(batch, heard.append if self.store.shared and reserving else None)
        return refused, next(iter(heard), None)

    def _written(
        self, result: tuple[int, News | None] | Failure, waiting: list[Deferred[None]]
    ) -> None:
        batch, self._writing = self._writing, {}
        self.error = result.value if isinstance(result, Failure) else None
        if isinstance(result, Failure):
            self._pending = batch | self._pending
            waiting, self._waiting = waiting + self._waiting, []
            if self._started:
                self._retry = self.clock.callLater(RETRY_S, self._write)
            reason = str(result.value) if result.check(StoreError) else type(result.value).__name__
            self._failed(reason).addBoth(lambda _: self._release(waiting))
            return
        refused, news = result
        if news:
            self.hear(news)
        if refused:
            self.metrics.store_errors.labels("ledger").inc(refused)
            log("ledger_rows_lost", LogLevel.error, rows=refused)
        if not self.healthy:
            log("ledger_recovered")
        self.healthy = True
        self.spooler.remove(batch.keys() - self._pending.keys())
        self._write()
        self._release(waiting)

    def _watch(self) -> None:
        """One timer for all who wait, since nearly every wait is over long before its deadline."""
        now, self._watchdog = steady(self.clock).seconds(), None
        if late := [stored for stored, due in self._due.items() if due <= now]:
            self._due = {stored: due for stored, due in self._due.items() if due > now}
            self._failed("the store did not answer in time").addBoth(lambda _: self._release(late))
        if self._due and not self._watchdog:
            self._watchdog = self.clock.callLater(min(self._due.values()) - now, self._watch)

    def _release(self, waiting: list[Deferred[None]]) -> None:
        for stored in waiting:
            self._due.pop(stored, None)
            if not stored.called:
                stored.callback(None)

    def _failed(self, reason: str) -> Deferred[None]:
        """The result fires when all that is unwritten is on the spool."""
        self.metrics.store_errors.labels("ledger").inc()
        if not self.healthy:
            return self.spooler.retry()
        log("ledger_failing", LogLevel.error, reason=reason)
        self.healthy, self.failing_since = False, steady(self.clock).seconds()
        return self.spooler.put(self._writing | self._pending)
