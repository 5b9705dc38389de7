"""The admin's operations, as changes to be stored. A new secret is returned once and never kept."""

import dataclasses
import secrets
from collections.abc import MutableSet
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import suggestion
from permafrost.settings.spelling import misspelt
from permafrost.settings.values import (
    Dollars,
    MemberName,
    Name,
    Secret,
    Sha256,
    Tokens,
    between,
    invisible_in,
)
from permafrost.tenants import keys, periods, rotation, wording
from permafrost.tenants.directory import Directory
from permafrost.tenants.leads import Lead
from permafrost.tenants.records import BUDGETS, Change, Event, Hash, Key, Member, Scope
from permafrost.tenants.roles import Actor
from permafrost.tenants.settings import near_team

MAX_KEYS = 50_000

Result = dict[str, Any]


@dataclass(frozen=True)
class NewKey:
    """With `key`, an existing secret is taken in: an issued key is stored, an own key is named."""

    developer: MemberName
    team: MemberName | None = None
    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None
    expires: date | None = None
    key: Secret | None = field(default=None, repr=False)
    sha256: Sha256 | None = None
    kind: Literal["issued", "own"] | None = None
    project: Name | None = None

    @property
    def digest(self) -> str:
        return keys.hashed(self.key.encode()) if self.key else (self.sha256 or "").lower()

    @property
    def is_issued(self) -> bool:
        secret = (self.key or "").encode()
        if not secret or secret.startswith(keys.ISSUED_PREFIX):
            return True
        return self.kind == "issued" if self.kind else self._is_a_gateways(secret)

    def _is_a_gateways(self, secret: bytes) -> bool:
        return keys.is_issued(secret)


@dataclass(frozen=True)
class Rotation:
    overlap_hours: Annotated[float, between(0, 24 * 90)] = 24
    expires: date | None = None


class Admin:
    """Collects one request's operations in `change`."""

    def __init__(self, directory: Directory, now: float, actor: Actor) -> None:
        self.change = Change()
        self.directory = directory
        self.now = now
        self.actor = actor
        self._members: dict[tuple[Scope, str], Member] = {}
        self._lead = Lead(actor.team, directory) if actor.role == "lead" else None

    def finished(self) -> Change:
        """What is to be stored. Raises Refusal if any of it is beyond the actor."""
        change = self._lead.allowed(self.change) if self._lead else self.change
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
        member = self._members.get(("developer", name.casefold()))
        teams = member.team if member else None, self.directory.member("developer", name).team
        return tuple(dict.fromkeys(filter(None, teams))) if key or is_of_person else ()

    def _reach(self, scope: Scope, name: str) -> None:
        """Comes ahead of any other check, whose message could tell a lead about another team."""
        if self._lead:
            self._lead.reach(scope, name)

    def place(self, developer: str, team: str | None, moves: bool) -> None:
        """For one who signs in. If they `move`, it is to this team, unless the config names one."""
        declared = self.directory.declared(self.set_up(NewKey(developer)))
        if moves and not getattr(declared, "team", None):
            spelt = team and self._update("team", team, {}).name
            self._update("developer", developer, {"team": spelt})

    def add(self, new: NewKey, seed: bytes = b"") -> Result:
        """With the `seed` of an earlier call, it gives that call's key and changes nothing."""
        new = dataclasses.replace(new, developer=self.named(new.developer))
        self._reach("developer", new.developer)
        if seed and (key := self.directory.keys.get(rotation.first_id(seed))):
            secret = None if new.digest else rotation.secret_after(None, seed)
            if key.revoked_at is not None or (secret and not rotation.is_current(key, secret)):
                raise Refusal(409, f"That request issued key {key.id}, which has changed since.")
            return self._describe(key) | {"key": secret}
        team = self.directory.member("developer", new.developer).team
        if team and new.team and team.casefold() != new.team.casefold():
            advice = "Move them first, or leave the team out."
            raise Refusal(409, f"{new.developer} is in team {team}. {advice}", field="team")
        self.check_not_stopped(new.developer)
        self.check_expiry(new.expires)
        return self.take_in(new, seed)

    def take_in(self, new: NewKey, seed: bytes = b"") -> Result:
        """Stores the key that is given, or else a new one, even if it cannot work."""
        if len(self.directory.keys) + len(self.change.keys) >= MAX_KEYS:
            raise Refusal(409, f"There are {MAX_KEYS:,} keys already.")
        if new.digest and self._lead:
            raise Refusal(403, "Only an admin can take in a key that exists already.")
        if new.sha256 and (new.key or new.kind == "own"):
            raise Refusal(400, "sha256 stands in place of key, and only for an issued key.")
        seed, directory = seed or secrets.token_bytes(32), self.directory
        secret = (new.key or rotation.secret_after(None, seed)).encode()
        if len(secret) < keys.MIN_LENGTH:
            raise Refusal(400, f"A key must have at least {keys.MIN_LENGTH} characters.")
        digest, own_id = new.digest or keys.hashed(secret), keys.fingerprint(secret, directory.salt)
        if directory.is_admin([secret]) or directory.token_in([secret]) or digest in self._taken:
            raise Refusal(409, "That key is in use already.")
        self._taken.add(digest)
        self._check_not_revoked(own_id)
        if not new.is_issued:
            return self._enrol(own_id, (), new, "key_named")
        result = self._enrol(rotation.first_id(seed), (Hash(digest),), new, "key_added")
        return result | {"key": None if new.digest else secret.decode()}

    def amend(self, key_id: str, **fields: Any) -> Result:
        """Of a key that is stored, or of the last that this request has made or changed."""
        check_visible("project", fields.get("project"))
        is_last = self.change.keys and self.change.keys[-1].id == key_id
        key = replace(self.change.keys[-1] if is_last else self._changeable(key_id), **fields)
        if fields.pop("revoked_at", None) is not None:
            self._record(key, "key_revoked", {"developer": key.developer, "status": "revoked"})
        for name, value in fields.items():
            self._record(key, f"key_{name.replace('expires', 'expiry')}_set", {name: value})
        return self._describe(key)

    def developer(self, name: str) -> Member:
        """As they are in force, with the changes so far."""
        self._reach("developer", name)
        known = self.directory.member("developer", name)
        changed = self._members.get(("developer", name.casefold()), known)
        declared = (n for n in ("team", *BUDGETS) if getattr(changed, n) is None)
        return replace(changed, **{n: getattr(known, n) for n in declared})

    def mark(self, name: str, action: str = "", **fields: Any) -> None:
        """Notes something about a developer that is no setting. An `action` goes in the audit."""
        check_visible("email", fields.get("email"))
        was = self._update("developer", name, {})
        if (member := replace(was, **fields)) != was:
            self._members["developer", name.casefold()] = member
            self.change.members.append(member)
            if action:
                self._log(action, member.name, fields, {n: getattr(was, n) for n in fields})

    def make_team(self, name: str, however_close: bool) -> None:
        self._team(name, self._limited_teams, however_close)

    def drop_change(self) -> None:
        """For a dry run, which is refused wherever the real one would be."""
        self.finished()
        self.change = Change()

    def check_not_stopped(self, name: str) -> None:
        if self.directory.holders.is_stopped(name):
            raise Refusal(409, f"{name} is stopped. An admin must resume them first.")

    def _check_not_revoked(self, key_id: str) -> None:
        if key_id in self.directory.keys and self._changeable(key_id).revoked_at is not None:
            raise Refusal(409, f"Key {key_id} is revoked.")

    def name(self, key_id: str, new: NewKey) -> Result:
        if not keys.is_fingerprint(key_id):
            raise Refusal(
                400, "Only an own key can be named. `permafrost doctor` gives its own- id."
            )
        self._check_not_revoked(key_id)
        self.check_expiry(new.expires)
        new = dataclasses.replace(new, developer=self.named(new.developer))
        return self._enrol(key_id, (), new, "key_named")

    def rotate(self, key_id: str, terms: Rotation, seed: bytes = b"") -> Result:
        """With the `seed` of the last rotation, it gives the same secret and changes nothing."""
        key, zone = self._rotatable(key_id), self.directory.config.time_zone
        seed, is_full = seed or secrets.token_bytes(32), False
        secret = rotation.secret_after(key.hashes[-2] if key.hashes[1:] else None, seed)
        if not rotation.is_current(key, secret):
            if terms.expires:
                self._check_expiry_is_ours(key_id, terms.expires)
            was = self.directory.keys[key_id]
            self.check_expiry(last_day := terms.expires or was.expires)
            overlap = 0 if rotation.end_of(was.expires, zone) <= self.now else terms.overlap_hours
            until = min(self.now + overlap * 3600, rotation.end_of(last_day, zone))
            is_full = len(rotation.old_ends(was, self.now, zone)) >= rotation.MAX_OVERLAPPING
            secret = rotation.secret_after(key.hashes[-1], seed)
            hashes = rotation.rotated(key, secret, self.now, until)
            key = replace(key, hashes=hashes, expires=terms.expires or key.expires)
            details = {"old_key_works_until": periods.spelt(until, zone), "expires": last_day}
            self._record(key, "key_rotated", details)
        ends = periods.spelt(key.hashes[-2].until or self.now, zone)
        told = {"key": secret, "old_key_works_until": ends, "oldest_secret_ended": is_full}
        result = self._describe(key) | told
        return result | {"summary": wording.rotation(result)}

    def end_overlap(self, key_id: str) -> Result:
        """Stops every secret of the key but the newest."""
        key = self._rotatable(key_id)
        if (hashes := rotation.ended_by(key.hashes, self.now)) != key.hashes:
            key = replace(key, hashes=hashes)
            self._record(key, "key_overlap_ended", {"developer": key.developer})
        return self._describe(key)

    def set_expiry(self, key_id: str, expires: date | None) -> Result:
        """A later day gives the old secrets no more time than they were told to have."""
        key = self._changeable(key_id)
        self._check_not_revoked(key_id)
        self._check_expiry_is_ours(key_id, expires)
        self.check_expiry(expires)
        end = rotation.end_of(key.expires, self.directory.config.time_zone)
        hashes = key.hashes if key.person else rotation.ended_by(key.hashes, end)
        key = replace(key, hashes=hashes, expires=expires)
        self._record(key, "key_expiry_set", {"expires": expires})
        return self._describe(key)

    def _check_expiry_is_ours(self, key_id: str, expires: date | None) -> None:
        declared = getattr(self.directory.config.keys.get(key_id), "expires", None)
        if declared not in (None, expires):
            message = f"The config sets the last day of key {key_id}. Change it there."
            raise Refusal(409, message, field="expires")

    def _rotatable(self, key_id: str) -> Key:
        key = self._changeable(key_id)
        if key.person:
            raise Refusal(409, f"Key {key_id} comes of a sign-in, and only that gives it secrets.")
        if not key.hashes or key.revoked_at is not None:
            raise Refusal(409, f"Key {key_id} is not a working issued key.")
        return key

    def revoke(self, key_id: str) -> Result:
        """An own key can be shut out even if it was never named."""
        unnamed = keys.is_fingerprint(key_id) and key_id not in self.directory.keys
        key = Key(key_id, key_id) if unnamed and not self._lead else self._changeable(key_id)
        if key.revoked_at is None:
            key = replace(key, revoked_at=self.now)
            self._record(key, "key_revoked", {"developer": key.developer, "status": "revoked"})
        return self._describe(key)

    def forget(self, key_id: str) -> None:
        if not (key_id in self.directory.keys or keys.is_fingerprint(key_id)):
            raise _unknown_key()
        self._log("text_forgotten", key_id, {})

    def set(self, scope: Scope, name: str, settings: dict[str, Any]) -> Member:
        """Only for one who exists, so that a mistyped name cannot leave the real one uncapped."""
        name = self.named(name) if scope == "developer" else name
        self._reach(scope, name)
        if not settings:
            raise Refusal(400, "Nothing was saved. Give a budget, in dollars or in tokens.")
        if not (self.directory.knows(scope, name) or (self._lead and scope == "team")):
            names = self.directory.names(scope)
            names = [*filter(self._lead.has, names)] if self._lead else names
            advice = suggestion(name, names[:50])
            raise Refusal(404, f"There is no such {scope}. {advice}", field="name")
        if team := settings.get("team"):
            settings = settings | {"team": self._team(team, self.directory.names("team"))}
        return self._update(scope, name, settings)

    def _team(self, name: str, guarded: list[str], however_close: bool = False) -> str:
        """Makes the team if it is new, unless its name looks like a slip for another.

        For a `guarded` one, a looser likeness is enough.
        """
        self._reach("team", name)
        known = self._known_teams
        if name.casefold() not in known and not self._lead:
            check_visible("team", name)
            meant = misspelt(name, known.values()) or near_team(name, guarded)
            if meant and not however_close:
                advice = "To make a new team with so close a name, give --allow-close-teams."
                message = f"There is no such team. Did you mean {meant!r}? {advice}"
                raise Refusal(404, message, field="team", meant=meant)
        known.setdefault(name.casefold(), name)
        return self._update("team", name, {}).name

    @cached_property
    def _taken(self) -> MutableSet[str]:
        return {h.sha256 for key in self.directory.keys.values() for h in key.hashes}

    @cached_property
    def _known_teams(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.directory.names("team")}

    @cached_property
    def _limited_teams(self) -> list[str]:
        teams = (self.directory.member("team", name) for name in self.directory.names("team"))
        return [team.name for team in teams if self.directory.has_settings(team)]

    def _update(self, scope: Scope, name: str, settings: dict[str, Any]) -> Member:
        """Sets the team or the budgets. None takes a setting away."""
        self._reach(scope, name)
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
                self._log(f"{scope}_set", member.name, settings, was)
        return member

    def _enrol(self, key_id: str, hashes: tuple[Hash, ...], new: NewKey, action: str) -> Result:
        self._reach("developer", new.developer)
        if not self.directory.knows("developer", new.developer):
            check_visible("developer", new.developer)
        check_visible("project", new.project)
        key = Key(key_id, self.set_up(new).name, hashes, self.now, new.expires)
        key = replace(key, project=new.project, is_foreign=bool(hashes and new.digest))
        self._record(key, action, {"developer": key.developer, "expires": new.expires})
        return self._describe(key)

    def set_up(self, new: NewKey) -> Member:
        named = new.team or (self._lead and self._lead.team)
        team = self._team(named, self._limited_teams) if named else None
        given = {"team": team} | {name: getattr(new, name) for name in BUDGETS}
        return self._update(
            "developer", new.developer, {k: v for k, v in given.items() if v is not None}
        )

    def _changeable(self, key_id: str) -> Key:
        key = self.directory.keys.get(key_id)
        if key is None or (self._lead and not self._lead.has(key.developer)):
            raise _unknown_key()
        if self.directory.is_declared(key_id):
            raise Refusal(
                409, f"Key {key_id} is declared in the config. Change it there and reload."
            )
        return self.directory.registry.keys[key_id]

    def check_expiry(self, expires: date | None) -> None:
        if expires and expires < periods.day_of(self.now, self.directory.config.time_zone):
            message = f"The key's last day, {expires}, has passed. Give a later one."
            raise Refusal(400, message, field="expires")

    def _record(self, key: Key, action: str, details: dict[str, Any]) -> None:
        old = self.directory.keys.get(key.id)
        before = describe(self.directory, old, self.now) if old else {}
        was = {
            name: before[name]
            for name in details
            if before.get(name, details[name]) != details[name]
        }
        self.change.keys.append(key)
        self._log(action, key.id, details, was)

    def _log(self, action: str, subject: str, details: Result, was: Result | None = None) -> None:
        self.change.events.append(self.actor.did(self.now, action, subject, details, was))

    def _describe(self, key: Key) -> Result:
        found = describe(self.directory, key, self.now)
        if self._lead and key.id not in self.directory.keys:
            found["sealed"] = True
        changed = self._members.get(("developer", key.developer.casefold()))
        return found | {"team": changed.team} if changed and changed.team else found


def describe(directory: Directory, key: Key, now: float) -> Result:
    developer, zone = directory.member("developer", key.developer), directory.config.time_zone
    stored_by = "sign-in" if key.person else "admin"
    return {
        "id": key.id,
        "developer": developer.name,
        "team": developer.team,
        "kind": "own" if keys.is_fingerprint(key.id) else "issued",
        "source": "config" if directory.is_declared(key.id) else stored_by,
        "status": directory.status(key, now),
        "created": key.created_at and periods.spelt(key.created_at, zone),
        "expires": key.expires,
        "role": key.role,
        "sealed": key.sealed,
        "project": key.project,
        "old_secrets_until": [periods.spelt(at, zone) for at in rotation.old_ends(key, now, zone)],
    }


def check_visible(field: str, name: str | None) -> None:
    """For a name that is new. One that is stored must go on working as it is."""
    if name and (char := invisible_in(name)):
        where = f"U+{ord(char):04X}, at place {name.index(char) + 1}"
        message = (
            f"The {wording.FIELDS[field]} has an invisible character ({where}). Type it again."
        )
        raise Refusal(400, message, field=field)


def _unknown_key() -> Refusal:
    return Refusal(404, "There is no key with that id.")
