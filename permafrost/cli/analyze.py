"""`permafrost analyze`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from permafrost.align.plan import Mode
from permafrost.cli.doctor import show_findings
from permafrost.cli.output import (
    dollars,
    format_option,
    need_emulator,
    print_json,
    progress,
    say,
    table,
)
from permafrost.config.schema import Config
from permafrost.dialects import trace
from permafrost.settings.reader import ConfigError, read_file
from permafrost.settings.spelling import counted

if TYPE_CHECKING:
    from permafrost.emulator.replay import Replay

MODES: tuple[Mode, ...] = get_args(Mode)

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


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
@click.option(
    "--config", "config_file", type=_FILE, help="Take settings such as late_tools from it."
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
    max_avoidable_tokens: int | None,
    min_hit_rate: float | None,
    form: str,
) -> None:
    """Diagnose recorded traffic offline, and say what each mode would have saved.

    FILE is a trace: JSON Lines, plain or .xz, as `permafrost record` writes it.
    """
    need_emulator()
    try:
        config = read_file(Config, config_file, os.environ) if config_file else Config()
        replays = _replay(file, config)
    except (ConfigError, trace.TraceError) as error:
        raise BadInput(str(error)) from None
    report = _report(replays, mode)
    if not report["modes"][mode]["requests"]:
        raise BadInput(f"{file} holds no answered Messages request that DeepSeek would accept.")

    failures = []
    if max_avoidable_tokens is not None and report["avoidable_tokens"] > max_avoidable_tokens:
        missed = counted(report["avoidable_tokens"], "avoidable token")
        failures.append(f"{missed} missed; the limit is {max_avoidable_tokens:,}.")
    if min_hit_rate is not None and (rate := replays[mode].totals.usage.hit_rate) < min_hit_rate:
        failures.append(f"The hit rate is {rate:.2%}; the minimum is {min_hit_rate:.2%}.")
    if form == "json":
        print_json({**report, "failures": failures})
    else:
        _show(report)
    if failures:
        raise click.ClickException(" ".join(failures))


def _replay(file: Path, config: Config) -> dict[Mode, "Replay"]:
    from permafrost.emulator.cache import CacheRule
    from permafrost.emulator.provider import Provider
    from permafrost.emulator.replay import Replay

    now = time.time()
    replays = {
        m: Replay(config.plan(m), Provider(CacheRule()), now, config.rules_in_force) for m in MODES
    }
    for record in progress(trace.read(file), "Replaying"):
        if record.is_answered_message:
            for replay in replays.values():
                replay.play(record)
    return replays


def _report(replays: dict[Mode, "Replay"], mode: Mode) -> dict[str, Any]:
    direct, chosen = replays["off"].totals.cost, replays[mode]
    keys = [{"key": key, **chosen.by_key.of(key).diagnoses.report()} for key in chosen.keys]
    causes = [cause for key in keys for cause in key["causes"]]
    return {
        "emulated": True,
        "mode": mode,
        "rejected_requests": chosen.rejected,
        "avoidable_tokens": sum(cause["missed_tokens"] for cause in causes if cause["avoidable"]),
        "modes": {
            name: {
                **replay.totals.report(),
                "saved_usd": float(round(direct - replay.totals.cost, 6)),
            }
            for name, replay in replays.items()
        },
        "keys": keys,
    }


def _show(report: dict[str, Any]) -> None:
    say("Measured on the emulator, at off-peak prices, with no write delay or eviction.", "dim")
    table(
        ["Mode", "Hit rate", "Missed per request", "Cost", "Saved"],
        (
            [
                name,
                f"{totals['hit_rate']:.1%}",
                f"{totals['missed_per_request']:,}",
                dollars(totals["cost_usd"]),
                dollars(totals["saved_usd"]),
            ]
            for name, totals in report["modes"].items()
        ),
    )
    if rejected := report["rejected_requests"]:
        say(f"This leaves out {counted(rejected, 'request')} that DeepSeek would refuse.\n")
    for key in report["keys"]:
        show_findings(key | {"mode": report["mode"]})
        say()
