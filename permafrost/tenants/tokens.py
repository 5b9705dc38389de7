"""Named tokens. They are stored among the keys, so nodes and restores treat them alike."""

import secrets
from dataclasses import dataclass
from datetime import date

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import suggestion
from permafrost.settings.values import MemberName
from permafrost.tenants import keys, periods
from permafrost.tenants.admin import Admin, Result, check_visible
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Hash, Key, Role, Scope

MAX_TOKENS = 10_000


@dataclass(frozen=True)
class NewToken:
    """A developer's token has that developer's name."""

    name: MemberName
    role: Role
    team: MemberName | None = None
    expires: date | None = None


def create(admin: Admin, new: NewToken) -> Result:
    directory, now = admin.directory, admin.now
    if (new.role == "lead") != bool(new.team):
        raise Refusal(400, "A lead's token needs a team, and no other role takes one.")
    if new.name.startswith("("):
        raise Refusal(400, "A name in brackets is the service's own. Choose another.")
    if len(directory.tokens) >= MAX_TOKENS:
        raise Refusal(409, f"There are {MAX_TOKENS:,} tokens already.")
    admin.check_expiry(new.expires)
    if not directory.knows("developer", new.name):
        check_visible("name", new.name)
    admin.check_not_stopped(name := new.name)
    if new.role == "developer":
        name = _known(directory, "developer", admin.named(name))
    team = new.team and _known(directory, "team", new.team)
    secret = f"{keys.ISSUED_PREFIX.decode()}{keys.TOKEN_PREFIX}{secrets.token_hex(24)}"
    token_id, digest = keys.TOKEN_PREFIX + secrets.token_hex(6), keys.token_hash(secret.encode())
    token = Key(token_id, name, (Hash(digest),), now, new.expires, role=new.role, team=team)
    details = {"name": name, "role": new.role, "team": team, "expires": new.expires}
    admin.change.keys.append(token)
    admin.change.events.append(admin.actor.did(now, "token_added", token_id, details))
    return describe(directory, token, now) | {"token": secret}


def revoke(admin: Admin, token_id: str) -> Result:
    directory, now = admin.directory, admin.now
    if (token := directory.tokens.get(token_id)) is None:
        raise Refusal(404, "There is no token with that id. `permafrost tokens list` shows them.")
    if token.revoked_at is None:
        was = {"status": directory.status(token, now)}
        token = replace(token, revoked_at=now)
        details = {"name": token.developer, "status": "revoked"}
        admin.change.keys.append(token)
        admin.change.events.append(admin.actor.did(now, "token_revoked", token_id, details, was))
    return describe(directory, token, now)


def describe(directory: Directory, token: Key, now: float) -> Result:
    return {
        "id": token.id,
        "name": token.developer,
        "role": token.role,
        "team": token.team,
        "status": directory.status(token, now),
        "created": token.created_at and periods.spelt(token.created_at, directory.config.time_zone),
        "expires": token.expires,
        "issued_by": token.issued_by or None,
    }


def _known(directory: Directory, scope: Scope, name: str) -> str:
    names = directory.names(scope)
    if name.casefold() not in map(str.casefold, names):
        raise Refusal(404, f"There is no such {scope}. {suggestion(name, names[:50])}")
    return directory.member(scope, name).name
