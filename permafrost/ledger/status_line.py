"""One line on how a session is doing, for Claude Code's status line."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from permafrost.ledger.tally import Bucket

BREAK_SHOWN_FOR = 5  # requests


def status_line(totals: Bucket, budgets: Sequence[Mapping[str, Any]]) -> str:
    """`budgets` are as `Spending.report` gives them."""
    parts = ["no requests yet"]
    if totals.requests:
        saved = max(totals.cost_if_all_miss - totals.cost, Decimal(0))
        places = 3 if 0 < saved < Decimal("0.01") else 2
        parts = [f"{totals.usage.hit_rate:.0%} cache hit", f"${saved:,.{places}f} saved"]
    if totals.last_break and totals.since_break < BREAK_SHOWN_FOR:
        parts.append(f"\u26a0 {totals.last_break.replace('_', ' ')}")
    if near := [budget for budget in budgets if budget["warning"]]:
        budget = max(near, key=_used)
        whose = "" if budget["scope"] == "developer" else f"{budget['scope']} "
        parts.append(f"\u26a0 {whose}{budget['period']} budget {_used(budget):.0%} spent")
    return "\u2744 " + " \u00b7 ".join(parts)


def _used(budget: Mapping[str, Any]) -> float:
    return min(1, float(budget["spent_usd"] / budget["limit_usd"])) if budget["limit_usd"] else 1
