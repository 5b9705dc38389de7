"""`permafrost demo`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from permafrost.cli.output import (
    format_option,
    need_emulator,
    print_json,
    progress,
    save,
    say,
    show,
    table,
)
from permafrost.cli.reactor import run
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted


@click.command()
@click.option("--seed", default=0, help="Another number gives another day.")
@click.option(
    "--serve", is_flag=True, help="Play a week, and then serve its web page until Ctrl-C."
)
@click.option(
    "--live",
    "pace",
    type=click.FloatRange(min=0.01),
    is_flag=False,
    flag_value="1",
    metavar="[SECONDS]",
    help="Serve, with a request every so many seconds (1), for Prometheus to scrape.",
)
@click.option("--requests", type=click.IntRange(1), default=50_000, help="How many --live sends.")
@click.option("--host", default="127.0.0.1", help="To serve on 0.0.0.0, as in a container.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="To serve on; 0 takes a free one."
)
@click.option("--metrics-port", type=click.IntRange(0, 65535), default=0)
@click.option(
    "--token-file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the token that Prometheus must send to this file.",
)
@format_option
def demo(
    seed: int,
    serve: bool,
    pace: float | None,
    requests: int,
    host: str,
    port: int,
    metrics_port: int,
    token_file: Path | None,
    form: str,
) -> None:
    """Play a synthetic team's day against an emulated DeepSeek, direct and proxied.

    It needs no key and no network.
    """
    need_emulator()
    from permafrost.emulator import showcase
    from permafrost.emulator.comparison import compare
    from permafrost.emulator.day import team_day

    def announce(info: showcase.ServiceInfo) -> None:
        if token_file:
            save(token_file, info.admin_token.encode())
        text = (
            f"A service with emulated traffic is at {info.url}/permafrost/\n"
            f"Sign in as the operator:  {info.admin_token}\n"
            f"or as the developer dev5: {info.keys['dev5']}\n"
            f"Its metrics are on port {info.metrics_port}, with the operator's token as "
            "the bearer. Ctrl-C ends it, and deletes its data."
        )
        show(form, info, text)

    if serve or pace:
        endpoints = f"tcp:{port}:interface={host}", f"tcp:{metrics_port}:interface={host}"
        week = partial(progress, description="Playing a week")
        with suppress(click.Abort):
            run(lambda reactor: showcase.serve(reactor, endpoints, pace, requests, week, announce))
        return
    report = run(lambda reactor: compare(reactor, progress(team_day(seed), "Playing the day")))
    if form == "json":
        print_json(report)
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    direct, proxied = report["direct"], report["proxied"]
    size = f"{counted(report['developers'], 'developer')}, {counted(direct['requests'], 'request')}"
    say(f"A synthetic day: {size}.", "bold")
    say("Emulated: DeepSeek's own prompt renderer and documented cache rule, not its live service.")
    table(
        ["", "Hit rate", "Missed tokens per request", "Cost"],
        (
            [name, f"{r['hit_rate']:.1%}", f"{r['missed_per_request']:,}", money(r["cost_usd"])]
            for name, r in (("Direct", direct), ("Through Permafrost", proxied))
        ),
    )
    saved = direct["cost_usd"] - proxied["cost_usd"]
    say(
        f"Permafrost saved {money(saved)} ({saved / direct['cost_usd']:.0%}). Its own estimate, "
        f"made without the direct run, was {money(report['proxy_saved_usd'])}."
    )
    say("\nWhat still missed, by the doctor's account:")
    table(
        ["Cause", "Missed tokens"],
        ([cause.replace("_", " "), f"{n:,}"] for cause, n in report["missed_tokens"].items()),
    )
