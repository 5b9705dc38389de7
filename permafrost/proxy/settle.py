"""Settle: the request is booked, and the end of its reply waits until that is durable."""

from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace
from twisted.internet.defer import CancelledError

from permafrost.proxy.admit import Incoming
from permafrost.proxy.tracing import Tracing
from permafrost.state.containers import ContainerSessions
from permafrost.state.ownership import Ownership
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.call import Cleanup, Ending, Result


@dataclass
class Settling:
    bookkeeper: Bookkeeper
    ownership: Ownership
    tracing: Tracing
    containers: ContainerSessions = field(default_factory=ContainerSessions)

    async def settle(
        self, incoming: Incoming, results: list[Result], ending: Ending, cleanup: Cleanup
    ) -> None:
        if incoming.is_forgotten():  # so that the doctor keeps no excerpt of it
            results = [replace(result, planned=None) for result in results]
        caller, route, started = incoming.caller, incoming.target.route, incoming.started_steady
        if (scanner := ending.scanner) and scanner.containers:
            where, at = results[-1].attempt.to.served_by, results[-1].sent_at
            used = scanner.containers
            scanner.usage = self.containers.billed(scanner.usage, used, caller.key, where, at)
        stored = self.bookkeeper.settle(caller, route, started, results, ending, cleanup)
        self.tracing.write(incoming, cleanup.settlement)
        with suppress(CancelledError):  # the row is written all the same
            if scanner and caller.payer == "org":
                call, to = results[-1].call, results[-1].attempt.to
                ids = scanner.kept | (scanner.ids if call.stores_reply else set())
                if ids and to.upstream.profile.keeps_state:
                    await self.ownership.claim(caller.key, ids, to.served_by)
            await stored
