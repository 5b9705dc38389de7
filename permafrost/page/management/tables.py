"""The management tables. A view shows a page of one, and its route gives it whole as CSV."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from permafrost.api.answers import answer_csv
from permafrost.page.listing import Listing, listing
from permafrost.page.management import rows
from permafrost.page.management.rows import Row
from permafrost.state.accounts import Accounts
from permafrost.tenants.directory import Budget, budgets_of
from permafrost.tenants.records import Member
from permafrost.tenants.roles import Actor
from permafrost.transport.listener import Handler, Request

AUDIT_LINES = 10_000
_MOST_ROWS = 1_000_000

# Gives the rows. It runs in the reports thread.
Rows = Callable[[], list[Row]]


@dataclass(frozen=True)
class Table:
    """`columns` are those of the CSV, and a search looks in `searched`."""

    name: str
    prepare: Callable[[Accounts, Actor], Awaitable[Rows]]
    columns: Sequence[str]
    searched: Sequence[str]
    sort: str
    order: str

    def page(self, found: list[Row], place: Mapping[str, str]) -> Listing:
        return listing(found, place, self.searched, self.sort, self.order)

    async def export(self, accounts: Accounts, request: Request) -> None:
        read, place = await self.prepare(accounts, request.actor), request.arguments

        def whole() -> Sequence[Mapping[str, Any]]:
            return listing(read(), place, self.searched, self.sort, self.order, _MOST_ROWS).rows

        await answer_csv(request, accounts, await accounts.readers.read(whole), self.columns)


async def _keys(accounts: Accounts, actor: Actor) -> Rows:
    return partial(rows.keys, accounts.directory, actor, accounts.clock.seconds())


async def _people(accounts: Accounts, actor: Actor) -> Rows:
    directory, now = accounts.directory, accounts.clock.seconds()
    developers = rows.members(directory, actor, "developer")
    return lambda: [rows.person(directory, member, now) for member in developers]


async def _budgets(accounts: Accounts, actor: Actor) -> Rows:
    directory = accounts.directory

    def find() -> tuple[list[Member], tuple[Budget, ...]]:
        holders = list(rows.members(directory, actor))
        return holders, budgets_of(*holders)

    holders, budgets = await accounts.readers.read(find)
    return partial(rows.budgets, holders, spent_of(accounts, budgets))


def spent_of(accounts: Accounts, budgets: Sequence[Budget]) -> dict[Budget, Decimal]:
    """From the counts that enforce them, which only the reactor's thread may read."""
    now = accounts.clock.seconds()
    return {budget: accounts.spending.spent(budget, now) for budget in budgets}


async def _audit(accounts: Accounts, actor: Actor) -> Rows:
    await accounts.write(lambda: None)  # behind any line that is on its way
    directory = accounts.directory
    return lambda: rows.audit(directory, accounts.reports.audit(AUDIT_LINES, actor.team))


_OF_KEYS = ("id", "developer", "team", "status", "kind", "source", "role", "project")
_OF_PEOPLE = ("developer", "email", "team", "status")
_OF_BUDGETS = ("scope", "name", "team", "period", "unit")
_OF_AUDIT = ("at", "actor", "role", "source", "action", "subject", "developer", "changes")

KEYS = Table("keys", _keys, (*_OF_KEYS, "created", "expires"), _OF_KEYS, "created", "desc")
PEOPLE = Table("people", _people, (*_OF_PEOPLE, "working_keys"), _OF_PEOPLE, "developer", "asc")
BUDGETS = Table("budgets", _budgets, (*_OF_BUDGETS, "limit", "spent"), _OF_BUDGETS, "used", "desc")
AUDIT = Table("audit", _audit, _OF_AUDIT, _OF_AUDIT, "number", "desc")


def exports(accounts: Accounts) -> dict[str, dict[bytes, Handler]]:
    tables = KEYS, PEOPLE, BUDGETS, AUDIT
    return {f"{table.name}.csv": {b"GET": partial(table.export, accounts)} for table in tables}
