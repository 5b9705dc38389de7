"""`permafrost up`, `down` and `status`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import click

from permafrost.align.plan import ModeSetting
from permafrost.cli import daemon, discovery
from permafrost.cli.discovery import BASE_URL
from permafrost.cli.keepalive import net_gain
from permafrost.cli.network import (
    UnverifiedService,
    callers_key,
    checked,
    fetch_json,
    health,
    key_at,
    no_answer,
)
from permafrost.cli.output import dollars, format_option, percent, print_json, say, warn
from permafrost.cli.saving import forecast_line
from permafrost.cli.setup import has_claude_code
from permafrost.settings.spelling import counted


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8787.")
@click.option("--mode", type=click.Choice(get_args(ModeSetting), case_sensitive=False))
@click.option("--upstream", metavar="URL", help="A Messages base URL, in place of DeepSeek's.")
@click.option("--engine", metavar="URL", help="Your own llama.cpp, vLLM, SGLang or Ollama.")
@click.option("--if-routed", is_flag=True, help="Only if ANTHROPIC_BASE_URL points at it.")
@click.option("--print-url", is_flag=True, help="Print only its address, for another client.")
def up(port: int | None, if_routed: bool, print_url: bool, **flags: str | None) -> None:
    """Start a service in the background, unless yours answers already.

    It takes the PERMAFROST_* variables, and logs to proxy.log in PERMAFROST_HOME (~/.permafrost).
    """
    # As variables, since anyone can read a process's arguments and a URL may hold a token.
    given = {f"PERMAFROST_{name.upper()}": value for name, value in flags.items() if value}
    environ = {**os.environ, **given, **({"PERMAFROST_PORT": str(port)} if port else {})}
    base, own = environ.get(BASE_URL, ""), not discovery.shared_url(environ)
    here, asked = discovery.local_url(environ), discovery.asked_url(environ)
    routed = if_routed and own and any(discovery.is_same(base, url) for url in (here, asked))
    autostart = environ.get("PERMAFROST_AUTOSTART", "").lower() in ("1", "true")
    if if_routed and not (routed or autostart):
        return
    if routed and not discovery.is_same(base, here):
        raise UnverifiedService(base)
    url, pid = daemon.ensure(environ, may_move=not (port or routed))
    if print_url:
        if given and not pid:
            warn("the flags were not applied. Run `permafrost down` first.")
        click.echo(url)
        return
    found = health(url) or {}
    lead = f"Started at {url}, pid {pid}" if pid else f"Already running at {url}"
    say(f"{lead}: mode {found.get('mode')}, upstream {found.get('upstream')}", "bold")
    if given and not pid:
        say("The flags were not applied. Run `permafrost down` first.")
    elif not given:
        warn_of_unapplied(found)
    how = "Give a client that address as its base URL"
    if has_claude_code(os.environ):
        how += ", or start Claude Code with `permafrost wrap`"
    say(f"{how}. Watch it at {url}/permafrost/")


def warn_of_unapplied(running: Mapping[str, str]) -> None:
    for name in ("mode", "upstream"):
        wanted = os.environ.get(variable := f"PERMAFROST_{name.upper()}", "").strip().rstrip("/")
        shown, hidden, _ = running.get(name, wanted).lower().partition("/...")
        same = wanted.lower().startswith(f"{shown}/") if hidden else wanted.lower() == shown
        if wanted and not same:
            warn(
                f"{variable} is not in force: the running service has "
                f"{running[name]}. Run `permafrost down`."
            )


@click.command()
def down() -> None:
    """Stop the service that `up` or `wrap` started, once its open streams have finished."""
    if pid := daemon.stop(os.environ):
        say(f"Stopped process {pid}.")
    elif health(url := discovery.local_url(os.environ)):
        say(f"The service at {url} was not started by `permafrost up`, so it is left alone.")
    else:
        say("No service was running.")


@click.command()
@format_option
def status(form: str) -> None:
    """Show your key's hit rate, cost and budgets. Exit with 1 if the service does not answer."""
    url = checked(discovery.service_url(os.environ))
    if not key_at(url, callers_key(url)):
        if (found := health(url)) is None:
            raise no_answer(url)
        if form == "json":
            print_json(found)
        else:
            say(f"{url}: mode {found['mode']}, upstream {found['upstream']}", "bold")
            say("For your figures, set DEEPSEEK_API_KEY or ANTHROPIC_AUTH_TOKEN to your key.")
        return
    stats = fetch_json("GET", "stats")
    if form == "json":
        print_json(stats)
        return
    setting = f"mode {stats['mode']}, upstream {stats['upstream']}"
    say(f"{url}: {setting}, {counted(stats['requests'], 'request')}", "bold")
    for name, text in _figures(stats):
        say(f"{name:16}{text}")
    for budget in stats["budgets"]:
        if "limit_tokens" in budget:
            spent = f"{budget['spent_tokens']:,} of {counted(budget['limit_tokens'], 'token')}"
        else:
            spent = f"{dollars(budget['spent_usd'])} of ${budget['limit_usd']:,.2f}"
        whose = f"{budget['scope']} {budget['name']}".strip()
        say(
            f"{budget['period'] + ' budget':16}{spent} ({whose})",
            "yellow" if budget["warning"] else None,
        )
    if stats.get("count_advice"):
        say(stats["count_advice"], "yellow")


def _figures(stats: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    hit, unknown = stats["cache_hit_tokens"], stats.get("cache_unknown_tokens", 0)
    missed = stats["cache_miss_tokens"] + stats["cache_write_tokens"]
    tokens = [f"{counted(hit, 'token')} hit, {missed:,} missed"] * (stats["hit_rate"] is not None)
    tokens += [f"{counted(unknown, 'token')} with no count left out"] * bool(unknown)
    yield "cache hit rate", f"{percent(stats['hit_rate'])} ({'; '.join(tokens)})"
    if stats["unpriced_requests"]:
        used = f"{hit + missed + unknown:,} of prompt, {stats['output_tokens']:,} of output"
        unpriced = counted(stats["unpriced_requests"], "request")
        yield "tokens so far", f"{used}; {unpriced} had no price"
    if stats["cost_usd"] or not stats["unpriced_requests"]:
        saved = (
            f", {stats['saved_pct']}% under missing everything; "
            f"Permafrost itself saved about {dollars(stats['proxy_saved_usd'])}"
        )
        yield "cost so far", dollars(stats["cost_usd"]) + saved * (stats["hit_rate"] is not None)
    if (replays := stats["keepalive"])["fires"] or replays["enabled"]:
        gain = net_gain(replays["fires"], replays["cost_usd"], replays["saved_usd"])
        yield "keepalive", f"{gain}; see `permafrost keepalive`"
    if stats.get("forecast_cost_usd"):
        yield "forecast", forecast_line(stats)
    if waits := stats.get("first_token"):
        kinds = {"hit": "on a hit", "miss": "on a miss", "unknown": "with no count"}
        each = (f"{wait['median_s']:.2f} s {kinds[cache]}" for cache, wait in waits.items())
        yield "first token", f"{', '.join(each)} (median)"
    if stats["hit_rate"] is not None:
        resets = stats["prefix_changes"]
        yield "prefix resets", f"{resets}" + "; `permafrost doctor` says why" * bool(resets)
