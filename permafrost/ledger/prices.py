"""Dated prices, peak hours, and what a request costs. Money is exact: `Decimal`, in US dollars."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from decimal import Decimal

from permafrost.ledger.usage import Usage

_MILLION = 1_000_000


@dataclass(frozen=True)
class Rates:
    """Dollars per million tokens."""

    hit: Decimal
    miss: Decimal
    write: Decimal
    output: Decimal

    def cost(self, usage: Usage) -> Decimal:
        return (
            usage.hit * self.hit
            + usage.miss * self.miss
            + usage.write * self.write
            + usage.output * self.output
        ) / _MILLION

    def cost_if_all_miss(self, usage: Usage) -> Decimal:
        return self.cost(Usage(miss=usage.prompt, output=usage.output))

    def penalty(self, tokens: int) -> Decimal:
        """What it costs to miss these tokens rather than hit them."""
        return tokens * (self.miss - self.hit) / _MILLION


FREE = Rates(Decimal(0), Decimal(0), Decimal(0), Decimal(0))


@dataclass(frozen=True)
class Price:
    since: datetime
    off_peak: Rates
    peak: Rates


@dataclass(frozen=True)
class PeakHours:
    """Whole hours in the provider's own time zone, from Monday to Friday."""

    zone: tzinfo
    hours: frozenset[int]

    def include(self, at: float, holidays: Collection[date]) -> bool:
        local = datetime.fromtimestamp(at, self.zone)
        return local.weekday() < 5 and local.hour in self.hours and local.date() not in holidays


def in_force(prices: Sequence[Price], at: float) -> Price | None:
    begun = (price for price in prices if price.since.timestamp() <= at)
    return max(begun, key=lambda price: price.since, default=None)
