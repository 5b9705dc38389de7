"""The settings of coalescing and keepalive."""

from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal

from permafrost.providers import Profile
from permafrost.providers.facts import LIFETIME_S
from permafrost.settings.values import Count, Dollars, Seconds, between

_Long = Annotated[float, between(0.001, 30 * 86_400)]


@dataclass(frozen=True)
class Coalesce:
    enabled: bool = True
    release: Literal["first_byte", "completion"] = "first_byte"
    settle_ms: Annotated[int, between(0, 600_000)] | None = None  # None: learned
    timeout_s: Seconds = 30
    min_tokens: Count = 4096
    warm_s: _Long = 3600
    heads: Count = 1600  # of 32,000 tokens, that are remembered as warm

    def learns(self, profile: Profile) -> bool:
        """Whether the wait is left to the followers' counts. Ask before `at`, which fills it in."""
        is_open = self.settle_ms is None and self.release == "first_byte"
        return is_open and profile.cache != "ephemeral"

    def at(self, profile: Profile) -> "Coalesce":
        """For this provider's cache."""
        is_restated = profile.stated & {"write_delay_s", "settle_ms"} == {"write_delay_s"}
        own = None if is_restated else profile.settle_ms  # which was chosen for another delay
        settle = own if self.settle_ms is None else self.settle_ms
        if profile.cache == "ephemeral":  # readable once the reply has begun
            settle = 0
        elif settle is None:
            settle = round(profile.write_delay_s * 1000)
        warm = min(self.warm_s, LIFETIME_S) if profile.fixed_lifetime else self.warm_s
        return _timed(self, settle, warm)


@lru_cache(64)
def _timed(rules: Coalesce, settle_ms: int, warm_s: float) -> Coalesce:
    return replace(rules, settle_ms=settle_ms, warm_s=warm_s)


@dataclass(frozen=True)
class KeepaliveOverride:
    """What a team, a developer or a key has in place of the service's settings."""

    enabled: bool | None = None
    interval_s: _Long | None = None
    idle_stop_s: _Long | None = None
    daily_usd: Dollars | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Keepalive:
    """The times default to those of the upstream's profile."""

    enabled: bool = False
    interval_s: _Long | None = None
    idle_stop_s: _Long | None = None
    lifetime_s: _Long | None = None
    memory_mib: Annotated[int, between(0, 1_000_000)] = 64
    daily_usd: Dollars = Decimal(1)  # for each developer
    budget_reserve: Annotated[float, between(0.01, 1)] = 0.25

    def under(self, override: KeepaliveOverride | None) -> "Keepalive":
        return replace(self, **override.given) if override else self
