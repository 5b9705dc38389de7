"""The probe's calls to the provider, under a cap on what they may cost."""

import json
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, Protocol

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.web.http_headers import Headers
from twisted.web.iweb import IResponse

from permafrost.config.schema import Timeouts
from permafrost.dialects.content import said_in
from permafrost.dialects.reply import StreamScanner
from permafrost.dialects.targets import Target, target_of
from permafrost.dialects.usage import Usage
from permafrost.probe.requests import MAX_OUTPUT, Requests
from permafrost.providers.prices import Rates
from permafrost.providers.settings import Upstream
from permafrost.tenants.spending import worst_case
from permafrost.transport.client import Connector, UpstreamFailed
from permafrost.transport.relay import Relay
from permafrost.upstream.headers import for_upstream

MAX_REPLY_BYTES = 1024 * 1024
TIMEOUTS = Timeouts(first_byte_s=120, silence_s=120)


class ProbeStopped(Exception):
    pass


class Rejected(ProbeStopped):
    """The provider would not take a request in that form."""


@dataclass(frozen=True)
class Reply:
    usage: Usage
    content: list[dict[str, Any]]
    sent_at: float
    begun_at: float
    whole: bool
    second_key: bool
    hit_given: bool


@dataclass
class Exchange:
    """One call. A line sends it, sets `secret`, and has it `read` the reply."""

    target: Target
    query: bytes
    headers: Headers
    body: bytes
    max_tokens: int
    worst_cost: Decimal
    second_key: bool
    close_early: bool
    clock: IReactorTime
    secret: str = field(default="", repr=False)
    status: int = 0
    begun_at: float | None = None
    kept: bytearray = field(default_factory=bytearray)

    def __post_init__(self) -> None:
        self.scanner = StreamScanner(self.target.dialect)

    async def read(self, response: IResponse) -> None:
        def take(chunk: bytes) -> None:
            self.kept.extend(chunk[: MAX_REPLY_BYTES - len(self.kept)])
            self.scanner.feed(chunk)
            if self.scanner.begun and self.begun_at is None:
                self.begun_at = self.clock.seconds()
                if self.close_early:
                    relay.end("ended")

        self.status = response.code
        relay = Relay(response, take, self.clock, TIMEOUTS)
        await relay.start()
        self.scanner.close()

    @property
    def excerpt(self) -> str:
        said = self.kept.decode(errors="replace")
        said = said.replace(self.secret, "***") if self.secret else said
        return said[-300:] if self.scanner.failed else said[:300]  # a stream's error comes last


class Line(Protocol):
    async def send(self, exchange: Exchange) -> None:
        """Raises ProbeStopped."""


@dataclass
class DirectLine:
    """For a command, which has no service around it."""

    connector: Connector
    upstream: Upstream
    keys: tuple[str, str | None] = field(repr=False)

    async def send(self, exchange: Exchange) -> None:
        target, exchange.secret = exchange.target, self.keys[exchange.second_key] or ""
        url = self.upstream.url_of(target.route, target.path).encode()
        url += b"?" + exchange.query if exchange.query else b""
        headers = for_upstream(exchange.headers, None, exchange.secret, self.upstream.profile)
        try:
            response = await self.connector.send(b"POST", url, headers, exchange.body, lambda: None)
        except UpstreamFailed as failure:
            raise ProbeStopped(failure.message) from None
        await exchange.read(response)


@dataclass
class ProbeClient:
    line: Line
    upstream: Upstream
    requests: Requests
    rates: Rates
    cap: Decimal
    clock: IReactorTime
    sleep: Callable[[float], Awaitable[object]]
    has_second_key: bool = False
    spent: Decimal = Decimal(0)
    replies: list[Reply] = field(default_factory=list)

    async def until(self, at: float) -> None:
        if at > self.clock.seconds():
            await self.sleep(at - self.clock.seconds())

    async def ask(
        self,
        body: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        second_key: bool = False,
        close_early: bool = False,
    ) -> Reply:
        data, output = json.dumps(body).encode(), body.get("max_tokens", MAX_OUTPUT)
        worst = worst_case(len(data), output, self.rates).usd
        if self.spent + worst > self.cap:
            raise ProbeStopped(f"the next request could pass the cap of ${self.cap}")
        fields = {
            "content-type": "application/json",
            "anthropic-version": "2023-06-01",
            "user-agent": "permafrost-probe",
            **(headers or {}),
        }
        path, _, query = self.requests.path.partition("?")
        if not (target := target_of(path)):
            raise ProbeStopped("the model's name cannot stand in this provider's path")
        request = Headers({name: [value] for name, value in fields.items()})
        exchange = Exchange(
            target,
            query.encode(),
            request,
            data,
            output,
            worst,
            second_key,
            close_early,
            self.clock,
        )
        sent_at, scanner = self.clock.seconds(), exchange.scanner
        try:
            await self.line.send(exchange)
        finally:  # a call that gave no counts may have been billed, unless it was refused
            is_whole = scanner.usage.prompt and (scanner.complete or close_early)
            unknown = worst if exchange.status < 300 else Decimal(0)
            self.spent += self.rates.cost(scanner.usage) if is_whole else unknown
        if exchange.status >= 300:
            # An engine gives 500 for an error that its template raises.
            refusals = (400, 422, 500) if self.upstream.profile.self_hosted else (400, 422)
            kind = Rejected if exchange.status in refusals else ProbeStopped
            raise kind(f"the provider answered with status {exchange.status}: {exchange.excerpt}")
        self.replies.append(self._reply(exchange, sent_at))
        return self.replies[-1]

    def _reply(self, exchange: Exchange, sent_at: float) -> Reply:
        scanner, usage, begun_at = exchange.scanner, exchange.scanner.usage, exchange.begun_at
        # Some dialects give their counts only at the end.
        if exchange.close_early and begun_at is not None and not usage.prompt:
            most = worst_case(len(exchange.body), 0, self.rates).tokens
            usage = Usage(miss=most, output=exchange.max_tokens)
        if scanner.failed or not usage.prompt or not (scanner.complete or exchange.close_early):
            said = exchange.excerpt
            raise ProbeStopped(f"the reply was not a whole stream with usage in it: {said}")
        try:
            is_read = self.requests.dialect == "messages" and not exchange.close_early
            content = said_in(bytes(exchange.kept), streamed=True)[1] if is_read else []
        except (ValueError, KeyError, AttributeError):
            raise ProbeStopped("the reply's events could not be read") from None
        first = self.clock.seconds() if begun_at is None else begun_at
        return Reply(
            usage, content, sent_at, first, scanner.final, exchange.second_key, scanner.hit_given
        )


def connect(
    reactor: Any,
    upstream: Upstream,
    model: str,
    keys: tuple[str, str | None],
    rates: Rates,
    cap: Decimal,
) -> ProbeClient:
    upstream = upstream.for_model(model)
    line = DirectLine(Connector(reactor, reactor, upstream, TIMEOUTS, os.environ), upstream, keys)
    requests, sleep = Requests(upstream.profile, model), partial(deferLater, reactor)
    return ProbeClient(line, upstream, requests, rates, cap, reactor, sleep, bool(keys[1]))
