"""Decides who a person is whom the identity provider vouches for, and what they are given."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import convert
from permafrost.settings.values import MemberName, invisible_in
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.key_admin import MAX_KEYS
from permafrost.tenants.records import Hash, Key, Person, Role
from permafrost.tenants.roles import Actor
from permafrost.tenants.sign_in_settings import Membership, SignIn

MAX_SECRETS = 20  # that work at once, for one person's machines and tabs

_RANKS: tuple[Role, ...] = ("admin", "lead", "viewer", "developer")
_LONGEST_ADDRESS = 254
_STOPPED = "An operator has stopped your access."


@dataclass(frozen=True)
class Identity:
    """`email` is empty unless the provider has verified it. `label` is anything that they chose."""

    subject: str
    email: str
    label: str
    groups: frozenset[str]
    addresses: frozenset[str]  # verified or not


def identity_in(settings: SignIn, subject: str, sources: Sequence[Mapping[str, Any]]) -> Identity:
    """`sources` are the ID token's claims, and perhaps those of the UserInfo endpoint."""
    groups: Any = next(
        (s[settings.groups_claim] for s in sources if settings.groups_claim in s), []
    )
    groups = groups if isinstance(groups, list) else [groups]
    verified = (s for s in sources if s.get("email_verified") in (True, "true"))
    emails = [s.get("email") for s in (sources if settings.trust_email else verified)]
    labels = [s.get(name) for name in ("preferred_username", "email", "name") for s in sources]
    # Names are compared with their case folded, which would turn some other letters into ASCII.
    plain = [email for email in emails if isinstance(email, str) and email.isascii()]
    return Identity(
        subject,
        _first_name(email for email in plain if "@" in email),
        _first_name(label[:60] for label in labels if isinstance(label, str)),
        frozenset(group for group in groups if isinstance(group, str)),
        frozenset(a[:_LONGEST_ADDRESS] for a in labels if isinstance(a, str) and "@" in a),
    )


def _first_name(texts: Iterable[str]) -> str:
    for text in texts:
        with suppress(ValueError):
            if (name := str(convert(MemberName, text))).isprintable() and not invisible_in(name):
                return name
    return ""


def renewable(directory: Directory, settings: SignIn, key_id: str, now: float) -> Person:
    key = directory.keys.get(key_id)
    if key is None or key.person is None or key.person.issuer != settings.issuer:
        raise Refusal(401, "That sign-in is not known here.")
    if directory.has_ended(key, now):
        raise Refusal(403, _STOPPED)
    return key.person


def admit(
    admin: Admin, settings: SignIn, who: Identity, secret: Hash, renews: str = ""
) -> Key | Refusal:
    """Gives the person's key another secret. A refusal is returned, since it is audited too."""
    directory, now = admin.directory, admin.now
    if renews:
        renewable(directory, settings, renews, now)
    theirs = [k for k in directory.keys.values() if _is_of(k, settings.issuer, who.subject)]
    name = theirs[-1].developer if theirs else _name_for(directory, settings, who)
    key = next((key for key in theirs if key.revoked_at is None), None)
    memberships = [given for group, given in settings.groups.items() if group in who.groups]
    known_by = {"issuer": settings.issuer, "subject": who.subject}

    # An address that is not verified gives nothing, but is enough to be kept out.
    others = () if who.subject in settings.subjects.values() else who.addresses
    is_stopped = (
        directory.has_ended(key, now) or any(map(directory.holders.is_stopped, others))
        if key
        else any(_is_stopped(directory, each) for each in (name, *others))
    )
    if why := _STOPPED if is_stopped else _objection(directory, key, memberships):
        admin.actor = Actor(name, "developer", address=admin.actor.address)
        if key and _working(key, now):
            admin.change.keys.append(_without(key, [h.sha256 for h in key.hashes]))
        refused = admin.actor.did(now, "sign_in_refused", name, known_by | {"reason": why})
        admin.change.events.append(refused)
        return Refusal(403, why)

    best = min(memberships, key=lambda given: _RANKS.index(given.role))
    team = next((given.team for given in memberships if given.team), None)
    was = key or Key(f"key-{secrets.token_hex(6)}", name, created_at=now)
    key = replace(
        was,
        hashes=(*_working(was, now)[1 - MAX_SECRETS :], secret),
        role=best.role,
        team=best.team if best.role == "lead" else None,
        person=Person(settings.issuer, who.subject, team, tuple(sorted(who.addresses))),
    )
    # A team that an operator gave stays, unless a group gives one.
    admin.place(name, team, moves=bool(team or (was.person and was.person.team)))
    admin.actor = Actor(name, key.role, key.team or "", admin.actor.address, key.id)
    admin.change.keys.append(key)
    before, after = _standing(was) if was.person else {}, _standing(key)
    if not renews or before != after:
        action = "sign_in_changed" if renews else "signed_in"
        changed = {field: value for field, value in before.items() if value != after[field]}
        admin.change.events.append(admin.actor.did(now, action, key.id, known_by | after, changed))
    return key


def withdraw(admin: Admin, key_id: str, hashes: Collection[str], action: str) -> None:
    """Ends the secrets of one sign-in."""
    key = admin.directory.registry.keys.get(key_id)
    if key is None or not any(h.sha256 in hashes and h.until for h in key.hashes):
        return
    admin.actor = Actor(key.developer, key.role, key.team or "", admin.actor.address, key.id)
    admin.change.keys.append(_without(key, hashes))
    admin.change.events.append(admin.actor.did(admin.now, action, key.id))


def _objection(directory: Directory, key: Key | None, memberships: list[Membership]) -> str:
    if not memberships:
        return "You are in no group that may use this service. Ask its operator."
    return f"There are {MAX_KEYS:,} keys." if not key and len(directory.keys) >= MAX_KEYS else ""


def _is_stopped(directory: Directory, name: str) -> bool:
    """They were stopped. Or their sign-in or all their keys were revoked, with no key since."""
    theirs = [k for k in directory.keys.values() if k.developer.casefold() == name.casefold()]
    left = [key.created_at or 0 for key in theirs if key.revoked_at is None]
    ends = [k.revoked_at for k in theirs if k.revoked_at is not None and (k.person or not left)]
    return directory.holders.is_stopped(name) or (bool(ends) and max(ends) >= max(left, default=0))


def _name_for(directory: Directory, settings: SignIn, who: Identity) -> str:
    """Only the operator's word or a verified address can make someone an existing developer."""
    taken = {key.developer.casefold() for key in directory.keys.values() if key.person}
    for name, subject in settings.subjects.items():
        if subject == who.subject:
            return directory.member("developer", name).name
        taken.add(name.casefold())
    known = directory.person(who.email)  # an import may have listed the address under a name
    if who.email and (name := known.name if known else who.email).casefold() not in taken:
        return name
    taken |= {name.casefold() for name in directory.names("developer")}
    mark = hashlib.sha256(f"{settings.issuer} {who.subject}".encode(errors="replace")).hexdigest()
    while (name := f"{who.label or 'person'} ({mark[:6]})").casefold() in taken:
        mark = secrets.token_hex(3)
    return name


def _is_of(key: Key, issuer: str, subject: str) -> bool:
    return key.person is not None and (key.person.issuer, key.person.subject) == (issuer, subject)


def _standing(key: Key) -> dict[str, str | None]:
    return {"role": key.role, "team": key.person.team if key.person else None, "leads": key.team}


def _working(key: Key, now: float) -> list[Hash]:
    return [h for h in key.hashes if now < (h.until or 0)]


def _without(key: Key, hashes: Collection[str]) -> Key:
    """Each stays on record, because a key with no hashes is a developer's own."""
    return replace(
        key, hashes=tuple(Hash(h.sha256, 0) if h.sha256 in hashes else h for h in key.hashes)
    )
