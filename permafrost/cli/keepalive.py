"""`permafrost keepalive`."""

from typing import Any
from urllib.parse import urlencode

import click

from permafrost.cli.credentials import fetch_json
from permafrost.cli.output import format_option, print_json, say, show, table
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted

_STOPS = {
    "ended": "the agent exited, or you said so",
    "cap": "today's cap is reached",
    "budget": "a budget is nearly spent",
    "not_worth_it": "more would not pay",
    "miss": "the provider let the prompt go",
}


@click.group(invoke_without_command=True)
@format_option
@click.pass_context
def keepalive(context: click.Context, form: str) -> None:
    """List the replays that keep your idle conversations cached, or stop them."""
    context.default_map = {name: {"form": form} for name in ("list", "stop")}
    if context.invoked_subcommand is None:
        context.invoke(list_, form=form)


@keepalive.command("list")
@format_option
def list_(form: str) -> None:
    """List your key's sessions that are held for replay. This is the default."""
    found = fetch_json("GET", "replays")
    if form == "json":
        print_json(found)
        return
    if not found["enabled"]:
        say("Keepalive is off for your key.")
        return
    if sessions := found["sessions"]:
        table(["Session", "Next replay", "Idle", "Replays", "Cost"], map(_row, sessions), names=2)
    else:
        say("No session is being replayed.")
    spent, cap = money(found["spent_today_usd"]), money(found["daily_usd"])
    say(f"Your replays have cost {spent} today, and stop at {cap}.")


def _row(kept: dict[str, Any]) -> list[str]:
    if why := kept["stopped"]:
        due = f"none: {_STOPS.get(why, why.replace('_', ' '))}"
    else:
        due = "after this turn" if kept["next_in_s"] is None else f"in {kept['next_in_s']:,.0f} s"
    idle = f"{kept['idle_s']:,.0f} s"
    return [kept["session"], due, idle, f"{kept['replays']:,}", money(kept["cost_usd"])]


@keepalive.command()
@click.argument("session", required=False)
@format_option
def stop(session: str | None, form: str) -> None:
    """Stop the replays of one SESSION, or of all. A session's next turn starts them again."""
    query = "" if session is None else f"?{urlencode({'session': session}, errors='replace')}"
    result = fetch_json("DELETE", f"replays{query}")
    count = len(result["stopped"])
    said = f"Stopped the replays of {counted(count, 'session')}."
    show(form, result, said if count else "None was running. See `permafrost keepalive`.")
