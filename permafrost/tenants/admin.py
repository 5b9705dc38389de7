"""The admin's operations, as changes to be stored. A new secret is returned once and never kept."""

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
from permafrost.settings.values import Dollars, MemberName, Name, Secret, Sha256, Tokens, between
from permafrost.tenants import keys, periods
from permafrost.tenants.directory import Directory
from permafrost.tenants.leads import Lead
from permafrost.tenants.records import BUDGETS, Change, Event, Hash, Key, Member, Scope
from permafrost.tenants.roles import Actor
from permafrost.tenants.settings import near_team

MAX_KEYS = 50_000
MAX_OVERLAPPING = 4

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
        return replace(change, events=events)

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

    def add(self, new: NewKey) -> Result:
        self._reach("developer", new.developer)
        team = self.directory.member("developer", new.developer).team
        if team and new.team and team.casefold() != new.team.casefold():
            move = "permafrost budgets set developer NAME --team TEAM"
            raise Refusal(409, f"{new.developer} is in team {team}. To move them: {move}")
        self._check_not_stopped(new.developer)
        self.check_expiry(new.expires)
        return self.take_in(new)

    def take_in(self, new: NewKey) -> Result:
        """Stores the key that is given, or else a new one, even if it cannot work."""
        if len(self.directory.keys) + len(self.change.keys) >= MAX_KEYS:
            raise Refusal(409, f"There are {MAX_KEYS:,} keys already.")
        if new.digest and self._lead:
            raise Refusal(403, "Only an admin can take in a key that exists already.")
        if new.sha256 and (new.key or new.kind == "own"):
            raise Refusal(400, "sha256 stands in place of key, and only for an issued key.")
        secret, directory = (new.key or _new_secret()).encode(), self.directory
        if len(secret) < keys.MIN_LENGTH:
            raise Refusal(400, f"A key must have at least {keys.MIN_LENGTH} characters.")
        digest, own_id = new.digest or keys.hashed(secret), keys.fingerprint(secret, directory.salt)
        if directory.is_admin([secret]) or directory.token_in([secret]) or digest in self._taken:
            raise Refusal(409, "That key is in use already.")
        self._taken.add(digest)
        self._check_not_revoked(own_id)
        if not new.is_issued:
            return self._enrol(own_id, (), new, "key_named")
        result = self._enrol(f"key-{secrets.token_hex(6)}", (Hash(digest),), new, "key_added")
        return result | {"key": None if new.digest else secret.decode()}

    def amend(self, key_id: str, **fields: Any) -> Result:
        """Of a key that is stored, or of the last that this request has made or changed."""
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
        was = self._update("developer", name, {})
        if (member := replace(was, **fields)) != was:
            self._members["developer", name.casefold()] = member
            self.change.members.append(member)
            if action:
                self._log(action, member.name, fields, {n: getattr(was, n) for n in fields})

    def make_team(self, name: str, however_close: bool) -> None:
        if however_close and not self._lead:
            self._known_teams[name.casefold()] = name
        self._team(name, self._limited_teams)

    def drop_change(self) -> None:
        """For a dry run, which is refused wherever the real one would be."""
        self.finished()
        self.change = Change()

    def _check_not_stopped(self, name: str) -> None:
        if self.directory.is_stopped(name):
            raise Refusal(409, f"{name} is stopped. To undo that: permafrost keys resume NAME")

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
        return self._enrol(key_id, (), new, "key_named")

    def rotate(self, key_id: str, rotation: Rotation) -> Result:
        key = self._changeable(key_id)
        if key.person:
            raise Refusal(409, f"Key {key_id} comes of a sign-in, and only that gives it secrets.")
        if not key.hashes or key.revoked_at is not None:
            raise Refusal(409, f"Key {key_id} is not a working issued key.")
        expires = rotation.expires or key.expires
        self.check_expiry(expires)
        secret, until = _new_secret(), self.now + rotation.overlap_hours * 3600
        old = [Hash(h.sha256, min(until, h.until or until)) for h in key.hashes[-MAX_OVERLAPPING:]]
        if key.is_foreign and key.hashes[MAX_OVERLAPPING:]:  # if forgotten, it would be forwarded
            old.insert(0, Hash(key.hashes[0].sha256, min(self.now, key.hashes[0].until or 0)))
        key = replace(key, hashes=(*old, Hash(keys.hashed(secret.encode()))), expires=expires)
        ends = periods.spelt(until, self.directory.config.time_zone)
        self._record(key, "key_rotated", {"old_key_works_until": ends, "expires": expires})
        return self._describe(key) | {"key": secret, "old_key_works_until": ends}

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
        self._reach(scope, name)
        names = self.directory.names(scope)
        if self._lead:
            names = [*filter(self._lead.has, names)] if scope == "developer" else [name]
        if scope != "organisation" and name.casefold() not in map(str.casefold, names):
            raise Refusal(404, f"There is no such {scope}. {suggestion(name, names[:50])}")
        if team := settings.get("team"):
            settings = settings | {"team": self._team(team, self.directory.names("team"))}
        return self._update(scope, name, settings)

    def _team(self, name: str, guarded: list[str]) -> str:
        """Makes the team if it is new, unless its name looks like a slip for another.

        For a `guarded` one, a looser likeness is enough.
        """
        self._reach("team", name)
        known = self._known_teams
        if name.casefold() not in known and (
            meant := misspelt(name, known.values()) or near_team(name, guarded)
        ):
            advice = (
                "To make a team with so close a name, declare it in the config, or import with "
                "--allow-close-teams."
            )
            raise Refusal(404, f"There is no such team. Did you mean {meant!r}? {advice}")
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
                whose = f"{scope} {in_force.name}".strip()
                raise Refusal(409, f"The config sets {setting} for {whose}. Change it there.")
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
            raise Refusal(400, f"The key's last day, {expires}, has passed. Give a later one.")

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
    }


def _unknown_key() -> Refusal:
    return Refusal(404, "There is no key with that id. `permafrost keys list` shows them.")


def _new_secret() -> str:
    return keys.ISSUED_PREFIX.decode() + secrets.token_hex(24)
