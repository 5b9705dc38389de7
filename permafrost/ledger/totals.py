"""Prices an answered request and has the doctor judge it. All sums are the ledger's."""

from dataclasses import dataclass, field
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from permafrost.dialects.usage import Usage
from permafrost.doctor.carry_over import CarryOver
from permafrost.doctor.credits import Credits
from permafrost.doctor.diagnoses import Diagnoses
from permafrost.doctor.savings import Shadow
from permafrost.doctor.verdict import Verdict, judge
from permafrost.doctor.warm_heads import WarmHeads
from permafrost.ledger import cached_counts
from permafrost.ledger.recent import Recent, UnbookedFailures
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.snapshot import anchor_of
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.providers import Profile
from permafrost.providers.bill import Bill


@dataclass
class KeyTotals:
    recent: Recent = field(default_factory=Recent)
    diagnoses: Diagnoses = field(default_factory=Diagnoses)


class Entry(Struct, frozen=True):
    """One call, for the metrics and the log."""

    usage: Usage
    cost: Decimal
    cost_if_all_miss: Decimal = Decimal(0)
    estimated: bool = False
    unpriced: bool = False
    proxy_saved: Decimal = Decimal(0)
    is_replay: bool = False
    keepalive_saved: Decimal = Decimal(0)
    first_token_s: float | None = None


class Charge(Struct, frozen=True):
    """`planned` is given only if the provider reported the prompt's counts itself."""

    key: str
    session: str
    usage: Usage
    estimated: bool
    bill: Bill
    profile: Profile
    planned: PlannedRequest | None
    is_replay: bool = False
    kept_alive: bool = False  # replays have bridged the pause before it
    gained: int = 0  # of the tokens that hit, those that are put down to a cache object
    row_id: str = ""
    first_token_s: float | None = None
    gave_no_count: bool = False  # the reply was whole, and did not say what was cached


class RunningTotals:
    def __init__(self) -> None:
        self._accepted: FairCache[str, bool] = FairCache(room.ACCEPTED_KEYS)
        self._keys: FairCache[str, KeyTotals] = FairCache(room.DOCTOR_FILES)
        self._shadow = Shadow()
        self._carry_over = CarryOver()
        self.credits = Credits()
        self._heads = WarmHeads()
        self.unbooked = UnbookedFailures()

    def accept(self, key: str) -> None:
        """Only a key that the provider has accepted is remembered, so strangers evict nobody."""
        if not self.accepted(key):
            self._accepted.put(key, key, True)

    def accepted(self, key: str) -> bool:
        return bool(self._accepted.get(key))

    def of(self, key: str) -> KeyTotals:
        return self._keys.get(key) or KeyTotals()

    def forget(self, key: str) -> None:
        """Drop the excerpts that the doctor holds."""
        self.of(key).diagnoses = Diagnoses()
        self._heads.forget(key)

    def book(self, charge: Charge, now: float) -> tuple[Entry, Verdict | None]:
        totals, usage, rates = self.of(charge.key), charge.usage, charge.bill.rates
        entry = Entry(
            usage.whole,
            charge.bill.cost,
            charge.bill.cost_if_all_miss,
            charge.estimated,
            unpriced=charge.bill.unpriced and usage != Usage(),
            is_replay=charge.is_replay,
            first_token_s=charge.first_token_s,
        )
        verdict = None
        if charge.planned:
            memory = self._shadow, self._heads
            verdict = judge(charge.planned, usage, rates, charge.profile, *memory, now)
            if gained := min(charge.gained, usage.hit):
                saved = max(verdict.proxy_saved_usd, rates.penalty(gained))
                verdict = replace(verdict, proxy_saved_usd=saved)
            hits, lost = self._carry_over.tokens(
                charge.planned, verdict.snapshot, usage, charge.profile
            )
            if any(hits):
                verdict = replace(verdict, direct_hits=hits)
            if lost:
                verdict = replace(verdict, proxy_saved_usd=-rates.penalty(lost))
            self.credits.add(charge.planned.credit, verdict.saved_tokens)
            totals.diagnoses.record(charge.planned, verdict, usage, charge.row_id)
            entry = replace(
                entry,
                proxy_saved=verdict.proxy_saved_usd,
                keepalive_saved=rates.penalty(min(usage.hit, verdict.promised) * charge.kept_alive),
            )
            totals.recent.anchor(verdict.snapshot.lineage, anchor_of(charge.planned.snapshot))
        if not charge.is_replay:
            _note(totals.recent, charge)
        if self.accepted(charge.key):
            size = totals.recent.size + totals.diagnoses.size
            self._keys.put(charge.key, charge.key, totals, size)
        return entry, verdict


def _note(recent: Recent, charge: Charge) -> None:
    if charge.gave_no_count:
        recent.count_advice = cached_counts.advice(charge.profile)
    elif charge.usage.whole.prompt and not charge.estimated:
        recent.count_advice = ""
    if charge.first_token_s is not None:
        recent.first_tokens.add(charge.usage.whole, charge.first_token_s)
