"""Issues, rotates and revokes keys. A new secret is returned once and never kept."""

import dataclasses
import secrets
from collections.abc import MutableSet
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.settings.values import (
    Name,
    Secret,
    Sha256,
    between,
)
from permafrost.tenants import keys, periods, rotation, wording
from permafrost.tenants.admin import Admin, NewDeveloper, Result, check_visible
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Hash, Key

MAX_KEYS = 50_000


@dataclass(frozen=True)
class NewKey(NewDeveloper):
    """With `key`, an existing secret is taken in: an issued key is stored, an own key is named."""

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


class KeyAdmin:
    """Adds its operations to the admin's change."""

    def __init__(self, admin: Admin) -> None:
        self._admin, self._directory, self._now = admin, admin.directory, admin.now

    def add(self, new: NewKey, seed: bytes = b"") -> Result:
        """With the `seed` of an earlier call, it gives that call's key and changes nothing."""
        new = dataclasses.replace(new, developer=self._admin.named(new.developer))
        self._admin.reach("developer", new.developer)
        if seed and (key := self._directory.keys.get(rotation.first_id(seed))):
            secret = None if new.digest else rotation.secret_after(None, seed)
            if key.revoked_at is not None or (secret and not rotation.is_current(key, secret)):
                raise Refusal(409, f"That request issued key {key.id}, which has changed since.")
            return self._describe(key) | {"key": secret}
        team = self._directory.member("developer", new.developer).team
        if team and new.team and team.casefold() != new.team.casefold():
            advice = "Move them first, or leave the team out."
            raise Refusal(409, f"{new.developer} is in team {team}. {advice}", field="team")
        self._admin.check_not_stopped(new.developer)
        self._admin.check_expiry(new.expires)
        return self.take_in(new, seed)

    def take_in(self, new: NewKey, seed: bytes = b"") -> Result:
        """Stores the key that is given, or else a new one, even if it cannot work."""
        if len(self._directory.keys) + len(self._admin.change.keys) >= MAX_KEYS:
            raise Refusal(409, f"There are {MAX_KEYS:,} keys already.")
        if new.digest and self._admin.lead:
            raise Refusal(403, "Only an admin can take in a key that exists already.")
        if new.sha256 and (new.key or new.kind == "own"):
            raise Refusal(400, "sha256 stands in place of key, and only for an issued key.")
        seed, directory = seed or secrets.token_bytes(32), self._directory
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
        is_last = self._admin.change.keys and self._admin.change.keys[-1].id == key_id
        key = replace(
            self._admin.change.keys[-1] if is_last else self._changeable(key_id), **fields
        )
        if fields.pop("revoked_at", None) is not None:
            self._record(key, "key_revoked", {"developer": key.developer, "status": "revoked"})
        for name, value in fields.items():
            self._record(key, f"key_{name.replace('expires', 'expiry')}_set", {name: value})
        return self._describe(key)

    def _check_not_revoked(self, key_id: str) -> None:
        if key_id in self._directory.keys and self._changeable(key_id).revoked_at is not None:
            raise Refusal(409, f"Key {key_id} is revoked.")

    def name(self, key_id: str, new: NewKey) -> Result:
        if not keys.is_fingerprint(key_id):
            raise Refusal(
                400, "Only an own key can be named. `permafrost doctor` gives its own- id."
            )
        self._check_not_revoked(key_id)
        self._admin.check_expiry(new.expires)
        new = dataclasses.replace(new, developer=self._admin.named(new.developer))
        return self._enrol(key_id, (), new, "key_named")

    def rotate(self, key_id: str, terms: Rotation, seed: bytes = b"") -> Result:
        """With the `seed` of the last rotation, it gives the same secret and changes nothing."""
        key, zone = self._rotatable(key_id), self._directory.config.time_zone
        seed, is_full = seed or secrets.token_bytes(32), False
        secret = rotation.secret_after(key.hashes[-2] if key.hashes[1:] else None, seed)
        if not rotation.is_current(key, secret):
            if terms.expires:
                self._check_expiry_is_ours(key_id, terms.expires)
            was = self._directory.keys[key_id]
            self._admin.check_expiry(last_day := terms.expires or was.expires)
            overlap = 0 if rotation.end_of(was.expires, zone) <= self._now else terms.overlap_hours
            until = min(self._now + overlap * 3600, rotation.end_of(last_day, zone))
            is_full = len(rotation.old_ends(was, self._now, zone)) >= rotation.MAX_OVERLAPPING
            secret = rotation.secret_after(key.hashes[-1], seed)
            hashes = rotation.rotated(key, secret, self._now, until)
            key = replace(key, hashes=hashes, expires=terms.expires or key.expires)
            details = {"old_key_works_until": periods.spelt(until, zone), "expires": last_day}
            self._record(key, "key_rotated", details)
        ends = periods.spelt(key.hashes[-2].until or self._now, zone)
        told = {"key": secret, "old_key_works_until": ends, "oldest_secret_ended": is_full}
        result = self._describe(key) | told
        return result | {"summary": wording.rotation(result)}

    def end_overlap(self, key_id: str) -> Result:
        """Stops every secret of the key but the newest."""
        key = self._rotatable(key_id)
        if (hashes := rotation.ended_by(key.hashes, self._now)) != key.hashes:
            key = replace(key, hashes=hashes)
            self._record(key, "key_overlap_ended", {"developer": key.developer})
        return self._describe(key)

    def set_expiry(self, key_id: str, expires: date | None) -> Result:
        """A later day gives the old secrets no more time than they were told to have."""
        key = self._changeable(key_id)
        self._check_not_revoked(key_id)
        self._check_expiry_is_ours(key_id, expires)
        self._admin.check_expiry(expires)
        end = rotation.end_of(key.expires, self._directory.config.time_zone)
        hashes = key.hashes if key.person else rotation.ended_by(key.hashes, end)
        key = replace(key, hashes=hashes, expires=expires)
        self._record(key, "key_expiry_set", {"expires": expires})
        return self._describe(key)

    def _check_expiry_is_ours(self, key_id: str, expires: date | None) -> None:
        declared = getattr(self._directory.config.keys.get(key_id), "expires", None)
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
        unnamed = keys.is_fingerprint(key_id) and key_id not in self._directory.keys
        key = Key(key_id, key_id) if unnamed and not self._admin.lead else self._changeable(key_id)
        if key.revoked_at is None:
            key = replace(key, revoked_at=self._now)
            self._record(key, "key_revoked", {"developer": key.developer, "status": "revoked"})
        return self._describe(key)

    def forget(self, key_id: str) -> None:
        if not (key_id in self._directory.keys or keys.is_fingerprint(key_id)):
            raise _unknown_key()
        self._admin.log("text_forgotten", key_id, {})

    @cached_property
    def _taken(self) -> MutableSet[str]:
        return {h.sha256 for key in self._directory.keys.values() for h in key.hashes}

    def _enrol(self, key_id: str, hashes: tuple[Hash, ...], new: NewKey, action: str) -> Result:
        self._admin.reach("developer", new.developer)
        if not self._directory.knows("developer", new.developer):
            check_visible("developer", new.developer)
        check_visible("project", new.project)
        key = Key(key_id, self._admin.set_up(new).name, hashes, self._now, new.expires)
        key = replace(key, project=new.project, is_foreign=bool(hashes and new.digest))
        self._record(key, action, {"developer": key.developer, "expires": new.expires})
        return self._describe(key)

    def _changeable(self, key_id: str) -> Key:
        key = self._directory.keys.get(key_id)
        if key is None or (self._admin.lead and not self._admin.lead.has(key.developer)):
            raise _unknown_key()
        if self._directory.is_declared(key_id):
            raise Refusal(
                409, f"Key {key_id} is declared in the config. Change it there and reload."
            )
        return self._directory.registry.keys[key_id]

    def _record(self, key: Key, action: str, details: dict[str, Any]) -> None:
        old = self._directory.keys.get(key.id)
        before = describe(self._directory, old, self._now) if old else {}
        was = {
            name: before[name]
            for name in details
            if before.get(name, details[name]) != details[name]
        }
        self._admin.change.keys.append(key)
        self._admin.log(action, key.id, details, was)

    def _describe(self, key: Key) -> Result:
        found = describe(self._directory, key, self._now)
        if self._admin.lead and key.id not in self._directory.keys:
            found["sealed"] = True
        changed = self._admin.changed(key.developer)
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


def _unknown_key() -> Refusal:
    return Refusal(404, "There is no key with that id.")
