"""What the admin has set up, as it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import msgspec

Scope = Literal["developer", "team", "organisation"]


class Hash(msgspec.Struct, frozen=True):
    """`until` is set on a secret that has been rotated out, and ends the overlap."""

    sha256: str
    until: float | None = None


class Key(msgspec.Struct, frozen=True):
    """The id survives rotation. A developer's own key that has been named has no hashes."""

    id: str
    developer: str
    hashes: tuple[Hash, ...] = ()
    created_at: float | None = None
    expires: date | None = None  # the last day on which it works
    revoked_at: float | None = None


class Member(msgspec.Struct, frozen=True):
    """A developer, a team or the organisation. Only a developer has a `team`."""

    scope: Scope
    name: str
    team: str | None = None
    daily_usd: Decimal | None = None
    monthly_usd: Decimal | None = None


class Event(msgspec.Struct, frozen=True):
    """A line of the audit trail. It never holds a secret."""

    at: float
    action: str
    subject: str
    details: dict[str, Any] = {}
    source: str = ""


@dataclass
class Change:
    """Stored wholly or not at all."""

    keys: list[Key] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class Registry:
    keys: Mapping[str, Key] = field(default_factory=dict)
    members: Mapping[tuple[Scope, str], Member] = field(default_factory=dict)
    version: bytes = b""

    def after(self, change: Change, version: bytes) -> "Registry":
        return Registry(
            {**self.keys, **{key.id: key for key in change.keys}},
            {**self.members, **{(m.scope, m.name.casefold()): m for m in change.members}},
            version,
        )
