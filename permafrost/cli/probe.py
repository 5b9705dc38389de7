"""`permafrost probe`."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from decimal import ROUND_UP, Decimal
from typing import Any

import click
from twisted.internet.defer import CancelledError

from permafrost.cli import engine, network
from permafrost.cli.output import dollars, format_option, print_json, printable, say, table
from permafrost.cli.reactor import run
from permafrost.config.sources import load
from permafrost.dialects.usage import Usage
from permafrost.ledger import cached_counts
from permafrost.probe.client import ProbeClient, connect
from permafrost.probe.findings import LONGEST_INTERVAL, Findings, config_lines
from permafrost.probe.requests import Requests
from permafrost.probe.run import investigate
from permafrost.providers.prices import FREE, in_force
from permafrost.settings.reader import ConfigError, convert
from permafrost.settings.spelling import counted
from permafrost.settings.values import Dollars
from permafrost.transport.client import check_settings

# The default cap pays for this many small prompts, missed at peak prices: twice what is needed.
_CAP_PROMPTS = 215


@click.command()
@click.option(
    "--config", metavar="FILE", help="Probe this config's first upstream, with its api_key."
)
@click.option("--upstream", metavar="URL", help="A Messages base URL, in place of DeepSeek's.")
@click.option("--provider", metavar="NAME", help="A built-in provider, in place of DeepSeek.")
@click.option("--engine", metavar="URL", envvar=engine.VARIABLE, help="An engine of your own.")
@click.option("--model", help="The default is deepseek-flash, or what an engine has loaded.")
@click.option("--max-usd", metavar="X", help="The most that it may spend (0.05 on Flash).")
@click.option(
    "--lifetime",
    type=click.FloatRange(1, 30 * 86_400),
    is_flag=False,
    flag_value="86400",
    metavar="[SECONDS]",
    help="Also find how long an entry lasts, up to this long (a day). It takes about that long.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@format_option
def probe(
    model: str | None,
    max_usd: str | None,
    lifetime: float | None,
    yes: bool,
    form: str,
    **flags: str | None,
) -> None:
    """Find out how the real provider caches, and which settings follow. It costs a few cents.

    The key is the config's api_key, or else the provider's variable, such as DEEPSEEK_API_KEY. To
    test whether two keys share a cache, put another in PERMAFROST_PROBE_SECOND_KEY.
    """
    try:
        address = flags.pop("engine")
        config = load(flags, {**os.environ, **(engine.variables(address) if address else {})})
        check_settings(config.upstream, os.environ)
        given_cap = convert(Dollars, max_usd) if max_usd else None
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--max-usd") from None
    upstream, own = config.upstream, list(config.upstream.credentials.values())
    profile, variable = upstream.profile, f"{upstream.provider.upper()}_API_KEY"
    key = next(iter(own), None) or os.environ.get(variable, "").strip()
    if not key and profile.kind == "vendor":
        raise click.ClickException(f"Set {variable}, or give --config with an api_key in it.")
    second = os.environ.get("PERMAFROST_PROBE_SECOND_KEY", "").strip() or next(iter(own[1:]), None)
    model = model or profile.probe_model or ""
    if not model and profile.self_hosted:
        model = engine.first_model(upstream, key)
    if not model:
        raise click.UsageError("Give the model to probe, with --model.")
    price = in_force(profile.model(model).prices, time.time())
    if price is None and not profile.self_hosted:
        raise click.ClickException(f"{model} has no price, so no cap could be kept. Give it one.")
    rates, tokens = price.peak if price else FREE, _CAP_PROMPTS * Requests(profile, model).size
    cap = rates.cost(Usage(miss=tokens)).quantize(Decimal("0.01"), ROUND_UP)
    cap = cap if given_cap is None else given_cap

    most = f", for at most ${cap}" if price else ""
    click.echo(
        f"This sends requests for {printable(model)} to {upstream.shown_url}{most}.", err=True
    )
    if not yes:
        click.confirm("Go on?", abort=True, err=True)
    found, clients = Findings(), []

    async def work(reactor: Any) -> None:
        clients.append(client := connect(reactor, upstream, model, (key, second), rates, cap))
        try:
            await investigate(client, lifetime, found, _progress)
        except CancelledError:
            found.stopped = "it was interrupted"
        finally:
            if own and client.replies:
                _book(client, config.upstream_name, model, second in own)

    with suppress(click.Abort):
        run(work)
    settings, spent = config_lines(found, config.upstream_name), clients[0].spent
    if form == "json":
        asked = {"provider": upstream.provider, "dialect": clients[0].requests.dialect}
        print_json(
            {
                **asked,
                "model": model,
                **asdict(found),
                "spent_usd_at_most": spent,
                "config": settings,
            }
        )
    else:
        table(["Question", "Answer"], _answers(found), names=2)
        say("For your config:" if settings else "No setting follows from this.", "bold")
        say("\n".join(settings), indent=2)
        cost = f"It cost at most {dollars(spent)}. " if price else ""
        say(f"\n{cost}The model was asked no question twice.")
    if found.gives_counts is False:
        raise click.ClickException(cached_counts.advice(profile))
    if found.stopped:
        raise click.ClickException(f"The probe stopped early: {printable(found.stopped)}")


def _progress(step: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {printable(step)} ...", err=True)


def _book(client: ProbeClient, upstream: str, model: str, both_keys: bool) -> None:
    """The organisation's account paid, so the ledger has to know, or it would not reconcile."""
    calls = [
        {"upstream": upstream, "model": model, "at": reply.sent_at, "final": int(reply.whole)}
        | {name: getattr(reply.usage, name) for name in ("hit", "miss", "write", "output")}
        for reply in client.replies
        if both_keys or not reply.second_key
    ]
    try:
        network.admin("POST", "probes", calls)
    except click.ClickException as error:
        click.echo(f"Its cost is not in the ledger. {error.message}", err=True)


def _answers(found: Findings) -> Iterator[list[str]]:
    def yes(answer: bool | None) -> str:
        return "not tested" if answer is None else "yes" if answer else "no"

    def between(bounds: tuple[float, float | None] | None) -> str:
        if bounds is None:
            return "not tested"
        low, high = bounds
        return f"over {low:g} s" if high is None else f"{low:g} to {high:g} s"

    interval = {None: "not tested", 0: f"none up to {LONGEST_INTERVAL:,} tokens"}
    yield ["It gives cached counts", yes(found.gives_counts)]
    yield ["It caches", yes(found.caches)]
    yield ["A hit is a multiple of", counted(found.grain, "token") if found.grain else "not tested"]
    yield ["A late system turn is", found.late_system_turn or "not tested"]
    yield ["A write can be read after", between(found.write_delay_s)]
    yield [
        "Interval between stored prefixes",
        interval.get(found.unit_interval) or counted(found.unit_interval or 0, "token"),
    ]
    for name, what in (("user_id", "user_id"), ("headers", "A header"), ("key", "A second key")):
        yield [f"{what} splits the cache", yes(found.split_by.get(name))]
    yield ["A request that is closed early is stored", yes(found.closed_early_stores)]
    yield ["A replay that is closed early renews", yes(found.closed_early_renews)]
    yield ["An entry lasts", between(found.lifetime_s)]
    yield ["The model obeys a note", yes(found.obeys_notes)]
    for form, tool in found.late_tools.items():
        yield [f"It calls a late tool ({form})", yes(tool.called)]
        yield ["  and the cache is kept", yes(tool.kept_cache)]
        yield ["  and it still follows its system prompt", yes(tool.kept_system_prompt)]
