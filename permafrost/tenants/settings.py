"""The settings of the organisation, a team, a developer and a key."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import date
from difflib import get_close_matches
from typing import Annotated
from zoneinfo import ZoneInfo

from permafrost.align.plan import ModeSetting, Share
from permafrost.settings.values import (
    Count,
    Dollars,
    Id,
    Name,
    Secret,
    Sha256,
    StoredId,
    Tokens,
    between,
)
from permafrost.tenants.keys import ISSUED_PREFIX, MIN_LENGTH
from permafrost.tenants.sign_in_settings import SignIn
from permafrost.warmth.settings import KeepaliveOverride

Holdout = Annotated[float, between(0, 1)]


@dataclass(frozen=True)
class Policy:
    """Each is taken from the key, else its developer, else their team, else the organisation."""

    upstream: Id | None = None
    upstreams: tuple[Id, ...] | None = None
    credential: Id | None = None
    fallback: Id | None = None
    models: tuple[Name, ...] | None = None
    model: Name | None = None
    aliases: dict[Name, Name] | None = None
    granted_ids: tuple[StoredId, ...] | None = None
    mode: ModeSetting | None = None
    holdout: Holdout | None = None
    share: Share | None = None
    session_usd: Dollars | None = None
    concurrency: Count | None = None
    requests_per_minute: Count | None = None
    keepalive: KeepaliveOverride | None = None
    project: Name | None = None


_ROUTE = ("upstream", "upstreams", "credential")


def merged(*levels: Policy | None) -> Policy:
    """The most specific level comes first. A credential goes only with its own upstream."""
    values: dict[str, object] = {}
    for level in filter(None, reversed(levels)):
        if level.upstream or level.upstreams:
            values = {k: v for k, v in values.items() if k not in _ROUTE}
        given = {f.name: getattr(level, f.name) for f in fields(Policy)}
        if level.keepalive and isinstance(wider := values.get("keepalive"), KeepaliveOverride):
            given["keepalive"] = replace(wider, **level.keepalive.given)
        values |= {name: value for name, value in given.items() if value is not None}
    return Policy(**values)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Group(Policy):
    """A budget is for the group as a whole, and is not inherited."""

    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None


@dataclass(frozen=True)
class Newcomers:
    """Each developer gets these as their own budgets, when they are first stored."""

    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None


@dataclass(frozen=True)
class Developer(Group):
    team: Name | None = None


def near_team(name: str, teams: Iterable[str]) -> str | None:
    """The team that the name looks like a slip for. None if it is one of them, or like none."""
    spelt = {team.casefold(): team for team in teams}
    near = get_close_matches(name.casefold(), spelt, n=1)
    return spelt[near[0]] if near and near[0] != name.casefold() else None


@dataclass(frozen=True)
class KeySetting(Policy):
    """With `key` or `sha256` it declares a key. Without, it adds to the key that has its id."""

    developer: Name | None = None
    key: Secret | None = field(default=None, repr=False)
    sha256: Sha256 | None = None
    expires: date | None = None

    def __post_init__(self) -> None:
        if self.key and self.sha256:
            raise ValueError("give key or sha256, not both")
        if (self.key or self.sha256) and not self.developer:
            raise ValueError("a declared key needs a developer")
        if self.key and self.key.encode().startswith(ISSUED_PREFIX) and len(self.key) < MIN_LENGTH:
            raise ValueError(f"a pf- key must have at least {MIN_LENGTH} characters")


@dataclass(frozen=True, kw_only=True)
class Tenancy:
    """The config's top-level settings that say who may use the service, and on what terms."""

    mode: ModeSetting = "aggressive"
    holdout: Holdout = 0
    share: Share = "org"
    own_keys: bool = True
    time_zone: ZoneInfo | None = None
    budget_warning: Annotated[float, between(0.01, 1)] = 0.8
    organisation: Group = field(default_factory=Group)
    newcomers: Newcomers = field(default_factory=Newcomers)
    teams: dict[Name, Group] = field(default_factory=dict)
    developers: dict[Name, Developer] = field(default_factory=dict)
    keys: dict[Id, KeySetting] = field(default_factory=dict)
    sign_in: SignIn | None = None
