"""Gives the client the upstream's reply as it comes, and lets it see when that is not whole."""

from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IResponse

from permafrost.config.settings import Timeouts
from permafrost.dialects.messages import error_event
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import StreamScanner, WholeScanner
from permafrost.web import headers
from permafrost.web.recorder import Take
from permafrost.web.relay import Ending, Relay, encoding_of
from permafrost.web.settlement import Slip
from permafrost.web.site import Request


class Delivery:
    def __init__(
        self, request: Request, slip: Slip, clock: IReactorTime, timeouts: Timeouts
    ) -> None:
        self.take: Take | None = None
        self.streamed = False
        self.failure: Refusal | None = None
        self._request = request
        self._slip = slip
        self._clock = clock
        self._timeouts = timeouts

    @property
    def is_whole(self) -> bool:
        """Whether the stream's closing event has been passed on."""
        scanner = self._slip.scanner
        return scanner is not None and scanner.complete and not scanner.failed

    async def relay(self, response: IResponse) -> None:
        request, slip = self._request, self._slip
        relay = Relay(response, self._deliver, self._clock, self._timeouts)
        readable = relay.decode is not None or encoding_of(response) in ("", "identity")
        kind = response.headers.getRawHeaders(b"content-type", [b""])[-1].lower()
        self.streamed = readable and kind.startswith(b"text/event-stream")
        slip.status = response.code
        if slip.route == "messages" and response.code < 300 and readable:
            slip.scanner = StreamScanner() if self.streamed else WholeScanner()

        request.setResponseCode(response.code)
        for name, values in headers.for_client(response.headers).getAllRawHeaders():
            request.responseHeaders.setRawHeaders(name, values)
        if relay.decode:
            request.responseHeaders.removeHeader(b"content-encoding")
        elif isinstance(response.length, int) and not self.streamed:
            request.setHeader("content-length", str(response.length))
        request.write(b"")
        request.registerProducer(relay, True)
        try:
            self._conclude(await relay.start())
        finally:
            if not request.gone:
                request.unregisterProducer()

    def close(self) -> None:
        if self._slip.scanner:
            self._slip.scanner.close()

    def finish(self, refusal: Refusal | None) -> None:
        request = self._request
        if request.gone:
            return
        if self._slip.outcome in ("client_stalled", "client_left"):
            request.channel.abort()
        elif refusal is None:
            request.finish()
        elif not request.startedWriting:
            request.refuse(refusal)
        else:  # with the last chunk withheld, no client can take this for a whole reply
            if self.streamed:
                request.write(error_event(refusal.status, refusal.message))
            request.loseConnection()

    def _deliver(self, data: bytes) -> None:
        self._request.write(data)
        if self._slip.scanner:
            self._slip.scanner.feed(data)
        if self.take:
            self.take.add(data)

    def _conclude(self, ending: Ending) -> None:
        slip, scanner = self._slip, self._slip.scanner
        self.close()
        ended_early = self.streamed and scanner and not (scanner.complete or scanner.failed)
        if ending == "stalled":
            slip.outcome = "client_stalled"
        elif self.streamed and self.is_whole:
            slip.outcome = "ok"
        elif ending == "silent":
            slip.outcome = "upstream_timeout"
            seconds = self._timeouts.silence_s
            self.failure = Refusal(504, f"The upstream was silent for {seconds:g} s.")
        elif ending == "cut" or ended_early:
            slip.outcome = "upstream_failed"
            self.failure = Refusal(502, "The upstream's reply ended before it was complete.")
        elif slip.status >= 400 or (scanner and not self.is_whole):
            slip.outcome = "upstream_error"
        else:
            slip.outcome = "ok"
