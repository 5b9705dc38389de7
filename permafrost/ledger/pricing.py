"""Fills in the counts and the costs of a row."""

import secrets

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from permafrost.dialects.usage import Usage
from permafrost.doctor.carry_over import Hits
from permafrost.ledger.rows import Row, label, labelled, pico
from permafrost.providers import Profile
from permafrost.providers.bill import bill_for
from permafrost.providers.prices import FREE
from permafrost.tenants.keys import PROBE
from permafrost.warmth.cache_objects import CacheObject


class Basis(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that priced a row, beside its time and its upstream. `model` is the name that was sent.

    `held` is a cache object's tokens and the seconds for which it was rented. `penalty` is how many
    picodollars more a million tokens cost if they miss, from which the savings were worked out.
    In a holdout, `own` is the client's own prompt tokens, and how many would hit going direct.
    """

    model: str
    usage: Usage
    held: tuple[int, float] | None = None
    penalty: int = 0
    own: tuple[int, Hits] | None = None


decoded = msgspec.json.Decoder(Basis).decode


def new_id(at: float) -> str:
    """Ids that start with the time keep the ledger's writes together."""
    return f"{int(at * 1000):012x}{secrets.token_hex(8)}"


def priced(row: Row, usage: Usage, profile: Profile) -> Row:
    """`row.model` is the name that was sent, and becomes the model that is billed."""
    bill, whole = bill_for(profile, row.model, usage, row.at), usage.whole
    at_peak = profile.peak.include(row.at)
    off_peak = bill_for(profile, row.model, usage, row.at, off_peak=True) if at_peak else bill
    return replace(
        row,
        model=label(row.model) if bill.model.is_catch_all else bill.model.name,
        hit=whole.hit,
        miss=whole.miss,
        write=whole.write,
        unknown=whole.unknown,
        output=whole.output,
        searches=whole.searches,
        cost=pico(bill.cost),
        other_cost=pico(bill.other_cost),
        peak_cost=pico(bill.cost - off_peak.cost),
        unpriced=int(bill.unpriced),
    )


def billed(
    row: Row,
    usage: Usage,
    profile: Profile,
    held: tuple[int, float] | None = None,
    own: tuple[int, Hits] | None = None,
) -> Row:
    """A priced row for the ledger, which keeps what is needed to price it again."""

    def cost(counts: Usage) -> int:
        return pico(bill_for(profile, row.model, counts, row.at).cost)

    rates = (profile.rates(profile.model(row.model), row.at) or FREE).applying_to(usage)
    basis = Basis(label(row.model), usage, held, pico(rates.penalty(10**6)), own)
    new, rent = priced(row, usage, profile), pico(rates.storage_cost(*held)) if held else 0
    no_hit = _with_no_hit(usage)
    # With no cache, there would have been no cache object to pay for.
    uncached = 0 if held else new.cost if no_hit == usage else cost(no_hit)
    if usage.reported is not None and profile.reports_cost:  # only the list says what hits saved
        listed = [cost(replace(u, reported=None)) for u in (no_hit, usage)]
        uncached = new.cost + listed[0] - listed[1]
    if own:
        new = _with_yardsticks(new, basis.model, usage, profile, *own)
    return replace(
        new,
        cost=new.cost + rent,
        other_cost=new.other_cost + rent,
        hit_saved=uncached - new.cost - rent,
        basis=msgspec.json.encode(basis).decode(),
    )


def with_forecast(row: Row, model: str, real: Usage, aligned: Usage, profile: Profile) -> Row:
    """`aligned` are the counts that it would have had. Only the price list can price those."""
    bills = (bill_for(profile, model, replace(u, reported=None), row.at) for u in (real, aligned))
    direct, proxied = (pico(bill.cost) for bill in bills)
    return replace(row, forecast_cost=row.cost, forecast_saved=direct - proxied) if direct else row


def _with_yardsticks(
    row: Row, model: str, usage: Usage, profile: Profile, prompt: int, hits: Hits
) -> Row:
    def cost(hit: int) -> int:
        counts = replace(_with_no_hit(usage), hit=hit, miss=prompt - hit, reported=None)
        return pico(bill_for(profile, model, counts, row.at).cost)

    likely, brief, unshared = (cost(min(hit, prompt)) for hit in hits)
    return replace(row, likely_cost=likely, brief_cost=brief, unshared_cost=unshared)


def _with_no_hit(usage: Usage) -> Usage:
    parts = tuple(map(_with_no_hit, usage.parts))
    return replace(
        usage, hit=0, miss=usage.prompt - usage.unknown, write=0, long_write=0, parts=parts
    )


def upkeep_row(cached: CacheObject, usage: Usage, seconds: float, profile: Profile) -> Row:
    """The making of a cache object, or its rent for the time that follows `booked_until`.

    The id depends only on these, so a row that is made again after a crash replaces the first.
    """
    at = cached.booked_until
    row = Row(
        id=f"{int(at * 1000):012x}{xxh3_64_hexdigest(f'{cached.name} {usage.write}'.encode())}",
        at=at,
        state="estimate" if cached.is_plan else "final",
        key=cached.key,
        developer=cached.developer,
        team=cached.team,
        payer=cached.payer,
        upstream=cached.upstream,
        model=cached.model,
        kind="cache",
        labels=labelled(project=cached.project),
    )
    row = billed(row, usage, profile, (cached.tokens, seconds))
    return replace(row, proxy_saved=-row.cost)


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
    return billed(row, usage, profile)
