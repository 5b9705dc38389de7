"""One request's change to the registry, and its operations on developers and teams."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import suggestion
from permafrost.settings.spelling import misspelt
from permafrost.settings.values import (
    Dollars,
    MemberName,
    Tokens,
    invisible_in,
)
from permafrost.tenants import keys, periods, wording
from permafrost.tenants.directory import Directory
from permafrost.tenants.leads import Lead
from permafrost.tenants.records import BUDGETS, Change, Event, Key, Member, Scope
from permafrost.tenants.roles import Actor
from permafrost.tenants.settings import near_team

Result = dict[str, Any]


@dataclass(frozen=True)
class NewDeveloper:
    developer: MemberName
    team: MemberName | None = None
    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None


class Admin:
    """Collects one request's operations in `change`."""

    def __init__(self, directory: Directory, now: float, actor: Actor) -> None:
        self.change = Change()
        self.directory = directory
        self.now = now
        self.actor = actor
        self._members: dict[tuple[Scope, str], Member] = {}
        self.lead = Lead(actor.team, directory) if actor.role == "lead" else None

    def finished(self) -> Change:
        """What is to be stored. Raises Refusal if any of it is beyond the actor."""
        change = self.lead.allowed(self.change) if self.lead else self.change
        changed = {key.id: key for key in change.keys}
        events = [replace(e, teams=self._teams_of(e, changed)) for e in change.events]
        return replace(change, keys=[*map(self._attributed, change.keys)], events=events)

    def _attributed(self, key: Key) -> Key:
        old = self.directory.registry.keys.get(key.id)
        is_shown = key.hashes[-1:] != old.hashes[-1:] if old else key.hashes and not key.is_foreign
        if key.person or not is_shown:
            return key
        return replace(key, issued_by=self.actor.who, issued_with=self.actor.credential)

    def named(self, given: str) -> str:
        """The name of the developer who has that address, if the actor may know it."""
        person = self.directory.person(given)
        return person.name if person and self.actor.sees(person.name, person.team) else given

    def _teams_of(self, event: Event, changed: dict[str, Key]) -> tuple[str, ...]:
        if event.action.startswith("team_"):
            return (event.subject,)
        is_of_person = event.action.startswith("developer_")
        key = changed.get(event.subject) or self.directory.keys.get(event.subject)
        if key and key.id.startswith(keys.TOKEN_PREFIX) and not is_of_person:
            return (key.team,) if key.team else ()
        name = key.developer if key and not is_of_person else event.subject
        member = self.changed(name)
        teams = member.team if member else None, self.directory.member("developer", name).team
        return tuple(dict.fromkeys(filter(None, teams))) if key or is_of_person else ()

    def reach(self, scope: Scope, name: str) -> None:
        """Comes ahead of any other check, whose message could tell a lead about another team."""
        if self.lead:
            self.lead.reach(scope, name)

    def place(self, developer: str, team: str | None, moves: bool) -> None:
        """For one who signs in. If they `move`, it is to this team, unless the config names one."""
        declared = self.directory.declared(self.set_up(NewDeveloper(developer)))
        if moves and not getattr(declared, "team", None):
            spelt = team and self._update("team", team, {}).name
            self._update("developer", developer, {"team": spelt})

    def developer(self, name: str) -> Member:
        """As they are in force, with the changes so far."""
        self.reach("developer", name)
        known = self.directory.member("developer", name)
        changed = self.changed(name) or known
        declared = (n for n in ("team", *BUDGETS) if getattr(changed, n) is None)
        return replace(changed, **{n: getattr(known, n) for n in declared})

    def changed(self, developer: str) -> Member | None:
        """As this request has left them, if it has changed them."""
        return self._members.get(("developer", developer.casefold()))

    def mark(self, name: str, action: str = "", **fields: Any) -> None:
        """Notes something about a developer that is no setting. An `action` goes in the audit."""
        check_visible("email", fields.get("email"))
        was = self._update("developer", name, {})
        if (member := replace(was, **fields)) != was:
            self._members["developer", name.casefold()] = member
            self.change.members.append(member)
            if action:
                self.log(action, member.name, fields, {n: getattr(was, n) for n in fields})

    def make_team(self, name: str, however_close: bool) -> None:
        self._team(name, self._limited_teams, however_close)

    def drop_change(self) -> None:
        """For a dry run, which is refused wherever the real one would be."""
        self.finished()
        self.change = Change()

    def check_not_stopped(self, name: str) -> None:
        if self.directory.holders.is_stopped(name):
            raise Refusal(409, f"{name} is stopped. An admin must resume them first.")

    def set(self, scope: Scope, name: str, settings: dict[str, Any]) -> Member:
        """Only for one who exists, so that a mistyped name cannot leave the real one uncapped."""
        name = self.named(name) if scope == "developer" else name
        self.reach(scope, name)
        if not settings:
            raise Refusal(400, "Nothing was saved. Give a budget, in dollars or in tokens.")
        if not (self.directory.knows(scope, name) or (self.lead and scope == "team")):
            names = self.directory.names(scope)
            names = [*filter(self.lead.has, names)] if self.lead else names
            advice = suggestion(name, names[:50])
            raise Refusal(404, f"There is no such {scope}. {advice}", field="name")
        if team := settings.get("team"):
            settings = settings | {"team": self._team(team, self.directory.names("team"))}
        return self._update(scope, name, settings)

    def _team(self, name: str, guarded: list[str], however_close: bool = False) -> str:
        """Makes the team if it is new, unless its name looks like a slip for another.

        For a `guarded` one, a looser likeness is enough.
        """
        self.reach("team", name)
        known = self._known_teams
        if name.casefold() not in known and not self.lead:
            check_visible("team", name)
            meant = misspelt(name, known.values()) or near_team(name, guarded)
            if meant and not however_close:
                advice = "To make a new team with so close a name, give --allow-close-teams."
                message = f"There is no such team. Did you mean {meant!r}? {advice}"
                raise Refusal(404, message, field="team", meant=meant)
        known.setdefault(name.casefold(), name)
        return self._update("team", name, {}).name

    @cached_property
    def _known_teams(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.directory.names("team")}

    @cached_property
    def _limited_teams(self) -> list[str]:
        teams = (self.directory.member("team", name) for name in self.directory.names("team"))
        return [team.name for team in teams if self.directory.has_settings(team)]

    def _update(self, scope: Scope, name: str, settings: dict[str, Any]) -> Member:
        """Sets the team or the budgets. None takes a setting away."""
        self.reach(scope, name)
        in_force, folded = self.directory.member(scope, name), (scope, name.casefold())
        for setting, value in settings.items():
            declared = getattr(self.directory.declared(in_force), setting, None)
            if declared not in (None, value) and str(declared).casefold() != str(value).casefold():
                what = f"the {wording.FIELDS[setting]} of {wording.whose(scope, in_force.name)}"
                raise Refusal(409, f"The config sets {what}. Change it there.", field=setting)
        stored = self._members.get(folded) or self.directory.registry.members.get(folded)
        if scope == "developer" and not (stored or self.directory.keys_of(name)):
            defaults = {n: getattr(self.directory.config.newcomers, n) for n in BUDGETS}
            lacking = (n for n in BUDGETS if getattr(in_force, n) is None)
            settings = {n: defaults[n] for n in lacking if defaults[n] is not None} | settings
        member = replace(stored or Member(scope, in_force.name), **settings)
        if member != stored:
            self._members[folded] = member
            self.change.members.append(member)
            if settings:
                was = {setting: getattr(stored, setting, None) for setting in settings}
                self.log(f"{scope}_set", member.name, settings, was)
        return member

    def set_up(self, new: NewDeveloper) -> Member:
        named = new.team or (self.lead and self.lead.team)
        team = self._team(named, self._limited_teams) if named else None
        given = {"team": team} | {name: getattr(new, name) for name in BUDGETS}
        return self._update(
            "developer", new.developer, {k: v for k, v in given.items() if v is not None}
        )

    def check_expiry(self, expires: date | None) -> None:
        if expires and expires < periods.day_of(self.now, self.directory.config.time_zone):
            message = f"The key's last day, {expires}, has passed. Give a later one."
            raise Refusal(400, message, field="expires")

    def log(self, action: str, subject: str, details: Result, was: Result | None = None) -> None:
        self.change.events.append(self.actor.did(self.now, action, subject, details, was))


def check_visible(field: str, name: str | None) -> None:
    """For a name that is new. One that is stored must go on working as it is."""
    if name and (char := invisible_in(name)):
        where = f"U+{ord(char):04X}, at place {name.index(char) + 1}"
        message = (
            f"The {wording.FIELDS[field]} has an invisible character ({where}). Type it again."
        )
        raise Refusal(400, message, field=field)
