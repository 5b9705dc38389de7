"""Stops a person, whatever keys they have, lets them back in, and moves them to a team."""

from dataclasses import dataclass
from typing import Any

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import suggestion
from permafrost.settings.values import MemberName
from permafrost.tenants.admin import Admin
from permafrost.tenants.records import Member


@dataclass(frozen=True)
class Person:
    developer: MemberName  # or their address


def stop(admin: Admin, name: str) -> dict[str, Any]:
    person = _find(admin, name)
    theirs = admin.directory.keys_of(person.name)
    if any(key.id == admin.actor.credential for key in theirs):
        raise Refusal(409, f"{person.name} is you, and could not undo it. Ask another admin.")
    if admin.actor.role != "admin" and any(key.role != "developer" for key in theirs):
        raise Refusal(403, f"{person.name} has a role, so only an admin can stop them.")
    if person.stopped_at is None:
        admin.mark(person.name, "developer_stopped", stopped_at=admin.now)
    return _shown(admin, person, "stopped")


def resume(admin: Admin, name: str) -> dict[str, Any]:
    """Keys that were revoked stay so."""
    person = _find(admin, name)
    if person.stopped_at is not None:
        # It must grow each time, whatever the clocks of the nodes say.
        later = max(admin.now, (person.resumed_at or 0) + 1)
        admin.mark(person.name, "developer_resumed", stopped_at=None, resumed_at=later)
    return _shown(admin, person, "active")


def move(admin: Admin, name: str, team: str | None) -> dict[str, Any]:
    """Spend so far stays with the team that they leave."""
    person = _find(admin, name)
    theirs = [key for key in admin.directory.keys_of(person.name) if key.revoked_at is None]
    if any(key.person and key.person.team for key in theirs):
        advice = "Change their group at the identity provider."
        raise Refusal(409, f"{person.name} gets their team from a sign-in group. {advice}")
    team = admin.set("developer", person.name, {"team": team}).team
    sealed = {key.id: (key.team or "").casefold() for key in theirs if key.sealed}
    suspended = [key for key, by in sealed.items() if by != (team or "").casefold()]
    return {"developer": person.name, "team": team, "suspended": suspended}


def _find(admin: Admin, name: str) -> Member:
    directory, sees = admin.directory, admin.actor.sees
    if (person := directory.person(name)) and sees(person.name, person.team):
        return person
    names = directory.names("developer")
    known = [n for n in names if sees(n, directory.member("developer", n).team)]
    raise Refusal(404, f"There is no such developer. {suggestion(name, known[:50])}")


def _shown(admin: Admin, person: Member, status: str) -> dict[str, Any]:
    ids = [key.id for key in admin.directory.keys_of(person.name) if key.revoked_at is None]
    return {"developer": person.name, "team": person.team, "status": status, "keys": ids}
