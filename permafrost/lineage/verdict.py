"""What an answered request came to: its cost, its miss and what Permafrost saved on it."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from permafrost.ledger.prices import Rates
from permafrost.ledger.usage import Usage
from permafrost.lineage import doctor
from permafrost.lineage.doctor import Miss
from permafrost.lineage.passage import Passage, answered
from permafrost.lineage.savings import Shadow
from permafrost.lineage.visit import Visit
from permafrost.profiles import Profile


class Verdict(Struct, frozen=True):
    """`proxy_saved_usd` is an estimate, and below zero where added text cost more than it saved."""

    visit: Visit
    promised: int
    miss: Miss | None
    missed_usd: Decimal
    proxy_saved_usd: Decimal


def judge(
    passage: Passage, usage: Usage, rates: Rates, profile: Profile, shadow: Shadow, now: float
) -> Verdict:
    expectation = passage.expectation
    visit = answered(passage, usage, profile, now)
    miss = doctor.diagnose(expectation, usage, passage.visit.at, profile)
    kept = expectation.suspect is None or expectation.suspect.cause == "history_edited"
    direct = shadow.direct_usage(passage.shapes, visit, expectation.promise, kept, usage, profile)
    if "breakpoints" in passage.applied:  # with no marker, nothing is cached
        direct = replace(usage, hit=0, miss=usage.prompt, write=0)
    saved = Decimal(0) if passage.mode == "off" else rates.cost(direct) - rates.cost(usage)
    return Verdict(
        visit,
        doctor.promised(expectation, usage, profile),
        miss,
        rates.penalty(miss.tokens if miss else 0),
        saved,
    )
