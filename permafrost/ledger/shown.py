"""How figures are written for people. The page and the commands use these alone, so they agree."""

from collections.abc import Mapping
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from permafrost.settings.spelling import counted

Figures = Mapping[str, Any]  # as `report.figures` gives them, or as they come back from JSON

# The signs of harm that a holdout measures: the title of each, and the format of its rates.
HARM_FORMS: Mapping[str, tuple[str, str]] = {
    "refused_requests": ("Refused requests", ".2%"),
    "failed_tool_calls": ("Failed tool calls", ".2%"),
    "turns_per_conversation": ("Turns per conversation", ".2f"),
}

_LEAST = Decimal("0.0001")


def money(amount: float | Decimal) -> str:
    """A cost that is too small for four places is not shown as nothing. So small a loss is."""
    exact = Decimal(str(amount))
    rounded = abs(exact).quantize(_LEAST, ROUND_HALF_UP)
    if exact > 0 and not rounded:
        return f"<${_LEAST}"
    return f"{'-' * (exact < 0 < rounded)}${rounded:,}"


def spend(figures: Figures, field: str = "cost_usd") -> str:
    """An amount of a row, or a dash if nothing in the row had a price."""
    is_unpriced = figures.get("unpriced_requests") and not figures["cost_usd"]
    return "-" if is_unpriced else money(figures[field])


def share(part: int | Decimal, whole: int | Decimal, places: int = 1) -> str:
    percent = (Decimal(part) * 100 / whole).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)
    return f"{percent}%"


def hit_rate(figures: Figures, places: int = 1) -> str:
    """From the counts, since the field `hit_rate` has been rounded already."""
    unknown = figures.get("cache_unknown_tokens", 0)
    if known := prompt_tokens(figures) - unknown:
        return share(figures["cache_hit_tokens"], known, places)
    return "unknown" if unknown else "-"


def prompt_tokens(figures: Figures) -> int:
    kinds = "hit", "miss", "write", "unknown"
    return sum(figures.get(f"cache_{kind}_tokens", 0) for kind in kinds)


def tokens(count: int) -> str:
    return f"{count:,}"


def net_gain(replays: int, cost: Decimal, saved: Decimal) -> str:
    if not replays:
        return "no replays so far"
    net = saved - cost
    result = f"loss of at least {money(-net)}" if net < 0 else f"gain of at most {money(net)}"
    return f"{counted(replays, 'replay')} cost {money(cost)}, for a net {result}"


def forecast_line(figures: Figures) -> str:
    cost, saved = (Decimal(str(figures[f"forecast_{name}_usd"])) for name in ("cost", "saved"))
    return (
        f"the mode aggressive would have {'saved' if saved >= 0 else 'added'} about "
        f"{money(abs(saved))}, {share(abs(saved), cost or 1)} of the {money(cost)} that was spent "
        "in the mode forecast"
    )


def remarks(figures: Figures, expired_before: str | None = None) -> list[str]:
    """What a reader of these totals needs to know besides. They are plain text, for any face."""

    def usd(name: str) -> str:
        return money(figures[f"{name}_usd"])

    replays = (figures[f"keepalive_{name}"] for name in ("replays", "cost_usd", "saved_usd"))
    said = {
        "own_cost_usd": f"Developers' own keys paid {usd('own_cost')} of the spend.",
        "keepalive_replays": (
            f"Keepalive, which is in the spend but not in the requests: {net_gain(*replays)}."
        ),
        "probe_cost_usd": f"The probe cost {usd('probe_cost')} of it.",
        "other_cost_usd": f"Web search and cache storage cost {usd('other_cost')} of it.",
        "forecast_cost_usd": f"Forecast: {forecast_line(figures)}.",
        "estimated_requests": f"Requests booked as estimates: {figures['estimated_requests']:,}.",
        "unpriced_requests": f"Requests with no price, at $0: {figures['unpriced_requests']:,}.",
        "cache_unknown_tokens": (
            "Prompt tokens with no cached count, which the hit rate leaves out: "
            f"{figures['cache_unknown_tokens']:,}. The doctor says how to get the count."
        ),
        "failed_calls": f"Calls that failed: {figures['failed_calls']:,}.",
        "adjustment_usd": f"Repricing changed the spend by {usd('adjustment')}.",
    }
    found = [remark for field, remark in said.items() if figures[field]]
    if expired_before:
        found.append(
            f"Single turns from before {expired_before} have expired. The totals still count them."
        )
    return found
