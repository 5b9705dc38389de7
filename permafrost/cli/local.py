"""`permafrost up`, `down` and `status`."""

import os
from collections.abc import Mapping

import click

from permafrost.cli import daemon, whereabouts
from permafrost.cli.claude_code import callers_key
from permafrost.cli.network import checked, fetch_json, health
from permafrost.cli.output import dollars, format_option, print_json, say, warn


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8787.")
@click.option("--mode", type=click.Choice(["off", "safe", "aggressive"], case_sensitive=False))
@click.option("--upstream", metavar="URL", help="A Messages base URL, in place of DeepSeek's.")
@click.option("--if-routed", is_flag=True, help="Only if ANTHROPIC_BASE_URL points at it.")
def up(port: int | None, if_routed: bool, **flags: str | None) -> None:
    """Start a service in the background, unless one answers already.

    It takes the PERMAFROST_* variables, and logs to proxy.log in PERMAFROST_HOME (~/.permafrost).
    """
    environ = {**os.environ, **({"PERMAFROST_PORT": str(port)} if port else {})}
    url = checked(whereabouts.local_url(environ), "The address from PERMAFROST_HOST and _PORT")
    routed = whereabouts.is_same(environ.get("ANTHROPIC_BASE_URL", ""), url)
    wanted = routed and not whereabouts.shared_url(environ)
    if if_routed and not (
        wanted or environ.get("PERMAFROST_AUTOSTART", "").lower() in ("1", "true")
    ):
        return
    given = [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    pid = None if health(url) else daemon.start(url, given, environ)
    found = health(url) or {}
    lead = f"Started at {url}, pid {pid}" if pid else f"Already running at {url}"
    say(f"{lead}: mode {found.get('mode')}, upstream {found.get('upstream')}", "bold")
    if given and not pid:
        say("The flags were not applied. Run `permafrost down` first.")
    elif not given:
        warn_of_unapplied(found)
    say(f"Run Claude Code through it with `permafrost wrap`, and watch it at {url}/permafrost/")


def warn_of_unapplied(running: Mapping[str, str]) -> None:
    for name in ("mode", "upstream"):
        wanted = os.environ.get(variable := f"PERMAFROST_{name.upper()}", "").strip().rstrip("/")
        if wanted and wanted.lower() != running.get(name, wanted).lower():
            warn(
                f"{variable} is not in force: the running service has "
                f"{running[name]}. Run `permafrost down`."
            )


@click.command()
def down() -> None:
    """Stop the service that `up` or `wrap` started, once its open streams have finished."""
    if pid := daemon.stop(os.environ):
        say(f"Stopped process {pid}.")
    elif health(url := whereabouts.local_url(os.environ)):
        say(f"The service at {url} was not started by `permafrost up`, so it is left alone.")
    else:
        say("No service was running.")


@click.command()
@format_option
def status(form: str) -> None:
    """Show your key's hit rate, cost and budgets. Exit with 1 if the service does not answer."""
    url = checked(whereabouts.service_url(os.environ))
    if not callers_key(url, os.environ):
        if (found := health(url)) is None:
            raise click.ClickException(f"No answer from {url}. Start it with `permafrost up`.")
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
    missed = stats["cache_miss_tokens"] + stats["cache_write_tokens"]
    setting = f"mode {stats['mode']}, upstream {stats['upstream']}"
    say(f"{url}: {setting}, {stats['requests']:,} requests", "bold")
    tokens = f"{stats['cache_hit_tokens']:,} tokens hit, {missed:,} missed"
    say(f"cache hit rate  {stats['hit_rate']:.1%} ({tokens})")
    say(
        f"cost so far     {dollars(stats['cost_usd'])}, "
        f"{stats['saved_pct']}% under missing everything; "
        f"Permafrost itself saved about {dollars(stats['proxy_saved_usd'])}"
    )
    say(
        f"prefix resets   {stats['prefix_changes']}"
        + "; `permafrost doctor` says why" * bool(stats["prefix_changes"])
    )
    for budget in stats["budgets"]:
        spent = f"{dollars(budget['spent_usd'])} of ${budget['limit_usd']:,.2f}"
        whose = f"{budget['scope']} {budget['name']}".strip()
        say(
            f"{budget['period'] + ' budget':16}{spent} ({whose})",
            "yellow" if budget["warning"] else None,
        )
