"""What is known about each provider, as data: paths, models, prices and how its cache behaves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fnmatch import fnmatchcase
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

    def in_head(self, deferred: bool) -> bool:
        """Whether a declared tool is rendered in the head."""
        return not (deferred and self.loads_tools_in_place)


# Every name that no profile knows, so that typing errors add no metric series.
OTHER = Model("other")


@dataclass(frozen=True)
class Profile:
    url: str
    paths: Mapping[Route, str]
    models: tuple[Model, ...]  # the first whose name or alias matches is the one that is billed
    peak: PeakHours
    efforts: Mapping[str, str]  # effort names that render as another does
    grain: int  # hits are multiples of this many tokens
    unit_interval: int  # tokens between the prefixes that are stored unasked
    write_delay_s: float
    overflow: bytes  # how the error for too long a prompt begins

    def model(self, name: str) -> Model:
        for model in self.models:
            if name == model.name or any(fnmatchcase(name, alias) for alias in model.aliases):
                return model
        return OTHER

    def rates(self, model: Model, at: float, holidays: Collection[date] = ()) -> Rates | None:
        price = in_force(model.prices, at)
        if price is None:
            return None
        return price.peak if self.peak.include(at, holidays) else price.off_peak

    def off_peak_rates(self, model: Model, at: float) -> Rates | None:
        price = in_force(model.prices, at)
        return price.off_peak if price else None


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
    models=(
        Model(
            "deepseek-v4-pro",
            aliases=("claude-opus*",),
            prices=(_deepseek_price("2026-08-16T16:00Z", "0.022 0.66 1.98", "0.044 1.32 3.96"),),
        ),
        Model(
            "deepseek-flash",
            aliases=("deepseek-v4-flash", "deepseek-v4-flash-vision-exp", "claude*"),
            prices=(
                _deepseek_price("2026-08-16T16:00Z", "0.007 0.22 0.66", "0.014 0.44 1.32"),
                _deepseek_price("2026-09-10T04:00Z", "0.003 0.15 0.60", "0.006 0.30 1.20"),
            ),
            loads_tools_in_place=True,
        ),
    ),
    peak=PeakHours(timezone(timedelta(hours=8)), frozenset({9, 10, 11, 14, 15, 16, 17})),
    efforts={"": "high", "medium": "high", "xhigh": "high", "minimal": "low", "ultra": "max"},
    grain=128,
    unit_interval=2048,  # unpublished; only the estimate of savings and the doctor's slack use it
    write_delay_s=6,
    overflow=b"This model's maximum context length is",
)

PROFILES = {"deepseek": DEEPSEEK}
