"""The routes under /permafrost/admin. None of them gives any text of a prompt."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import msgspec

from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.jobs.balances import Balances
from permafrost.jobs.repricing import Repricing
from permafrost.ledger import drift, focus, report, saving
from permafrost.ledger.pricing import probe_row
from permafrost.ledger.reconcile import NoRate, reconcile
from permafrost.ledger.report import Query
from permafrost.ledger.rows import dollars
from permafrost.providers.listing import price_list
from permafrost.settings.reader import convert, suggestion
from permafrost.settings.values import Dollars, Id, MemberName, Name, Rate, Tokens, between
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig
from permafrost.tenants import people, periods, tokens
from permafrost.tenants.admin import Admin, NewKey, Rotation, describe
from permafrost.tenants.directory import Budget
from permafrost.tenants.importing import Import, Listed, Terms
from permafrost.tenants.leases import complaint, reload_complaint
from permafrost.tenants.records import Change, Key, Scope
from permafrost.tenants.roles import Actor
from permafrost.tenants.roster import MAX_ROWS
from permafrost.transport.listener import Handler, Request, as_json

T = TypeVar("T")
Q = TypeVar("Q", bound=Query)

MAX_BODY_BYTES = 2 * 1024 * 1024

CallTokens = Annotated[int, between(0, 10**7)]
Limit = Annotated[int, between(1, 100_000)]


@dataclass(frozen=True)
class _Settings:
    """Only the fields that are given are changed, and null takes one away."""

    scope: Scope
    name: MemberName | None = None
    team: MemberName | None = None
    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None


@dataclass(frozen=True)
class _ReportQuery(Query):
    form: Literal["plain", "dated", "focus"] = "plain"


@dataclass(frozen=True)
class _RowsQuery(Query):
    limit: Limit = 100


@dataclass(frozen=True)
class _PageQuery(Query):
    limit: Annotated[int, between(1, 10_000)] = 1000
    after: Name | None = None


@dataclass(frozen=True)
class _Reprice:
    since: date | None = None
    until: date | None = None
    rows: Literal["exact", "all"] = "exact"


@dataclass(frozen=True)
class _TimelineQuery:
    by: Literal["team", "developer"] = "team"
    days: Annotated[int, between(1, 92)] = 30


@dataclass(frozen=True)
class _AuditQuery:
    limit: Limit = 100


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


class AdminViews:
    def __init__(
        self, live: LiveConfig, accounts: Accounts, balances: Balances, seconds: Callable[[], float]
    ) -> None:
        self._live = live
        self._accounts = accounts
        self._balances = balances
        self._seconds = seconds
        # `*` stands for a key's id.
        self.routes: Mapping[str, Mapping[bytes, Handler]] = {
            "keys": {b"GET": self._list_keys, b"POST": self._add_key},
            "import": {b"POST": self._import_keys},
            "stop": {b"POST": self._stop},
            "resume": {b"POST": self._resume},
            "keys/*/rotate": {b"POST": self._rotate_key},
            "keys/*/revoke": {b"POST": self._revoke_key},
            "keys/*/name": {b"POST": self._name_key},
            "budgets": {b"GET": self._list_budgets, b"POST": self._set_budgets},
            "report": {b"GET": self._report},
            "saving": {b"GET": self._saving},
            "drift": {b"GET": self._drift},
            "timeline": {b"GET": self._timeline},
            "ledger": {b"GET": self._ledger},
            "prices": {b"GET": self._prices},
            "export": {b"GET": self._export},
            "reprice": {b"GET": self._preview_prices, b"POST": self._reprice},
            "probes": {b"POST": self._book_probes},
            "reconcile": {b"GET": self._reconcile},
            "audit": {b"GET": self._audit},
            "reload": {b"POST": self._reload},
            "tokens": {b"GET": self._list_tokens, b"POST": self._add_token},
            "tokens/*/revoke": {b"POST": self._revoke_token},
        }

    async def _list_keys(self, request: Request) -> None:
        directory, now = self._accounts.directory, self._seconds()

        def is_theirs(key: Key) -> bool:
            team = directory.member("developer", key.developer).team
            return request.actor.sees(key.developer, team)

        theirs = filter(is_theirs, directory.keys.values())
        await self._answer(request, lambda: [describe(directory, key, now) for key in theirs])

    async def _list_tokens(self, request: Request) -> None:
        directory, now = self._accounts.directory, self._seconds()
        made = directory.tokens.values()
        await self._answer(request, lambda: [tokens.describe(directory, t, now) for t in made])

    async def _add_token(self, request: Request) -> None:
        new = _parse(tokens.NewToken, _body(request))
        await self._issue(request, lambda admin: tokens.create(admin, new))

    async def _revoke_token(self, request: Request) -> None:
        await self._change(request, lambda admin: tokens.revoke(admin, key_id_in(request)))

    async def _add_key(self, request: Request) -> None:
        new = _parse(NewKey, _body(request))
        await self._issue(request, lambda admin: admin.add(new))

    async def _import_keys(self, request: Request) -> None:
        rows, terms = _parse_list(Listed, _body(request), "keys"), _query(Terms, request)
        await self._issue(request, lambda admin: Import(admin, terms).run(rows))

    async def _stop(self, request: Request) -> None:
        person = _parse(people.Person, _body(request))
        await self._change(request, lambda admin: people.stop(admin, person.developer))

    async def _resume(self, request: Request) -> None:
        person = _parse(people.Person, _body(request))
        await self._change(request, lambda admin: people.resume(admin, person.developer))

    async def _rotate_key(self, request: Request) -> None:
        rotation = _parse(Rotation, _body(request))
        await self._issue(request, lambda admin: admin.rotate(key_id_in(request), rotation))

    async def _revoke_key(self, request: Request) -> None:
        await self._change(request, lambda admin: admin.revoke(key_id_in(request)))

    async def _name_key(self, request: Request) -> None:
        new = _parse(NewKey, _body(request))
        await self._change(request, lambda admin: admin.name(key_id_in(request), new))

    async def _list_budgets(self, request: Request) -> None:
        directory, now = self._accounts.directory, self._seconds()
        level = directory.config.budget_warning

        def is_theirs(budget: Budget) -> bool:
            if budget.scope == "developer":
                return request.actor.sees(
                    budget.name, directory.member("developer", budget.name).team
                )
            return request.actor.sees("", budget.name)

        theirs = filter(is_theirs, directory.budgets(now))
        request.answer_json(self._accounts.spending.report(theirs, level, now))

    async def _set_budgets(self, request: Request) -> None:
        body = _body(request)
        given = _parse(_Settings, body)
        if (given.scope == "organisation") == bool(given.name):
            raise Refusal(400, "A developer or a team needs a name, and the organisation has none.")
        if "team" in body and given.scope != "developer":
            raise Refusal(400, "Only a developer belongs to a team.")
        settings = {name: getattr(given, name) for name in body.keys() - {"scope", "name"}}

        def change(admin: Admin) -> dict[str, Any]:
            member = admin.set(given.scope, given.name or "", settings)
            return {f.name: getattr(member, f.name) for f in dataclasses.fields(_Settings)}

        await self._change(request, change)

    async def _report(self, request: Request) -> None:
        query, sums = _query(_ReportQuery, request), self._accounts.reports.sums
        span, config, now = self._span(query), self._live.config, self._seconds()
        zone, providers = config.time_zone, {n: u.profile.name for n, u in config.upstreams.items()}

        def read() -> list[dict[str, Any]]:
            if query.form == "focus":
                rows = report.rows(dataclasses.replace(query, by=focus.BY), sums, span, zone)
                billed = (row for row in rows if row["cost_usd"] or focus.tokens_of(row))
                return [focus.charge(row, providers, zone) for row in billed]
            period = report.period(query, sums, now, zone) if query.form == "dated" else {}
            return [row | period for row in report.rows(query, sums, span, zone)]

        await self._answer(request, read)

    async def _saving(self, request: Request) -> None:
        query, store = _query(Query, request), self._accounts.reports
        span, zone = self._span(query), self._live.config.time_zone

        def read(columns: Sequence[str], only: Mapping[str, str]) -> list[report.Sums]:
            return store.sums(columns, span, {**query.filters, **only}, saving.MAX_SUMS + 1)

        await self._answer(request, lambda: saving.measured(read, zone))

    async def _drift(self, request: Request) -> None:
        store, now = self._accounts.reports, self._seconds()
        filters = request.actor.filters
        await self._answer(request, lambda: drift.alarms(store.starts(now, filters), now))

    async def _timeline(self, request: Request) -> None:
        query, store = _query(_TimelineQuery, request), self._accounts.reports
        zone = self._live.config.time_zone
        today = periods.day_of(self._seconds(), zone)

        def spend(day: date) -> dict[str, Any]:
            span = periods.span("daily", day, zone)
            rows = report.rows(_confined(Query(query.by), request.actor), store.sums, span, zone)
            return {"day": day, "cost_usd": {row[query.by]: row["cost_usd"] for row in rows}}

        days = [today - timedelta(days=back) for back in reversed(range(query.days))]
        await self._answer(request, lambda: [*map(spend, days)])

    async def _ledger(self, request: Request) -> None:
        query, store = _query(_RowsQuery, request), self._accounts.reports
        span, zone = self._span(query), self._live.config.time_zone

        def read() -> list[dict[str, Any]]:
            return [report.listed(r, zone) for r in store.rows(span, query.filters, query.limit)]

        await self._answer(request, read)

    async def _export(self, request: Request) -> None:
        query, store = _query(_PageQuery, request), self._accounts.reports
        span, zone = self._span(query), self._live.config.time_zone
        place = _place(query.after) if query.after else None

        def read() -> dict[str, Any]:
            rows = store.page(span, query.filters, place, query.limit + 1)
            page = [report.listed(row, zone) for row in rows[: query.limit]]
            last = rows[-2] if len(rows) > query.limit else None
            return {"rows": page, "next": last and f"{last.at!r}_{last.id}"}

        await self._answer(request, read)

    async def _preview_prices(self, request: Request) -> None:
        request.answer_json(await self._repricing(_query(_Reprice, request)).run(book=False))

    async def _reprice(self, request: Request) -> None:
        given = _parse(_Reprice, _body(request))
        repricing = self._repricing(given)
        try:
            result = await repricing.run(book=True)
        finally:  # a run that is cut short has booked a part
            if (total := repricing.summary.total())["changed"]:
                days = {"since": given.since, "until": given.until}
                event = request.actor.did(self._seconds(), "repriced", "ledger", days | total)
                self._accounts.audit(Change(events=[event]))
        await self._accounts.write(lambda: None)  # behind the audit's line, in the same queue
        request.answer_json(result)

    def _repricing(self, given: _Reprice) -> Repricing:
        span = self._span(Query(since=given.since, until=given.until))
        return Repricing(self._accounts, span, given.rows == "all")

    async def _audit(self, request: Request) -> None:
        limit, zone = _query(_AuditQuery, request).limit, self._live.config.time_zone
        await self._answer(
            request,
            lambda: [
                msgspec.structs.asdict(event) | {"at": periods.spelt(event.at, zone)}
                for event in self._accounts.reports.audit(limit, request.actor.team)
            ],
        )

    async def _prices(self, request: Request) -> None:
        model, upstreams = _query(_PricesQuery, request).model, self._live.config.upstreams
        request.answer_json(price_list(upstreams, model, self._seconds()))

    async def _book_probes(self, request: Request) -> None:
        calls = _parse_list(_ProbeCall, _body(request), "calls")
        upstreams = self._live.config.upstreams
        if any(call.upstream not in upstreams for call in calls):
            raise Refusal(409, "The service has no upstream of that name.")
        for call in calls:
            usage = Usage(call.hit, call.miss, call.write, call.output)
            profile = upstreams[call.upstream].profile
            row = probe_row(call.upstream, profile, call.model, call.at, usage, call.final)
            self._accounts.spending.add(row.developer, "", dollars(row.cost), row.at, row.tokens)
            self._accounts.ledger_writer.put(row.id, row)
        await self._answer(request, lambda: {"booked": len(calls)})

    async def _reconcile(self, request: Request) -> None:
        query, config = _query(_ReconcileQuery, request), self._live.config
        span = self._span(Query(since=query.since, until=query.until))
        names = self._balances.upstreams()
        name = query.upstream or next(iter(names), "")
        if name not in names:
            raise Refusal(
                409, f"That needs a DeepSeek upstream with an api_key. {suggestion(name, names)}"
            )
        if span[1] > self._seconds():
            await self._balances.read(name)
        readings = await self._accounts.read(lambda: self._accounts.reports.readings(name, span))
        if len(readings) < 2:
            raise Refusal(409, "That period has fewer than two readings of the balance.")
        since, until = (periods.spelt(readings[i].at, config.time_zone) for i in (0, -1))
        known = {"upstream": name, "since": since, "until": until}
        profile = config.upstreams[name].profile
        try:
            await self._answer(
                request, lambda: known | reconcile(readings, profile, query.top_ups, query.rate)
            )
        except NoRate as error:
            raise Refusal(409, str(error)) from None

    async def _reload(self, request: Request) -> None:
        waiting = await self._live.reload(request.actor)
        unused = self._accounts.directory.idle_entries()
        result = {"reloaded": True, "needs_restart": waiting, "unused_keys": unused}
        try:
            if behind := await self._accounts.await_nodes(reloaded=True):
                result["unconfirmed"] = reload_complaint(behind)
        except Refusal as refusal:
            result["unconfirmed"] = f"Only this node is known to have reloaded. {refusal.message}"
        request.answer_json(result)

    async def _change(self, request: Request, operation: Callable[[Admin], object]) -> None:
        result = await self._accounts.administer(request.actor, operation)
        if unconfirmed := await self._unconfirmed():
            raise Refusal(503, unconfirmed, retry_after=10)
        request.answer_json(result)

    async def _issue(self, request: Request, operation: Callable[[Admin], Any]) -> None:
        """A secret cannot be shown again, so it is given even if a node has not confirmed it."""
        result = await self._accounts.administer(request.actor, operation)
        if unconfirmed := await self._unconfirmed():
            for key in result if isinstance(result, list) else [result]:
                key["unconfirmed"] = unconfirmed
        request.answer_json(result)

    async def _unconfirmed(self) -> str:
        """What to tell the admin, unless every node has the change in force."""
        try:
            behind = await self._accounts.await_nodes()
        except Refusal as refusal:
            return f"The change is stored, but no other node has confirmed it. {refusal.message}"
        return complaint(behind, self._seconds()) if behind else ""

    async def _answer(self, request: Request, job: Callable[[], object]) -> None:
        """Reading, and writing the JSON too, happen off the reactor."""
        request.answer(200, await self._accounts.read(lambda: as_json(job())))

    def _span(self, query: Query) -> tuple[float, float]:
        if query.since and query.until and query.since > query.until:
            raise Refusal(400, "The period ends before it begins.")
        return query.span(self._seconds(), self._live.config.time_zone)


def key_id_in(request: Request) -> str:
    return str(request.path.partition(b"/admin/")[2].split(b"/")[1].decode("latin-1"))


def _place(after: str) -> tuple[float, str]:
    if not (found := re.fullmatch(r"([0-9]+\.?[0-9]*)_(.+)", after)):
        raise Refusal(400, "after must be the `next` of the page before.")
    return float(found[1]), found[2]


def _query(kind: type[T], request: Request) -> T:
    """A query of the ledger is confined here to what its caller may read."""
    query = _parse(kind, {name: value for name, value in request.arguments.items() if value})
    return _confined(query, request.actor) if isinstance(query, Query) else query


def _confined(query: Q, actor: Actor) -> Q:
    own: dict[str, Any] = actor.filters
    for name, value in own.items():
        if query.filters.get(name, value).casefold() != value.casefold():
            raise Refusal(403, f"{actor.who} is a {actor.role}, and reads only {name} {value}.")
    return dataclasses.replace(query, **own)


def _body(request: Request) -> Any:
    body = b"".join(request.take_pieces())
    if len(body) > MAX_BODY_BYTES:
        raise Refusal(413, f"The body is larger than {MAX_BODY_BYTES:,} bytes.")
    try:
        return json.loads(body or b"{}", parse_float=Decimal)
    except (ValueError, RecursionError):
        raise Refusal(400, "The body is not JSON.") from None


def _parse_list(kind: type[T], given: Any, plural: str) -> list[T]:
    if not (isinstance(given, list) and len(given) <= MAX_ROWS):
        raise Refusal(400, f"The body must be a list of at most {MAX_ROWS:,} {plural}.")
    return [_parse(kind, item) for item in given]


def _parse(kind: type[T], given: Any) -> T:
    """Values are checked just as the config's are."""
    if not isinstance(given, dict):
        raise Refusal(400, "The body must be a JSON object.")
    kinds, values = get_type_hints(kind, include_extras=True), {}
    for name, value in given.items():
        if name not in kinds:
            raise Refusal(400, f"There is no field {name[:24]!a}. {suggestion(name, kinds)}")
        try:
            if isinstance(value, list | dict | bool) and kinds[name] is not bool:
                raise ValueError("must be text or a number")
            if value is not None:
                values[name] = convert(kinds[name], str(value))
        except ValueError as error:
            raise Refusal(400, f"{name} {error}") from None
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is dataclasses.MISSING:
            raise Refusal(400, f"{field.name} is missing.")
    return kind(**values)
