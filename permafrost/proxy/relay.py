"""Relay: gives the client the reply as it comes, and lets it see when that is not whole.

The bytes that would tell the client that the reply is complete are held back until `finish`.
"""

import re

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from permafrost.dialects.chat import UsageHider
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import Scanner, scanner_for
from permafrost.proxy.send import Answered
from permafrost.transport.bypass import Bypass
from permafrost.transport.clocks import steady
from permafrost.transport.listener import Request
from permafrost.transport.relay import BodyEnd, Relay, encoding_of, is_stream
from permafrost.upstream import blame, headers
from permafrost.upstream.call import Ending, ending_for
from permafrost.upstream.meter import MAX_STEP

MAX_HELD_BYTES = 256 * 1024  # after the closing event

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


class Delivery:
    def __init__(self, http: Request, answered: Answered, clock: IReactorTime) -> None:
        response, call = answered.response, answered.result.call
        self._http = http
        self._clock = clock
        self._first_token_s: float | None = None
        self._response = response
        self._result = answered.result
        self._capture = answered.capture
        self._on_begun = answered.on_begun
        self._meter = answered.meter
        self._until_reading = 0  # bytes
        self._over_budget: Refusal | None = None
        waited_s = answered.result.first_byte_s or 0
        self._relay = Relay(response, self._deliver, clock, call.setup.config.timeouts, waited_s)
        readable = self._relay.decode is not None or encoding_of(response) in ("", "identity")
        self._streamed = readable and is_stream(response)
        scans = call.target.spends and response.code < 300 and readable
        self._scanner = scanner_for(call.target.dialect, self._streamed) if scans else None
        if self._scanner:
            self._scanner.code_is_free = call.code_is_free
        self._hider = UsageHider() if scans and answered.hides_usage and self._streamed else None
        self._secret = answered.result.attempt.to.secret.encode()  # blanked if an error quotes it
        self._is_error = response.code >= 300
        self._decided: Deferred[BodyEnd] = Deferred(lambda _: self._relay.stopProducing())
        self._ended: Deferred[None] = Deferred(lambda _: self._relay.stopProducing())
        self._held_back: bytearray | None = None
        self._left: int | None = None
        self._tail = b"\n\n"
        self._unchecked = self._error = b""

    async def relay(self) -> Ending:
        """Returns once the outcome is known, whatever that is."""
        try:
            self._begin()
            end = await self._decided
        except Exception as error:
            self._relay.stopProducing()
            self._close_scanner()
            ending = ending_for(error, self._http.interrupted)
        else:
            self._close_scanner()
            ending = self._ending_for(end)
            if self._scanner and self._relay.only_kept_alive and not self._scanner.has_output:
                self._scanner.failed = True  # the provider never began, so it bills nothing
        if self._meter:
            self._meter.close(self._scanner)
        return replace(
            ending, scanner=self._scanner, relayed=True, first_token_s=self._first_token_s
        )

    async def finish(self, ending: Ending) -> None:
        http, refusal = self._http, ending.refusal
        held_back, self._held_back = self._held_back or b"", None
        last = bytes(held_back) + self._unchecked + (self._hider.rest() if self._hider else b"")
        self._hider = self._capture = None  # this is in a cycle, and would keep the body
        if http.gone or http.interrupted:
            self._relay.stopProducing()
        if last and not http.gone:
            http.write(last)
        await self._ended
        if http.gone:
            return
        http.unregisterProducer()
        if ending.outcome in ("client_stalled", "client_left"):
            http.channel.abort()
        elif refusal is None:
            http.finish()
        else:  # with the last chunk withheld, no client can take this for a whole reply
            # Anything written after half an event would be read as the rest of it.
            if self._streamed and self._is_between_events():
                dialect = self._result.call.target.dialect
                http.write(dialect.error_event(refusal.status, refusal.message))
            http.loseConnection()

    def _begin(self) -> None:
        http, response, relay = self._http, self._response, self._relay
        relay.ended.addBoth(self._on_end)
        http.setResponseCode(response.code)
        for name, values in headers.for_client(response.headers, self._secret.decode()):
            http.responseHeaders.setRawHeaders(name, values)
        if relay.decode:
            http.responseHeaders.removeHeader(b"content-encoding")
        elif isinstance(response.length, int) and not self._streamed:
            self._left = response.length
            http.setHeader("content-length", str(response.length))
        http.write(b"")
        http.registerProducer(relay, True)
        relay.start()
        if self._meter and not self._decided.called:
            self._meter.reservation.on_refusal = self._stop_for_budget
            self._stop_for_budget()

    def _stop_for_budget(self) -> None:
        """The stream ends between two events, where the client can be told why."""
        refusal = self._meter.reservation.refusal if self._meter else None
        if refusal and not self._decided.called:
            self._over_budget = refusal
            self._catch_up()
            # A reply whose model has stopped costs no more.
            has_stopped = self._scanner and (self._scanner.finished or self._scanner.final)
            if not has_stopped and (self._is_between_events() or not self._streamed):
                self._relay.end("cut")

    def _is_between_events(self) -> bool:
        return self._tail.replace(b"\r\n", b"\n").endswith((b"\n\n", b"\r\r"))

    def _close_scanner(self) -> None:
        if self._scanner:
            self._catch_up()
            self._scanner.close()
            self._note_begun()

    def _deliver(self, data: bytes) -> None:
        self._catch_up()
        if self._over_budget and (found := _EVENT_END.search(self._tail[-2:] + data)):
            end = max(0, found.end() - 2)
            self._pass_on(data[:end])
            self._stop_for_budget()
            if self._relay.ended.called:
                return
            data = data[end:]
        self._pass_on(data)
        self._until_reading -= len(data)
        if self._scanner and not self._decided.called:
            if self._until_reading < 0:
                self._until_reading = self._meter.read(self._scanner) if self._meter else MAX_STEP
            if self._only_flows(self._scanner):
                self._open_bypass()

    def _only_flows(self, scanner: Scanner) -> bool:
        """Whether more output would only have to be measured and passed on."""
        is_edited = self._hider or self._relay.decode or scanner.failed or not self._http.chunked
        is_beginning = self._on_begun or self._first_token_s is None or self._relay.only_kept_alive
        is_ending = self._over_budget or self._decided.called
        is_watched = self._capture or is_beginning or is_ending
        return not (is_edited or is_watched) and self._is_between_events()

    def _open_bypass(self) -> None:
        if self._relay.bypass is None:
            telling, now = self._result.call.target.dialect.telling, steady(self._clock).seconds
            self._relay.bypass = Bypass(self._http.write_chunks, telling.search, now)
        self._relay.bypass.room = self._until_reading

    def _catch_up(self) -> None:
        """With the events that have gone by the bypass, which is left shut."""
        if self._scanner and self._relay.bypass and (passed := self._relay.bypass.shut()):
            self._scanner.feed(passed)
            self._until_reading -= len(passed)

    def _pass_on(self, data: bytes) -> None:
        scanner = self._scanner
        self._tail = data[-4:] if len(data) >= 4 else (self._tail + data)[-4:]
        if self._left is not None:
            self._left -= len(data)
        if self._is_error and self._secret:
            self._error += data[: blame.ERROR_BYTES - len(self._error)]
            data = self._blanked(data)
        if self._capture:
            self._capture.add(data, self._streamed)
        if scanner and not self._decided.called:
            scanner.feed(data)
            if self._first_token_s is None and self._streamed and scanner.has_output:
                self._first_token_s = (
                    steady(self._clock).seconds() - self._result.call.started_steady
                )
            if self._on_begun:
                self._note_begun()
            if scanner.failed and self._secret:
                data = data.replace(self._secret, b"*" * len(self._secret))
            if self._hider:
                data = self._hider.feed(data)
            if scanner.complete or self._left == 0:
                self._held_back = bytearray(data)
                if scanner.complete:
                    self._decided.callback("ended")
                return
        elif self._hider:
            data = self._hider.feed(data)
        if self._held_back is None:
            self._http.write_on(data)
        elif len(self._held_back) < MAX_HELD_BYTES:
            self._held_back += data

    def _note_begun(self) -> None:
        scanner = self._scanner
        if self._on_begun and scanner and scanner.begun and not scanner.failed:
            begun, self._on_begun = self._on_begun, None
            usage = scanner.usage if scanner.hit_given else scanner.usage.with_hit_unknown()
            begun(usage if self._result.attempt.purpose == "first" else None)

    def _blanked(self, data: bytes) -> bytes:
        """The end is kept back, in case the secret lies across two chunks."""
        data = (self._unchecked + data).replace(self._secret, b"*" * len(self._secret))
        safe = max(0, len(data) - len(self._secret) + 1)
        self._unchecked = data[safe:]
        return data[:safe]

    def _on_end(self, end: BodyEnd | Failure) -> None:
        if not self._decided.called:
            if isinstance(end, Failure):
                self._decided.errback(end)
            else:
                self._decided.callback(end)
        if not self._ended.called:
            self._ended.callback(None)

    def _ending_for(self, end: BodyEnd) -> Ending:
        scanner = self._scanner
        # In these cases only the content can tell that the body is whole.
        unframed = self._streamed or end == "closed" or self._relay.decode
        ended_early = unframed and scanner and not (scanner.complete or scanner.failed)
        if end == "stalled":
            return Ending("client_stalled")
        if end == "silent":
            seconds = self._result.call.setup.config.timeouts.silence_s
            message = f"The upstream was silent for {seconds:g} s."
            return Ending("upstream_timeout", Refusal(504, message))
        if end == "no_event":
            seconds = self._result.call.setup.config.timeouts.first_byte_s
            message = f"The upstream did not begin its reply within {seconds:g} s."
            return Ending("upstream_timeout", Refusal(504, message))
        if end == "cut" and self._over_budget:
            return Ending("refused", self._over_budget)
        if end == "cut" or ended_early:
            message = "The upstream's reply ended before it was complete."
            return Ending("upstream_failed", Refusal(502, message))
        if self._is_error or (
            scanner and (scanner.failed or scanner.gave_up or not scanner.complete)
        ):
            return Ending("upstream_error", bad_key=blame.names_a_bad_key(self._error))
        return Ending("ok")
