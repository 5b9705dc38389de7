"""One line on how a session is doing, for Claude Code's status line."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from permafrost.ledger.tally import Bucket
from permafrost.settings.spelling import counted

BREAK_SHOWN_FOR = 5  # requests


def status_line(totals: Bucket, budgets: Sequence[Mapping[str, Any]]) -> str:
    """`budgets` are as `Spending.report` gives them."""
    parts = ["no requests yet"]
    if totals.requests:
        saved = max(totals.cost_if_all_miss - totals.cost, Decimal(0))
        places = 3 if 0 < saved < Decimal("0.01") else 2
        rate, is_priced = totals.usage.shown_hit_rate(), totals.cost_if_all_miss > 0
        parts = ["cache hit unknown" if rate is None else f"{totals.usage.hit_rate:.0%} cache hit"]
        if is_priced and rate is not None:
            parts.append(f"${saved:,.{places}f} saved")
        else:
            parts.append(counted(totals.usage.tokens, "token"))
    if totals.last_break and totals.since_break < BREAK_SHOWN_FOR:
        parts.append(f"\u26a0 {totals.last_break.replace('_', ' ')}")
    if near := [budget for budget in budgets if budget["warning"]]:
        budget = max(near, key=_used)
        whose = "" if budget["scope"] == "developer" else f"{budget['scope']} "
        parts.append(f"\u26a0 {whose}{budget['period']} budget {_used(budget):.0%} spent")
    return "\u2744 " + " \u00b7 ".join(parts)


def _used(budget: Mapping[str, Any]) -> float:
    unit = "usd" if "limit_usd" in budget else "tokens"
    spent, limit = budget[f"spent_{unit}"], budget[f"limit_{unit}"]
    return min(1, float(spent / limit)) if limit else 1
