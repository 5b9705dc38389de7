"""Reads the accounts in three threads, so that no kind of read waits for a slower kind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from twisted.internet.defer import Deferred

from permafrost.dialects.refusal import Refusal
from permafrost.state.ledger_writer import LedgerWriter
from permafrost.state.store_health import CLOSING_S, StoreHealth
from permafrost.state.worker import Worker
from permafrost.store.reports import Reports
from permafrost.store.stores import Stores
from permafrost.store.usage import LedgerReading
from permafrost.tenants.shares import ASKER, Asker

T = TypeVar("T")


@dataclass(eq=False)
class Readers:
    """A read sees the rows that were waiting to be stored when it was asked for."""

    stores: Stores
    reader: Worker
    glancer: Worker
    surveyor: Worker
    ledger_writer: LedgerWriter
    health: StoreHealth

    async def read(self, job: Callable[[], T]) -> T:
        """A report or a view, which a person waits for."""
        return await self._once_stored(self.reader, job, ASKER.get())

    async def survey(self, job: Callable[[Reports], T]) -> T:
        """A long read that nobody waits for."""
        return await self._once_stored(self.surveyor, lambda: job(self.stores.surveys))

    async def glance(self, job: Callable[[LedgerReading], T], seconds: float) -> T:
        """A short read of one key's figures, within `seconds`. It waits for no failing writer."""

        def read() -> T:
            with self.stores.glances.reading() as ledger:
                return job(ledger)

        async def when_ready() -> T:
            if self.ledger_writer.healthy:
                await self.ledger_writer.flushed()
            return await self.glancer.run(read, ASKER.get())

        self.health.need_store()
        if self.health.is_cut_off:
            raise Refusal(503, "The store failed: it does not answer.", retry_after=10)
        return await self.health.bounded(Deferred.fromCoroutine(when_ready()), seconds)

    async def close(self) -> None:
        for worker, store in (
            (self.reader, self.stores.reports),
            (self.glancer, self.stores.glances),
            (self.surveyor, self.stores.surveys),
        ):
            await self.health.bounded(worker.run(store.close), CLOSING_S)

    async def _once_stored(
        self, worker: Worker, job: Callable[[], T], asker: Asker | None = None
    ) -> T:
        self.health.need_store()
        await self.ledger_writer.flushed()
        return await self.health.bounded(worker.run(job, asker))
