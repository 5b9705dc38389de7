"""Fills in the counts and the costs of a row."""

import secrets

from msgspec.structs import replace

from permafrost.ledger.prices import FREE
from permafrost.ledger.rows import Row, label, pico
from permafrost.ledger.usage import Usage
from permafrost.profiles import OTHER, Profile

PROBE = "(probe)"


def new_id(at: float) -> str:
    """Ids that start with the time keep the ledger's writes together."""
    return f"{int(at * 1000):012x}{secrets.token_hex(8)}"


def priced(row: Row, usage: Usage, profile: Profile) -> Row:
    """`row.model` is the name that was sent, and becomes the model that is billed."""
    model = profile.model(row.model)
    rates = profile.rates(model, row.at)
    cost = (rates or FREE).cost(usage)
    return replace(
        row,
        model=label(row.model) if model is OTHER else model.name,
        hit=usage.hit,
        miss=usage.miss,
        write=usage.write,
        output=usage.output,
        searches=usage.searches,
        cost=pico(cost),
        other_cost=pico((rates or FREE).other_cost(usage)),
        peak_cost=pico(cost - (profile.off_peak_rates(model, row.at) or FREE).cost(usage)),
        unpriced=int(rates is None),
    )


def probe_row(
    upstream: str, profile: Profile, model: str, at: float, usage: Usage, final: bool
) -> Row:
    row = Row(
        id=new_id(at),
        at=at,
        state="final" if final else "estimate",
        key=PROBE,
        developer=PROBE,
        team="",
        payer="org",
        upstream=upstream,
        model=model,
        kind="probe",
    )
    return priced(row, usage, profile)
