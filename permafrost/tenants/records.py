"""What the admin has set up, as it is stored."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import msgspec

Scope = Literal["developer", "team", "organisation"]
Unit = Literal["usd", "tokens"]
Role = Literal["admin", "viewer", "lead", "developer"]

BUDGETS = ("daily_usd", "monthly_usd", "daily_tokens", "monthly_tokens")


class Hash(msgspec.Struct, frozen=True):
    """`until` is set on a secret that has been rotated out, and ends the overlap."""

    sha256: str
    until: float | None = None


class Person(msgspec.Struct, frozen=True):
    """Who signed in, as the identity provider knows them, and the team that their groups gave."""

    issuer: str
    subject: str
    team: str | None = None
    addresses: tuple[str, ...] = ()  # verified or not, so they give nothing and only serve to stop


class Key(msgspec.Struct, frozen=True):
    """The id survives rotation. A developer's own key that has been named has no hashes."""

    id: str
    developer: str
    hashes: tuple[Hash, ...] = ()
    created_at: float | None = None
    expires: date | None = None  # the last day on which it works
    revoked_at: float | None = None
    role: Role = "developer"
    team: str | None = None  # the one that it leads (else its developer's), or that sealed it
    sealed: bool = False  # a lead has seen its secret, so it shows no prompt text
    person: Person | None = None  # if it comes of a sign-in, and then every hash has an `until`
    project: str | None = None  # of a request that names none
    is_foreign: bool = False  # its first secret is another gateway's, known only by its hash
    issued_by: str = ""  # who was shown its latest secret
    issued_with: str = ""  # the id of the token or key that they used


class Member(msgspec.Struct, frozen=True):
    """A developer, a team or the organisation. Only a developer has a `team`."""

    scope: Scope
    name: str
    team: str | None = None
    daily_usd: Decimal | None = None
    monthly_usd: Decimal | None = None
    daily_tokens: int | None = None
    monthly_tokens: int | None = None
    email: str | None = None
    stopped_at: float | None = None  # while it is set, none of their keys works
    resumed_at: float | None = None
    listed: dict[str, Decimal] = {}  # the budgets as an import last gave them


class Event(msgspec.Struct, frozen=True):
    """A line of the audit trail. It never holds a secret.

    `details` has the new values and `was` the old. `source` is the actor's address.
    """

    at: float
    action: str
    subject: str
    details: dict[str, Any] = {}
    source: str = ""
    actor: str = ""
    role: str = ""
    credential: str = ""
    was: dict[str, Any] = {}
    teams: tuple[str, ...] = ()  # the one that it concerns, and the one that its subject left


class Change(msgspec.Struct):
    """Stored wholly or not at all."""

    keys: list[Key] = []
    members: list[Member] = []
    events: list[Event] = []


class Registry(msgspec.Struct, frozen=True):
    keys: Mapping[str, Key] = {}
    members: Mapping[tuple[Scope, str], Member] = {}
    version: bytes = b""

    def after(self, change: Change, version: bytes) -> "Registry":
        return Registry(
            {**self.keys, **{key.id: key for key in change.keys}},
            {**self.members, **{(m.scope, m.name.casefold()): m for m in change.members}},
            version,
        )
