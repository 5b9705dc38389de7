"""`permafrost demo`."""

from typing import Any

import click

from permafrost.cli.network import run
from permafrost.cli.output import (
    dollars,
    format_option,
    need_emulator,
    print_json,
    progress,
    say,
    table,
)


@click.command()
@click.option("--seed", default=0, help="Another number gives another day.")
@format_option
def demo(seed: int, form: str) -> None:
    """Play a synthetic team's day against an emulated DeepSeek, direct and proxied.

    It needs no key and no network.
    """
    need_emulator()
    from permafrost.emulator.comparison import compare
    from permafrost.emulator.day import team_day

    report = run(lambda reactor: compare(reactor, progress(team_day(seed), "Playing the day")))
    if form == "json":
        print_json(report)
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    direct, proxied = report["direct"], report["proxied"]
    say(
        f"A synthetic day: {report['developers']} developers, {direct['requests']} requests.",
        "bold",
    )
    say("Emulated: DeepSeek's own prompt renderer and documented cache rule, not its live service.")
    table(
        ["", "Hit rate", "Missed tokens per request", "Cost"],
        (
            [name, f"{r['hit_rate']:.1%}", f"{r['missed_per_request']:,}", dollars(r["cost_usd"])]
            for name, r in (("Direct", direct), ("Through Permafrost", proxied))
        ),
    )
    saved = direct["cost_usd"] - proxied["cost_usd"]
    say(
        f"Permafrost saved {dollars(saved)} ({saved / direct['cost_usd']:.0%}). Its own estimate, "
        f"made without the direct run, was {dollars(report['proxy_saved_usd'])}."
    )
    say("\nWhat still missed, by the doctor's account:")
    table(
        ["Cause", "Missed tokens"],
        ([cause.replace("_", " "), f"{n:,}"] for cause, n in report["missed_tokens"].items()),
    )
