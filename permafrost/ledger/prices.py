"""Dated prices, peak hours, and what a request costs. Money is exact: `Decimal`, in US dollars."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    search: Decimal = Decimal(0)  # for one web search

    def other_cost(self, usage: Usage) -> Decimal:
        """The part of the cost that is not tokens."""
        return usage.searches * self.search

    def cost(self, usage: Usage) -> Decimal:
        return (
            self.other_cost(usage)
            + (
                usage.hit * self.hit
                + usage.miss * self.miss
                + usage.write * self.write
                + usage.output * self.output
            )
            / _MILLION
        )

    def cost_if_all_miss(self, usage: Usage) -> Decimal:
        return self.cost(replace(usage, hit=0, miss=usage.prompt, write=0))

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
    holidays: frozenset[date] = frozenset()

    def include(self, at: float) -> bool:
        local = datetime.fromtimestamp(at, self.zone)
        return (
            local.weekday() < 5 and local.hour in self.hours and local.date() not in self.holidays
        )


def in_force(prices: Sequence[Price], at: float) -> Price | None:
    begun = (price for price in prices if price.since.timestamp() <= at)
    return max(begun, key=lambda price: price.since, default=None)
