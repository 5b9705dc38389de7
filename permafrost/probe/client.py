"""The probe's calls to the provider, under a cap on what they may cost."""

import json
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.web.http_headers import Headers

from permafrost.config.schema import Timeouts
from permafrost.dialects import trace
from permafrost.dialects.reply import StreamScanner
from permafrost.dialects.targets import DIALECTS
from permafrost.dialects.usage import Usage
from permafrost.probe.requests import MAX_OUTPUT, Requests
from permafrost.providers.prices import Rates
from permafrost.providers.settings import Upstream
from permafrost.transport.client import Connector, UpstreamFailed
from permafrost.transport.relay import Relay
from permafrost.upstream.headers import for_upstream

MAX_REPLY_BYTES = 1024 * 1024
TIMEOUTS = Timeouts(first_byte_s=120, silence_s=120)

_BYTES_PER_TOKEN = 3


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
class ProbeClient:
    connector: Connector
    upstream: Upstream
    requests: Requests
    keys: tuple[str, str | None] = field(repr=False)
    rates: Rates
    cap: Decimal
    clock: IReactorTime
    sleep: Callable[[float], Awaitable[object]]
    spent: Decimal = Decimal(0)
    replies: list[Reply] = field(default_factory=list)

    async def until(self, at: float) -> None:
        await self.sleep(max(0, at - self.clock.seconds()))

    async def ask(
        self,
        body: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        second_key: bool = False,
        close_early: bool = False,
    ) -> Reply:
        data, key = json.dumps(body).encode(), self.keys[second_key] or ""
        worst = Usage(miss=len(data) // _BYTES_PER_TOKEN, output=body.get("max_tokens", MAX_OUTPUT))
        if self.spent + self.rates.cost(worst) > self.cap:
            raise ProbeStopped(f"the next request could pass the cap of ${self.cap}")
        fields = {
            "content-type": "application/json",
            "anthropic-version": "2023-06-01",
            "user-agent": "permafrost-probe",
            **(headers or {}),
        }
        dialect, profile = self.requests.dialect, self.upstream.profile
        url = self.upstream.url_of(dialect, self.requests.path)
        scanner, kept = StreamScanner(DIALECTS[dialect]), bytearray()
        begun: list[float] = []

        def read(chunk: bytes) -> None:
            kept.extend(chunk[: MAX_REPLY_BYTES - len(kept)])
            scanner.feed(chunk)
            if scanner.begun and not begun:
                begun.append(self.clock.seconds())
                if close_early:
                    relay.end("ended")

        sent_at = self.clock.seconds()
        try:
            request = Headers({name: [value] for name, value in fields.items()})
            request = for_upstream(request, None, key, profile)
            response = await self.connector.send(b"POST", url.encode(), request, data, lambda: None)
        except UpstreamFailed as failure:
            raise ProbeStopped(failure.message) from None
        relay = Relay(response, read, self.clock, TIMEOUTS)
        await relay.start()
        scanner.close()
        # Some dialects give their counts only at the end.
        usage = worst if close_early and begun and not scanner.usage.prompt else scanner.usage
        self.spent += self.rates.cost(usage)
        said = kept.decode(errors="replace")
        said = said.replace(key, "***") if key else said
        said = said[-300:] if scanner.failed else said[:300]  # a stream's error is its last event
        if response.code >= 300:
            # An engine gives 500 for an error that its template raises.
            refusals = (400, 422, 500) if profile.self_hosted else (400, 422)
            kind = Rejected if response.code in refusals else ProbeStopped
            raise kind(f"the provider answered with status {response.code}: {said}")
        if scanner.failed or not usage.prompt or not (scanner.complete or close_early):
            raise ProbeStopped(f"the reply was not a whole stream with usage in it: {said}")
        try:
            is_read = dialect == "messages" and not close_early
            content = trace.content_of(bytes(kept), streamed=True) if is_read else []
        except (ValueError, KeyError, AttributeError):
            raise ProbeStopped("the reply's events could not be read") from None
        first = begun[0] if begun else self.clock.seconds()
        self.replies.append(
            Reply(usage, content, sent_at, first, scanner.final, second_key, scanner.hit_given)
        )
        return self.replies[-1]


def connect(
    reactor: Any,
    upstream: Upstream,
    model: str,
    keys: tuple[str, str | None],
    rates: Rates,
    cap: Decimal,
) -> ProbeClient:
    connector = Connector(reactor, reactor, upstream, TIMEOUTS, os.environ)
    requests, sleep = Requests(upstream.profile, model), partial(deferLater, reactor)
    return ProbeClient(connector, upstream, requests, keys, rates, cap, reactor, sleep)
