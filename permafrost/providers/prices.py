"""Dated prices, peak hours, and what a request costs. Money is exact: `Decimal`, in US dollars."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from permafrost.dialects.usage import Usage

ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)

_MILLION = 1_000_000


@dataclass(frozen=True)
class Tier:
    """A prompt of more than `above` tokens multiplies the prices of the whole request."""

    above: int
    input: Decimal
    output: Decimal


class Rates(Struct, frozen=True):
    """Dollars per million tokens."""

    hit: Decimal
    miss: Decimal
    write: Decimal
    output: Decimal
    long_write: Decimal | None = None
    storage: Decimal | None = None  # of a cache object, for an hour
    search: Decimal = Decimal(0)  # for one web search
    tier: Tier | None = None
    fast: Decimal = Decimal(1)  # this and the next are multipliers
    us_only: Decimal = Decimal(1)
    service_tiers: tuple[tuple[str, Decimal], ...] = ()  # the multiplier of each, by name
    image_output: Decimal | None = None
    audio: Decimal = Decimal(1)  # the multiplier for sound in the prompt
    marked_hit: Decimal | None = None

    def applying_to(self, usage: Usage) -> "Rates":
        """With the price of the kind of hit that it had."""
        if usage.marked and self.marked_hit is not None:
            return replace(self, hit=self.marked_hit)
        return self

    def times(self, factor: Decimal) -> "Rates":
        """With every token at this multiple of its price."""
        names = "hit", "miss", "write", "output", "long_write", "image_output"
        listed = {name: getattr(self, name) for name in names}
        return replace(self, **{n: rate * factor for n, rate in listed.items() if rate is not None})

    def other_cost(self, usage: Usage) -> Decimal:
        """The part of the cost that is not tokens."""
        return usage.searches * self.search

    def cost(self, usage: Usage) -> Decimal:
        missed = usage.miss + usage.unknown
        prompt = usage.hit * self.hit + missed * self.miss + usage.write * self.write
        if usage.long_write and self.long_write is not None:
            prompt += min(usage.long_write, usage.write) * (self.long_write - self.write)
        if usage.audio:
            hit = min(usage.audio_hit, usage.audio, usage.hit)
            prompt += (hit * self.hit + (usage.audio - hit) * self.miss) * (self.audio - 1)
        output = usage.output * self.output
        if usage.image_output and self.image_output is not None:
            output += min(usage.image_output, usage.output) * (self.image_output - self.output)
        if self.tier and usage.prompt > self.tier.above:
            prompt, output = prompt * self.tier.input, output * self.tier.output
        factor = (self.fast if usage.fast else 1) * (self.us_only if usage.us_only else 1)
        return usage.searches * self.search + (prompt + output) * factor / _MILLION

    def cost_if_all_miss(self, usage: Usage) -> Decimal:
        return self.cost(replace(usage, hit=0, miss=usage.prompt, write=0, unknown=0))

    def penalty(self, tokens: int) -> Decimal:
        """What it costs to miss these tokens, and store them again, rather than hit them."""
        return tokens * (max(self.miss, self.write) - self.hit) / _MILLION

    def overpaid(self, usage: Usage, tokens: int) -> Decimal:
        """How much less the request would have cost, had the first `tokens` that it missed hit."""
        written = min(tokens, usage.write)
        missed = min(tokens - written, usage.miss)
        better = replace(
            usage,
            hit=usage.hit + written + missed,
            miss=usage.miss - missed,
            write=usage.write - written,
            long_write=max(0, usage.long_write - written),
        )
        return self.cost(usage) - self.cost(better)

    def storage_cost(self, tokens: int, seconds: float) -> Decimal:
        return round(tokens * (self.storage or 0) * Decimal(seconds) / 3600 / _MILLION, 12)


FREE = Rates(Decimal(0), Decimal(0), Decimal(0), Decimal(0))


@dataclass(frozen=True)
class Price:
    since: datetime
    off_peak: Rates
    peak: Rates
    source: str = "built in"


@dataclass(frozen=True)
class PeakHours:
    """Whole hours in the provider's own time zone, from Monday to Friday."""

    zone: tzinfo
    hours: frozenset[int]
    country: str | None = None  # whose public holidays are off-peak
    holidays: frozenset[date] = frozenset()  # more of them, from the operator

    def public_holidays(self) -> frozenset[date]:
        return _public_holidays(self.country) if self.country else frozenset()

    def include(self, at: float) -> bool:
        if (
            not self.hours
            or (local := datetime.fromtimestamp(at, self.zone)).hour not in self.hours
        ):
            return False
        day = local.date()
        return not (day.weekday() >= 5 or day in self.holidays or day in self.public_holidays())


@cache
def _public_holidays(country: str) -> frozenset[date]:
    """With the days off that bridge them to a weekend. The package is slow to import."""
    import holidays

    return frozenset(holidays.country_holidays(country, years=range(2026, 2051)))


def countries() -> list[str]:
    """Those whose public holidays are known."""
    import holidays

    return list(holidays.list_supported_countries())


def in_force(prices: Sequence[Price], at: float) -> Price | None:
    now = datetime.fromtimestamp(at, UTC)
    begun = [price for price in prices if price.since <= now]
    return max(begun, key=lambda price: price.since, default=None)


def usd(amount: Decimal) -> float:
    return float(round(amount, 6))
