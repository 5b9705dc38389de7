"""Stops a person, whatever keys they have, lets them back in, and moves them to a team."""

from dataclasses import dataclass
from typing import Any

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import suggestion
from permafrost.settings.values import MemberName
from permafrost.tenants.admin import Admin
from permafrost.tenants.records import Key, Member
from permafrost.tenants.rotation import end_of


@dataclass(frozen=True)
class Person:
    developer: MemberName  # or their address


def stop(admin: Admin, person: Member, allow_own_token: bool = True) -> dict[str, Any]:
    """Of what they issued to others, `tokens` stop with them, and the keys in `issued` go on.

    Without `allow_own_token`, it is refused if the actor is using one of those tokens.
    """
    if refusal := objection(admin, person):
        raise refusal
    tokens, keys = _issued(admin, person)
    if not allow_own_token and any(token["is_yours"] for token in tokens):
        raise Refusal(
            409,
            f"{person.name} may have seen the token that you are using, so it would stop too. Use "
            "the service's admin token, or have that at hand and give --allow-own-token.",
        )
    if person.stopped_at is None:
        admin.mark(person.name, stopped_at=admin.now)
        ended = {"tokens": [token["id"] for token in tokens]} if tokens else {}
        _audit(admin, "developer_stopped", person, "active", "stopped", **ended)
    return _shown(admin, person, "stopped") | {"tokens": tokens, "issued": keys}


def _issued(admin: Admin, person: Member) -> tuple[list[dict[str, Any]], list[str]]:
    """The tokens and the working keys of others whose secrets they may have seen."""
    directory, actor = admin.directory, admin.actor
    if actor.role != "admin":
        return [], []
    tokens = [
        {"id": t.id, "name": t.developer, "role": t.role, "team": t.team}
        | {"is_yours": t.id == actor.credential}
        for t in _tokens_seen(admin, person)
    ]
    keys = (key for key in directory.holders.seen_by(person) if key.id in directory.keys)
    return tokens, sorted(key.id for key in keys if not directory.has_ended(key, admin.now))


def _tokens_seen(admin: Admin, person: Member) -> list[Key]:
    """Those that are stopped already count too, so that a second `stop` gives the same list."""
    directory = admin.directory
    return [
        key
        for key in directory.holders.seen_by(person)
        if key.id in directory.tokens
        and key.revoked_at is None
        and admin.now < end_of(key.expires, directory.config.time_zone)
    ]


def objection(admin: Admin, person: Member) -> Refusal | None:
    """Why the actor cannot stop them."""
    actor, directory = admin.actor, admin.directory
    theirs = [key for key in directory.holders.held_by(person) if key.revoked_at is None]
    if any(key.id == actor.credential for key in theirs):
        return Refusal(409, f"{person.name} is you, and could not undo it. Ask another admin.")
    if actor.role == "admin":
        return None
    for key in theirs:
        team = directory.member("developer", key.developer).team
        if key.role != "developer" or not actor.sees(key.developer, team):
            why = "has a role, or a key outside the team"
            return Refusal(403, f"{person.name} {why}, so only an admin can stop them.")
    if _tokens_seen(admin, person):
        return Refusal(403, f"{person.name} has issued tokens, so only an admin can stop them.")
    return None


def known_as(admin: Admin, name: str) -> Member | None:
    """A developer, or else one who is known only by a token or by the address of their sign-in."""
    directory, other = admin.directory, Member("developer", name)
    person = directory.person(name) or (other if directory.holders.held_by(other) else None)
    return person if person and admin.actor.sees(person.name, person.team) else None


def resume(admin: Admin, name: str) -> dict[str, Any]:
    """What was revoked stays so. `tokens` are those of others that stopped with them."""
    person = find(admin, name)
    if person.stopped_at is not None:
        # It must grow each time, whatever the clocks of the nodes say.
        later = max(admin.now, (person.resumed_at or 0) + 1)
        admin.mark(person.name, stopped_at=None, resumed_at=later)
        _audit(admin, "developer_resumed", person, "stopped", "active")
    return _shown(admin, person, "active") | {"tokens": _issued(admin, person)[0]}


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


def _audit(admin: Admin, action: str, person: Member, was: str, status: str, **more: Any) -> None:
    details = {"status": status, **more}
    admin.change.events.append(
        admin.actor.did(admin.now, action, person.name, details, {"status": was})
    )


def _shown(admin: Admin, person: Member, status: str) -> dict[str, Any]:
    ids = [key.id for key in admin.directory.holders.held_by(person) if key.revoked_at is None]
    return {"developer": person.name, "team": person.team, "status": status, "keys": ids}
