"""Reads a vendor's models and dated prices from the copy that `genai-prices` is installed with.

That package is slow to import, so it is imported only when a vendor's models are first wanted.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from permafrost.providers.prices import ALWAYS, Price, Rates, Tier
from permafrost.providers.profile import Model

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# A model that charges for these would be booked far too low by its price for text.
_NOT_COUNTED = ("output_audio_mtok", "output_video_mtok", "requests_kcount")


@cache
def catalogued(vendor: str) -> tuple[Model, ...]:
    """In the catalogue's order, since a name belongs to the first model that it matches."""
    from genai_prices import __version__
    from genai_prices.data import providers

    source = f"genai-prices {__version__}"
    return tuple(
        _model(entry, source)
        for provider in providers
        if provider.id == vendor
        for entry in provider.models
    )


def vendors() -> list[str]:
    from genai_prices.data import providers

    return [provider.id for provider in providers]


def _model(entry: "ModelInfo", source: str) -> Model:
    return Model(entry.id, matches=entry.is_match, prices=tuple(_prices(entry, source)))


def _prices(entry: "ModelInfo", source: str) -> Iterator[Price]:
    """A price for each day on which anything changed."""
    dated = [
        *(entry.prices if isinstance(entry.prices, list) else ()),
        *(entry.price_variants or ()),
    ]
    days = {day for each in dated if (day := getattr(each.constraint, "start_date", None))}
    for since in (ALWAYS, *(datetime.combine(day, time(), UTC) for day in sorted(days))):
        if rates := _rates(entry.get_prices(since), entry.get_prices(since, {"speed": "fast"})):
            rates = replace(rates, service_tiers=tuple(_service_tiers(entry, since, rates.miss)))
            yield Price(since, rates, rates, source)


def _service_tiers(
    entry: "ModelInfo", since: datetime, miss: Decimal
) -> Iterator[tuple[str, Decimal]]:
    for name in ("flex", "priority", "fast", "ultrafast") if entry.price_variants and miss else ():
        price = _base(entry.get_prices(since, {"service_tier": name}).input_mtok)
        if price and price != miss:
            yield name, price / miss


def _rates(standard: "ModelPrice", fast: "ModelPrice") -> Rates | None:
    miss, output = _base(standard.input_mtok), _base(standard.output_mtok)
    if miss is None or output is None or any(getattr(standard, key) for key in _NOT_COUNTED):
        return None
    hit, write = _base(standard.cache_read_mtok), _base(standard.cache_write_mtok)
    return Rates(
        hit=miss if hit is None else hit,
        miss=miss,
        write=miss if write is None else write,
        output=output,
        long_write=_base(standard.cache_write_1h_mtok),
        image_output=_base(standard.output_image_mtok),
        audio=(_base(standard.input_audio_mtok) or miss) / miss if miss else Decimal(1),
        tier=_long_prompt(standard.input_mtok, standard.output_mtok),
        fast=(_base(fast.input_mtok) or miss) / miss if miss else Decimal(1),
    )


def _base(price: Any) -> Decimal | None:
    amount: Decimal | None = getattr(price, "base", price)
    return amount


def _long_prompt(miss: Any, output: Any) -> Tier | None:
    if not getattr(miss, "tiers", None):
        return None
    more = output.tiers[-1].price / output.base if getattr(output, "tiers", None) else Decimal(1)
    return Tier(miss.tiers[-1].start, miss.tiers[-1].price / miss.base, more)
