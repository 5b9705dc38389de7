"""Sends a kept request again for as little output as can be had, and books it."""

from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IResponse

from permafrost.dialects.dialect import REPLAY_TOKENS
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import Scanner, scanner_for
from permafrost.dialects.usage import Usage
from permafrost.ledger.rows import label
from permafrost.lineage.planner import Outgoing
from permafrost.providers.prices import FREE
from permafrost.state.accounts import Accounts
from permafrost.state.executors import Executor
from permafrost.state.live_config import LiveConfig
from permafrost.tenants.routing import may_use
from permafrost.transport.clocks import steady
from permafrost.transport.relay import Relay, discard, is_stream
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.call import (
    Attempt,
    Call,
    Cleanup,
    Destination,
    Ending,
    Payload,
    Result,
    Settlement,
    ending_for,
)
from permafrost.upstream.dispatch import Dispatcher
from permafrost.upstream.limiter import Limiter
from permafrost.warmth.replays import Stop, as_replay


class Busy(Exception):
    """Real traffic needs the room."""


class Unwanted(Exception):
    """The replay was not sent, and no later one should be."""

    def __init__(self, why: Stop) -> None:
        self.why = why


class SentRequest(Struct, frozen=True):
    call: Call
    to: Destination
    outgoing: Outgoing
    at: float


@dataclass
class Replayer:
    live: LiveConfig
    accounts: Accounts
    limiter: Limiter
    dispatcher: Dispatcher
    bookkeeper: Bookkeeper
    executor: Executor
    clock: IReactorTime
    _under_way: dict[Cleanup, tuple[str, Decimal]] = field(default_factory=dict)  # whose, how dear

    async def replay(self, sent: SentRequest, last: Usage, yielding: bool) -> Settlement:
        """If it is `yielding`, raises Busy rather than take room that real traffic could need."""
        cleanup, results, began = Cleanup(), list[Result](), steady(self.clock).seconds()
        scanner = None
        try:
            call, to = await self._admit(sent, last, yielding, cleanup)
            body, capped, profile = sent.outgoing.body, False, to.upstream.profile
            if (dialect := call.target.dialect.name) != "messages" or profile.prewarms:
                body, capped = await self.executor.run(partial(as_replay, body, dialect, profile))
            if call.streamed or capped:
                call = replace(call, max_tokens=0)
            if yielding:
                self._afford(call, to, last, cleanup)

            async def prepare(attempt: Attempt, error: bytes) -> Payload:
                return Payload(replace(sent.outgoing, body=body))

            response, _ = await self.dispatcher.send(call, to, prepare, results, cleanup)
            if response.code < 300:
                scanner = scanner_for(call.target.dialect, is_stream(response))
                await self._read(response, scanner, capped)
            else:
                discard(response)
            counted = scanner and scanner.usage.prompt and not scanner.failed
            ending = Ending("ok" if counted else "upstream_error")
        except (Busy, Unwanted):
            raise
        except Exception as error:
            if yielding and isinstance(error, Refusal) and error.status == 429 and not results:
                cleanup.close()
                raise Busy from None
            ending = ending_for(error, shutting_down=yielding)
        ending = replace(ending, scanner=scanner)
        self.bookkeeper.settle(sent.call.caller, "keepalive", began, results, ending, cleanup)
        return cleanup.settlement

    async def _admit(
        self, sent: SentRequest, last: Usage, yielding: bool, cleanup: Cleanup
    ) -> tuple[Call, Destination]:
        """Under the config and the limits that are in force now."""
        setup, now, credential = self.live.setup, self.clock.seconds(), sent.to.credential
        upstream = setup.config.upstreams.get(sent.to.name)
        if (
            upstream is None
            or upstream.base_url != sent.to.upstream.base_url
            or (credential and credential not in upstream.credentials)
        ):
            raise Refusal(409, "The request's upstream or credential has left the config.")
        caller = self.accounts.directory.spender(sent.call.caller.key, upstream, now)
        if not may_use(sent.to.name, caller.policy, setup.config.upstreams):
            raise Refusal(409, "This key may no longer use the request's upstream.")
        to = replace(sent.to, upstream=upstream.for_model(sent.call.model))
        if yielding:
            if not self.limiter.has_room(caller, to):
                raise Busy
            self.limiter.check_money(caller)
            await self._check_still_ours(sent)
        else:  # asked for by the client, so it counts as one of its requests
            self.limiter.screen(caller, sent.call.target)
            self.limiter.count_in(caller, cleanup)
        call = replace(
            sent.call,
            caller=caller,
            setup=setup,
            started=now,
            started_steady=steady(self.clock).seconds(),
            kind="keepalive",
        )
        return replace(call, held_s=0, kept_alive=False, repeats=last), to

    def _afford(self, call: Call, to: Destination, last: Usage, cleanup: Cleanup) -> None:
        """The cap must hold what the replay should cost, and each budget the most that it could."""
        caller, spending, now = call.caller, self.accounts.spending, self.clock.seconds()
        settings, profile = self.live.config.keepalive, to.upstream.profile
        rates, stored = profile.rates(to.model, now) or FREE, profile.stored(to.model, last)
        most = call.max_tokens or REPLAY_TOKENS
        output = min(last.output, most) if call.max_tokens else most
        likely = rates.cost(Usage(hit=stored, miss=last.prompt - stored, output=output))
        whose = caller.developer.casefold()
        flying = sum(cost for other, cost in self._under_way.values() if other == whose)
        cap = settings.under(caller.policy.keepalive).daily_usd
        if spending.replayed(whose, now) + flying + likely > cap:
            raise Unwanted("cap")
        missed, written = (
            Usage(miss=last.prompt, output=most),
            Usage(write=last.prompt, output=most),
        )
        worst, reserve = max(rates.cost(missed), rates.cost(written)), settings.budget_reserve
        if not spending.can_spare(caller, call.session, worst, missed.tokens, reserve, now):
            raise Unwanted("budget")
        self._under_way[cleanup] = whose, likely
        cleanup.callback(self._under_way.pop, cleanup)

    async def _check_still_ours(self, sent: SentRequest) -> None:
        store, call = self.accounts.store, sent.call
        question = call.caller.key, label(call.client.session), call.lineage, sent.at
        try:
            moved_on = store.shared and await self.accounts.write(
                partial(store.has_moved_on, *question)
            )
        except Refusal:
            raise Busy from None
        if moved_on:
            raise Unwanted("newer_turn")

    async def _read(self, response: IResponse, scanner: Scanner, to_the_end: bool) -> None:
        """A reply whose output is not capped is closed as soon as it has given its counts."""

        def read(data: bytes) -> None:
            scanner.feed(data)
            if (scanner.usage.prompt and not to_the_end) or scanner.failed:
                relay.end("ended")

        relay = Relay(response, read, self.clock, self.live.config.timeouts)
        await relay.start()
        scanner.failed |= relay.only_kept_alive
        scanner.close()
