"""The limits that a request must pass."""

from collections import Counter
from contextlib import ExitStack, suppress
from datetime import date
from decimal import Decimal
from functools import partial

from cachetools import LRUCache
from msgspec.structs import replace
from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import Target
from permafrost.providers.prices import FREE
from permafrost.settings.spelling import counted
from permafrost.state.accounts import Accounts
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants import periods
from permafrost.tenants.directory import Budget, Caller
from permafrost.tenants.fair_queue import FairQueue
from permafrost.tenants.in_flight import Amount, Reservation
from permafrost.tenants.rate import RateLimit
from permafrost.tenants.spending import worst_case
from permafrost.transport.clocks import steady
from permafrost.upstream.call import Call, Cleanup, Destination

MAX_WARNED = 10_000


class Limiter:
    """What is taken here goes on the call's cleanup stack, which gives it all back when closed."""

    def __init__(self, accounts: Accounts, clock: IReactorTime, metrics: Metrics) -> None:
        self._accounts = accounts
        self._clock = clock
        self._rates = RateLimit()
        self._warned: LRUCache[tuple[Budget, date], bool] = LRUCache(MAX_WARNED)
        self._open: Counter[str] = Counter()
        self._queues: dict[tuple[str, str], FairQueue] = {}
        metrics.watch(
            "queued_requests",
            "Requests waiting for a place at the upstream.",
            lambda: sum(queue.waiting for queue in self._queues.values()),
        )

    def screen(self, caller: Caller, target: Target) -> None:
        """What can be refused before the body is read."""
        accounts, now = self._accounts, steady(self._clock).seconds()
        limit = caller.policy.requests_per_minute
        if target.spends:
            self.check_money(caller)
        else:
            limit = accounts.config.limits.count_tokens_per_minute
        kind = "spending" if target.spends else target.route
        if limit and (wait := self._rates.take(f"{kind} {caller.key}", limit, now)):
            raise Refusal(
                429, f"This key may make {counted(limit, 'such request')} a minute.", wait
            )

    def check_money(self, caller: Caller) -> None:
        accounts, now = self._accounts, self._clock.seconds()
        if accounts.health.is_stale and caller.is_capped:
            raise Refusal(
                503, "The database is away, so budgets cannot be checked.", retry_after=10
            )
        if accounts.ledger_writer.is_full(caller.billed_to):
            raise Refusal(503, "The ledger cannot be written.", retry_after=10)
        # The model is not known yet. If it may be a free one, dollars are checked in `reserve`.
        may_be_free = any(u.profile.self_hosted for u in accounts.config.upstreams.values())
        accounts.spending.check(caller, now, may_be_free)

    def has_room(self, caller: Caller, to: Destination) -> bool:
        """Whether one more request would leave room for the next real one."""
        limit, queue = caller.policy.concurrency, self._queue(caller, to)
        return not (limit and self._open[caller.key] >= limit) and (queue is None or queue.is_calm)

    def count_in(self, caller: Caller, cleanup: ExitStack) -> None:
        limit = caller.policy.concurrency
        if limit and self._open[caller.key] >= limit:
            raise Refusal(
                429, f"This key may have {counted(limit, 'request')} open at once.", retry_after=1
            )
        self._open[caller.key] += 1
        cleanup.callback(self._count_out, caller.key)

    async def take_place(self, call: Call, to: Destination, cleanup: ExitStack) -> None:
        """Waits for a place under the account's limit. An own key is on an account of its own."""
        caller, config = call.caller, call.setup.config
        queue = self._queue(caller, to)
        if queue is None:
            return
        admitted: Deferred[None] = Deferred()
        ticket = queue.join(caller.developer, partial(admitted.callback, None))
        cleanup.callback(queue.leave, ticket)
        if not ticket.admitted:
            try:
                await admitted.addTimeout(config.timeouts.queue_s, self._clock)
            except defer.TimeoutError:
                raise Refusal(429, "The upstream's account is busy.", retry_after=5) from None

    def reserve(self, call: Call, to: Destination, cleanup: Cleanup) -> Reservation:
        """Sets money aside. The reservation's caller has the budgets that are in force."""
        spending, now = self._accounts.spending, self._clock.seconds()
        # The key may have been revoked, or its budgets changed, while the request waited.
        budgets = self._accounts.directory.spender(call.caller.key, to.upstream, now).budgets
        caller = replace(call.caller, budgets=budgets)
        rates, is_free = to.upstream.profile.rates(to.model, now), to.is_free(now)
        if rates is None and caller.is_capped_in_dollars and not is_free:
            raise Refusal(
                403,
                f"The model {call.model[:128]!a} has no price here, so it cannot be used under a "
                "budget in dollars. The operator can give it one in "
                f"upstreams.{to.name}.prices.",
            )
        # A replay that is streamed is closed before its output.
        output = 0 if call.streamed else call.max_tokens
        amount = worst_case(call.size, output, rates or FREE)
        stoppable = call.streamed and call.kind == "request"
        reservation = spending.reserve(caller, call.session, amount, stoppable, now, is_free)

        def release() -> None:
            spending.release(reservation, cleanup.settlement.cost)
            if caller.is_capped and self.is_capped(reservation, to):
                self.stop_streams(reservation.caller, call.session)

        cleanup.callback(release)
        return reservation

    def give_up(self, reservation: Reservation) -> None:
        """For a free one, before its call reserves again."""
        self._accounts.spending.release(reservation, Decimal(0))

    def confirm(self, reservation: Reservation) -> None:
        """Other nodes may have reserved the same money at the same time."""
        if reservation.refusal:
            raise reservation.refusal
        if self._accounts.store.shared:
            self._accounts.spending.confirm(reservation, self._clock.seconds())

    def is_capped(self, reservation: Reservation, to: Destination) -> bool:
        """Takes up the budgets that are in force, which may have changed since the stream began."""
        caller, now = reservation.caller, self._clock.seconds()
        with suppress(Refusal):  # a stream outlives its key
            reservation.caller = self._accounts.directory.spender(caller.key, to.upstream, now)
        return reservation.caller.is_capped

    def meter(self, reservation: Reservation, used: Amount, counted: bool) -> None:
        if reservation.stoppable:
            self._accounts.spending.meter(reservation, used, counted)

    def headroom(self, reservation: Reservation, output_usd: Decimal) -> int | None:
        return self._accounts.spending.headroom(reservation, output_usd, self._clock.seconds())

    def stop_streams(self, caller: Caller, session: str) -> None:
        spending = self._accounts.spending
        for stream in spending.streams_to_stop(caller, session, self._clock.seconds()):
            if stream.on_refusal:
                stream.on_refusal()

    def charge(self, caller: Caller, session: str, cost: Decimal, tokens: int, at: float) -> None:
        spending, level = self._accounts.spending, self._accounts.config.budget_warning
        spending.charge(caller, session, cost, at, tokens)
        day = periods.day_of(at, self._accounts.config.time_zone)
        for budget in caller.budgets:
            occasion = budget, periods.first_day(budget.period, day)
            if occasion not in self._warned and spending.is_near(budget, level, at):
                self._warned[occasion] = True
                figures = {name: float(n) for name, n in spending.figures(budget, at).items()}
                log("budget_warning", LogLevel.warn, budget=str(budget), **figures)

    def charge_replay(self, caller: Caller, cost: Decimal, at: float) -> None:
        self._accounts.spending.add_replay(caller.developer, cost, at)

    def _queue(self, caller: Caller, to: Destination) -> FairQueue | None:
        whole = to.upstream.concurrency
        limit = whole or to.model.concurrency
        if caller.billed_to == "own" or limit is None:
            return None
        queue = self._queues.setdefault((to.name, "" if whole else to.model.name), FairQueue(limit))
        queue.resize(limit)
        return queue

    def _count_out(self, key: str) -> None:
        self._open[key] -= 1
        if not self._open[key]:
            del self._open[key]
