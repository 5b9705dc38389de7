"""Beside the phases: in the mode `forecast`, a thread works out what alignment would have saved.

No request waits for it. When the thread falls behind or fails, a request merely has no forecast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from twisted.internet.defer import Deferred

from permafrost.config.schema import MIB
from permafrost.dialects import rawjson
from permafrost.dialects.fault import Fault
from permafrost.ledger.forecast import Forecaster, Sketch
from permafrost.ledger.pricing import with_forecast
from permafrost.ledger.rows import dollars
from permafrost.proxy.plan import Planned, settings_for
from permafrost.state.worker import Worker
from permafrost.tenants.shares import Shares
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.call import Cleanup, Settlement

T = TypeVar("T")

MAX_HELD_BYTES = 64 * MIB  # of bodies that are still to be planned
MAX_BEHIND = 1000  # jobs; the worker's queue is longer, so that there is room to erase a key


@dataclass(eq=False)
class Forecasting:
    forecaster: Forecaster
    worker: Worker
    books: Bookkeeper

    def __post_init__(self) -> None:
        self._held = Shares()

    def begin(self, planned: Planned, cleanup: Cleanup) -> None:
        read, real, size = planned.read, planned.payload.planned, len(planned.read.data)
        is_forgotten = read.admitted.incoming.is_forgotten
        if read.admitted.incoming.mode != "forecast" or not (read.request and real):
            return
        asker = read.admitted.incoming.http.asker
        has_room = self._held.allows(asker, size, MAX_HELD_BYTES)
        is_behind = self.worker.pending >= MAX_BEHIND or not has_room
        if is_behind or is_forgotten():
            return
        settings = replace(settings_for(read, planned.to, False, "aggressive"), draw=None)
        given = read.request, read.intake.target, settings, real.cache, real.snapshot.at
        waiting, sketches = [partial(self.forecaster.sketch, *given)], list[Sketch | None]()
        self._held.add(asker, size)

        def release(_: object = None) -> None:
            self._held.add(asker, -size)

        def sketch() -> None:
            job = waiting.pop()  # which lets go of the body, since a reply can take minutes
            self._run(lambda: sketches.append(job())).addBoth(release)

        def settled(settlement: Settlement) -> None:
            usage = settlement.usage
            if usage and not usage.unknown and settlement.snapshot and not is_forgotten():
                if waiting:
                    sketch()
                Deferred.fromCoroutine(self._book(sketches, settlement))
            elif waiting:
                release(waiting.pop())

        if self.books.knows(read.admitted.caller):  # a key that may be made up teaches nothing
            sketch()
        cleanup.notify(settled)

    def forget(self, key: str) -> None:
        self._run(partial(self.forecaster.forget, key))

    def sweep(self) -> Deferred[None]:
        return self._run(partial(self.forecaster.expire, self.books.clock.seconds()))

    async def _book(self, sketches: list[Sketch | None], settlement: Settlement) -> None:
        """The thread works in order, so the sketch is there by the time that it is needed."""
        books, row, real, last = (
            self.books,
            settlement.row,
            settlement.usage,
            settlement.results[-1],
        )
        if not (row and real):
            return
        now, to = books.clock.seconds(), last.attempt.to
        usage = await self._run(
            lambda: next((self.forecaster.usage(s, real, now) for s in sketches if s), None)
        )
        if usage is None:
            return
        row = with_forecast(row, last.call.model, real, usage, to.upstream.profile)
        if row.forecast_cost:
            books.writer.put(row.id, row)
            cost, saved = dollars(row.forecast_cost), dollars(row.forecast_saved)
            books.metrics.book_forecast(to.name, to.model.name, cost, saved)

    def _run(self, job: Callable[[], T]) -> Deferred[T | None]:
        async def guarded() -> T | None:
            try:
                return await self.worker.run(job)
            except rawjson.UNREADABLE:
                pass  # the client's mistake
            except Exception as error:
                self.books.faults.in_step("forecast", Fault.of(error))
            return None

        return Deferred.fromCoroutine(guarded())
