"""The keys and members, and the version that changes whenever they do."""

import msgspec

from permafrost.store.database import Connection, records, upsert
from permafrost.store.interface import Outdated
from permafrost.tenants.records import Change, Key, Member, Registry

PUT_SETTING = upsert("settings", ["name"], ["value"])

_PUT_KEY = upsert("keys", ["id"], ["record"])
_PUT_MEMBER = upsert("members", ["scope", "name"], ["record"])

_encode = msgspec.json.encode


def version(db: Connection) -> bytes:
    return _setting(db, "registry")


def salt(db: Connection) -> bytes:
    return _setting(db, "salt")


def read(db: Connection) -> Registry:
    """The connection must be a snapshot."""
    current = version(db)
    keys = records(db, Key, "SELECT record FROM keys ORDER BY rowid")
    members = records(db, Member, "SELECT record FROM members ORDER BY rowid")
    return Registry().after(Change(keys, members), current)


def put(db: Connection, change: Change, based_on: bytes, new_version: bytes) -> None:
    """Raises Outdated if the registry is no longer `based_on`."""
    if version(db) != based_on:
        raise Outdated("another node changed the keys at the same moment")
    db.execute(PUT_SETTING, ("registry", new_version))
    db.executemany(_PUT_KEY, [(key.id, _encode(key)) for key in change.keys])
    members = [(m.scope, m.name.casefold(), _encode(m)) for m in change.members]
    db.executemany(_PUT_MEMBER, members)


def _setting(db: Connection, name: str) -> bytes:
    found = db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
    return bytes(found[0]) if found else b""
