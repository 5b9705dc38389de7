"""`permafrost analyze`."""

import os
import time
from pathlib import Path
from typing import Any, get_args

import click

from permafrost.align.plan import Mode
from permafrost.cli.doctor import show_findings
from permafrost.cli.output import (
    format_option,
    need_emulator,
    print_json,
    printable,
    progress,
    say,
    table,
)
from permafrost.config.schema import Config
from permafrost.dialects import trace
from permafrost.ledger.shown import money
from permafrost.settings.reader import ConfigError, read_file, suggestion
from permafrost.settings.spelling import counted

MODES: tuple[Mode, ...] = get_args(Mode)

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

config_option = click.option(
    "--config",
    "config_file",
    type=_FILE,
    help="Take providers, prices and settings such as late_tools from it.",
)


class BadInput(click.ClickException):
    exit_code = 2  # 1 is for a threshold


@click.command()
@click.argument("file", type=_FILE)
@click.option(
    "--mode",
    type=click.Choice(MODES, case_sensitive=False),
    default="off",
    help="The mode to diagnose and hold to the thresholds. The default, off, is going direct.",
)
@config_option
@click.option(
    "--provider",
    default="",
    type=str.lower,
    metavar="NAME",
    help="Use this provider's cache rule and prices, whichever the requests went to.",
)
@click.option(
    "--max-avoidable-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help="Exit with 1 if more than N tokens missed for causes other than a start or compaction.",
)
@click.option(
    "--min-hit-rate",
    type=click.FloatRange(0, 1),
    metavar="R",
    help="Exit with 1 if the hit rate is under R, such as 0.9.",
)
@format_option
def analyze(
    file: Path,
    mode: Mode,
    config_file: Path | None,
    provider: str,
    max_avoidable_tokens: int | None,
    min_hit_rate: float | None,
    form: str,
) -> None:
    """Diagnose recorded traffic offline, and say what each mode would have saved.

    FILE is a trace: JSON Lines, plain or .xz, as `permafrost record` writes it.
    """
    need_emulator(BadInput)
    from permafrost.emulator.accounts import Upstreams
    from permafrost.emulator.analysis import Analysis

    try:
        config = read_config(config_file, provider)
        analysis = Analysis(config, Upstreams(config, provider).of, time.time(), mode, MODES)
        for record in progress(trace.read(file), "Replaying"):
            analysis.add(record)
    except (ConfigError, trace.TraceError) as error:
        raise BadInput(str(error)) from None
    report = analysis.report()
    if not report["modes"][mode]["requests"]:
        lines = [f"{file} holds no request that can be analysed.", *left_out(report)]
        raise BadInput(printable("\n".join(lines)))

    failures = []
    if max_avoidable_tokens is not None and report["avoidable_tokens"] > max_avoidable_tokens:
        missed = counted(report["avoidable_tokens"], "avoidable token")
        failures.append(f"{missed} missed; the limit is {max_avoidable_tokens:,}.")
    if min_hit_rate is not None and (rate := analysis.chosen.totals.usage.hit_rate) < min_hit_rate:
        failures.append(f"The hit rate is {rate:.2%}; the minimum is {min_hit_rate:.2%}.")
    if form == "json":
        print_json({**report, "failures": failures})
    else:
        _show(report)
    if failures:
        raise click.ClickException(" ".join(failures))


def read_config(file: Path | None, provider: str = "") -> Config:
    """Raises ConfigError, also if the config does not know the provider."""
    config = read_file(Config, file, os.environ) if file else Config()
    if provider and provider not in (known := config.upstream.known):
        raise ConfigError(f"--provider cannot be {provider!r}. {suggestion(provider, known)}")
    return config


def left_out(report: dict[str, Any]) -> list[str]:
    return [
        *(f"Skipped {counted(s['requests'], 'request')}. {s['reason']}" for s in report["skipped"]),
        *trace.losses(report["lost"]),
    ]


def _show(report: dict[str, Any]) -> None:
    say("Measured on the emulator, at today's off-peak prices, with no write delay.", "dim")
    for each in report["providers"]:
        requests, unpriced = counted(each["requests"], "request"), each["unpriced_requests"]
        say(f"{requests} by the cache rule and prices of {each['provider']}.")
        if unpriced:
            say(f"No price is known for {unpriced:,} of them. --config can give one.", "yellow", 2)
    if undiagnosed := report["undiagnosed_requests"]:
        say(f"The doctor cannot read {counted(undiagnosed, 'request')} of these.", "yellow")
    for line in left_out(report):
        say(line, "yellow")
    table(
        ["Mode", "Hit rate", "Missed per request", "Cost", "Saved"],
        (
            [
                name,
                f"{totals['hit_rate']:.1%}",
                f"{totals['missed_per_request']:,}",
                money(totals["cost_usd"]),
                money(totals["saved_usd"]),
            ]
            for name, totals in report["modes"].items()
        ),
    )
    for key in report["keys"]:
        show_findings(key | {"mode": report["mode"]})
        say()
