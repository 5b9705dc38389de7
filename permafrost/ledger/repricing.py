"""What a row would cost at the prices in the config now, and the sum of such changes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from operator import attrgetter
from typing import Any, Literal

from msgspec.structs import replace

from permafrost.dialects.usage import Usage
from permafrost.ledger.pricing import Basis, billed, decoded, priced
from permafrost.ledger.report import OTHERS
from permafrost.ledger.rows import Row, dollars
from permafrost.providers import Profile

Doubt = Literal["no_upstream", "no_price", "old_row", "old_tier", "old_cache_row"]

MAX_GROUPS = 1000
MAX_EXAMPLES = 3

_TIERS = ("priority", "flex")
_price = attrgetter("cost", "other_cost", "peak_cost", "unpriced")


def repriced(row: Row, profile: Profile | None, approximate: bool) -> tuple[Row, Doubt | None]:
    """The row itself, if it is to stay as it is. A doubt says why its price may still be wrong.

    An old row that may have been booked at a dearer rate, and rightly, is changed only if
    `approximate`. One that has no price can only gain.
    """
    if profile is None:
        return row, "no_upstream"
    if row.kind == "cache" and not row.basis and (row.other_cost or not row.write):
        return row, "old_cache_row"  # rent, for a time that was not kept
    counts = Usage(row.hit, row.miss, row.write, row.output, row.searches)
    basis = decoded(row.basis) if row.basis else Basis(row.model, counts)
    new = billed(replace(row, model=basis.model), basis.usage, profile, basis.held, basis.own)
    if new.unpriced and not (row.unpriced and new.cost):  # else a part of it has a price
        return row, "no_price"
    rates = basis.held and profile.rates(profile.model(basis.model), row.at)
    if basis.held and not (rates and rates.storage is not None):
        return row, "no_price"
    doubt: Doubt | None = "no_price" if new.unpriced else None
    doubt = doubt if row.basis else _not_kept(new, counts, profile)
    if doubt == "old_row" and not (approximate or row.unpriced):
        return row, doubt
    if _price(new) == _price(row) and (new.hit_saved == row.hit_saved or not row.basis):
        return row, doubt
    return _following(row, new, basis.penalty), doubt


def _not_kept(row: Row, counts: Usage, profile: Profile) -> Doubt | None:
    """Whether the price turns on what an old row dropped, or on a tier, which it never read."""
    dearest = replace(counts, long_write=counts.write, fast=True, us_only=True)
    if priced(row, dearest, profile).cost != row.cost:
        return "old_row"
    if any(priced(row, replace(counts, tier=t), profile).cost != row.cost for t in _TIERS):
        return "old_tier"
    return None


def _following(was: Row, new: Row, old_penalty: int) -> Row:
    """What misses cost and hits saved moves with the gap between their prices.

    Where the old gap was not kept, the savings move with the cost.
    """
    penalty = decoded(new.basis).penalty
    scale = Fraction(new.cost, was.cost) if was.cost else Fraction(1)
    scale = Fraction(penalty, old_penalty) if old_penalty else scale
    return replace(
        new,
        avoidable_cost=round(Fraction(was.avoidable_tokens * penalty, 10**6)),
        expected_cost=round(Fraction(was.expected_tokens * penalty, 10**6)),
        proxy_saved=-new.cost if was.kind == "cache" else round(was.proxy_saved * scale),
        keepalive_saved=round(was.keepalive_saved * scale),
        forecast_cost=new.cost if was.forecast_cost else 0,
        forecast_saved=round(was.forecast_saved * scale),
        adjustment=was.adjustment + new.cost - was.cost,
        basis=was.basis and new.basis,
    )


@dataclass
class Summary:
    """Clients choose the names of models, so the groups have a bound."""

    rows: int = 0
    requests: int = 0
    changes: dict[tuple[str, ...], Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    doubts: Counter[tuple[str, ...]] = field(default_factory=Counter)
    examples: dict[tuple[str, ...], list[str]] = field(default_factory=lambda: defaultdict(list))

    def saw(self, row: Row, doubt: Doubt | None) -> None:
        self.rows += 1
        self.requests += row.kind != "cache"
        if doubt:
            group = _bounded(self.doubts, row, doubt)
            self.doubts[group] += 1
            if self.doubts[group] <= MAX_EXAMPLES:
                self.examples[group].append(row.id)

    def changed(self, was: Row, row: Row) -> None:
        sums = self.changes[_bounded(self.changes, row)]
        sums["rows"] += 1
        sums["was"] += was.cost
        sums["now"] += row.cost

    def total(self) -> dict[str, Any]:
        sums = self.changes.values()
        added = sum(group["now"] - group["was"] for group in sums)
        return {"changed": sum(group["rows"] for group in sums), "adjustment_usd": dollars(added)}

    def shown(self, requests_in_totals: int) -> dict[str, Any]:
        changes = [
            {
                "upstream": upstream,
                "model": model,
                "rows": sums["rows"],
                "was_usd": dollars(sums["was"]),
                "now_usd": dollars(sums["now"]),
            }
            for (upstream, model), sums in sorted(self.changes.items())
        ]
        inexact = [
            dict(zip(("upstream", "model", "reason"), group, strict=True))
            | {"rows": count, "examples": self.examples[group]}
            for group, count in sorted(self.doubts.items())
        ]
        expired = max(0, requests_in_totals - self.requests)
        lists = {"changes": changes, "inexact": inexact}
        return {"rows": self.rows, **self.total(), "expired_requests": expired, **lists}


def _bounded(groups: Mapping[tuple[str, ...], object], row: Row, *more: str) -> tuple[str, ...]:
    group = row.upstream, row.model, *more
    return group if group in groups or len(groups) < MAX_GROUPS else (row.upstream, OTHERS, *more)
