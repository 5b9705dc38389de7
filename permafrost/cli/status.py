"""`permafrost status`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from permafrost.cli import credentials, discovery, network, own_usage
from permafrost.cli.output import format_option, print_json, say
from permafrost.cli.own_usage import Stats
from permafrost.cli.period import days, period_options, today_option
from permafrost.ledger import shown
from permafrost.settings.spelling import counted


@click.command()
@today_option
@period_options
@format_option
def status(form: str, **options: Any) -> None:
    """Show your key's hit rate, spend, budgets, days and sessions.

    Exit with 1 if the service does not answer, and with 3 if your latest request failed, a
    budget is used up, or the service's store is failing.
    """
    period, url = days(**options), network.checked(discovery.service_url(os.environ))
    if not credentials.key_at(url, credentials.callers_key(url)):
        _show_service(url, form)
        return
    stats = own_usage.stats_for(period)
    if form == "json":
        print_json(stats)
    else:
        _show(url, stats)
    own_usage.exit_by(stats)


def _show_service(url: str, form: str) -> None:
    if (found := network.health(url)) is None:
        raise network.no_answer(url)
    if form == "json":
        print_json(found)
    else:
        say(f"{url}: mode {found['mode']}, upstream {found['upstream']}", "bold")
        names = "PERMAFROST_KEY, DEEPSEEK_API_KEY or ANTHROPIC_AUTH_TOKEN"
        say(f"For your figures, set {names} to your key.{credentials.key_hint(url)}")
        own_usage.show_store_fault(found)
    if "store_fault" in found:
        raise SystemExit(own_usage.FAILING)


def _show(url: str, stats: Stats) -> None:
    say(f"{url}: mode {stats['mode']}, upstream {stats['upstream']}", "bold")
    if stats["totals"]:
        when = own_usage.period_name(stats["period"])
        say(f"Key {stats['key']}, {when}: {counted(stats['requests'], 'request')}", "bold")
        for name, text in (*_figures(stats), *_all_keys(stats)):
            say(f"{name:16}{text}")
    for budget in stats["budgets"]:
        if "limit_tokens" in budget:
            spent = f"{budget['spent_tokens']:,} of {counted(budget['limit_tokens'], 'token')}"
        else:
            spent = f"{shown.money(budget['spent_usd'])} of {shown.money(budget['limit_usd'])}"
        whose = f"{budget['scope']} {budget['name']}".strip()
        colour = "yellow" if budget["warning"] else None
        say(f"{budget['period'] + ' budget':16}{spent} ({whose})", colour)
    if ceiling := stats["session_ceiling"]:
        say(f"{'session ceiling':16}{shown.money(ceiling['limit_usd'])}")
    for remark in stats["remarks"]:
        say(remark)
    if stats["count_advice"]:
        say(stats["count_advice"], "yellow")
    if stats["known"] is False:
        say("No request with this key has been answered yet. Is it the one that your agent sends?")
    if "store_fault" not in stats:
        own_usage.show_parts(stats, "cost_usd")
    own_usage.show_troubles(stats)


def _figures(stats: Stats) -> Iterator[tuple[str, str]]:
    totals = stats["totals"]
    hit, prompt = totals["cache_hit_tokens"], shown.prompt_tokens(totals)
    known = prompt - totals["cache_unknown_tokens"]
    tokens = f" ({counted(hit, 'token')} hit, {shown.tokens(known - hit)} missed)"
    yield "cache hit rate", shown.hit_rate(totals) + tokens * bool(known)
    if totals["unpriced_requests"]:
        output = shown.tokens(totals["output_tokens"])
        yield "tokens", f"{shown.tokens(prompt)} of prompt, {output} of output"
    if totals["cost_usd"] or not totals["unpriced_requests"]:
        yield "spend", shown.spend(totals)
        if known:
            ours = shown.money(totals["proxy_saved_usd"])
            yield "saved", f"{_by_the_cache(stats['saved_pct'])}; {ours} by Permafrost (estimated)"
    if stats["keepalive"]["enabled"] and not totals["keepalive_replays"]:
        yield "keepalive", "no replays; see `permafrost keepalive`"
    if stats["requests"] and (waits := stats["first_token"]):
        kinds = {"hit": "on a hit", "miss": "on a miss", "unknown": "with no count"}
        each = (f"{wait['median_s']:.2f} s {kinds[cache]}" for cache, wait in waits.items())
        yield "first token", f"{', '.join(each)} (median of the latest)"
    if known:
        resets = stats["prefix_changes"]
        yield "prefix resets", f"{resets}" + "; `permafrost doctor` says why" * bool(resets)


def _by_the_cache(percent: float) -> str:
    """Writes and replays are paid for before the hits that repay them."""
    if percent < 0:
        return f"nothing by the cache, which cost {-percent}% more than having none"
    return f"{abs(percent)}% by the cache"


def _all_keys(stats: Stats) -> Iterator[tuple[str, str]]:
    """A report and the page give a developer's total, which their other keys add to."""
    if stats["developer"] != stats["key"]:
        with suppress(network.Refused):
            totals = own_usage.usage_of(stats, developer=stats["developer"], limit=0)["totals"]
            if totals["requests"] > stats["requests"]:
                requests = counted(totals["requests"], "request")
                hits = shown.hit_rate(totals)
                yield "all your keys", f"{shown.spend(totals)} for {requests}, hit rate {hits}"
