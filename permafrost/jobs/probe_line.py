"""Sends the service's own probe through the loop that books every call."""

from dataclasses import dataclass
from decimal import Decimal

from msgspec.structs import replace
from twisted.internet.defer import CancelledError
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from permafrost.dialects.client import Client
from permafrost.dialects.refusal import Refusal
from permafrost.lineage.planner import Outgoing
from permafrost.probe.client import Exchange, ProbeStopped
from permafrost.providers.probe_runs import LONGEST_RUN_S, Run
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig
from permafrost.tenants.directory import Caller
from permafrost.tenants.keys import PROBE
from permafrost.transport.clocks import steady
from permafrost.upstream.attempts import destination
from permafrost.upstream.call import (
    Attempt,
    Call,
    Cleanup,
    Destination,
    Ending,
    Payload,
    Result,
    ending_for,
)
from permafrost.upstream.dispatch import Dispatcher
from permafrost.upstream.headers import Envelope

BUSY_S = 5  # between looks for room


@dataclass
class BookedLine:
    """Each call goes by the config and the budgets that are in force at that moment."""

    live: LiveConfig
    accounts: Accounts
    dispatcher: Dispatcher
    clock: IReactorTime
    run: Run
    has_waited: bool = False

    def __post_init__(self) -> None:
        self.upstream = self.live.config.upstreams[self.run.upstream].for_model(self.run.model)

    def has_room(self, cost: Decimal) -> bool:
        """Whether real requests would still have a place. Raises Refusal if it may not spend that.

        It leaves alone the part of a budget that lies beyond the warning.
        """
        (caller, to), now = self._route(), self.clock.seconds()
        self.dispatcher.limiter.check_money(caller)
        share = Decimal(str(self.live.config.budget_warning))
        for budget in caller.budgets:
            more = cost if budget.unit == "usd" else 0
            if self.accounts.spending.spent(budget, now) + more >= budget.limit * share:
                raise Refusal(402, f"The {budget} is nearly used up.")
        return self.dispatcher.limiter.has_room(caller, to)

    async def send(self, exchange: Exchange) -> None:
        try:
            while not self.has_room(exchange.worst_cost):
                self.has_waited = True
                await deferLater(self.clock, BUSY_S)
            caller, to = self._route()
        except Refusal as refusal:
            raise ProbeStopped(refusal.message) from None
        cleanup, results, now = Cleanup(), list[Result](), self.clock.seconds()
        call = Call(
            caller=caller,
            target=exchange.target,
            client=Client(),
            envelope=Envelope(exchange.query, exchange.headers),
            setup=self.live.setup,
            started=now,
            started_steady=steady(self.clock).seconds(),
            model=self.run.model,
            size=len(exchange.body),
            max_tokens=exchange.max_tokens,
            streamed=True,
            lineage="",
            stores_reply=False,
            names_stored_ids=False,
            affinity="probe",
            kind="probe",
        )

        async def prepare(attempt: Attempt, error: bytes) -> Payload:
            return Payload(Outgoing(exchange.body, ()))

        exchange.secret = to.secret
        try:
            response, _ = await self.dispatcher.send(call, to, prepare, results, cleanup)
            await exchange.read(response)
            is_good = response.code < 300 and not exchange.scanner.failed
            ending = Ending("ok" if is_good else "upstream_error")
        except Exception as error:
            ending = ending_for(error, shutting_down=True)
        ending = replace(ending, scanner=exchange.scanner if 0 < exchange.status < 300 else None)
        self.dispatcher.bookkeeper.settle(
            caller, "probe", call.started_steady, results, ending, cleanup
        )
        if ending.outcome == "shutdown":
            raise CancelledError
        if ending.refusal:
            raise ProbeStopped(ending.refusal.message)

    def _route(self) -> tuple[Caller, Destination]:
        config, run, now = self.live.config, self.run, self.clock.seconds()
        upstream = config.upstreams.get(run.upstream)
        if config.probe != "auto" or upstream is None or upstream.server != run.server:
            raise Refusal(409, "The config has changed.")
        if now - run.at > LONGEST_RUN_S:
            raise Refusal(504, "It has taken too long.")
        caller = self.accounts.directory.caller(PROBE, now)
        wanted = caller.policy.credential
        wanted = wanted if wanted in upstream.credentials else None
        return caller, destination(caller, config.upstreams, run.upstream, run.model, wanted)
