"""What a call costs. The ledger, the budgets, the totals, the metrics and the log all use this."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from permafrost.dialects.names import undated
from permafrost.dialects.usage import Usage
from permafrost.providers.prices import FREE, Rates
from permafrost.providers.profile import Model, Profile


class Bill(Struct, frozen=True):
    """`model` is the one that answered, and `rates` are its own at the tier that it served.

    `unpriced`: something in the call has no known price, so the true cost may differ.
    """

    model: Model
    rates: Rates
    cost: Decimal
    other_cost: Decimal  # the part that is for tools
    cost_if_all_miss: Decimal
    unpriced: bool


def bill_for(profile: Profile, asked: str, usage: Usage, at: float, off_peak: bool = False) -> Bill:
    """`asked` is the name of the model in the request."""
    model, known = _answering(profile, profile.model(asked), asked, usage.model, at)
    # A server that the operator describes has names of its own for what it was asked for.
    bill = _one(profile, model, usage, at, off_peak, known or profile.kind != "vendor")
    for part in usage.parts:
        its_model, known = _answering(profile, model, usage.model or asked, part.model, at)
        more = _one(profile, its_model, part, at, off_peak, known)
        bill = replace(
            bill,
            cost=bill.cost + more.cost,
            other_cost=bill.other_cost + more.other_cost,
            cost_if_all_miss=bill.cost_if_all_miss + more.cost_if_all_miss,
            unpriced=bill.unpriced or more.unpriced,
        )
    if profile.reports_cost and usage.reported is not None:
        return replace(
            bill,
            cost=usage.reported,
            other_cost=min(bill.other_cost, usage.reported),
            cost_if_all_miss=usage.reported + bill.cost_if_all_miss - bill.cost,
            unpriced=False,
        )
    return bill


def _answering(
    profile: Profile, expected: Model, asked: str, named: str, at: float
) -> tuple[Model, bool]:
    """The model to bill, and False if it only stands in for one that has no price."""
    if not named or named == asked or undated(named) in (undated(asked), expected.name):
        return expected, True
    model = profile.model(named)
    if profile.rates(model, at) is None:
        return expected, False
    return expected if model.is_catch_all else model, True  # a price for all yields to a named one


def _one(
    profile: Profile, model: Model, usage: Usage, at: float, off_peak: bool, known: bool
) -> Bill:
    listed = profile.off_peak_rates(model, at) if off_peak else profile.rates(model, at)
    rates, tools = (listed or FREE).applying_to(usage), Decimal(0)
    known &= listed is not None and not (usage.fast and rates.fast == 1)
    if usage.tier or usage.tools or usage.searches:
        fees = profile.fees_for(model)
        if factor := dict(rates.service_tiers).get(usage.tier) or fees.tiers.get(usage.tier):
            hit = rates.hit if usage.tier == "flex" and not fees.flex_hits else rates.hit * factor
            rates = replace(rates.times(factor), hit=hit)
        elif usage.tier:
            known = False
        if usage.searches and fees.searching is not None:
            rates, tools = replace(rates, search=Decimal(0)), fees.searching
        elif usage.searches:
            known &= bool(profile.searches)
        tools += sum(number * fees.tools.get(kind, 0) for kind, number in usage.tools)
        known &= all(kind in fees.tools for kind, _ in usage.tools)
    if usage.waived:
        rates = rates.times(Decimal(0))
    return Bill(
        model,
        rates,
        rates.cost(usage) + tools,
        rates.other_cost(usage) + tools,
        rates.cost_if_all_miss(usage) + tools,
        not known,
    )
