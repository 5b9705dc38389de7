"""Each view lists its table, or shows the one row that the place names, with its actions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from permafrost.dialects.refusal import Refusal
from permafrost.ledger.shown import share
from permafrost.page.management import rows, tables
from permafrost.page.management.offers import Offers
from permafrost.page.views import Reading, Values, View, Viewer, Visit
from permafrost.state.accounts import Accounts
from permafrost.tenants import wording
from permafrost.tenants.directory import budgets_of
from permafrost.tenants.key_admin import describe
from permafrost.tenants.records import Member

# Gives the reading of the row that the place names, or None if it names none.
_Opener = Callable[[Visit, Offers], Reading | None]


@dataclass
class Management:
    accounts: Accounts

    @property
    def views(self) -> list[View]:
        return [
            self._view(tables.KEYS, _key),
            self._view(tables.PEOPLE, _person),
            self._view(tables.BUDGETS, self._holder),
            self._view(tables.AUDIT, lambda visit, offers: None),
        ]

    def _view(self, table: tables.Table, opener: _Opener) -> View:
        is_for = partial(Viewer.may, route=f"GET admin/{table.name}.csv")
        return View(table.name, table.name.title(), is_for, partial(self._prepare, table, opener))

    async def _prepare(self, table: tables.Table, opener: _Opener, visit: Visit) -> Reading:
        actor, directory = visit.viewer.actor, self.accounts.directory
        assert actor is not None  # or the view would not be theirs
        offers = Offers(directory, actor, visit.now)

        def common() -> Values:
            return {
                "today": offers.today,
                "teams": sorted(team.name for team in rows.members(directory, actor, "team")),
                "warning": directory.config.budget_warning,
                "most_lines": tables.AUDIT_LINES,
                "fields": wording.FIELDS,
                "whose": wording.whose,
                "amount": rows.amount,
                "share": share,
            }

        if opened := opener(visit, offers):
            return lambda: {**common(), **opened()}
        read = await table.prepare(self.accounts, actor)

        def listed() -> Values:
            found = read()
            page = table.page(found, visit.place)
            return {**common(), "listing": page, "is_cut": len(found) == tables.AUDIT_LINES}

        return listed

    def _holder(self, visit: Visit, offers: Offers) -> Reading | None:
        if (scope := visit.place.get("scope")) is None:
            return None
        member = _member(offers, scope, visit.place.get("name", ""))
        spent = tables.spent_of(self.accounts, budgets_of(member))
        return lambda: {
            "holder": member,
            "budgets": [row for row in rows.budgets([member], spent) if row["period"]],
            "offered": offers.for_budgets(member),
            "declared": offers.directory.declared(member),
        }


def _key(visit: Visit, offers: Offers) -> Reading | None:
    if (key_id := visit.place.get("key")) is None:
        return None
    directory = offers.directory
    key = directory.keys.get(key_id)
    if key is None or not directory.shows(offers.actor, "developer", key.developer):
        raise Refusal(404, "There is no key with that id.")
    return lambda: {"key": describe(directory, key, visit.now), "offered": offers.for_key(key)}


def _person(visit: Visit, offers: Offers) -> Reading | None:
    if (name := visit.place.get("developer")) is None:
        return None
    directory, member = offers.directory, _member(offers, "developer", name)
    return lambda: {
        "person": rows.person(directory, member, visit.now),
        "their_keys": [describe(directory, key, visit.now) for key in directory.keys_of(name)],
        "offered": offers.for_person(member),
    }


def _member(offers: Offers, scope: str, name: str) -> Member:
    directory = offers.directory
    for level in rows.LEVELS:
        is_there = level == scope and directory.knows(level, name)
        if is_there and directory.shows(offers.actor, level, name):
            return directory.member(level, name)
    raise Refusal(404, "There is no such developer or team.")
