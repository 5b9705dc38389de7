"""What a holdout has measured: the saving, and the signs of harm, from the ledger's totals.

What the aligned traffic cost is known. What it would have cost going direct is predicted from the
controls, by three costs of the client's own tokens on which the arm has no effect. The unit is
what one developer began on one day, weighted by its chance of being drawn.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

from permafrost.align.plan import Arm
from permafrost.dialects.refusal import Refusal
from permafrost.ledger import inference
from permafrost.ledger.inference import Estimate, Unit
from permafrost.ledger.report import Sums
from permafrost.ledger.rows import BUCKET_S, dollars
from permafrost.settings.spelling import counted
from permafrost.tenants import periods

Read = Callable[[Sequence[str], Mapping[str, str]], list[Sums]]  # by columns, with filters

MAX_SUMS = 200_000
MIN_DAYS = 20  # developer-days in each arm
CARRY_OVER_ERROR = 0.25  # the standard error that is allowed for the modelled loss, as a share

_GROUPS = ("developer", "drawn", "holdout", "counts", "model")
_YARDSTICKS = ("likely_cost", "brief_cost", "unshared_cost")
_MONEY = ("cost", "proxy_saved", *_YARDSTICKS)
_COUNTS = ("requests", "failed", "refused", "conversations", "tool_calls", "tool_errors")
_HARMS = {  # the events, and what they are out of
    "refused_requests": ("refused", ("requests", "failed")),
    "failed_tool_calls": ("tool_errors", ("tool_calls",)),
    "turns_per_conversation": ("requests", ("conversations",)),
}


class _Day(NamedTuple):
    developer: str
    day: str
    fraction: float


_Days = dict[_Day, Counter[str]]


def measured(read: Read, zone: tzinfo | None) -> dict[str, Any]:
    aligned, controls = _days(read, "aligned"), _days(read, "control")
    arms = {"aligned": _summary(aligned), "control": _summary(controls)}
    sums = _added(aligned.values())
    overhead = _overhead(read, {day.day for day in aligned}, zone)
    cost, missing = sums["cost"] + overhead, _missing(aligned, controls)
    found = {
        "enough_data": not missing,
        "missing": missing or None,
        "arms": arms,
        "cost_usd": dollars(cost),
        "overhead_usd": dollars(overhead),
        "estimated_saving_usd": dollars(sums["proxy_saved"]),
        "carry_over_usd": dollars(-_added(controls.values())["proxy_saved"]),
        "direct_cost_usd": None,
        "saving_usd": None,
        "saving": None,
        "harm": {name: _harm(aligned, controls, *what) for name, what in _HARMS.items()},
    }
    if missing:
        return found
    sample = [
        Unit(day[:2], _weight(day), [own[name] for name in _YARDSTICKS], _direct(own))
        for day, own in _priced(controls).items()
    ]
    total = inference.predicted_total(sample, [sums[name] for name in _YARDSTICKS])
    carried = sum(_weight(day) * own["proxy_saved"] for day, own in _priced(controls).items())
    total = total._replace(more=total.more + (CARRY_OVER_ERROR * carried) ** 2)
    if not total.margin < total.value:
        why = "The control days vary too much to bound the saving. It needs several times as many."
        return found | {"enough_data": False, "missing": why}
    spread = math.exp(total.margin / total.value)  # a cost errs by a factor, and more often low
    direct = {"value": total.value, "low": total.value / spread, "high": total.value * spread}
    return found | {
        "direct_cost_usd": {end: round(x / 1e12, 6) for end, x in direct.items()},
        "saving_usd": {end: round((x - cost) / 1e12, 6) for end, x in direct.items()},
        "saving": {end: round(1 - cost / x, 4) for end, x in direct.items()},
    }


def _days(read: Read, arm: Arm) -> _Days:
    found, days = read(_GROUPS, {"arm": arm}), defaultdict[_Day, Counter[str]](Counter)
    if len(found) > MAX_SUMS:
        raise Refusal(400, "That period has too many developer-days. Give a shorter one.")
    for sums in found:
        own = days[_Day(sums["developer"].casefold(), sums["drawn"], float(sums["holdout"]))]
        is_exact = not (sums["counts"] or sums["unpriced"]) and (
            sums["brief_cost"] or not sums["requests"]
        )
        own.update({name: sums[name] for name in _COUNTS + _MONEY * bool(is_exact)})
        own["left_out"] += 0 if is_exact else sums["requests"]
    return days


def _direct(control: Counter[str]) -> int:
    """A control's `proxy_saved` is below zero by what it lost to its developer's aligned days."""
    return control["cost"] + control["proxy_saved"]


def _weight(control: _Day) -> float:
    """How many aligned days it stands for."""
    return (1 - control.fraction) / control.fraction


def _priced(days: _Days) -> _Days:
    return {day: own for day, own in days.items() if own["brief_cost"] > 0 and day.fraction < 1}


def _count(days: Iterable[_Day]) -> int:
    return len({day[:2] for day in days})


def _added(sums: Iterable[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for own in sums:
        total.update(own)
    return total


def _summary(days: _Days) -> dict[str, Any]:
    sums = _added(days.values())
    return {
        "developer_days": _count(days),
        "requests": sums["requests"],
        "requests_left_out": sums["left_out"],
        "cost_usd": dollars(sums["cost"]),
    }


def _overhead(read: Read, days: set[str], zone: tzinfo | None) -> int:
    """Probes and cache objects are in no arm. Going direct, there would have been none."""
    found = [sums for kind in ("probe", "cache") for sums in read(["bucket"], {"kind": kind})]
    on = [s for s in found if str(periods.day_of(s["bucket"] * BUCKET_S, zone)) in days]
    return sum(sums["cost"] for sums in on)


def _missing(aligned: _Days, controls: _Days) -> str:
    days = [*aligned, *controls]
    if not days:
        return "No request of that period was in a holdout. Set `holdout: 0.1` in the config."
    latest = max(days, key=lambda day: day.day).fraction
    if latest == 1 and not aligned:
        return "Every request was a control. Set `holdout` to 0.5 or less."
    if not (_priced(aligned) or _priced(controls)):
        return "No request had both a price and a count of cached tokens."
    daily = _count(days) / len({day.day for day in days})
    for arm, own, chance in (("control", controls, latest), ("aligned", aligned, 1 - latest)):
        if (has := _count(_priced(own))) < MIN_DAYS:
            need = f"It needs {MIN_DAYS} {arm} developer-days, and has {has}."
            if not chance:
                return need
            wait = counted(math.ceil((MIN_DAYS - has) / (daily * chance)), "more working day")
            return f"{need} At this rate that takes about {wait}."
    return ""


def _harm(
    aligned: _Days, controls: _Days, events: str, trials: Sequence[str]
) -> dict[str, Any] | None:
    """None if either arm has too few days with such trials."""

    def rate(days: _Days, weight: Callable[[_Day], float]) -> Estimate | None:
        units = [
            Unit(day[:2], weight(day), [size], own[events])
            for day, own in days.items()
            if (size := sum(own[name] for name in trials)) and weight(day)
        ]
        return inference.rate(units) if len({u.cluster for u in units}) >= MIN_DAYS else None

    ours, theirs = rate(aligned, lambda _: 1), rate(controls, _weight)
    if ours is None or theirs is None:
        return None
    gap = ours.minus(theirs)
    ends = {"value": gap.value, "low": gap.value - gap.margin, "high": gap.value + gap.margin}
    return {
        "aligned": round(ours.value, 6),
        "control": round(theirs.value, 6),
        "difference": {end: round(x, 6) for end, x in ends.items()},
    }
