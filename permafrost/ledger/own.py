"""A key's own figures, in the forms that `stats` and `doctor` give them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from decimal import Decimal
from typing import Any

from permafrost.align.state import CAUSES
from permafrost.doctor.clients import kind_of
from permafrost.doctor.diagnoses import Counts
from permafrost.ledger import report, shown
from permafrost.ledger.advising import Adviser
from permafrost.ledger.recent import Failure
from permafrost.ledger.report import Span, Sums
from permafrost.ledger.rows import dollars, tokens_in
from permafrost.providers.prices import usd
from permafrost.tenants import periods

MAX_LISTED = 200  # the latest sessions, and lineages

_AS_IN_A_REPORT = (
    *("requests", "estimated_requests", "unpriced_requests", "output_tokens", "hit_rate"),
    *(f"cache_{kind}_tokens" for kind in ("hit", "miss", "write", "unknown")),
)


@dataclass(frozen=True)
class Standing:
    """What the ledger has on a key for one period. The last two are of any time."""

    whole: Sums = field(default_factory=Counter)
    sessions: Sequence[Sums] = ()
    lineages: Sequence[Sums] = ()
    last_failure: Failure | None = None
    answered_at: float | None = None
    is_booked: bool = False


def figures(standing: Standing, anchor_of: Callable[[str], str], started: float) -> dict[str, Any]:
    """`totals` is exact, and the amounts beside it have six places."""
    whole, totals = standing.whole, report.figures(standing.whole)
    all_miss, saved = dollars(whole["cost"] + _saved(whole)), dollars(_saved(whole))
    amounts = "cost_usd", "proxy_saved_usd", "forecast_cost_usd", "forecast_saved_usd"
    return {
        **{name: totals[name] for name in _AS_IN_A_REPORT},
        **{name: usd(totals[name]) for name in amounts},
        "cost_usd_if_all_miss": usd(all_miss),
        "saved_usd": usd(saved),
        "saved_pct": float(round(100 * saved / all_miss if all_miss else Decimal(0), 1)),
        "prefix_changes": whole["prefix_changes"],
        "totals": totals,
        "remarks": shown.remarks(totals),
        "sessions": {s["name"] or "(none)": _part(s, started) for s in standing.sessions[::-1]},
        "lineages": {
            sums["name"]: _part(sums, started)
            | {
                "session": sums["session"],
                "prev_anchor": anchor_of(sums["name"]),
                "transitions": sums["prefix_changes"],
            }
            for sums in standing.lineages[::-1]
        },
    }


def keepalive(standing: Standing, now: float) -> dict[str, Any]:
    whole, last = standing.whole, standing.answered_at
    cost, saved = dollars(whole["keepalive_cost"]), dollars(whole["keepalive_saved"])
    return {
        "fires": whole["replay_calls"],
        "errors": whole["replay_errors"],
        "hit_tokens": whole["replay_hit"],
        "miss_tokens": whole["replay_miss"],
        "cost_usd": usd(cost),
        "saved_usd": usd(saved),
        "net_usd": usd(saved - cost),
        "idle_s": None if last is None else round(now - last, 1),
    }


def failures(standing: Standing, unbooked: list[Failure], zone: tzinfo | None) -> dict[str, Any]:
    """They are `ongoing` if no request has been answered well since the last of them."""
    last = max(filter(None, [standing.last_failure, *unbooked]), key=lambda f: f.at, default=None)
    return {
        "count": standing.whole["failures"] + len(unbooked),
        "last": last and last._asdict() | {"at": periods.spelt(last.at, zone)},
        "ongoing": last is not None and last.at >= (standing.answered_at or 0),
    }


def counts(by_cause: Sequence[Sums], unknown: int, span: Span, adviser: Adviser) -> Counts:
    """Each client has the advice for the model on which it lost most."""
    found = Counts(sum(sums["requests"] for sums in by_cause), unknown, span=span)
    for sums in sorted(by_cause, key=lambda sums: sums["avoidable_tokens"]):
        if cause := next((known for known in CAUSES if known == sums["cause"]), None):
            total, client = found.causes[cause], kind_of(sums["client"])
            total.requests += sums["requests"]
            total.tokens += sums["avoidable_tokens"] + sums["expected_tokens"]
            total.cost += dollars(sums["avoidable_cost"] + sums["expected_cost"])
            total.advice[client] = adviser.advice(
                cause, sums["client"], sums["upstream"], sums["model"]
            )
    return found


def _saved(sums: Sums) -> int:
    """Against no cache at all, with which there would have been no replays to pay for."""
    return int(sums["hit_saved"] - sums["keepalive_cost"])


def _part(sums: Sums, started: float) -> dict[str, Any]:
    return {
        **{name: sums[name] for name in ("requests", "hit", "miss", "write", "unknown", "output")},
        "hit_rate": tokens_in(sums).shown_hit_rate(3),
        "cost_usd": usd(dollars(sums["cost"])),
        "saved_usd": usd(dollars(_saved(sums))),
        "proxy_saved_usd": usd(dollars(sums["proxy_saved"])),
        "last_seen": round(sums["last"] - started, 1),
    }
