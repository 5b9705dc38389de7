"""What is known about each provider, as data: paths, models, prices and how its cache behaves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import Literal

from permafrost.ledger.prices import PeakHours, Price, Rates, in_force

Route = Literal["messages", "count_tokens", "models"]


@dataclass(frozen=True)
class Model:
    """`loads_tools_in_place`: a deferred tool is rendered at its reference, not in the head."""

    name: str
    aliases: tuple[str, ...] = ()
    prices: tuple[Price, ...] = ()
    loads_tools_in_place: bool = False
    concurrency: int | None = None  # requests at once, for a whole account
    yuan_per_dollar: Fraction | None = None  # the ratio of the provider's two price lists

    def in_head(self, deferred: bool) -> bool:
        """Whether a declared tool is rendered in the head."""
        return not (deferred and self.loads_tools_in_place)


# Every name that no profile knows, so that typing errors add no metric series.
OTHER = Model("other")


@dataclass(frozen=True)
class Profile:
    url: str
    paths: Mapping[Route, str]
    balance_path: str
    models: tuple[Model, ...]  # a name that is none of theirs is billed as the first alias it fits
    searches: tuple[datetime, Decimal]  # since when 1,000 web searches cost how many dollars
    search_yuan_per_dollar: Fraction
    peak: PeakHours
    efforts: Mapping[str, str]  # effort names that render as another does
    grain: int  # hits are multiples of this many tokens
    unit_interval: int  # tokens between the prefixes that are stored unasked
    write_delay_s: float
    keepalive_interval_s: float
    keepalive_idle_stop_s: float
    overflow: bytes  # how the error for too long a prompt begins

    def model(self, name: str) -> Model:
        named = (model for model in self.models if model.name == name)
        aliased = (m for m in self.models if any(fnmatchcase(name, alias) for alias in m.aliases))
        return next(named, None) or next(aliased, OTHER)

    def rates(self, model: Model, at: float) -> Rates | None:
        return self._rates(model, at, self.peak.include(at))

    def off_peak_rates(self, model: Model, at: float) -> Rates | None:
        return self._rates(model, at, peak=False)

    def _rates(self, model: Model, at: float, peak: bool) -> Rates | None:
        price = in_force(model.prices, at)
        if price is None:
            return None
        since, per_1000 = self.searches
        search = per_1000 / 1000 if at >= since.timestamp() else Decimal(0)
        return replace(price.peak if peak else price.off_peak, search=search)


def _deepseek_price(since: str, off_peak: str, peak: str) -> Price:
    def rates(figures: str) -> Rates:
        hit, miss, output = map(Decimal, figures.split())
        return Rates(hit, miss, write=miss, output=output)

    return Price(datetime.fromisoformat(since), rates(off_peak), rates(peak))


DEEPSEEK = Profile(
    url="https://api.deepseek.com",
    paths={
        "messages": "/anthropic/v1/messages",
        "count_tokens": "/anthropic/v1/messages/count_tokens",
        "models": "/models",
    },
    balance_path="/user/balance",
    # Published only as CNY 5; these are dollars at the ratio of Flash's two price lists.
    searches=(datetime.fromisoformat("2026-11-01T00:00+08:00"), Decimal("0.75")),
    search_yuan_per_dollar=Fraction(20, 3),
    models=(
        Model(
            "deepseek-v4-pro",
            aliases=("claude-opus*",),
            prices=(_deepseek_price("2026-08-16T16:00Z", "0.022 0.66 1.98", "0.044 1.32 3.96"),),
            concurrency=500,
            yuan_per_dollar=Fraction(75, 11),
        ),
        Model(
            "deepseek-flash",
            aliases=("deepseek-v4-flash", "deepseek-v4-flash-vision-exp", "claude*"),
            prices=(
                _deepseek_price("2026-08-16T16:00Z", "0.007 0.22 0.66", "0.014 0.44 1.32"),
                _deepseek_price("2026-09-10T04:00Z", "0.003 0.15 0.60", "0.006 0.30 1.20"),
            ),
            loads_tools_in_place=True,
            concurrency=2500,
            yuan_per_dollar=Fraction(20, 3),
        ),
    ),
    peak=PeakHours(timezone(timedelta(hours=8)), frozenset({9, 10, 11, 14, 15, 16, 17})),
    efforts={"": "high", "medium": "high", "xhigh": "high", "minimal": "low", "ultra": "max"},
    grain=128,
    unit_interval=2048,  # unpublished; only the estimate of savings and the doctor's slack use it
    write_delay_s=6,
    keepalive_interval_s=1800,  # an unused entry is said to last from hours to days
    keepalive_idle_stop_s=7200,
    overflow=b"This model's maximum context length is",
)

PROFILES = {"deepseek": DEEPSEEK}
