"""A provider's models: those of the catalogue, with the rows of its file laid over them."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from permafrost.providers.catalogue import catalogued
from permafrost.providers.prices import ALWAYS, FREE, Price, Rates, in_force
from permafrost.providers.profile import Model
from permafrost.providers.schema import Dated, ListedPrice, ModelRow, Provider

_COPIED = [f.name for f in dataclasses.fields(Model) if f.name not in ("name", "prices")]


def is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def models_of(provider: Provider) -> list[Model]:
    listed = catalogued(provider.catalogue) if provider.catalogue else ()
    wanted = provider.catalogued or ("*",)
    models = {m.name: m for m in listed if any(fnmatchcase(m.name, each) for each in wanted)}
    for row in provider.models:
        if not is_pattern(row.name):
            models.setdefault(row.name, Model(row.name))
        twin = models.get(row.priced_as or "")
        for name in [name for name in models if fnmatchcase(name, row.name)]:
            models[name] = _changed(models[name], row, twin)
    return list(models.values())


def _changed(model: Model, row: ModelRow, twin: Model | None) -> Model:
    prices = model.prices
    if twin and not prices:
        prices = tuple(dataclasses.replace(price, source=row.source) for price in twin.prices)
    for listed in sorted(row.prices, key=lambda listed: listed.since or ALWAYS):
        prices = laid_over(prices, listed, row.source)
    if factor := row.long_write_multiplier:
        prices = tuple(
            _with(p, long_write=p.off_peak.long_write or p.off_peak.miss * factor) for p in prices
        )
    for rent in sorted(row.storage, key=lambda rent: rent.since or ALWAYS):
        prices = _with_rent(prices, rent)
    given = {name: value for name in _COPIED if (value := getattr(row, name, None)) is not None}
    return dataclasses.replace(model, prices=prices, **given)


def _with(price: Price, **rates: object) -> Price:
    off_peak, peak = replace(price.off_peak, **rates), replace(price.peak, **rates)
    return Price(price.since, off_peak, peak, price.source)


def _with_rent(prices: Sequence[Price], rent: Dated) -> tuple[Price, ...]:
    since = rent.since or ALWAYS
    then = in_force(prices, since.timestamp())
    begun = [dataclasses.replace(then, since=since)] if then else []
    later = [_with(p, storage=rent.usd) for p in (*begun, *(p for p in prices if p.since > since))]
    return (*(price for price in prices if price.since < since), *later)


def laid_over(listed: Sequence[Price], row: ListedPrice, source: str) -> tuple[Price, ...]:
    """The row beats every listed price from its date on, but for what a row cannot say.

    The surcharges for a long prompt and for a tier of service still follow the list.
    """

    def rates(kept: Rates, factor: int) -> Rates:
        return replace(
            kept,
            hit=row.hit * factor,
            miss=row.miss * factor,
            write=(row.miss if row.write is None else row.write) * factor,
            output=row.output * factor,
            long_write=row.long_write,
            marked_hit=row.marked_hit and row.marked_hit * factor,
            storage=getattr(row, "storage", None),
        )

    since = row.since or ALWAYS
    prices = [price for price in listed if price.since < since]
    for start in (since, *(price.since for price in listed if price.since > since)):
        beneath = in_force(listed, start.timestamp())
        kept = beneath.off_peak if beneath else FREE
        off_peak, peak = rates(kept, 1), rates(kept, row.peak_multiplier or 1)
        if start == since or off_peak != prices[-1].off_peak:
            prices.append(Price(start, off_peak, peak, source))
    return tuple(prices)
