"""An HTTP/1.1 listener that bounds what it accepts, refuses before reading a body, and drains."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from io import BytesIO
from itertools import count
from typing import Any, Protocol
from urllib.parse import parse_qs

import msgspec
from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.internet.interfaces import (
    IDelayedCall,
    IProtocolNegotiationFactory,
    IReactorTime,
    ISSLTransport,
)
from twisted.internet.protocol import ServerFactory
from twisted.web import http
from zope.interface import implementer

from permafrost.config.schema import MIB, Limits, Timeouts
from permafrost.dialects.refusal import Refusal
from permafrost.telemetry.logs import log_error
from permafrost.tenants.roles import Actor
from permafrost.tenants.shares import ASKER, STRANGERS, Asker, Shares
from permafrost.transport import uploads
from permafrost.transport.descriptors import SPARE
from permafrost.transport.door import Door
from permafrost.warmth.timers import cancel

MAX_HEADER_BYTES = 64 * 1024
PIECE_BYTES = 2 * MIB  # a buffer may be copied whenever it grows
LARGE_READ_BYTES = 32 * 1024  # it is kept as it came, and smaller ones are gathered
IDLE_S = 120  # a kept-alive connection with no request
LINGER_S = 10  # for a refused upload to end, so that its sender gets to read the refusal

Handler = Callable[["Request"], Coroutine[Any, Any, None]]


class Router(Protocol):
    def admit(self, request: "Request") -> Handler:
        """Called once the headers are in. Raises Refusal."""

    def refused(self, request: "Request", refusal: Refusal) -> None:
        """The request was turned away before its handler could run."""

    def error_body(self, request: "Request", refusal: Refusal) -> bytes:
        """In the form that the request's sender expects."""


@dataclass
class Label:
    """What the router has found out, for the log line."""

    route: str = "unknown"
    key: str = ""
    party: str = STRANGERS  # whose share of the common limits it takes


class Request(http.Request):
    channel: "Channel"
    actor: Actor  # set for the handlers of the admin routes

    def __init__(self, channel: "Channel", queued: object = None) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)
        self.site: Site = channel.factory
        self.label = Label()
        self.gone = False
        self.interrupted = False
        self.query = b""
        self._pieces: list[bytes] = []
        self._body = BytesIO()
        self._held = self._held_at_turn = 0
        self.asker = Asker(STRANGERS, "")
        self._has_place = False
        self._handler: Handler | None = None
        self._refusal: Refusal | None = None
        self._running: Deferred[None] | None = None

    def header_values(self, name: bytes) -> list[bytes]:
        return list(self.requestHeaders.getRawHeaders(name, []))

    @property
    def arguments(self) -> dict[str, str]:
        """Those of the query, without a key. The values of one that is repeated are joined."""
        found = parse_qs(self.query.decode("latin-1"), keep_blank_values=True)
        return {name: ",".join(values) for name, values in found.items() if name != "key"}

    def take_pieces(self) -> list[bytes]:
        """May be called once. The body counts against the buffer limit until it is released."""
        pieces, self._pieces = self._pieces, []
        if self._body.tell():
            pieces.append(self._body.getvalue())
            self._body = BytesIO()
        return pieces

    def hold(self, size: int) -> None:
        buffer, limit = self.site.buffer, self.site.limits.buffered_mib * MIB
        if size and not buffer.allows(self.asker, size, limit, self._held):
            raise Refusal(503, "Too many request bodies are waiting to be sent.", retry_after=1)
        buffer.add(self.asker, size)
        self._held += size

    def release_body(self) -> None:
        self.site.buffer.add(self.asker, -self._held)
        self._held, self._pieces, self._body = 0, [], BytesIO()

    def write_on(self, data: bytes) -> None:
        """More of a reply that has begun."""
        if not self.chunked:
            self.write(data)
        elif data and not self.gone:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))  # type: ignore[union-attr]

    @property
    def write_chunks(self) -> Callable[[bytes], object]:
        """For more of a chunked reply, already framed."""
        return self.transport.write  # type: ignore[union-attr]

    def answer(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        if not self.gone:
            self.setResponseCode(status)
            self.setHeader("content-type", content_type)
            self.setHeader("content-length", str(len(body)))
            self.setHeader("cache-control", "no-store")
            self.write(body)
            self.finish()

    def answer_json(self, value: object, status: int = 200) -> None:
        self.answer(status, as_json(value))

    def refuse(self, refusal: Refusal) -> None:
        for name, value in refusal.headers.items():
            self.setHeader(name, value)
        self.answer(refusal.status, self.site.router.error_body(self, refusal))

    def interrupt(self) -> None:
        """Cancels its handler, because the service is shutting down."""
        self.interrupted = True
        if self._running:
            self._running.cancel()

    def gotLength(self, length: int | None) -> None:
        self.content = BytesIO()
        self.method, target = self.channel.request_line
        self.path, _, self.query = target.partition(b"?")
        try:
            self._handler = self.site.router.admit(self)
            self._check_size(length or 0)
            self._take_place()
        except Refusal as refusal:
            self.turn_away(refusal, early=length != 0)
        else:
            self.channel.allow(self.site.timeouts.body_s, "The request's body took too long.")

    def handleContentChunk(self, data: bytes) -> None:
        if self._refusal is None:
            try:
                self._check_size(self._held + len(data))
                self.hold(len(data))
                # All of a huge body's reads, kept apart, would leave the heap that much larger.
                is_kept = len(data) >= LARGE_READ_BYTES and self._held <= PIECE_BYTES
                if is_kept or self._body.tell() >= PIECE_BYTES:
                    self._pieces = self.take_pieces()
                if is_kept:
                    self._pieces.append(data)
                else:
                    self._body.write(data)
                self._take_turns()
            except Refusal as refusal:
                self.turn_away(refusal, early=True)

    def turn_away(self, refusal: Refusal, early: bool) -> None:
        """An early refusal is written at once, while the rest of the body is read and discarded."""
        self._refusal = refusal
        self._give_back()
        self.site.router.refused(self, refusal)
        if early:
            self.requestHeaders.removeHeader(b"expect")
            self.channel.refuse(refusal, self.site.router.error_body(self, refusal))

    def process(self) -> None:
        self.channel.begin_reply()
        if self.channel.refused:
            self.loseConnection()
        elif self._refusal:
            self.refuse(self._refusal)
        elif self._handler:
            self._running = Deferred.fromCoroutine(self._run(self._handler))

    def connectionLost(self, reason: object) -> None:
        super().connectionLost(reason)
        self.gone = True
        if self._running:
            self._running.cancel()
        elif self._handler and not self._refusal:
            self.turn_away(Refusal(499, "The client left before its body had come."), early=False)

    async def _run(self, handler: Handler) -> None:
        ASKER.set(self.asker)
        try:
            await handler(self)
        except Refusal as refusal:
            self.refuse(refusal)
        except CancelledError:
            pass
        except Exception as error:
            log_error("internal_error", error)
            if self.startedWriting:
                self.loseConnection()
            else:
                self.refuse(Refusal(500, "An internal error; the service's log says where."))
        finally:
            self._give_back()
            self._handler = None

    def _take_place(self) -> None:
        """Health checks and the operator need none, so they are answered when all are taken."""
        site, label = self.site, self.label
        self.asker = Asker(label.party, label.key or label.party, next(site.arrivals))
        if label.key:
            if not site.places.allows(self.asker, 1, site.limits.connections):
                raise Refusal(503, "The service has too many connections.", retry_after=1)
            site.places.add(self.asker, 1)
            self._has_place = True
        if label.key or label.party != STRANGERS:
            site.door.busy(self.channel)

    def _take_turns(self) -> None:
        is_one_of_many = self.site.buffer.of(self.asker) > self._held
        if is_one_of_many and self._held - self._held_at_turn >= uploads.PIECE_BYTES:
            self._held_at_turn = self._held
            self.site.uploads.wait(self.transport, self.asker)  # type: ignore[arg-type]

    def _give_back(self) -> None:
        self.release_body()
        if self._has_place:
            self._has_place = False
            self.site.places.add(self.asker, -1)

    def _check_size(self, size: int) -> None:
        if size > self.site.limits.body_mib * MIB:
            raise too_large(self.site.limits)


def allowed(request: Request, handlers: Mapping[bytes, Handler]) -> Handler:
    if request.method not in handlers:
        raise Refusal(405, f"This route takes {b' or '.join(handlers).decode()}.")
    return handlers[request.method]


def as_json(value: object) -> bytes:
    """Amounts of money are written as numbers, with every digit."""
    return msgspec.json.format(msgspec.json.Encoder(decimal_format="number").encode(value)) + b"\n"


def too_large(limits: Limits) -> Refusal:
    return Refusal(413, f"The request body is larger than {limits.body_mib} MiB.")


class Channel(http.HTTPChannel):
    """Twisted's own time-out restarts with every byte, so a slow drip needs these deadlines."""

    requestFactory: Any = Request
    factory: "Site"
    MAX_LENGTH = totalHeadersSize = MAX_HEADER_BYTES

    def __init__(self) -> None:
        super().__init__()
        self.request_line = b"", b""
        self.refused = False
        self.idle = True
        self._reading = False
        self._closing = False
        self._timer: IDelayedCall | None = None
        self._due = 0.0
        self._action: Callable[[], object] | None = None

    def connectionMade(self) -> None:
        super().connectionMade()
        self.factory.channels.add(self)
        self._after(IDLE_S, self.loseConnection)
        self.factory.door.idle(self)

    def dataReceived(self, data: bytes) -> None:
        if self._closing:
            return
        if self.idle and not data.isspace():
            self._begin_request()
        super().dataReceived(data)

    def lineReceived(self, line: bytes) -> None:
        if self._closing:
            return
        if line:
            self._begin_request()
        is_first = not self.requests
        super().lineReceived(line)
        if is_first and len(words := line.split(b" ")) == 3:
            self.request_line = words[0], words[1]

    def requestDone(self, request: Request) -> None:
        self.idle = True
        self.factory.door.idle(self)
        self._after(max(IDLE_S, self.factory.timeouts.stalled_client_s), self.loseConnection)
        super().requestDone(request)
        if self.idle and self.factory.draining:
            self.loseConnection()

    def connectionLost(self, reason: Any = None) -> None:
        super().connectionLost(reason)
        self._after(None)
        cancel(self._timer)
        self.factory.closed(self)

    def loseConnection(self) -> None:
        if not self._closing:  # a client that has stopped reading would hold it open for ever
            self._closing = True
            self._after(self.factory.timeouts.stalled_client_s, self.abort)
            if self._reading and not self.refused:  # Twisted's parser has answered with a 400
                self._request().turn_away(Refusal(400, "The request is not valid HTTP."), False)
            super().loseConnection()
            transport: Any = self.transport
            if ISSLTransport.providedBy(self.transport):
                # Twisted would wait for the client's own TLS close, which an idle one never sends.
                transport.transport.loseConnection()

    def lineLengthExceeded(self, line: bytes) -> None:
        self._turn_away(Refusal(431, f"A header is longer than {MAX_HEADER_BYTES:,} bytes."))

    def give_way(self) -> None:
        if self._reading and not (self.refused or self._closing):
            self._turn_away(Refusal(503, "The service has too many connections.", retry_after=1))
        self.loseConnection()

    def abort(self) -> None:
        self.transport.abortConnection()  # type: ignore[union-attr]

    def allow(self, seconds: float, message: str) -> None:
        self._after(seconds, lambda: self._turn_away(Refusal(408, message)))

    def begin_reply(self) -> None:
        self._reading = False
        self.factory.door.busy(self)
        self._after(None)

    def refuse(self, refusal: Refusal, body: bytes) -> None:
        lines = [
            b"HTTP/1.1 %d %b" % (refusal.status, HTTPStatus(refusal.status).phrase.encode()),
            b"Content-Type: application/json",
            b"Content-Length: %d" % len(body),
            b"Connection: close",
            *(f"{name}: {value}".encode() for name, value in refusal.headers.items()),
        ]
        self.write(b"\r\n".join([*lines, b"", body]))
        self.refused = True
        self.factory.door.idle(self)
        self._after(LINGER_S, self.loseConnection)

    def _turn_away(self, refusal: Refusal) -> None:
        self._request().turn_away(refusal, early=True)
        self.loseConnection()

    def _request(self) -> Request:
        request: Request = self.requests[-1] if self.requests else Request(self)
        return request

    def _begin_request(self) -> None:
        if self.idle:
            self.idle, self._reading = False, True
            self.allow(self.factory.timeouts.headers_s, "The request's headers took too long.")

    def _after(self, seconds: float | None, action: Callable[[], object] | None = None) -> None:
        """Deadlines come and go with each request, so the timer is moved only when it must be."""
        clock, self._action = self.factory.clock, action
        if seconds is not None:
            self._due = clock.seconds() + seconds
            if self._timer is None or self._timer.getTime() > self._due:
                cancel(self._timer)
                self._timer = clock.callLater(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, left = None, self._due - self.factory.clock.seconds()
        if self._action and left > 0:
            self._timer = self.factory.clock.callLater(left, self._on_timer)
        elif self._action:
            self._action()


@implementer(IProtocolNegotiationFactory)
class Site(ServerFactory):
    protocol: Any = Channel
    noisy = False

    def __init__(
        self,
        router: Router,
        reactor: IReactorTime,
        clock: IReactorTime,
        limits: Limits,
        timeouts: Timeouts,
        buffer: Shares | None = None,
    ) -> None:
        """`buffer` counts the bytes of the bodies in memory."""
        self.router = router
        self.clock = clock
        self.limits = limits
        self.timeouts = timeouts
        self.channels: set[Channel] = set()
        self.door = Door(clock, lambda: self.limits.connections + SPARE - len(self.channels))
        self.uploads = uploads.Uploads(lambda resume: reactor.callLater(0, resume))
        self.buffer, self.places, self.arrivals = buffer or Shares(), Shares(), count()
        self.leaving = False  # it still serves, but tells a load balancer not to come
        self.draining = False
        self._waiting: list[Deferred[None]] = []

    def acceptableProtocols(self) -> list[bytes]:
        """With none, the TLS handshake fails for every client that offers ALPN."""
        return [b"http/1.1"]

    def log(self, request: Request) -> None:
        """Twisted's access log is not kept: it would print a key in the query."""

    @property
    def buffered(self) -> int:
        return self.buffer.total

    def drain(self) -> Deferred[None]:
        """Close each connection once its reply is out. Fires when none is left."""
        self.leaving = self.draining = True
        for channel in [channel for channel in self.channels if channel.idle]:
            channel.loseConnection()
        if not self.channels:
            return succeed(None)
        self._waiting.append(Deferred())
        return self._waiting[-1]

    def abort(self) -> None:
        for channel in list(self.channels):
            channel.abort()

    def closed(self, channel: Channel) -> None:
        self.channels.discard(channel)
        self.door.left(channel)
        self.uploads.left(channel.transport)  # type: ignore[arg-type]
        while self._waiting and not self.channels:
            waiting = self._waiting.pop()
            if not waiting.called:
                waiting.callback(None)
