"""The one loop that sends a call: within the limits, with its row open, and again if need be."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from twisted.web.iweb import IResponse

from permafrost.align.cache_control import has_a_marker
from permafrost.ledger.pricing import new_id
from permafrost.ledger.rows import dollars
from permafrost.telemetry.logs import log
from permafrost.tenants.in_flight import Amount, Reservation
from permafrost.transport.client import UpstreamFailed
from permafrost.transport.clocks import steady
from permafrost.transport.relay import discard, read_start
from permafrost.upstream import charges, headers
from permafrost.upstream.attempts import fallback_for, next_attempt
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.call import Attempt, Call, Cleanup, Destination, Payload, Result
from permafrost.upstream.limiter import Limiter

MAX_ERROR_BYTES = 16 * 1024

# It is given the attempt, and the start of the provider's error if a rewrite was refused.
Prepare = Callable[[Attempt, bytes], Awaitable[Payload]]


@dataclass
class Dispatcher:
    limiter: Limiter
    bookkeeper: Bookkeeper
    clock: IReactorTime

    async def send(
        self,
        call: Call,
        to: Destination,
        prepare: Prepare,
        results: list[Result],
        cleanup: Cleanup,
    ) -> tuple[IResponse, Payload]:
        """The last attempt's reply. However this ends, `results` has each attempt that began."""
        place, reserved = cleanup.enter_context(ExitStack()), None
        if call.target.spends:
            await self.limiter.take_place(call, to, place)
            reserved = self.limiter.reserve(call, to, cleanup)
            call = replace(call, caller=reserved.caller)
        fallback = fallback_for(call, to, self.clock.seconds())
        attempt, error = Attempt("first", to), b""
        while True:
            payload = await prepare(attempt, error)
            try:
                response = await self._try(call, attempt, payload, reserved, results)
            except UpstreamFailed:
                if not (following := next_attempt(results, fallback)):
                    raise
            else:
                if not (following := next_attempt(results, fallback)):
                    return response, payload
                if following.purpose == "unaligned":
                    timeouts = call.setup.config.timeouts
                    error = await read_start(response, MAX_ERROR_BYTES, self.clock, timeouts)
                else:
                    discard(response)
            if following.to is not attempt.to:
                place.close()
                await self.limiter.take_place(call, following.to, place)
                if reserved and reserved.is_free:  # the fallback may cost money
                    self.limiter.give_up(reserved)
                    reserved = self.limiter.reserve(call, following.to, cleanup)
            attempt = following

    async def _try(
        self,
        call: Call,
        attempt: Attempt,
        payload: Payload,
        reserved: Reservation | None,
        results: list[Result],
    ) -> IResponse:
        result = Result(
            call=call,
            attempt=attempt,
            planned=payload.planned,
            cache_use=payload.cache_use,
            row_id=results[0].row_id if results else new_id(self.clock.seconds()),
            sent_at=self.clock.seconds(),
            sent_steady=steady(self.clock).seconds(),
            reservation=reserved,
            marked=bool(attempt.to.upstream.profile.keeps_markers)
            and has_a_marker(payload.outgoing.body),
        )

        def note_sent() -> None:
            nonlocal result
            result = replace(result, reached=True)

        def note_dropped() -> None:
            nonlocal result
            result = replace(result, sent_twice=result.reached, reached=False)

        try:
            # Nothing is stored for a key that may be made up, until the provider has accepted it.
            if reserved and self.bookkeeper.knows(call.caller):
                result = replace(result, row_is_open=True)
                row = charges.guessed_row(result, "open")
                self.limiter.meter(reserved, Amount(dollars(row.cost), row.tokens), counted=False)
                await self.bookkeeper.keep_open(row, reserved)
                if attempt.purpose == "first":
                    self.limiter.confirm(reserved)
            result = replace(
                result, sent_at=self.clock.seconds(), sent_steady=steady(self.clock).seconds()
            )
            response = await _request(call, attempt.to, payload, note_sent, note_dropped)
            waited = steady(self.clock).seconds() - result.sent_steady
            result = replace(result, status=response.code, reached=True, first_byte_s=waited)
            if reserved and response.code < 300 and not result.row_is_open:
                result = replace(result, row_is_open=True)
                self.bookkeeper.keep_open(charges.guessed_row(result, "open"), reserved)
            return response
        except UpstreamFailed as failure:
            result = replace(result, reached=result.reached and failure.reached)
            raise
        finally:
            results.append(result)


async def _request(
    call: Call,
    to: Destination,
    payload: Payload,
    note_sent: Callable[[], None],
    note_dropped: Callable[[], None],
) -> IResponse:
    target, outgoing = call.target, payload.outgoing
    url = to.upstream.url_of(target.route, target.path).encode()
    secret = to.key_for(call.caller)
    query = headers.query_for_upstream(call.envelope.query, target.dialect.name, secret)
    betas = None if outgoing.betas == call.client.betas else outgoing.betas
    response = await call.setup.connectors[to.name].send(
        target.method,
        url + b"?" + query if query else url,
        headers.for_upstream(
            call.envelope.headers, betas, secret, to.upstream.profile, call.affinity
        ),
        outgoing.body,
        note_sent,
        note_dropped,
    )
    if response.code in (401, 402) and to.secret:
        log("credential_refused", LogLevel.error, upstream=to.served_by, status=response.code)
    return response
