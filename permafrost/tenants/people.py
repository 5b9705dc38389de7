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


def stop(admin: Admin, person: Member) -> dict[str, Any]:
    """`issued` lists what they made for others. That goes on working, and they saw its secret."""
    directory = admin.directory
    if refusal := objection(admin, person):
        raise refusal
    if person.stopped_at is None:
        admin.mark(person.name, stopped_at=admin.now)
        _audit(admin, "developer_stopped", person, "active", "stopped")
    theirs = {key.id for key in directory.held_by(person)}
    made = directory.issued_by(person) if admin.actor.role == "admin" else ()
    issued = {key.id for key in made if not directory.has_ended(key, admin.now)} - theirs
    return _shown(admin, person, "stopped") | {"issued": sorted(issued)}


def objection(admin: Admin, person: Member) -> Refusal | None:
    """Why the actor cannot stop them."""
    actor, directory = admin.actor, admin.directory
    theirs = [key for key in directory.held_by(person) if key.revoked_at is None]
    if any(key.id == actor.credential for key in theirs):
        return Refusal(409, f"{person.name} is you, and could not undo it. Ask another admin.")
    for key in theirs if actor.role != "admin" else ():
        team = directory.member("developer", key.developer).team
        if key.role != "developer" or not actor.sees(key.developer, team):
            why = "has a role, or a key outside the team"
            return Refusal(403, f"{person.name} {why}, so only an admin can stop them.")
    return None


def known_as(admin: Admin, name: str) -> Member | None:
    """A developer, or else one who is known only by a token or by the address of their sign-in."""
    other = Member("developer", name)
    person = admin.directory.person(name) or (other if admin.directory.held_by(other) else None)
    return person if person and admin.actor.sees(person.name, person.team) else None


def resume(admin: Admin, name: str) -> dict[str, Any]:
    """Keys that were revoked stay so."""
    person = find(admin, name)
    if person.stopped_at is not None:
        # It must grow each time, whatever the clocks of the nodes say.
        later = max(admin.now, (person.resumed_at or 0) + 1)
        admin.mark(person.name, stopped_at=None, resumed_at=later)
        _audit(admin, "developer_resumed", person, "stopped", "active")
    return _shown(admin, person, "active")


def move(admin: Admin, name: str, team: str | None) -> dict[str, Any]:
    """Spend so far stays with the team that they leave."""
    person = find(admin, name)
    theirs = [key for key in admin.directory.keys_of(person.name) if key.revoked_at is None]
    if any(key.person and key.person.team for key in theirs):
        advice = "Change their group at the identity provider."
        raise Refusal(409, f"{person.name} gets their team from a sign-in group. {advice}")
    team = admin.set("developer", person.name, {"team": team}).team
    sealed = {key.id: (key.team or "").casefold() for key in theirs if key.sealed}
    suspended = [key for key, by in sealed.items() if by != (team or "").casefold()]
    return {"developer": person.name, "team": team, "suspended": suspended}


def find(admin: Admin, name: str) -> Member:
    directory, sees = admin.directory, admin.actor.sees
    if person := known_as(admin, name):
        return person
    names = directory.names("developer")
    known = [n for n in names if sees(n, directory.member("developer", n).team)]
    raise Refusal(404, f"There is no such developer. {suggestion(name, known[:50])}")


def _audit(admin: Admin, action: str, person: Member, was: str, status: str) -> None:
    event = admin.actor.did(admin.now, action, person.name, {"status": status}, {"status": was})
    admin.change.events.append(event)


def _shown(admin: Admin, person: Member, status: str) -> dict[str, Any]:
    ids = [key.id for key in admin.directory.held_by(person) if key.revoked_at is None]
    return {"developer": person.name, "team": person.team, "status": status, "keys": ids}
