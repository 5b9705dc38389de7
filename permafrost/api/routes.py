"""Decides from a request's headers who may go where. Being on loopback grants nothing."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from twisted.internet.interfaces import IReactorTime

from permafrost.api import sign_in
from permafrost.api.actors import actor_of
from permafrost.api.usage import reader_of
from permafrost.dialects import targets
from permafrost.dialects.refusal import KeyWanted, Refusal
from permafrost.dialects.targets import Target
from permafrost.doctor.clients import kind_of
from permafrost.proxy.exchange import Proxy
from permafrost.state.accounts import Accounts
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants import keys, roles
from permafrost.tenants.directory import Caller
from permafrost.transport.listener import Handler, Request, allowed
from permafrost.upstream.limiter import Limiter

_OWN, _ADMIN = "/permafrost/", "/permafrost/admin/"
_KEY_ID = re.compile(r"(?:(?<=^keys/)|(?<=^tokens/))[^/]+")
# What is left of a provider's own base URL when only its host is changed.
_PROVIDERS_BASE = re.compile(r"^(?:/api|/apps)?/anthropic(?=/)")
_WITHOUT_V1 = ("/chat/completions", "/responses", "/models")


@dataclass
class Routes:
    """`keyed` and `signing_in` are by their names under /permafrost, `admin` under its /admin."""

    public: Mapping[str, Handler]
    page: Mapping[str, Handler]
    keyed: Mapping[str, Mapping[bytes, Handler]]
    admin: Mapping[str, Mapping[bytes, Handler]]
    signing_in: Mapping[str, Mapping[bytes, Handler]]
    proxy: Proxy
    accounts: Accounts
    limiter: Limiter
    clock: IReactorTime
    metrics: Metrics
    is_accepted: Callable[[str], bool]  # whether a provider has accepted this own key

    def admit(self, request: Request) -> Handler:
        path = _path_of(request)
        if anyone := self.public.get(path) or self.page.get(path):
            handler = allowed(request, dict.fromkeys((b"GET", b"HEAD"), anyone))
            self._check(request, "page" if path in self.page else path.removeprefix(_OWN))
            return handler
        if f"{path}/".startswith(_ADMIN):
            return self._admit_admin(request, _KEY_ID.sub("*", path.removeprefix(_ADMIN)))
        if (name := path.removeprefix(_OWN)) != path and name in self.keyed:
            request.label.route = name
            handler = allowed(request, self.keyed[name])
            self._check(request, name)
            # The status line is asked for several times a second.
            return handler if name == "statusline" else partial(self._logged, handler)
        if name != path and name in self.signing_in:
            request.label.route = "signin"
            handler = allowed(request, self.signing_in[name])
            self._check(request, name)
            sign_in.screen(request)
            return partial(self._logged, handler)
        target = targets.target_of(path, request.header_values)
        if target is None:
            served = [*targets.SERVED, *self.public, *(_OWN + name for name in self.keyed)]
            if path.startswith(_OWN):
                return partial(self._list_routes, served)
            raise Refusal(404, f"There is no such route. These are served: {', '.join(served)}.")

        request.label.route = target.route
        upgrades = b",".join(request.header_values(b"upgrade")).lower()
        if request.method == b"GET" != target.method and b"websocket" in upgrades:
            # On this status, Codex goes over to HTTP at once.
            raise Refusal(426, "WebSockets are not served. Send the request as a POST.")
        proxy = partial(self._proxy, target, _wants_off(request))
        handler = allowed(request, {target.method: proxy})
        roles.callers_of(request.method, "models")
        caller = self._identify(request)
        if request.site.draining:
            raise Refusal(503, "The service is shutting down.", retry_after=1)
        self.limiter.screen(caller, target)
        return handler

    def refused(self, request: Request, refusal: Refusal) -> None:
        outcome = "client_left" if refusal.status == 499 else "refused"
        # These two may quote what was asked for.
        quotes = refusal.status == 404 or request.label.route == "admin"
        self._count(request, refusal.status, outcome, "" if quotes else refusal.message)

    def error_body(self, request: Request, refusal: Refusal) -> bytes:
        target = targets.target_of(path := _path_of(request), request.header_values)
        dialect = target.dialect if target else targets.dialect_near(path)
        message = refusal.message
        if isinstance(refusal, KeyWanted):
            product = b"".join(request.header_values(b"user-agent")).decode("latin-1")
            message += f" {kind_of(product).key_hint}"
        body = dialect.error_body(refusal.status, message)
        if refusal.details:
            whole = json.loads(body)
            body = json.dumps(whole | {"error": whole["error"] | refusal.details}).encode()
        return body

    def _admit_admin(self, request: Request, route: str) -> Handler:
        request.label.route = "admin"
        actor = actor_of(request, self.accounts, self.clock.seconds())
        if route not in self.admin:
            raise Refusal(
                404, f"There is no such route. These are served: {', '.join(self.admin)}."
            )
        handler = allowed(request, self.admin[route])
        callers = roles.callers_of(request.method, f"admin/{route}")
        roles.need_role(actor, callers)
        request.label.party = f"admin {actor.who}"

        async def as_actor(request: Request) -> None:
            # The credential may have stopped working since the headers came.
            request.actor = actor_of(request, self.accounts, self.clock.seconds())
            roles.need_role(request.actor, callers)
            await handler(request)

        return partial(self._logged, as_actor)

    def _check(self, request: Request, route: str) -> None:
        """For a route that is not the admin's."""
        if roles.ANYONE in (callers := roles.callers_of(request.method, route)):
            return
        if roles.CREDENTIAL in callers:
            self._label(request, reader_of(request, self.accounts).key)
            return
        key = self._identify(request).key
        if roles.KEY not in callers and self.accounts.directory.is_sealed(key):
            raise Refusal(
                403,
                "A team lead issued this key and has seen it, so it shows no text of your "
                "prompts. For that, sign in or ask an admin for a key.",
            )

    def _identify(self, request: Request) -> Caller:
        directory, now = self.accounts.directory, self.clock.seconds()
        presented = keys.presented(request.header_values, request.query)
        self._label(request, directory.authenticate(presented, now))
        return directory.caller(request.label.key, now)

    def _label(self, request: Request, key: str) -> None:
        """Anyone can make up own keys, so they have one share between them until accepted."""
        request.label.key = key
        if not keys.is_fingerprint(key) or self.is_accepted(key):
            request.label.party = key or "page"

    async def _proxy(self, target: Target, off: bool, request: Request) -> None:
        try:  # the key may have stopped working since the headers came
            caller = self.accounts.directory.caller(request.label.key, self.clock.seconds())
        except Refusal as refusal:
            self.refused(request, refusal)
            raise
        await self.proxy.serve(request, caller, target, off)

    async def _list_routes(self, served: list[str], request: Request) -> None:
        error = {"type": "not_found_error", "message": "Permafrost: There is no such route."}
        self._count(request, 404, "refused")
        request.answer_json({"type": "error", "error": error, "try": served}, 404)

    async def _logged(self, handler: Handler, request: Request) -> None:
        try:
            await handler(request)
        except Refusal as refusal:
            self.refused(request, refusal)
            raise
        self._count(request, request.code, "ok")

    def _count(self, request: Request, status: int, outcome: str, reason: str = "") -> None:
        route, key = request.label.route, request.label.key
        self.metrics.requests.labels(route, outcome).inc()
        log("request", route=route, status=status, outcome=outcome, key=key, reason=reason)


def _path_of(request: Request) -> str:
    path = _PROVIDERS_BASE.sub("", (request.path or b"").decode("latin-1"))
    path = path.rstrip("/").replace("%3A", ":")
    return f"/v1{path}" if path.startswith(_WITHOUT_V1) else path


def _wants_off(request: Request) -> bool:
    values = [value.lower() for value in request.header_values(b"x-permafrost-mode")]
    if set(values) - {b"off"}:
        raise Refusal(400, "The header x-permafrost-mode can only be `off`.")
    return bool(values)
