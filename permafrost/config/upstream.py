"""The settings of one upstream, which is one account at a provider."""

from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from permafrost.align.plan import StepName
from permafrost.config.values import Count, Id, Name, Rate, Secret, Url, between
from permafrost.ledger.prices import Price, Rates
from permafrost.profiles import PROFILES, Model, Profile, Route

_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class PriceSetting:
    """Off-peak dollars per million tokens. With no `since`, it replaces the model's own prices."""

    model: Name
    hit: Rate
    miss: Rate
    output: Rate
    peak_multiplier: Annotated[int, between(1, 10)]
    write: Rate | None = None
    since: datetime | None = None

    def price(self) -> Price:
        rates = self.hit, self.miss, self.miss if self.write is None else self.write, self.output
        peak = (rate * self.peak_multiplier for rate in rates)
        return Price(self.since or _ALWAYS, Rates(*rates), Rates(*peak))


@dataclass(frozen=True)
class Upstream:
    provider: Literal["deepseek"] = "deepseek"
    url: Url | None = None
    messages_url: Url | None = None
    api_key: Secret | None = field(default=None, repr=False)
    api_keys: dict[Id, Secret] = field(default_factory=dict, repr=False)
    concurrency: Count | None = None
    ca_file: Path | None = None
    steps: dict[StepName, bool] = field(default_factory=dict)
    holidays: tuple[date, ...] = ()
    prices: tuple[PriceSetting, ...] = ()
    search_usd_per_1000: Rate | None = None

    def __post_init__(self) -> None:
        if self.api_key and self.api_keys:
            raise ValueError("give api_key or api_keys, not both")

    @cached_property
    def profile(self) -> Profile:
        """The provider's profile, with the operator's prices and holidays."""
        base = PROFILES[self.provider]
        models = {model.name: model for model in base.models}
        for setting in sorted(self.prices, key=lambda setting: setting.since or _ALWAYS):
            model = models.get(setting.model) or Model(setting.model)
            kept = [p for p in model.prices if setting.since and p.since != setting.since]
            models[model.name] = replace(model, prices=(*kept, setting.price()))
        searches = base.searches
        if self.search_usd_per_1000 is not None:
            searches = _ALWAYS, self.search_usd_per_1000
        peak = replace(base.peak, holidays=frozenset(self.holidays))
        return replace(base, models=tuple(models.values()), peak=peak, searches=searches)

    @property
    def credentials(self) -> dict[str, str]:
        return {"default": self.api_key} if self.api_key else self.api_keys

    def url_of(self, route: Route, path: str) -> str:
        if self.messages_url:
            return self.messages_url + path
        return (self.url or self.profile.url) + self.profile.paths[route]

    @property
    def base_url(self) -> str:
        return self.url_of("messages", "/v1/messages").removesuffix("/v1/messages")

    @property
    def balance_url(self) -> str:
        """Beside the Messages base URL, so that the key goes to no other host."""
        messages_path = self.profile.paths["messages"].removesuffix("/v1/messages")
        return self.base_url.removesuffix(messages_path) + self.profile.balance_path
