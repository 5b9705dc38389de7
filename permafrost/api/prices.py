"""The admin routes for prices, repricing, the calls of the probe, and reconciling."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

from permafrost.api.answers import answer_read
from permafrost.api.arguments import body_of, parse, parse_list, query_of, span_of
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.jobs.balances import Balances
from permafrost.jobs.repricing import Repricing
from permafrost.ledger.pricing import probe_row
from permafrost.ledger.reconcile import NoRate, reconcile
from permafrost.ledger.report import Query
from permafrost.ledger.rows import dollars
from permafrost.providers.listing import price_list
from permafrost.settings.reader import suggestion
from permafrost.settings.values import Dollars, Id, Name, Rate, between
from permafrost.state.accounts import Accounts
from permafrost.tenants import periods
from permafrost.tenants.records import Change
from permafrost.transport.listener import Handler, Request

CallTokens = Annotated[int, between(0, 10**7)]


@dataclass(frozen=True)
class _Reprice:
    since: date | None = None
    until: date | None = None
    rows: Literal["exact", "all"] = "exact"


@dataclass(frozen=True)
class _ReconcileQuery:
    upstream: Id | None = None
    since: date | None = None
    until: date | None = None
    top_ups: Dollars | None = None
    rate: Rate | None = None


@dataclass(frozen=True)
class _PricesQuery:
    model: Name | None = None


@dataclass(frozen=True)
class _ProbeCall:
    upstream: Id
    model: Name
    at: Annotated[float, between(0, 2**35)]
    final: bool
    hit: CallTokens
    miss: CallTokens
    write: CallTokens
    output: CallTokens


@dataclass
class PriceViews:
    accounts: Accounts
    balances: Balances
    seconds: Callable[[], float]

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "prices": {b"GET": self._prices},
            "reprice": {b"GET": self._preview_prices, b"POST": self._reprice},
            "probes": {b"POST": self._book_probes},
            "reconcile": {b"GET": self._reconcile},
        }

    async def _prices(self, request: Request) -> None:
        model, upstreams = query_of(_PricesQuery, request).model, self.accounts.config.upstreams
        request.answer_json(price_list(upstreams, model, self.seconds()))

    async def _preview_prices(self, request: Request) -> None:
        request.answer_json(await self._repricing(query_of(_Reprice, request)).run(book=False))

    async def _reprice(self, request: Request) -> None:
        given = parse(_Reprice, body_of(request))
        repricing = self._repricing(given)
        try:
            result = await repricing.run(book=True)
        finally:  # a run that is cut short has booked a part
            if (total := repricing.summary.total())["changed"]:
                days = {"since": given.since, "until": given.until}
                event = request.actor.did(self.seconds(), "repriced", "ledger", days | total)
                self.accounts.audit(Change(events=[event]))
        await self.accounts.write(lambda: None)  # behind the audit's line, in the same queue
        request.answer_json(result)

    def _repricing(self, given: _Reprice) -> Repricing:
        span = span_of(Query(since=given.since, until=given.until), self.accounts)
        return Repricing(self.accounts, span, given.rows == "all")

    async def _book_probes(self, request: Request) -> None:
        calls = parse_list(_ProbeCall, body_of(request), "calls")
        upstreams = self.accounts.config.upstreams
        if any(call.upstream not in upstreams for call in calls):
            raise Refusal(409, "The service has no upstream of that name.")
        for call in calls:
            usage = Usage(call.hit, call.miss, call.write, call.output)
            profile = upstreams[call.upstream].profile
            row = probe_row(call.upstream, profile, call.model, call.at, usage, call.final)
            self.accounts.spending.add(row.developer, "", dollars(row.cost), row.at, row.tokens)
            self.accounts.ledger_writer.put(row.id, row)
        await answer_read(request, self.accounts, lambda: {"booked": len(calls)})

    async def _reconcile(self, request: Request) -> None:
        query, config = query_of(_ReconcileQuery, request), self.accounts.config
        span = span_of(Query(since=query.since, until=query.until), self.accounts)
        names = self.balances.upstreams()
        name = query.upstream or next(iter(names), "")
        if name not in names:
            raise Refusal(
                409, f"That needs a DeepSeek upstream with an api_key. {suggestion(name, names)}"
            )
        if span[1] > self.seconds():
            await self.balances.read(name)
        readings = await self.accounts.readers.read(
            lambda: self.accounts.reports.readings(name, span)
        )
        if len(readings) < 2:
            raise Refusal(409, "That period has fewer than two readings of the balance.")
        since, until = (periods.spelt(readings[i].at, config.time_zone) for i in (0, -1))
        known = {"upstream": name, "since": since, "until": until}
        profile = config.upstreams[name].profile
        try:
            await answer_read(
                request,
                self.accounts,
                lambda: known | reconcile(readings, profile, query.top_ups, query.rate),
            )
        except NoRate as error:
            raise Refusal(409, str(error)) from None
