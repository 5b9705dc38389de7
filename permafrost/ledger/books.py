"""Books an answered request: prices it, has the doctor judge it, and adds it to its totals."""

from dataclasses import dataclass, field
from decimal import Decimal

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from permafrost.ledger.prices import FREE, Rates
from permafrost.ledger.tally import Entry, Tally
from permafrost.ledger.usage import Usage
from permafrost.lineage.casebook import Casebook, changed_prefix
from permafrost.lineage.passage import Passage, anchor_of
from permafrost.lineage.savings import Shadow
from permafrost.lineage.verdict import Verdict, judge
from permafrost.profiles import Profile

MAX_KEYS = 2000


@dataclass
class Account:
    tally: Tally = field(default_factory=Tally)
    casebook: Casebook = field(default_factory=Casebook)


class Charge(Struct, frozen=True):
    """`passage` is given only if the provider reported the prompt's counts itself."""

    key: str
    session: str
    usage: Usage
    estimated: bool
    rates: Rates | None
    profile: Profile
    passage: Passage | None
    is_replay: bool = False
    kept_alive: bool = False  # replays have bridged the pause before it
    gained: int = 0  # of the tokens that hit, those that are put down to a cache object
    row_id: str = ""


class Books:
    def __init__(self) -> None:
        self._accounts: LRUCache[str, Account] = LRUCache(MAX_KEYS)
        self._shadow = Shadow()

    def accept(self, key: str) -> None:
        """Only a key that the provider has accepted gets an account, so strangers evict nobody."""
        if key not in self._accounts:
            self._accounts[key] = Account()

    def accepted(self, key: str) -> bool:
        return key in self._accounts

    def of(self, key: str) -> Account:
        return self._accounts.get(key) or Account()

    def forget(self, key: str) -> None:
        """Drop the excerpts that the doctor holds. The totals have no text, and stay."""
        self.of(key).casebook = Casebook()

    def book_upkeep(self, key: str, usage: Usage, cost: Decimal, at: float) -> Entry:
        """What a cache object costs. It is no request."""
        entry = Entry(at, "", usage, cost, Decimal(0), proxy_saved=-cost, is_upkeep=True)
        self.of(key).tally.add(entry)
        return entry

    def book(self, charge: Charge, now: float) -> tuple[Entry, Verdict | None]:
        account, usage, rates = self.of(charge.key), charge.usage, charge.rates or FREE
        entry = Entry(
            now,
            charge.session,
            usage,
            rates.cost(usage),
            rates.cost_if_all_miss(usage),
            charge.estimated,
            unpriced=charge.rates is None and usage != Usage(),
            is_replay=charge.is_replay,
        )
        verdict = None
        if charge.passage:
            verdict = judge(charge.passage, usage, rates, charge.profile, self._shadow, now)
            if gained := min(charge.gained, usage.hit):
                saved = max(verdict.proxy_saved_usd, rates.penalty(gained))
                verdict = replace(verdict, proxy_saved_usd=saved)
            account.casebook.record(charge.passage, verdict, usage, charge.row_id)
            entry = replace(
                entry,
                proxy_saved=verdict.proxy_saved_usd,
                keepalive_saved=rates.penalty(min(usage.hit, verdict.promised) * charge.kept_alive),
                lineage=verdict.visit.lineage,
                anchor=anchor_of(charge.passage.visit),
                changed_prefix=changed_prefix(verdict),
                cause=verdict.miss.reason.cause if verdict.miss else "",
            )
        account.tally.add(entry)
        return entry, verdict
