"""What passes between the service and its stores. Their calls block, so threads make them."""

from typing import Any

import msgspec

from permafrost.tenants.records import Registry
from permafrost.warmth.endings import End


class StoreError(Exception):
    """The database could not do it. The message holds no stored text."""

    fault = "unavailable"  # in a word, which anyone may be told


class UnknownSchema(StoreError):
    """A later release wrote this database, or a version from before the first."""


class Damaged(StoreError):
    """The file is no database, or not a whole one."""

    fault = "damaged"


class Locked(StoreError):
    """Another program holds the database."""

    fault = "locked"


class Full(StoreError):
    """The disk has no room."""

    fault = "full"


class Replaced(StoreError):
    """The database that held the keys and the ledger is gone, or another is in its place."""

    fault = "replaced"


class SetAside(StoreError):
    """A cache was damaged. An empty one has taken its place, so the next call may succeed."""


class BadValue(StoreError):
    """The database is well, but will not take one of the values."""


class Conflict(StoreError):
    """Another node changed what a transaction had read, so nothing of it was stored."""


class Outdated(StoreError):
    """Another node has changed the keys or the budgets since this one read them."""


class Spend(msgspec.Struct, frozen=True, array_like=True):
    """Picodollars and tokens added to the ledger, or taken from it."""

    at: float
    key: str
    developer: str
    team: str
    payer: str
    session: str
    cost: int
    tokens: int = 0
    kind: str = "request"


class Notice(msgspec.Struct, frozen=True):
    """An entry of the feed. The node that it is `known_to` has counted it already."""

    known_to: str
    spend: tuple[Spend, ...] = ()
    forgotten: tuple[str, ...] = ()  # keys whose text is to be erased
    ended: tuple[End, ...] = ()


class News(msgspec.Struct, frozen=True):
    """What other nodes have done since the last time. `registry` is None if it is unchanged."""

    notices: list[Notice]
    reserved: list[tuple[str, str, int, int]]  # a developer, a team, picodollars and tokens
    registry: Registry | None


class Standing(msgspec.Struct, frozen=True):
    """The store at one moment, from which the news goes on."""

    salt: bytes
    registry: Registry
    spent: dict[float, list[dict[str, Any]]]  # by the start of each span
    sessions: list[dict[str, Any]] = []  # the dearest of the recent ones
    replayed: dict[float, list[dict[str, Any]]] = {}  # like `spent`, whoever paid
