"""The rows of the management tables. Each function gives only what its actor may see."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from permafrost.ledger import shown
from permafrost.tenants import periods
from permafrost.tenants.directory import Budget, Directory, budgets_of
from permafrost.tenants.key_admin import describe
from permafrost.tenants.records import Event, Member, Scope
from permafrost.tenants.roles import Actor
from permafrost.tenants.wording import FIELDS

Row = dict[str, Any]

LEVELS: tuple[Scope, ...] = ("organisation", "team", "developer")
_AUDIT_WORDS = {**FIELDS, "developer": "developer", "old_key_works_until": "old secret's end"}
_ACTIONS = {
    "developer_set": "Developer changed",
    "team_set": "Team changed",
    "organisation_set": "Organisation changed",
    "key_added": "Key issued",
    "key_expiry_set": "Last day set",
    "key_overlap_ended": "Old secrets ended",
}


def keys(directory: Directory, actor: Actor, now: float) -> list[Row]:
    return [
        describe(directory, key, now)
        for key in reversed(directory.keys.values())
        if directory.shows(actor, "developer", key.developer)
    ]


def members(directory: Directory, actor: Actor, *scopes: Scope) -> Iterator[Member]:
    for scope in scopes or LEVELS:
        theirs = (name for name in directory.names(scope) if directory.shows(actor, scope, name))
        yield from (directory.member(scope, name) for name in theirs)


def person(directory: Directory, member: Member, now: float) -> Row:
    statuses = [directory.status(key, now) for key in directory.keys_of(member.name)]
    return {
        "developer": member.name,
        "email": member.email,
        "team": member.team,
        "status": "stopped" if directory.holders.is_stopped(member.name) else "active",
        "working_keys": statuses.count("active"),
    }


def budgets(holders: Iterable[Member], spent: Mapping[Budget, Decimal]) -> list[Row]:
    """A row for each budget, and one for each holder who has none."""
    found = []
    for member in holders:
        whose = {"scope": member.scope, "name": member.name, "team": member.team}
        figures = [_figures(budget, spent[budget]) for budget in budgets_of(member)]
        none = dict.fromkeys(("period", "unit", "limit", "spent", "used"))
        found += [whose | each for each in figures or [none]]
    return found


def _figures(budget: Budget, spent: Decimal) -> Row:
    kind = int if budget.unit == "tokens" else Decimal
    amounts = {"limit": kind(budget.limit), "spent": kind(spent)}
    used = spent / budget.limit if budget.limit else Decimal(1)
    return {"period": budget.period, "unit": budget.unit, **amounts, "used": used}


def amount(figure: Decimal | int) -> str:
    return shown.tokens(figure) if isinstance(figure, int) else shown.money(figure)


def audit(directory: Directory, events: Iterable[Event]) -> list[Row]:
    """`number` keeps the order of lines that have the same time."""
    zone, found = directory.config.time_zone, []
    for number, event in enumerate(events):
        key = directory.keys.get(event.subject) if event.action.startswith("key_") else None
        found.append(
            {
                "number": number,
                "at": periods.spelt(event.at, zone),
                "actor": event.actor,
                "role": event.role,
                "source": event.source,
                "action": _ACTIONS.get(event.action, event.action.replace("_", " ").capitalize()),
                "subject": event.subject,
                "developer": key and key.developer,
                "changes": "; ".join(_changes(event)),
            }
        )
    return found


def _changes(event: Event) -> Iterator[str]:
    for name, new in (dict.fromkeys(event.was) | event.details).items():
        old = event.was.get(name)
        if name.endswith("_at") or new is old is None:  # the line has its own time
            continue
        was = "" if old is None else f"{old} \u2192 "
        yield f"{_AUDIT_WORDS.get(name, name)}: {was}{'none' if new is None else new}"
