"""Keeps snapshots in memory and in the store. A store that fails or hangs holds up no request."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.dialects.refusal import Refusal
from permafrost.lineage import relatives
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot
from permafrost.lineage.table import Table
from permafrost.state.worker import Backlog, Worker
from permafrost.store.interface import SetAside, StoreError
from permafrost.store.lineages import LineageStore
from permafrost.telemetry.logs import log, log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.shares import ASKER, Asker
from permafrost.warmth.timers import Timer, cancel

T = TypeVar("T")

WAIT_S = 1.0  # the longest that a request waits for a store that finishes no call
QUEUED_S = 10.0  # and for one that is working through the calls ahead of it
CLOSING_S = 10.0
OPEN = 16  # of a key's newest lineages, among which a compacted one is looked for
BATCH_S, MAX_BATCH = 0.5, 100
PATIENT_S = 30.0  # for calls that no model request waits on

_FAULTS = (StoreError, Backlog, defer.TimeoutError)


@dataclass(eq=False)
class Lineages:
    table: Table
    store: LineageStore
    worker: Worker
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self.healthy = True
        self._stuck = False
        self._finished = 0  # calls, counted in their thread, since the reactor may lag
        self._stored_bytes = 0
        self._unsaved: dict[tuple[str, bytes], Snapshot] = {}
        self._erasing: list[str] = []  # keys
        self._timer: Timer | None = None
        watch = self.metrics.watch
        watch("lineage_memory_bytes", "Lineages held in memory.", lambda: self.table.size)
        watch("lineage_stored_bytes", "Lineages on disk.", lambda: self._stored_bytes)
        watch("store_queue", "Calls waiting for the store.", lambda: self.worker.pending)

    async def find(self, key: str, request: ParsedRequest) -> Relatives | None:
        """None if the whole of its ancestry has to be traced first."""
        line, stored = request.ancestry, Table(max_bytes=sys.maxsize, retention_s=0)

        def under(name: bytes) -> list[Snapshot]:
            cached = self.table.under(key, name)
            if not stored.size:
                return cached
            others = [
                snapshot for snapshot in stored.under(key, name) if not self.table.has(snapshot)
            ]
            return sorted(cached + others, key=lambda snapshot: -snapshot.at) if others else cached

        family = relatives.find(request, under)
        if not relatives.is_complete(line, family.parent):
            return None
        if key in self._erasing:
            return family
        if relatives.follows_compaction(request, family.parent) and not family.summed_up:
            for snapshot in await self.attempt("find", partial(self.store.latest, key, OPEN)) or ():
                stored.add(snapshot)
            family = relatives.find(request, under)
        if relatives.is_certain(line, request.head, family.parent):
            return family
        known = min(family.parent.pins.position, line.last_reply_at) if family.parent else 0
        handles = [handle for _, link in line.handles_after(known - 1) for handle in link]
        find = partial(self.store.find, key, handles, line.root, request.head.opening)
        found = await self.attempt("find", find)
        for snapshot in found or ():
            stored.add(snapshot)
        return relatives.find(request, under)

    def remember(self, snapshot: Snapshot, urgent: bool) -> Deferred[None]:
        """In memory at once. If urgent, the result fires when it is stored or has had its time.

        One whose pins its parent has too can wait for others: without it, the parent would serve.
        """
        self._unsaved[snapshot.key, snapshot.id] = self.table.add(snapshot)
        if urgent or len(self._unsaved) >= MAX_BATCH:
            return self._save()
        if self._timer is None:
            self._timer = self.clock.callLater(BATCH_S, self._save)
        return defer.succeed(None)

    def _save(self) -> Deferred[None]:
        cancel(self._timer)
        snapshots, self._unsaved, self._timer = self._unsaved.values(), {}, None
        if not snapshots:
            return defer.succeed(None)
        saved = Deferred.fromCoroutine(self.attempt("save", lambda: self.store.save(*snapshots)))
        return saved.addErrback(_log_unless_cancelled)

    async def latest(self, key: str, limit: int) -> list[Snapshot]:
        stored = await self.attempt("find", lambda: self.store.latest(key, limit), PATIENT_S)
        snapshots = sorted(
            [*(stored or []), *self.table.of_key(key)], key=lambda snapshot: snapshot.at
        )
        newest = {snapshot.lineage: snapshot for snapshot in snapshots}
        return sorted(newest.values(), key=lambda snapshot: -snapshot.at)[:limit]

    @contextmanager
    def erasing(self, key: str) -> Iterator[None]:
        """Meanwhile no request takes from the store, or it would save the old text again."""
        self._erasing.append(key)
        try:
            yield
        finally:
            self._erasing.remove(key)

    def forget_in_memory(self, key: str) -> int:
        self._unsaved = {
            name: snapshot for name, snapshot in self._unsaved.items() if snapshot.key != key
        }
        return self.table.forget(key)

    async def forget(self, key: str) -> int:
        erase = partial(self.store.forget, key)
        try:
            try:
                return await self.worker.run(erase).addTimeout(PATIENT_S, self.clock)
            except SetAside as error:  # the text is now in that file, which a second try deletes
                self.failed("sweep", error)
                return await self.worker.run(erase).addTimeout(PATIENT_S, self.clock)
        except _FAULTS as error:
            raise Refusal(503, f"The stored text may not be erased: {_reason(error)}.") from None

    async def sweep(self) -> None:
        now = self.clock.seconds()
        self.table.expire(now)
        size = await self.attempt("sweep", lambda: self.store.sweep(now), PATIENT_S)
        self._stored_bytes = self._stored_bytes if size is None else size

    async def redact(self) -> None:
        """A little at a time, so that requests get their turn at the store."""
        while await self.attempt("sweep", self.store.redact_some, PATIENT_S):
            pass

    async def close(self) -> None:
        """Waits for every queued save."""
        if self._timer:
            self._save()
        await self.attempt("close", self.store.close, CLOSING_S)

    def failed(self, operation: str, error: Exception) -> None:
        self.metrics.store_errors.labels(operation).inc()
        if isinstance(error, SetAside):
            log("lineages_set_aside", LogLevel.error, reason=str(error))
            return
        if self.healthy:
            log("store_failing", LogLevel.error, operation=operation, reason=_reason(error))
        self.healthy = False

    def _save_failed(self, failure: Any) -> None:
        self.failed("save", failure.value)

    async def attempt(
        self, operation: str, call: Callable[[], T], wait: float = WAIT_S
    ) -> T | None:
        # Once a call has timed out, requests stop waiting until the queue has cleared.
        self._stuck &= self.worker.pending > 0
        if self._stuck and wait == WAIT_S:
            if operation == "save":
                self.worker.run(call).addErrback(self._save_failed)
            else:
                self.failed(operation, defer.TimeoutError())
            return None
        try:
            asker = None if operation == "save" else ASKER.get()  # a save is for several keys
            result = await self._while_it_works(call, asker, wait)
        except _FAULTS as error:
            self._stuck |= isinstance(error, defer.TimeoutError)
            self.failed(operation, error)
            return None
        if operation == "save" and not self.healthy:
            self.healthy = True
            log("store_recovered")
        return result

    async def _while_it_works(self, call: Callable[[], T], asker: Asker | None, wait: float) -> T:
        """A burst makes a queue, and to give up in it would cost a conversation its prefix."""
        timer: Timer

        def counted() -> T:
            result = call()
            self._finished += 1
            return result

        def look(finished: int) -> None:
            nonlocal timer
            if self._finished > finished:
                timer = self.clock.callLater(wait, look, self._finished)
            else:
                job.errback(defer.TimeoutError())

        timer = self.clock.callLater(wait, look, self._finished)
        job = self.worker.run(counted, asker)
        try:
            return await job.addTimeout(max(wait, QUEUED_S), self.clock)
        finally:
            cancel(timer)


def _log_unless_cancelled(failure: Any) -> Any:
    return failure if failure.check(defer.CancelledError) else log_failure(failure, "save_failed")


def _reason(error: Exception) -> str:
    return (
        "the store did not answer in time" if isinstance(error, defer.TimeoutError) else str(error)
    )
