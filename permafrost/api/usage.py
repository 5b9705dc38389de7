"""`GET /permafrost/usage`, and what the page shares with it: who is reading, and one view."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from permafrost.api.actors import address_of
from permafrost.api.answers import answer_csv
from permafrost.api.arguments import parse
from permafrost.dialects.refusal import Refusal
from permafrost.ledger import usage
from permafrost.ledger.advising import Adviser
from permafrost.ledger.rows import label
from permafrost.ledger.totals import RunningTotals
from permafrost.ledger.usage import Period, Query
from permafrost.state.accounts import Accounts
from permafrost.tenants import keys, projects
from permafrost.tenants.roles import Actor
from permafrost.transport.listener import Handler, Request, as_json

T = TypeVar("T")
P = TypeVar("P", bound=Period)
View = Callable[[Query], dict[str, Any]]

# A place's arguments. In a URL, `key` is the credential itself, so a key's id goes by `key_id`.
PLACE_ARGUMENTS = {"key_id" if name == "key" else name: name for name in usage.PLACES}


@dataclass(frozen=True)
class Reader:
    """`key` is the id of the caller's key, and is empty for a token. An own key has no `actor`."""

    key: str
    actor: Actor | None

    @property
    def filters(self) -> dict[str, str]:
        """What every query of theirs is confined to. It is empty for those who read everything."""
        return self.actor.filters if self.actor else {"key": self.key}

    def confined(self, query: Query) -> Query:
        """Whatever their role, they may also read all that their own key has spent."""
        if self.key and query.place.get("key") == self.key and not self._is_sealed_to_team:
            return query
        for name, own in self.filters.items():
            if query.place.get(name, own).casefold() != own.casefold():
                raise Refusal(403, f"This credential reads only {name} {own}.")
        return replace(query, place={**query.place, **self.filters})

    @property
    def _is_sealed_to_team(self) -> bool:
        return "developer" in self.filters and "team" in self.filters


def reader_of(request: Request, accounts: Accounts) -> Reader:
    """Raises Refusal unless the request has a credential that works."""
    directory, now = accounts.directory, accounts.clock.seconds()
    presented, address = (
        keys.presented(request.header_values, request.query),
        address_of(request, accounts),
    )
    if directory.is_admin(presented) or directory.token_in(presented):
        return Reader("", directory.actor(presented, address, now))
    key = directory.caller(directory.authenticate(presented, now), now).key
    with suppress(Refusal):
        return Reader(key, directory.actor(presented, address, now))
    return Reader(key, None)


def period_of(kind: type[P], arguments: Mapping[str, str]) -> P:
    """An argument that is empty counts as not given."""
    period = parse(kind, {name: value for name, value in arguments.items() if value.strip()})
    if period.since and period.until and period.since > period.until:
        raise Refusal(400, "The period ends before it begins.")
    return period


def named_period(request: Request) -> Period | None:
    """For a route that passes over any other argument."""
    names = "period", "since", "until"
    given = {name: value for name, value in request.arguments.items() if name in names and value}
    return period_of(Period, given) if given else None


def query_in(arguments: Mapping[str, str]) -> Query:
    """A place that is given empty, as in `team=`, is the group that has none."""
    place = {
        name: arguments[given] for given, name in PLACE_ARGUMENTS.items() if given in arguments
    }
    if any(label(value) != value[:128] for value in (*place.values(), arguments.get("search", ""))):
        raise Refusal(400, "A name or a search cannot hold a control character.")
    if project := place.get("project"):
        place["project"] = projects.name_of(project) or project
    if "place" in arguments:
        raise Refusal(400, f"Give the place as any of {', '.join(PLACE_ARGUMENTS)}.")
    query = period_of(Query, {n: v for n, v in arguments.items() if n not in PLACE_ARGUMENTS})
    return replace(query, place=place, search=label(query.search))


@dataclass
class UsageViews:
    accounts: Accounts
    totals: RunningTotals

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"usage": {b"GET": self._usage}}

    async def read(self, reader: Reader, job: Callable[[View], T]) -> T:
        """Runs `job` in the reports thread. It may ask for several views, which are of one moment.

        Each is confined to what the reader may see.
        """
        accounts, directory = self.accounts, self.accounts.directory
        now, zone = accounts.clock.seconds(), accounts.config.time_zone
        mode = directory.caller(reader.key, now).policy.mode if reader.key else accounts.config.mode
        adviser = Adviser(mode, accounts.config.upstreams)
        shows_text = reader.key and not directory.is_sealed(reader.key)
        findings = self.totals.of(reader.key).diagnoses.findings() if shows_text else {}

        def view(query: Query) -> dict[str, Any]:
            if query.by == "turn" and "session" not in query.place:
                raise Refusal(400, "Turns are of one session. Give it, as session=ID.")
            with accounts.reports.reading() as ledger:
                return usage.view(reader.confined(query), ledger, now, zone, adviser, findings)

        def at_one_moment() -> T:
            with accounts.reports.reading():
                return job(view)

        return await accounts.readers.read(at_one_moment)

    async def _usage(self, request: Request) -> None:
        reader, arguments = reader_of(request, self.accounts), request.arguments
        if (form := arguments.pop("format", "") or "json") not in ("json", "csv"):
            raise Refusal(400, "format must be json or csv.")
        query = query_in(arguments)
        if form == "json":
            request.answer(200, await self.read(reader, lambda view: as_json(view(query))))
            return
        rows, columns = await self.read(reader, lambda view: _whole_table(query, view))
        request.setHeader("content-disposition", f'attachment; filename="usage-by-{query.by}.csv"')
        await answer_csv(request, self.accounts, rows, columns)


def _whole_table(query: Query, view: View) -> tuple[list[dict[str, Any]], list[str]]:
    """A file that gets passed around holds no text of a prompt."""
    found = view(replace(query, offset=0, limit=usage.MAX_ROWS))
    if found["count"] > usage.MAX_ROWS:
        raise Refusal(400, f"That is more than {usage.MAX_ROWS:,} rows. Choose a shorter period.")
    period = {"period_start": found["period"]["since"], "period_end": found["period"]["until"]}
    rows = [
        {name: value for name, value in row.items() if name not in ("where", "was", "now")} | period
        for row in found["rows"]
    ]
    return rows, list(rows[0]) if rows else [query.by, *found["totals"], *period]
