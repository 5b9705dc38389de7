"""The words for a forecast, and for `permafrost report --saving`."""

from collections.abc import Callable, Mapping
from typing import Any

from permafrost.cli.output import dollars, say, table
from permafrost.ledger.shown import HARM_FORMS


def forecast_line(figures: Mapping[str, Any]) -> str:
    cost, saved = figures["forecast_cost_usd"], figures["forecast_saved_usd"]
    verb, share = "saved" if saved >= 0 else "added", abs(saved) / cost if cost else 0
    return (
        f"the mode aggressive would have {verb} about {dollars(abs(saved))}, "
        f"{share:.1%} of the {dollars(cost)} that was spent in the mode forecast"
    )


def print_saving(found: Mapping[str, Any]) -> None:
    arms = found["arms"]
    if found["enough_data"]:
        say(f"Measured saving: {_interval(found['saving'], '{:.1%}'.format)}", "bold")
    else:
        say(f"There is too little data to measure the saving. {found['missing']}", "yellow")
    if not any(arm["developer_days"] for arm in arms.values()):
        return
    lines = {"The aligned traffic cost": dollars(found["cost_usd"])}
    if found["overhead_usd"]:
        lines["  of which probes and cache objects"] = dollars(found["overhead_usd"])
    if found["enough_data"]:
        lines["Going direct, it would have cost"] = _interval(found["direct_cost_usd"], dollars)
        lines["Saved, as measured"] = _interval(found["saving_usd"], dollars)
    lines["Saved, by Permafrost's own estimate"] = dollars(found["estimated_saving_usd"])
    for name, text in lines.items():
        say(f"{name:38}{text}")
    table(
        ["Arm", "Developer-days", "Requests", "Spend"],
        (
            [name, f"{arm['developer_days']:,}", f"{arm['requests']:,}", dollars(arm["cost_usd"])]
            for name, arm in arms.items()
        ),
    )
    if found["carry_over_usd"]:
        lost = dollars(found["carry_over_usd"])
        say(f"About {lost} of the controls' spend is put down to aligned days before them.")
    if left_out := sum(arm["requests_left_out"] for arm in arms.values()):
        say(f"Requests with no price or no cached count, left out of the costs: {left_out:,}.")
    if found["enough_data"] or any(found["harm"].values()):
        _print_harm(found["harm"])


def _print_harm(harms: Mapping[str, Any]) -> None:
    rows, differing = [], []
    for name, (title, form) in HARM_FORMS.items():
        if (harm := harms[name]) is None:
            rows.append([title, "-", "-", "too little data"])
            continue
        gap = harm["difference"]
        rates = [format(harm[arm], form) for arm in ("aligned", "control")]
        rows.append([title, *rates, _interval(gap, f"{{:+{form}}}".format)])
        differing += [title] * (gap["low"] > 0 or gap["high"] < 0)
    table(["Sign of harm", "Aligned", "Control", "Difference"], rows)
    for title in differing:
        say(f"{title}: the arms differ by more than chance usually gives.", "yellow")


def _interval(ends: Mapping[str, Any], spell: Callable[[Any], str]) -> str:
    return f"{spell(ends['value'])} (95%: {spell(ends['low'])} to {spell(ends['high'])})"
