"""One proxied request: read, align, forward, relay and, exactly once on every way out, settle."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.web.iweb import IResponse

from permafrost.config.settings import MIB, Config
from permafrost.dialects import client, messages
from permafrost.dialects.messages import Body
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.books import Books
from permafrost.lineage import passage
from permafrost.lineage.passage import Arrival, Outgoing, Terms
from permafrost.profiles import Route
from permafrost.tenants.keys import cache_group
from permafrost.web import encodings, headers
from permafrost.web.delivery import Delivery
from permafrost.web.lineages import Lineages
from permafrost.web.logs import log_error, log_failure
from permafrost.web.metrics import Metrics
from permafrost.web.recorder import Recorder, Take
from permafrost.web.relay import read_start
from permafrost.web.settlement import Slip, settle
from permafrost.web.site import Request, too_large
from permafrost.web.upstream import Connector, UpstreamFailed
from permafrost.web.worker import Backlog, Worker

T = TypeVar("T")

# A body with more bytes or values than this is read in a thread, so that streams keep flowing.
INLINE_BYTES = 256 * 1024
INLINE_COMMAS = 10_000
MAX_ERROR_BYTES = 16 * 1024


@dataclass(frozen=True)
class Parts:
    """What an exchange works with."""

    clock: IReactorTime
    connector: Connector
    lineages: Lineages
    books: Books
    metrics: Metrics
    recorder: Recorder
    parser: Worker


class Exchange:
    def __init__(
        self, request: Request, route: Route, off: bool, config: Config, parts: Parts
    ) -> None:
        self.slip = Slip(request.label.key, route, parts.clock.seconds())
        self._request = request
        self._config = config
        self._plan = config.plan("off" if off else None)
        self._parts = parts
        self._heavy = True
        self._forgotten = False
        self._interrupted = False
        self._work: Deferred[None] | None = None
        self._delivery = Delivery(request, self.slip, parts.clock, config.timeouts)

    async def run(self) -> None:
        slip = self.slip
        refusal: Refusal | None = None
        try:
            self._work = Deferred.fromCoroutine(self._serve())
            await self._work
        except UpstreamFailed as failure:
            slip.outcome = "upstream_timeout" if failure.status == 504 else "upstream_failed"
            slip.reached, refusal = failure.reached, failure
        except Refusal as own:
            slip.outcome, refusal = "refused", own
        except CancelledError:
            if self._interrupted:
                slip.outcome = "shutdown"
                refusal = Refusal(503, "The service is shutting down.", retry_after=1)
            else:
                slip.outcome = "ok" if self._delivery.is_whole else "client_left"
        except Exception as error:
            log_error("internal_error", error)
            slip.outcome = "internal_error"
            refusal = Refusal(500, "An internal error; the service's log says where.")
        refusal = refusal or self._delivery.failure
        if refusal:
            slip.status, slip.reason = slip.status or refusal.status, refusal.message
        try:
            self._settle()
        finally:
            self._delivery.finish(refusal)

    def interrupt(self) -> None:
        """End the exchange now, and tell the client why."""
        self._interrupted = True
        if self._work:
            self._work.cancel()

    def forget(self) -> None:
        """Store none of this request's text."""
        self._forgotten = True

    async def _serve(self) -> None:
        # Reading and sending is a call of its own, so that the body is freed when it returns.
        response = await self._forward()
        if not self._delivery.take:
            self._request.release_body()
        await self._delivery.relay(response)

    async def _forward(self) -> IResponse:
        slip, request = self.slip, self._request
        data = await self._decoded(request.take_body())
        if slip.route != "messages":
            return await self._send(data, None)

        sent_headers = headers.as_text(request.requestHeaders)
        if self._parts.recorder.is_on(slip.key):
            self._delivery.take = Take(slip.started, "/v1/messages", sent_headers, data)
        self._heavy = len(data) > INLINE_BYTES or data.count(b",") > INLINE_COMMAS
        body = await self._compute(lambda: messages.read(data))
        profile = self._config.upstream.profile
        slip.client = client.identify(sent_headers, body.prompt)
        slip.model = profile.model(body.model)
        slip.request_bytes = len(data)
        user_id = cache_group(self._config.share, slip.key)
        terms = Terms(slip.key, user_id, self._plan, profile, slip.model)

        if aligned := await self._align(body, terms):
            return await self._send_aligned(*aligned, terms)
        return await self._send(body.original if self._plan.mode == "off" else body.mended, None)

    async def _decoded(self, data: bytes) -> bytes:
        encoding = (self._request.getHeader(b"content-encoding") or b"").decode("latin-1").lower()
        if encoding in ("", "identity"):
            return data
        limit = self._config.limits.body_mib * MIB
        decoded = await self._compute(lambda: encodings.decode_request(data, encoding, limit))
        if len(decoded) > limit:
            raise too_large(self._config.limits)
        self._request.hold(len(decoded))
        return decoded

    async def _align(self, body: Body, terms: Terms) -> tuple[Arrival, Outgoing] | None:
        """None if the request has to go as it came."""
        slip, parts, prompt = self.slip, self._parts, body.prompt
        if prompt is None:
            return None
        try:
            arrival = await self._compute(lambda: passage.arrive(body, prompt, slip.client))
            family = await parts.lineages.find(slip.key, arrival)
            now = parts.clock.seconds()
            outgoing, way = await self._compute(
                lambda: passage.prepare(arrival, family, terms, now)
            )
        except CancelledError:
            raise
        except Exception as error:
            log_error("alignment_failed", error)
            parts.metrics.step_failures.labels("lineage").inc()
            return None
        slip.passage = way
        for step in way.failed:
            parts.metrics.step_failures.labels(step).inc()
        # Nothing is kept for a key until the provider has accepted it.
        known = family.parent is not None or parts.books.accepted(slip.key)
        if known and way.pins_are_new and not self._forgotten:
            await parts.lineages.remember(way.visit)
        slip.may_store = known
        return arrival, outgoing

    async def _send_aligned(self, arrival: Arrival, outgoing: Outgoing, terms: Terms) -> IResponse:
        slip, parts = self.slip, self._parts
        sticky = None if outgoing.betas == arrival.client.betas else outgoing.betas
        response = await self._send(outgoing.body, sticky)
        rewritten = slip.passage
        if response.code not in (400, 422) or rewritten is None:
            return response
        plain = passage.unaligned(arrival, rewritten, terms)
        slip.passage = passage.refused(rewritten)
        if plain == outgoing:
            return response

        error = await read_start(response, MAX_ERROR_BYTES, parts.clock, self._config.timeouts)
        response = await self._send(plain.body, None)
        slip.retried = True
        if response.code < 300:
            parts.metrics.rewrites_refused.inc()
            if terms.profile.overflow in error:
                slip.passage = passage.rebased(rewritten, (), "the context had no room for notes")
            else:
                why = "the provider refused the rewritten request"
                slip.passage = passage.rebased(rewritten, rewritten.suspects, why)
        return response

    async def _send(self, body: bytes, betas: tuple[str, ...] | None) -> IResponse:
        slip, request, parts = self.slip, self._request, self._parts
        path = request.path.decode().rstrip("/")
        url = self._config.upstream.url_of(slip.route, path).encode()
        url += b"?" + request.query if request.query else b""
        sent_at = parts.clock.seconds()
        if slip.sent_at is None:
            slip.sent_at = sent_at
            parts.metrics.added_latency.observe(sent_at - slip.started)
        slip.reached = True
        response = await parts.connector.send(
            request.method, url, headers.for_upstream(request.requestHeaders, betas), body
        )
        slip.first_byte_s = parts.clock.seconds() - sent_at
        parts.metrics.first_byte.observe(slip.first_byte_s)
        return response

    async def _compute(self, job: Callable[[], T]) -> T:
        if not self._heavy:
            return job()
        try:
            return await self._parts.parser.run(job)
        except Backlog:
            raise Refusal(503, "Too many large requests are waiting.", retry_after=1) from None

    def _settle(self) -> None:
        slip, parts, delivery = self.slip, self._parts, self._delivery
        if self._forgotten:
            slip = replace(slip, passage=None)
        elif delivery.take and slip.outcome == "ok":
            parts.recorder.keep(slip.key, delivery.take, delivery.streamed)
        delivery.close()
        visit = settle(slip, self._config, parts.books, parts.metrics, parts.clock.seconds())
        if visit:
            parts.lineages.remember(visit).addErrback(log_failure, "save_failed")
