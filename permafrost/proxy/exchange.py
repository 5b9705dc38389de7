"""A proxied request, from top to bottom. Each phase has a file of its own, named after it."""

from dataclasses import dataclass, field

from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.targets import Target
from permafrost.proxy.admit import Admission, Incoming
from permafrost.proxy.forecast import Forecasting
from permafrost.proxy.hold import Holding
from permafrost.proxy.plan import Planning
from permafrost.proxy.read import Reader
from permafrost.proxy.relay import Delivery
from permafrost.proxy.send import Sender
from permafrost.proxy.settle import Settling
from permafrost.tenants.directory import Caller
from permafrost.transport.clocks import steady
from permafrost.transport.listener import Request
from permafrost.upstream.call import Cleanup, Result, ending_for


@dataclass
class Proxy:
    admission: Admission
    reader: Reader
    planning: Planning
    forecasting: Forecasting
    holding: Holding
    sender: Sender
    settling: Settling
    clock: IReactorTime
    open: set[Request] = field(default_factory=set)
    _forgotten: set[Request] = field(default_factory=set)

    async def _exchange(self, incoming: Incoming) -> None:
        """A request is settled exactly once, on every way out."""
        http, cleanup, results = incoming.http, Cleanup(), list[Result]()
        delivery = None
        try:
            admitted = self.admission.admit(incoming, cleanup)
            read = await self.reader.read(admitted)
            planned = await self.planning.plan(read, cleanup)
            self.forecasting.begin(planned, cleanup)
            released = await self.holding.hold(planned, cleanup)
            answered = await self.sender.send(released, results, cleanup)
            del read, planned, released  # they hold the body, and a reply can take minutes
            delivery = Delivery(http, answered, self.clock)
            ending = await delivery.relay()
        except Exception as error:
            ending = ending_for(error, http.interrupted)
        await self.settling.settle(incoming, results, ending, cleanup)
        if delivery:
            await delivery.finish(ending)
        elif ending.refusal:
            http.refuse(ending.refusal)

    async def serve(self, http: Request, caller: Caller, target: Target, off: bool) -> None:
        mode = "off" if off else caller.policy.mode
        now = self.clock.seconds(), steady(self.clock).seconds()
        self.open.add(http)
        try:
            await self._exchange(
                Incoming(http, caller, target, mode, *now, lambda: http in self._forgotten)
            )
        finally:
            self.open.remove(http)
            self._forgotten.discard(http)

    def forget(self, key: str) -> None:
        """None of the text of the key's open requests is to be stored."""
        self._forgotten |= {http for http in self.open if http.label.key == key}

    def interrupt(self) -> None:
        for http in list(self.open):
            http.interrupt()
