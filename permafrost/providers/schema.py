"""The form of a provider's file, and of an entry under `providers` in the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from permafrost.providers.facts import Facts, Tokens, Vendor
from permafrost.providers.steps import StepName
from permafrost.settings.reader import FROM_OUTSIDE, File, Invalid, open_shipped, suggestion
from permafrost.settings.values import Count, Factor, Id, Name, Rate, Url, between

_FOLDER = Path(__file__).with_name("data")
SHIPPED = tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))


@dataclass(frozen=True, kw_only=True)
class ListedPrice:
    """Off-peak dollars per million tokens."""

    hit: Rate
    miss: Rate
    output: Rate
    write: Rate | None = None
    long_write: Rate | None = None
    marked_hit: Rate | None = None
    peak_multiplier: Annotated[int, between(1, 10)] | None = None
    since: datetime | None = None

    def __post_init__(self) -> None:
        others = {"miss": self.miss, "write": self.write, "long_write": self.long_write}
        for name, rate in others.items():
            if rate is not None and (hit := max(self.hit, self.marked_hit or 0)) > rate:
                raise ValueError(f"a hit ({hit}) is priced above a {name} ({rate})")


@dataclass(frozen=True, kw_only=True)
class Dated:
    usd: Rate
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class ModelRow:
    """A pattern changes every model that fits it so far. A new name adds a model."""

    name: Name
    aliases: tuple[Name, ...] | None = None
    priced_as: Name | None = None
    prices: tuple[ListedPrice, ...] = ()
    long_write_multiplier: Factor | None = None
    storage: tuple[Dated, ...] = ()
    loads_tools_in_place: bool | None = None
    concurrency: Count | None = None
    yuan_per_dollar: Fraction | None = None
    min_cached: Tokens | None = None
    routed_by_key: bool | None = None
    shares_heads: bool | None = None
    new_model: bool = False
    source: str = field(default="built in", metadata=FROM_OUTSIDE)


@dataclass(frozen=True, kw_only=True)
class Peak:
    time_zone: ZoneInfo
    hours: tuple[Annotated[int, between(0, 23)], ...]
    country: Id | None = None


@dataclass(frozen=True, kw_only=True)
class Provider(Vendor, Facts):
    like: Annotated[Id, str.lower] | None = None
    url: Url | None = None
    only_steps: tuple[StepName, ...] | None = None
    steps: dict[StepName, bool] = field(default_factory=dict)
    optional_steps: tuple[StepName, ...] = ()
    catalogue: Id | None = None
    catalogued: tuple[Name, ...] = ()
    models: tuple[ModelRow, ...] = ()
    searches: tuple[Dated, ...] = ()
    peak: Peak | None = None
    stated: tuple[str, ...] = field(default=(), metadata=FROM_OUTSIDE)  # by the config

    def __post_init__(self) -> None:
        if not self.dialects:
            raise Invalid(["dialects"], "must name at least one")
        for setting in ("optional_caches", "caches_like"):
            for key, other in getattr(self, setting).items():
                if other not in SHIPPED:
                    advice = suggestion(other, SHIPPED)
                    raise Invalid([setting, key], f"cannot be {other!r}. {advice}")
        prices = (price for row in self.models for price in row.prices)
        if self.peak and self.peak.hours and any(p.peak_multiplier is None for p in prices):
            raise Invalid(["models"], "has a price that lacks peak_multiplier")

    @staticmethod
    def implied(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """It has what it leaves out from the provider that it amends, or is like."""
        like = given.get("like")
        if like and like not in SHIPPED:
            raise Invalid(["like"], f"cannot be {like!r}. {suggestion(like, SHIPPED)}")
        if name in SHIPPED and like not in (None, name):
            raise Invalid(["like"], f"is for a new provider, and {name} is built in")
        if name and not (like or name in SHIPPED or "dialects" in given):
            advice = f"To amend a built-in one, use its name. {suggestion(name, SHIPPED)}"
            raise ValueError(f"a new provider needs `like` or `dialects`. {advice}")
        inherited = vars(shipped(like or name)) if like or name in SHIPPED else {}
        if name:  # hosts and keys go by its own name
            inherited = inherited | vars(shipped_vendors().get(name, Vendor()))
        values = {k: _amended(v, given[k], k) if k in given else v for k, v in inherited.items()}
        return values | {"stated": tuple(sorted([*given, *given.get("steps", ())])) if name else ()}


def _amended(old: Any, new: Any, name: str) -> Any:
    if isinstance(old, dict):  # the operator's entries come first, where the first to fit counts
        return new | {key: value for key, value in old.items() if key not in new}
    return old + new if name == "models" else new


@cache
def _file(name: str) -> File:
    return open_shipped(_FOLDER / f"{name}.yaml")


@cache
def shipped(name: str) -> Provider:
    return _file(name).read(Provider)


@cache
def shipped_vendors() -> dict[str, Vendor]:
    """Of a provider's file, only the lines that tell its hosts and keys are read."""
    others = open_shipped(_FOLDER.with_name("other_vendors.yaml")).read(dict[Id, Vendor])
    return {name: _file(name).read_part(Vendor) for name in SHIPPED} | others
