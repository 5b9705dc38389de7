"""Decides from a request's headers who may go where. Being on loopback grants nothing."""

from collections.abc import Callable, Mapping
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from permafrost.config.settings import Config
from permafrost.dialects.refusal import Refusal
from permafrost.profiles import Route
from permafrost.tenants import keys
from permafrost.tenants.rate import RateLimit
from permafrost.web.exchange import Exchange, Parts
from permafrost.web.logs import log
from permafrost.web.metrics import Metrics
from permafrost.web.site import Handler, Request
from permafrost.web.views import Views

_PROXIED: Mapping[bytes, tuple[bytes, Route]] = {
    b"/v1/messages": (b"POST", "messages"),
    b"/v1/messages/count_tokens": (b"POST", "count_tokens"),
    b"/v1/models": (b"GET", "models"),
}


class Routes:
    def __init__(
        self, config: Config, parts: Parts, views: Views, exchanges: set[Exchange]
    ) -> None:
        self.salt = b""
        self._config = config
        self._parts = parts
        self._exchanges = exchanges
        self._counting = RateLimit()
        self._open: dict[bytes, Handler] = {
            b"/permafrost/health": views.health,
            b"/permafrost/ready": views.ready,
        }
        self._keyed: dict[bytes, dict[bytes, Handler]] = {
            b"/permafrost/stats": {b"GET": views.stats},
            b"/permafrost/doctor": {b"GET": views.doctor},
            b"/permafrost/notes": {b"GET": views.notes},
            b"/permafrost/forget": {b"POST": views.forget},
            b"/permafrost/record": {
                b"POST": views.start_recording,
                b"DELETE": views.stop_recording,
            },
            b"/permafrost/recording": {b"GET": views.recording},
        }

    def admit(self, request: Request) -> Handler:
        path = request.path.rstrip(b"/")
        if path in self._open:
            return _allowed(request, dict.fromkeys((b"GET", b"HEAD"), self._open[path]))
        if path in self._keyed:
            request.label.route = path.rpartition(b"/")[2].decode()
            handler = _allowed(request, self._keyed[path])
            self._identify(request)
            return partial(self._logged, handler)
        if path not in _PROXIED:
            served = b", ".join([*_PROXIED, *self._open, *self._keyed]).decode()
            raise Refusal(404, f"There is no such route. These are served: {served}.")

        method, route = _PROXIED[path]
        request.label.route = route
        handler = _allowed(request, {method: partial(self._proxy, route, _wants_off(request))})
        self._identify(request)
        if request.site.draining:
            raise Refusal(503, "The service is shutting down.", retry_after=1)
        if route == "count_tokens":
            limit = self._config.limits.count_tokens_per_minute
            if wait := self._counting.take(request.label.key, limit, self._parts.clock.seconds()):
                raise Refusal(429, f"A key may count tokens {limit} times a minute.", wait)
        return handler

    def refused(self, request: Request, refusal: Refusal) -> None:
        outcome = "client_left" if refusal.status == 499 else "refused"
        reason = "No such route." if refusal.status == 404 else refusal.message
        self._count(request, refusal.status, outcome, reason)

    def _identify(self, request: Request) -> None:
        presented = keys.presented(request.header_values, request.query)
        request.label.key = keys.identify(presented, self.salt)

    async def _proxy(self, route: Route, off: bool, request: Request) -> None:
        exchange = Exchange(request, route, off, self._config, self._parts)
        self._exchanges.add(exchange)
        try:
            await exchange.run()
        finally:
            self._exchanges.remove(exchange)

    async def _logged(self, handler: Handler, request: Request) -> None:
        try:
            await handler(request)
        except Refusal as refusal:
            self.refused(request, refusal)
            raise
        self._count(request, request.code, "ok")

    def _count(self, request: Request, status: int, outcome: str, reason: str = "") -> None:
        route, key = request.label.route, request.label.key
        self._parts.metrics.requests.labels(route, outcome).inc()
        log("request", route=route, status=status, outcome=outcome, key=key, reason=reason)


def _allowed(request: Request, handlers: Mapping[bytes, Handler]) -> Handler:
    if request.method not in handlers:
        raise Refusal(405, f"This route takes {b' or '.join(handlers).decode()}.")
    return handlers[request.method]


def _wants_off(request: Request) -> bool:
    values = [value.lower() for value in request.header_values(b"x-permafrost-mode")]
    if set(values) - {b"off"}:
        raise Refusal(400, "The header x-permafrost-mode can only be `off`.")
    return bool(values)


class MetricsRoutes:
    """The second listener, apart from what developers reach."""

    def __init__(self, metrics: Metrics) -> None:
        self._scrape: Callable[[], bytes] = metrics.scrape

    def admit(self, request: Request) -> Handler:
        if request.path != b"/metrics":
            raise Refusal(404, "This port serves only /metrics.")
        return _allowed(request, dict.fromkeys((b"GET", b"HEAD"), self._metrics))

    def refused(self, request: Request, refusal: Refusal) -> None:
        """A stray request here is not worth a log line."""

    async def _metrics(self, request: Request) -> None:
        request.answer(200, self._scrape(), CONTENT_TYPE_PLAIN_0_0_4)
