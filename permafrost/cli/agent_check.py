"""`permafrost test`."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from permafrost.align.plan import Mode
from permafrost.cli.agent_run import run_agent
from permafrost.cli.analyze import MODES, BadInput, config_option, left_out, read_config
from permafrost.cli.doctor import show_causes
from permafrost.cli.output import format_option, need_emulator, print_json, printable, save, say
from permafrost.cli.reactor import run
from permafrost.config.schema import Config
from permafrost.emulator.limits import USUAL_AVOIDABLE, Figures, Limits
from permafrost.settings.reader import ConfigError
from permafrost.settings.spelling import counted

if TYPE_CHECKING:
    from permafrost.emulator.witness import Witness

T = TypeVar("T")

EXIT_CODES = {"passed": 0, "over_limit": 1, "command_failed": 3, "not_judged": 4}
INTERRUPTED = 130
ENOUGH_REQUESTS = 3  # to see a block that is left in the history

_PATH = click.Path(dir_okay=False, path_type=Path)
_TOKENS = click.IntRange(min=0)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--script", type=_PATH, help="A JSON list of the model's replies, turn by turn.")
@click.option(
    "--max-avoidable",
    type=_TOKENS,
    metavar="N",
    help="Fail if over N tokens a request missed that need not have. "
    f"With no other limit or baseline, N is {USUAL_AVOIDABLE}.",
)
@click.option(
    "--max-missed", type=_TOKENS, metavar="N", help="Fail if over N tokens a request missed in all."
)
@click.option("--baseline", type=_PATH, help="Fail if more missed than in the run saved here.")
@click.option("--save-baseline", type=_PATH, help="Save this run's figures here.")
@click.option(
    "--tolerance",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    metavar="PERCENT",
    help="How far over the baseline a run may be.",
)
@click.option(
    "--mode",
    type=click.Choice(MODES, case_sensitive=False),
    default="off",
    help="Judge it through Permafrost in this mode. The default, off, is the agent as written.",
)
@click.option(
    "--provider",
    default="",
    type=str.lower,
    metavar="NAME",
    help="Use this provider's cache rule and prices, in place of an ideal prefix cache.",
)
@config_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="End the command after this long.",
)
@click.option("--allow-network", is_flag=True, help="Let the command reach other hosts.")
@format_option
def test(
    command: tuple[str, ...],
    script: Path | None,
    max_avoidable: int | None,
    max_missed: int | None,
    baseline: Path | None,
    save_baseline: Path | None,
    tolerance: int,
    mode: Mode,
    provider: str,
    config_file: Path | None,
    timeout: float,
    allow_network: bool,
    form: str,
) -> None:
    """Run your agent against the emulator, and fail if it wastes the cache.

    \b
      permafrost test -- python agent.py

    It needs no key and no network. It exits with 1 over a limit, 2 for a bad flag or file, 3 if
    COMMAND fails or hangs, and 4 if there was too little to judge.
    """
    need_emulator(BadInput)
    from permafrost.emulator.script import read_replies, scripted
    from permafrost.emulator.witness import IDEAL, Witness

    try:
        config = read_config(config_file, provider)
    except ConfigError as error:
        raise BadInput(str(error)) from None
    replies = _read(script, read_replies, "script", "") if script else []
    if (max_avoidable, max_missed, baseline, save_baseline) == (None,) * 4:
        max_avoidable = USUAL_AVOIDABLE
    earlier = _baseline(baseline, mode, provider or IDEAL) if baseline else None
    limits = Limits(max_missed, max_avoidable, earlier, tolerance)

    async def watch(reactor: Any) -> tuple[Witness, str]:
        witness = Witness(partial(scripted, replies), reactor)
        return witness, await run_agent(reactor, witness, command, timeout, allow_network)

    try:
        witness, trouble = run(watch)
    except click.Abort:
        raise click.exceptions.Exit(INTERRUPTED) from None
    figures, report = _analysed(witness, config, mode, provider)
    found = {
        "command_failed": [trouble] if trouble else [],
        "not_judged": list(_doubts(figures, report, limits)),
        "over_limit": list(limits.failures(figures)),
    }
    result = next((name for name, failures in found.items() if failures), "passed")
    report = {"result": result, "failures": found.get(result, []), **report}
    saves = save_baseline if result == "passed" else None
    if saves:
        text = json.dumps(msgspec.to_builtins(figures), indent=2) + "\n"
        save(saves, text.encode(), 0o666, BadInput)
    if form == "json":
        print_json(report)
    else:
        _show(report, saves)
    if result != "passed":
        click.echo(f"Error: {printable(' '.join(report['failures']))}", err=True)
        raise click.exceptions.Exit(EXIT_CODES[result])


def _read(path: Path, parse: Callable[[bytes], T], what: str, advice: str) -> T:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read the {what} {path}: {error.strerror}.{advice}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(printable(f"The {what} {path} is not valid: {error}.{advice}")) from None


def _baseline(path: Path, mode: Mode, provider: str) -> Figures:
    advice = f" Make it with --save-baseline {path}."
    saved = _read(path, lambda data: msgspec.convert(json.loads(data), Figures), "baseline", advice)
    if (saved.mode, saved.provider) != (mode, provider):
        was = f"the mode {saved.mode} and the cache of {saved.provider}"
        raise BadInput(printable(f"The baseline {path} is for {was}, and this run is not.{advice}"))
    return saved


def _analysed(
    witness: "Witness", config: Config, mode: Mode, provider: str
) -> tuple[Figures, dict[str, Any]]:
    from permafrost.emulator.accounts import Upstreams
    from permafrost.emulator.analysis import Analysis
    from permafrost.emulator.witness import IDEAL, ideal_upstream

    route = Upstreams(config, provider).of if provider else lambda *_: ideal_upstream()
    analysis = Analysis(config, route, time.time(), mode, ["off"])
    for player in analysis.players.values():
        player.replies_are_scripted = True
    for record in () if witness.full.called else witness.records:
        analysis.add(record)
    report = analysis.report()
    totals = report["modes"][mode]
    avoidable = round(report["avoidable_tokens"] / max(1, totals["requests"]))
    figures = Figures(
        mode, provider or IDEAL, totals["requests"], totals["missed_per_request"], avoidable
    )
    refused = [{"reason": why, "requests": n} for why, n in sorted(witness.refusals.items())]
    return figures, {**msgspec.to_builtins(figures), "refused": refused, **report}


def _doubts(figures: Figures, report: dict[str, Any], limits: Limits) -> Iterator[str]:
    """Why a pass would mean nothing."""
    if report["skipped"]:
        yield from left_out(report)
    elif not figures.requests:
        yield (
            "The command sent the emulator no request. Its client must take its address from "
            "OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL."
        )
    elif limits.avoidable is not None and figures.requests == 1:
        yield (
            "One request shows nothing of the cache. Have the agent go three turns or more; "
            "--script can make the model call its tools."
        )
    elif limits.avoidable is not None and report["undiagnosed_requests"]:
        requests = counted(report["undiagnosed_requests"], "request")
        yield f"The doctor cannot read {requests} in this mode. Use --max-missed or a baseline."


def _show(report: dict[str, Any], saved: Path | None) -> None:
    for refusal in report["refused"]:
        say(f"Refused {counted(refusal['requests'], 'request')}. {refusal['reason']}", "yellow")
    if not report["requests"]:
        return
    mode, provider = report["mode"], report["provider"]
    how = "as written" if mode == "off" else f"through Permafrost in the mode {mode}"
    cache = "an ideal prefix cache" if provider == "ideal" else f"the emulated cache of {provider}"
    say(f"{counted(report['requests'], 'request')}, {how}, on {cache}", "bold")
    for key in report["keys"]:
        show_causes(key)
    if report["requests"] < ENOUGH_REQUESTS:
        say(
            "It takes three turns to see text that is left in the history and sent again.", "yellow"
        )
    missed = counted(report["missed_per_request"], "token")
    say(f"\nMissed a request: {missed}, of which {report['avoidable_per_request']:,} avoidable.")
    if report["result"] == "passed":
        say(f"Saved the baseline {saved}." if saved else "Passed.", "green")
