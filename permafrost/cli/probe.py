"""`permafrost probe`."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
from twisted.internet.defer import CancelledError

from permafrost.cli import credentials, engine
from permafrost.cli.output import format_option, print_json, printable, say, table
from permafrost.cli.reactor import run
from permafrost.config.sources import load
from permafrost.ledger import cached_counts
from permafrost.ledger.shown import money
from permafrost.probe.client import ProbeClient, connect
from permafrost.probe.findings import LONGEST_INTERVAL, Findings, config_lines
from permafrost.probe.requests import Requests
from permafrost.probe.run import cap_for, investigate
from permafrost.providers.prices import FREE, in_force
from permafrost.providers.settings import Upstream
from permafrost.settings.reader import ConfigError, convert, suggestion
from permafrost.settings.spelling import counted
from permafrost.settings.values import Dollars
from permafrost.transport.client import check_settings


@click.command()
@click.option(
    "--config", metavar="FILE", help="Probe this config's first upstream, with its api_key."
)
@click.option("--upstream-name", metavar="NAME", help="Probe this one of the config's upstreams.")
@click.option("--upstream", metavar="URL", help="A Messages base URL, in place of the provider's.")
@click.option("--provider", metavar="NAME", help="A built-in provider, in place of the default.")
@click.option("--engine", metavar="URL", envvar=engine.VARIABLE, help="An engine of your own.")
@click.option("--model", help="The default is the provider's, or what an engine has loaded.")
@click.option(
    "--max-usd", metavar="X", help="The most that it may spend. The default goes by the price."
)
@click.option(
    "--lifetime",
    type=click.FloatRange(1, 30 * 86_400),
    is_flag=False,
    flag_value="86400",
    metavar="[SECONDS]",
    help="Also find how long an entry lasts, up to this long (a day). It takes about that long.",
)
@click.option("--apply", is_flag=True, help="Have the running service act on what is found.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@format_option
def probe(
    model: str | None,
    max_usd: str | None,
    lifetime: float | None,
    upstream_name: str | None,
    apply: bool,
    yes: bool,
    form: str,
    **flags: str | None,
) -> None:
    """Find out how the real provider caches, and what its model obeys. It costs a few cents.

    The key is the config's api_key, or else the provider's variable, such as DEEPSEEK_API_KEY. To
    test whether two keys share a cache, put another in PERMAFROST_PROBE_SECOND_KEY.
    """
    try:
        address = flags.pop("engine")
        config = load(flags, {**os.environ, **(engine.variables(address) if address else {})})
        name = upstream_name or config.upstream_name
        if name not in config.upstreams:
            advice = suggestion(name, config.upstreams)
            raise ConfigError(f"the config has no upstream {name!r}. {advice}")
        upstream = config.upstreams[name]
        check_settings(upstream, os.environ)
        given_cap = convert(Dollars, max_usd) if max_usd else None
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--max-usd") from None
    profile, own = upstream.profile, list(upstream.credentials.values())
    variable = re.sub(r"\W", "_", f"{upstream.provider.upper()}_API_KEY")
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
    rates, requests = (
        price.peak if price else FREE,
        Requests(upstream.for_model(model).profile, model),
    )
    cap = cap_for(requests, rates) if given_cap is None else given_cap
    name = _name_in_service(name, upstream) if apply else name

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
                _book(client, name, model, second in own)

    with suppress(click.Abort):
        run(work)
    failure = _apply(name, model, upstream, found) if apply else None
    applied = apply and not failure
    settings, spent = config_lines(found, name, applied), clients[0].spent
    if form == "json":
        asked = {"provider": upstream.provider, "dialect": clients[0].requests.dialect}
        print_json(
            {
                **asked,
                "model": model,
                **asdict(found),
                "spent_usd_at_most": spent,
                "config": settings,
                "applied": applied,
            }
        )
    else:
        table(["Question", "Answer"], _answers(found), names=2)
        if settings:
            say("For your config:", "bold")
            say("\n".join([*settings, ""]), indent=2)
        if price:
            say(f"It cost at most {money(spent)}.")
        if applied:
            say(f"The service now acts on this for {model} at {name}, for 30 days.", "bold")
        elif not apply:
            say("With --apply, the service acts on what is found, and the config needs no edit.")
    if found.gives_counts is False:
        raise click.ClickException(cached_counts.advice(profile))
    if found.stopped:
        failure = f"The probe stopped early: {printable(found.stopped)}\n{failure or ''}".strip()
    if failure:
        raise click.ClickException(failure)


def _name_in_service(name: str, upstream: Upstream) -> str:
    """It is asked before anything is spent."""
    credentials.admin(
        "POST", "probes", []
    )  # which books nothing, and refuses a role that is too low
    servers = credentials.admin("GET", "findings")["servers"]
    names = [each for each, server in servers.items() if server == upstream.server]
    if not names:
        raise click.ClickException(
            f"The service has no {upstream.provider} upstream at {upstream.shown_url}, so it could "
            "not use the finding. Give the service's own --config, --upstream or --engine."
        )
    return name if name in names else str(names[0])


def _apply(name: str, model: str, upstream: Upstream, found: Findings) -> str | None:
    """Gives the reason if nothing was stored."""
    if not found.answers.given:
        return "Nothing was found that the service could act on."
    finding = {"upstream": name, "model": model, "server": upstream.server}
    result = {"answers": found.answers.given, "finished": not found.stopped}
    try:
        credentials.admin("POST", "findings", finding | result)
    except click.ClickException as error:
        return f"The finding is not stored. {error.message}"
    return None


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
        credentials.admin("POST", "probes", calls)
    except click.ClickException as error:
        click.echo(f"Its cost is not in the ledger. {error.message}", err=True)


def _answers(found: Findings) -> Iterator[list[str]]:
    def yes(answer: bool | str | None) -> str:
        if isinstance(answer, str):
            return answer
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
        if tool.kept_system_prompt:
            yield ["  and it still follows its system prompt", yes(tool.kept_system_prompt)]
