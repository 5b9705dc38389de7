"""Keeps visits in memory and in the store. A store that fails or hangs holds up no request."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.dialects.refusal import Refusal
from permafrost.lineage import kin
from permafrost.lineage.kin import Kin
from permafrost.lineage.passage import Arrival
from permafrost.lineage.table import Table
from permafrost.lineage.visit import Visit
from permafrost.store.interface import StoreError
from permafrost.store.lineages import LineageStore
from permafrost.web.logs import log
from permafrost.web.metrics import Metrics
from permafrost.web.worker import Backlog, Worker

T = TypeVar("T")

WAIT_S = 1.0  # the longest that a request waits for one call to the store
PATIENT_S = 30.0  # for calls that no model request waits on

_FAULTS = (StoreError, Backlog, defer.TimeoutError)


class Lineages:
    def __init__(
        self,
        table: Table,
        store: LineageStore,
        worker: Worker,
        clock: IReactorTime,
        metrics: Metrics,
    ) -> None:
        self.healthy = True
        self._table = table
        self._store = store
        self._worker = worker
        self._clock = clock
        self._metrics = metrics
        self._stuck = False
        self._stored_bytes = 0
        metrics.watch("lineage_memory_bytes", "Lineages held in memory.", lambda: table.size)
        metrics.watch("lineage_stored_bytes", "Lineages on disk.", lambda: self._stored_bytes)
        metrics.watch("store_queue", "Calls waiting for the store.", lambda: worker.pending)

    async def find(self, key: str, arrival: Arrival) -> Kin:
        line, stored = arrival.ancestry, Table(max_bytes=sys.maxsize, retention_s=0)

        def under(name: bytes) -> list[Visit]:
            held = self._table.under(key, name)
            others = [visit for visit in stored.under(key, name) if not self._table.has(visit)]
            return sorted(held + others, key=lambda visit: -visit.at) if others else held

        family = kin.find(line, arrival.head, arrival.client, under)
        if kin.is_certain(line, arrival.head, family.parent):
            return family
        known = min(family.parent.pins.position, line.last_reply_at) if family.parent else 0
        handles = [handle for at in line.positions_after(known - 1) for handle in line.links[at]]
        found = await self._attempt("find", lambda: self._store.find(key, handles, line.root))
        for visit in found or ():
            stored.add(visit)
        return kin.find(line, arrival.head, arrival.client, under)

    def remember(self, visit: Visit) -> Deferred[None]:
        """In memory at once. The result fires when it is stored, or has been waited for enough."""
        held = self._table.add(visit)
        return Deferred.fromCoroutine(self._attempt("save", lambda: self._store.save(held)))

    async def latest(self, key: str, limit: int) -> list[Visit]:
        stored = await self._attempt("find", lambda: self._store.latest(key, limit), PATIENT_S)
        visits = sorted([*(stored or []), *self._table.of_key(key)], key=lambda visit: visit.at)
        newest = {visit.lineage: visit for visit in visits}
        return sorted(newest.values(), key=lambda visit: -visit.at)[:limit]

    def forget_in_memory(self, key: str) -> int:
        return self._table.forget(key)

    async def forget(self, key: str) -> int:
        try:
            erased = self._worker.run(lambda: self._store.forget(key))
            return await erased.addTimeout(PATIENT_S, self._clock)
        except _FAULTS as error:
            raise Refusal(503, f"The stored text may not be erased: {_reason(error)}.") from None

    async def sweep(self) -> None:
        now = self._clock.seconds()
        self._table.expire(now)
        size = await self._attempt("sweep", lambda: self._store.sweep(now), PATIENT_S)
        self._stored_bytes = self._stored_bytes if size is None else size

    async def close(self) -> None:
        """Waits for every queued save."""
        await self._attempt("save", self._store.close, PATIENT_S)

    def failed(self, operation: str, error: Exception) -> None:
        self._metrics.store_errors.labels(operation).inc()
        if self.healthy:
            log("store_failing", LogLevel.error, operation=operation, reason=_reason(error))
        self.healthy = False

    def _save_failed(self, failure: Any) -> None:
        self.failed("save", failure.value)

    async def _attempt(
        self, operation: str, call: Callable[[], T], wait: float = WAIT_S
    ) -> T | None:
        # Once a call has timed out, requests stop waiting until the queue has cleared.
        self._stuck &= self._worker.pending > 0
        if self._stuck and wait == WAIT_S:
            if operation == "save":
                self._worker.run(call).addErrback(self._save_failed)
            else:
                self.failed(operation, defer.TimeoutError())
            return None
        try:
            result = await self._worker.run(call).addTimeout(wait, self._clock)
        except _FAULTS as error:
            self._stuck |= isinstance(error, defer.TimeoutError)
            self.failed(operation, error)
            return None
        if operation == "save" and not self.healthy:
            self.healthy = True
            log("store_recovered")
        return result


def _reason(error: Exception) -> str:
    return (
        "the store did not answer in time" if isinstance(error, defer.TimeoutError) else str(error)
    )
