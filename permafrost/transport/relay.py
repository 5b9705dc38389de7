"""Carries a reply's body from the upstream to the client, a chunk at a time, with back-pressure."""

from collections.abc import Callable
from typing import Any, Literal

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IPushProducer, IReactorTime
from twisted.internet.protocol import Protocol
from twisted.web.client import ResponseDone
from twisted.web.http import PotentialDataLoss
from twisted.web.iweb import IResponse
from zope.interface import implementer

from permafrost.config.schema import Timeouts
from permafrost.dialects import scanning
from permafrost.transport import encodings
from permafrost.transport.bypass import Bypass
from permafrost.transport.clocks import steady

BodyEnd = Literal["ended", "closed", "cut", "silent", "stalled", "no_event"]


@implementer(IPushProducer)
class Relay(Protocol):
    """`ended` fires with how the body ended. Cancelling it closes the upstream's connection."""

    transport: Any

    def __init__(
        self,
        response: IResponse,
        deliver: Callable[[bytes], object],
        clock: IReactorTime,
        timeouts: Timeouts,
        waited_s: float = 0,
    ) -> None:
        """`waited_s` is how much of the time for a stream's first event the headers took."""
        self.ended: Deferred[BodyEnd] = Deferred(lambda _: self._stop())
        self.decode = encodings.reply_decoder(encoding_of(response))
        self.bypass: Bypass | None = None  # what it takes is not delivered
        self._response = response
        self._deliver = deliver
        self._clock = steady(clock)
        self._timeouts = timeouts
        self._paused = False
        self._stopped = False
        self._active_at = self._clock.seconds()
        self._timer: IDelayedCall | None = None
        self._event_due: float | None = None
        self._before_event = b""  # the last few bytes
        if is_stream(response) and (self.decode or encoding_of(response) in ("", "identity")):
            self._event_due = self._active_at + timeouts.first_byte_s - waited_s

    @property
    def only_kept_alive(self) -> bool:
        """Whether the stream has had comments or pings and no more, as it does while queued."""
        return self._event_due is not None and bool(self._before_event)

    def start(self) -> Deferred[BodyEnd]:
        self._watch()
        self._response.deliverBody(self)
        return self.ended

    def dataReceived(self, data: bytes) -> None:
        if self._stopped:
            return
        if not self._paused:
            self._active_at = self._clock.seconds()
        try:
            data = self.decode(data) if self.decode else data
        except encodings.ERRORS:
            self.end("cut")
            return
        if self._event_due is not None:
            self._look_for_event(data)
        try:
            self._deliver(data)
        except Exception as error:  # Twisted would drop the connection, as if the upstream had
            self._stop()
            self.ended.errback(error)

    def connectionLost(self, reason: Any = None) -> None:
        # A body that ends only by closing may be whole; whoever reads it has to tell.
        endings: dict[object, BodyEnd] = {ResponseDone: "ended", PotentialDataLoss: "closed"}
        self.end(endings.get(reason.type, "cut"))

    def pauseProducing(self) -> None:
        if not self._stopped:
            self._set_paused(True)
            self.transport.pauseProducing()

    def resumeProducing(self) -> None:
        if not self._stopped:
            self._set_paused(False)
            self.transport.resumeProducing()

    def stopProducing(self) -> None:
        self.ended.cancel()

    def end(self, ending: BodyEnd) -> None:
        if not self._stopped:
            self._stop()
            self.ended.callback(ending)

    def _look_for_event(self, data: bytes) -> None:
        seen = self._before_event + data
        self._before_event = seen[-4:]
        if scanning.count(seen, b"data:") > scanning.count(seen, b'"ping"'):
            self._event_due = None

    def _stop(self) -> None:
        self._stopped = True
        if self.bypass:
            self.bypass.room = 0
        if self._timer and self._timer.active():
            self._timer.cancel()
        if self.transport:
            self.transport.stopProducing()  # does nothing once the body is whole

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused, self._active_at = paused, self._clock.seconds()
            self._watch()

    def _watch(self) -> None:
        """One timer for the whole stream, moved on when it fires: a chunk only notes the time."""
        if self._timer and self._timer.active():
            self._timer.cancel()
        if self.bypass and not self._paused:
            self._active_at = max(self._active_at, self.bypass.used_at)
        allowed = self._timeouts.stalled_client_s if self._paused else self._timeouts.silence_s
        left = self._active_at + allowed - self._clock.seconds()
        for_event = left if self._event_due is None else self._event_due - self._clock.seconds()
        if left > 0 and for_event > 0:
            self._timer = self._clock.callLater(min(left, for_event), self._watch)
        elif left > 0:
            self.end("no_event")
        else:
            self.end("stalled" if self._paused else "silent")


def encoding_of(response: IResponse) -> str:
    values = response.headers.getRawHeaders(b"content-encoding", [b""])
    return str(values[-1].decode("latin-1").strip().lower())


def is_stream(response: IResponse) -> bool:
    kind = response.headers.getRawHeaders(b"content-type", [b""])[-1]
    return bool(kind.lower().startswith(b"text/event-stream"))


def discard(response: IResponse) -> None:
    response.deliverBody(_Unwanted())


class _Unwanted(Protocol):
    transport: Any

    def connectionMade(self) -> None:
        self.transport.stopProducing()


async def read_start(
    response: IResponse, limit: int, clock: IReactorTime, timeouts: Timeouts
) -> bytes:
    """The first bytes of a body that will not be relayed."""
    kept = bytearray()

    def keep(data: bytes) -> None:
        kept.extend(data[:limit])
        if len(kept) >= limit:
            relay.end("cut")

    relay = Relay(response, keep, clock, timeouts)
    await relay.start()
    return bytes(kept)
