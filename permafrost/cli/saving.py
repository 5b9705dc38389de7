"""The words for `permafrost report --saving`."""

from collections.abc import Callable, Mapping
from typing import Any

from permafrost.cli.output import say, table
from permafrost.ledger.shown import HARM_FORMS, money


def print_saving(found: Mapping[str, Any]) -> None:
    arms = found["arms"]
    if found["enough_data"]:
        say(f"Measured saving: {_interval(found['saving'], '{:.1%}'.format)}", "bold")
    else:
        say(f"There is too little data to measure the saving. {found['missing']}", "yellow")
    if not any(arm["developer_days"] for arm in arms.values()):
        return
    lines = {"The aligned traffic cost": money(found["cost_usd"])}
    if found["overhead_usd"]:
        lines["  of which probes and cache objects"] = money(found["overhead_usd"])
    if found["enough_data"]:
        lines["Going direct, it would have cost"] = _interval(found["direct_cost_usd"], money)
        lines["Saved, as measured"] = _interval(found["saving_usd"], money)
    lines["Saved, by Permafrost's own estimate"] = money(found["estimated_saving_usd"])
    for name, text in lines.items():
        say(f"{name:38}{text}")
    table(
        ["Arm", "Developer-days", "Requests", "Spend"],
        (
            [name, f"{arm['developer_days']:,}", f"{arm['requests']:,}", money(arm["cost_usd"])]
            for name, arm in arms.items()
        ),
    )
    if found["carry_over_usd"]:
        lost = money(found["carry_over_usd"])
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
