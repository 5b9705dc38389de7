"""The one place that opens and closes a call's row, counts the call and writes its log line."""

from dataclasses import dataclass, field
from decimal import Decimal

from msgspec.structs import replace
from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.usage import Usage
from permafrost.ledger.cached_counts import CachedCounts
from permafrost.ledger.pricing import new_id
from permafrost.ledger.recent import Failure
from permafrost.ledger.rows import Row, State, dollars, pico
from permafrost.ledger.totals import RunningTotals
from permafrost.providers import OTHER
from permafrost.providers.prices import usd
from permafrost.state.ledger_writer import LedgerWriter
from permafrost.telemetry.faults import Faults
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.directory import Caller
from permafrost.tenants.in_flight import Reservation
from permafrost.transport.clocks import steady
from permafrost.upstream import charges
from permafrost.upstream.blame import KEY_REFUSED, blame_for, uses_credential
from permafrost.upstream.call import Call, Cleanup, Ending, Result, Settlement
from permafrost.upstream.limiter import Limiter

Line = dict[str, object]


@dataclass
class Bookkeeper:
    writer: LedgerWriter
    totals: RunningTotals
    limiter: Limiter
    clock: IReactorTime
    metrics: Metrics
    faults: Faults
    cached_counts: CachedCounts = field(default_factory=CachedCounts)
    # By credential: the last status that showed whether it works, and when it was asked.
    answers: dict[str, tuple[int, float]] = field(default_factory=dict)

    def knows(self, caller: Caller) -> bool:
        """Whether the key is known to be good."""
        return caller.payer == "org" or self.totals.accepted(caller.key)

    def keep_open(self, row: Row, reservation: Reservation) -> Deferred[None]:
        """It stands in the ledger, as an estimate, if the process dies before the call ends."""
        self.totals.accept(row.key)
        return self.writer.put(row.id, replace(row, reserved=pico(reservation.held.usd)))

    def settle(
        self,
        caller: Caller,
        route: str,
        started_steady: float,
        results: list[Result],
        ending: Ending,
        cleanup: Cleanup,
    ) -> Deferred[None]:
        """Once for each call, however it ended. The Deferred fires when its row is durable."""
        settlement, stored, booked = Settlement(ending, results), succeed(None), Line()
        took = steady(self.clock).seconds() - started_steady
        with cleanup:  # given back after the cost is added, or a budget would seem to have room
            self._count(route, results, ending)
            last, refusal = results[-1] if results else None, ending.refusal
            status = (
                refusal.status if refusal and not ending.relayed else last.status if last else 0
            )
            if results and results[-1].call.target.spends:
                settlement, row, booked = self._book(results, ending)
                row = charges.with_outcome(row, results, ending.outcome, status)
                settlement = replace(settlement, row=row)
                if row or any(result.row_is_open for result in results):
                    stored = self.writer.put(results[0].row_id, row)
                elif charges.is_failure(ending.outcome):
                    failure = Failure(self.clock.seconds() - took, status or None, ending.outcome)
                    self.totals.unbooked.add(caller.key, failure)
            cleanup.settlement = settlement
            log(
                "request",
                route=route,
                status=status or None,
                outcome=ending.outcome,
                key=caller.key,
                developer=None if caller.developer == caller.key else caller.developer,
                **booked,
                held_ms=last and _ms(last.call.held_s or None),
                first_byte_ms=last and _ms(last.first_byte_s),
                first_token_ms=_ms(ending.first_token_s),
                ms=_ms(took),
                reason=refusal and refusal.message,
            )
        return stored

    def _count(self, route: str, results: list[Result], ending: Ending) -> None:
        metrics = self.metrics
        if ending.fault:
            self.faults.in_request(ending.fault)
        metrics.requests.labels(route, ending.outcome).inc()
        if results and results[-1].call.kind == "request" and ending.outcome.startswith("upstream"):
            is_own_key = results[-1].call.caller.payer == "own"
            status = 401 if ending.bad_key else results[-1].status
            metrics.upstream_failures.labels(blame_for(status, is_own_key)).inc()
        for result in results:
            call, purpose = result.call, result.attempt.purpose
            works = 200 <= result.status < 300 and call.target.spends
            is_refused = result.status in KEY_REFUSED or (ending.bad_key and result is results[-1])
            if uses_credential(result) and (works or is_refused):
                self.answers[result.attempt.to.served_by] = result.status, result.sent_at
            if result.first_byte_s is not None:
                metrics.first_byte.observe(result.first_byte_s)
            if purpose == "first" and call.kind == "request":
                metrics.added_latency.observe(
                    result.sent_steady - call.started_steady - call.held_s
                )
            elif purpose == "fallback":
                metrics.fallbacks.labels(results[0].attempt.to.name).inc()
            elif purpose == "unaligned" and 0 < result.status < 300:
                metrics.rewrites_refused.inc()

    def _book(self, results: list[Result], ending: Ending) -> tuple[Settlement, Row | None, Line]:
        last, planned = results[-1], charges.final_plan(results)
        call, to, known = last.call, last.attempt.to, self.knows(last.call.caller)
        now, profile = self.clock.seconds(), to.upstream.profile
        if scanner := ending.scanner:
            source = to.name, call.target.dialect.name, str(call.streamed)
            scanner.usage = self.cached_counts.read(scanner, profile, source, now)
        charge = charges.charge_for(last, planned, scanner, known)
        entry, verdict = self.totals.book(replace(charge, first_token_s=ending.first_token_s), now)
        model = charge.bill.model.name
        if charge.bill.model is OTHER and (profile.self_hosted or not profile.url):
            model = self.metrics.label_for(to.name, call.model, answered=ending.outcome == "ok")
        self.metrics.book(to.name, model, entry, verdict)
        row, cost = None, entry.cost
        if charge.estimated or charge.usage != Usage():
            state: State = "estimate" if charge.estimated else "final"
            row = charges.row_for(last, state, charge.usage, verdict)
            row = replace(row, keepalive_saved=pico(entry.keepalive_saved))
        self._charge(call, cost, entry.usage.tokens, last.sent_at)
        for lost in charges.unanswered(results) if known else ():
            self._book_unanswered(lost)

        snapshot = verdict.snapshot if verdict else planned.snapshot if planned else None
        purposes = {result.attempt.purpose for result in results}
        line: Line = {
            "session": call.client.session,
            "lineage": call.lineage,
            "upstream": to.served_by,
            "model": model,
            "mode": planned and planned.mode,
            "hit": entry.usage.hit,
            "miss": entry.usage.miss,
            "write": entry.usage.write,
            "unknown": entry.usage.unknown or None,
            "output": entry.usage.output,
            "searches": entry.usage.searches or None,
            "cost_usd": usd(entry.cost),
            "cause": verdict and verdict.miss and verdict.miss.reason.cause,
            "estimated": entry.estimated or None,
            "unpriced": entry.unpriced or None,
            "retried_unaligned": "unaligned" in purposes or None,
            "fell_back": "fallback" in purposes or None,
        }
        return Settlement(ending, results, cost, snapshot if known else None), row, line

    def _book_unanswered(self, result: Result) -> None:
        """It has a row of its own, so that the row of the attempt that was answered stays exact."""
        call, to = result.call, result.attempt.to
        result = replace(result, row_id=new_id(result.sent_at), reached=True, status=0)
        charge = charges.charge_for(result, None, None, key_is_good=True)
        entry, _ = self.totals.book(charge, self.clock.seconds())
        self.metrics.book(to.name, to.model.name, entry, None)
        row = charges.guessed_row(result, "estimate")
        self.writer.put(row.id, row)
        self._charge(call, dollars(row.cost), row.tokens, result.sent_at)

    def _charge(self, call: Call, cost: Decimal, tokens: int, at: float) -> None:
        self.limiter.charge(call.caller, call.session, cost, tokens, at)
        if call.kind == "keepalive":
            self.limiter.charge_replay(call.caller, cost, at)


def _ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
