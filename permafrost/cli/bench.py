"""`permafrost bench`."""

import os
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import click

from permafrost.cli.output import (
    format_option,
    need_emulator,
    print_json,
    printable,
    progress,
    save,
    say,
    table,
    tabulated,
    waiting,
)
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted

REAL_GAP_S = 7

_REAL_WORDS = 3000
_REAL_CAP_USD = Decimal("0.01")

Section = tuple[str, list[str], list[list[str]], int]  # a caption, headings, rows, columns of names


@click.command()
@click.option("--turns", type=click.IntRange(2, 200), default=12, show_default=True)
@click.option(
    "--write",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save it as Markdown.",
)
@click.option(
    "--real",
    is_flag=True,
    help=f"Also send one prompt twice, {REAL_GAP_S} s apart, to the real provider "
    "(PERMAFROST_UPSTREAM) with DEEPSEEK_API_KEY. It costs under a cent.",
)
@format_option
def bench(turns: int, file: Path | None, real: bool, form: str) -> None:
    """Measure what each cache-buster costs, and what each mode does about it.

    It plays a synthetic conversation to an emulated DeepSeek, and needs no key and no network.
    """
    need_emulator()
    from permafrost.emulator.bench import measure

    live = _ask_twice() if real else None
    report = measure(turns, time.time(), partial(progress, description="Playing")) | {"real": live}
    if form == "json":
        print_json(report)
    markdown = "# Permafrost's benchmark\n"
    for caption, headings, rows, names in _sections(report):
        markdown += f"\n{caption}\n\n{tabulated(headings, rows, names, 'pipe')}\n"
        if form != "json":
            say(caption)
            table(headings, rows, names)
    if file:
        save(file, markdown.encode(), 0o666)


def _sections(report: dict[str, Any]) -> Iterator[Section]:
    from permafrost.emulator.bench import CLAUDE, PLAIN

    rows = []
    for case in report["busters"]:
        harmless = not case["makes_a_difference"] and case["buster"] != PLAIN
        names = [case["buster"], "(no difference)" * harmless, ""]
        for name, (mode, found) in zip(names, case["modes"].items(), strict=True):
            figures = (
                f"{found['hit_rate']:.1%}",
                f"{found['missed_per_request']:,}",
                str(found["head_resets"]),
            )
            rows.append([name, mode, *figures, money(found["cost_usd"])])
    yield (
        f"Measured on the emulator: {counted(report['turns'], 'turn')} on {report['model']}, "
        "at off-peak prices. Mode off is going direct.",
        ["Buster", "Mode", "Hit rate", "Missed per request", "Head resets", "Cost"],
        rows,
        2,
    )
    usd = {name.removesuffix("_usd"): money(amount) for name, amount in report["prices"].items()}
    yield (
        "Who saves what, with all busters together. Claude has a cache too: if it hit as often "
        f"as the last row, the bill there would be {usd['claude_cached']}.",
        ["The same tokens", "Saved by", "Saved", "Cost"],
        [
            [f"at the rates of {CLAUDE}, with no cache", "", "", usd["claude_uncached"]],
            [
                "at DeepSeek's, with no cache",
                "DeepSeek's prices",
                usd["saved_by_prices"],
                usd["deepseek_uncached"],
            ],
            ["direct to DeepSeek", "its cache", usd["saved_by_cache"], usd["deepseek_direct"]],
            [
                "through Permafrost",
                "Permafrost",
                usd["saved_by_permafrost"],
                usd["deepseek_proxied"],
            ],
        ],
        2,
    )
    if real := report["real"]:
        yield (
            f"Sent to {real['upstream']}, {REAL_GAP_S} s apart:",
            ["Request", "Hit", "Missed"],
            [
                [name, f"{real[name]['hit']:,}", f"{real[name]['miss']:,}"]
                for name in ("first", "second")
            ],
            1,
        )


def _ask_twice() -> dict[str, Any]:
    from permafrost.cli.reactor import run
    from permafrost.config.sources import load
    from permafrost.emulator.bench import MODEL
    from permafrost.probe.client import ProbeStopped, connect
    from permafrost.probe.requests import words
    from permafrost.providers.prices import FREE
    from permafrost.settings.reader import ConfigError

    key = (os.environ.get("DEEPSEEK_API_KEY") or os.environ.get("ANTHROPIC_API_KEY") or "").strip()
    if not key or key.startswith(("sk-ant-", "pf-")):
        raise click.ClickException("--real needs a key for DeepSeek. Set DEEPSEEK_API_KEY.")

    async def work(reactor: Any) -> dict[str, Any]:
        upstream = load({}, os.environ).upstream
        rates = upstream.profile.rates(upstream.profile.model(MODEL), time.time()) or FREE
        client = connect(reactor, upstream, MODEL, (key, None), rates, _REAL_CAP_USD)
        body = client.requests.body(words(_REAL_WORDS))
        first = await client.ask(body)
        await client.sleep(REAL_GAP_S)
        usages = {"first": first.usage, "second": (await client.ask(body)).usage}
        return {"upstream": upstream.base_url} | {
            n: {"hit": u.hit, "miss": u.miss} for n, u in usages.items()
        }

    try:
        with waiting("Asking the provider"):
            return run(work)
    except (ProbeStopped, ConfigError) as error:
        raise click.ClickException(f"--real failed: {printable(str(error))}") from None
