"""The budgets and the session's ceiling that apply at a place, as they stand now."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from permafrost.api.stats import Stats
from permafrost.ledger.usage import Period
from permafrost.page.places import Place
from permafrost.state.accounts import Accounts
from permafrost.tenants.directory import budgets_of


@dataclass(frozen=True)
class Limits:
    """`stopped` are the sessions that have reached the `ceiling`."""

    budgets: list[dict[str, Any]]
    ceiling: Decimal | None = None
    stopped: tuple[str, ...] = ()
    is_own: bool = False


async def limits_at(
    place: Place, sessions: Iterable[str], accounts: Accounts, stats: Stats
) -> Limits:
    """Of somebody else's `sessions`, only those given are looked at."""
    visit, directory = place.visit, accounts.directory
    where, caller, actor = {**place.chosen, **place.fixed}, visit.viewer.caller, visit.viewer.actor
    developer = where.get("developer", "")
    if actor is None or (caller and developer.casefold() == caller.developer.casefold()):
        own = await stats.report(visit.request, Period())
        ceiling = own["session_ceiling"] or {"limit_usd": None, "reached": ()}
        return Limits(own["budgets"], ceiling["limit_usd"], tuple(ceiling["reached"]), is_own=True)

    if developer and not directory.knows("developer", developer):
        return Limits([])  # an own key that nobody has named
    person = directory.member("developer", developer)
    team = person.team if developer else where.get("team")
    members = [person] if developer else []
    members += [directory.member("team", team)] if team else []
    members += [directory.member("organisation", "")]
    budgets = budgets_of(*(m for m in members if directory.shows(actor, m.scope, m.name)))
    report = accounts.spending.report(budgets, accounts.config.budget_warning, visit.now)
    theirs = directory.keys_of(developer) if directory.shows(actor, "developer", developer) else []
    callers = [
        directory.caller(k.id, visit.now) for k in theirs if directory.works(k.id, visit.now)
    ]
    ceilings = [c.policy.session_usd for c in callers if c.policy.session_usd is not None]
    stopped = (s for s in sessions if any(accounts.spending.ceiling_reached(c, s) for c in callers))
    return Limits(report, min(ceilings, default=None), tuple(dict.fromkeys(stopped)))
