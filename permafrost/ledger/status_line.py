"""One line on how a session is doing, for Claude Code's status line."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from permafrost.doctor.advice import EXPECTED
from permafrost.ledger import shown
from permafrost.settings.spelling import counted

BREAK_SHOWN_FOR = 5  # requests
_WORTH_SAYING = Decimal("0.00005")  # the least that four places can show


class Glance(NamedTuple):
    """`causes` are those of the latest turns, the newest first. A session's has no `period`."""

    figures: shown.Figures
    causes: Sequence[str]
    period: str = ""


def status_line(
    glance: Glance | None,
    is_current: bool,
    budgets: Sequence[Mapping[str, Any]],
    reached_ceiling: Decimal | None,
) -> str:
    """`budgets` are as `Spending.report` gives them."""
    parts, warnings = [*_figures(glance)] if glance else ["figures unavailable"], []
    if glance:
        breaks = [cause for cause in glance.causes if cause and cause not in EXPECTED]
        warnings += [cause.replace("_", " ") for cause in breaks[:1]]
        warnings += ["figures may be behind"] * (not is_current)
    if reached_ceiling is not None:
        warnings.append(f"session ceiling of {shown.money(reached_ceiling)} reached")
    if near := [budget for budget in budgets if budget["warning"]]:
        budget = max(near, key=_used)
        whose = "" if budget["scope"] == "developer" else f"{budget['scope']} "
        percent = min(round(100 * (used := _used(budget))), 99 if used < 1 else 100)
        warnings.append(f"{whose}{budget['period']} budget {percent}% spent")
    return "\u2744 " + " \u00b7 ".join([*parts, *(f"\u26a0 {warning}" for warning in warnings)])


def _figures(glance: Glance) -> Iterator[str]:
    figures, period = glance.figures, glance.period
    if not figures["requests"]:
        failed = figures["failed_calls"]
        yield f"{counted(failed, 'call')} failed" if failed else f"no requests {period or 'yet'}"
        return
    rate = shown.hit_rate(figures, places=0)
    yield f"{rate} cache hit" if rate.endswith("%") else "cache hit unknown"
    used = counted(shown.prompt_tokens(figures) + figures["output_tokens"], "token")
    amount = f"{shown.money(figures['cost_usd'])} spent" if figures["cost_usd"] else used
    yield f"{amount} {period}".rstrip()
    if figures["proxy_saved_usd"] >= _WORTH_SAYING:
        yield f"Permafrost saved about {shown.money(figures['proxy_saved_usd'])}"


def _used(budget: Mapping[str, Any]) -> float:
    unit = "usd" if "limit_usd" in budget else "tokens"
    spent, limit = budget[f"spent_{unit}"], budget[f"limit_{unit}"]
    return min(1, float(spent / limit)) if limit else 1
