"""`permafrost notices`."""

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_json, say

_TEST_TIMEOUT_S = 40


@click.group(invoke_without_command=True)
@click.option("--team", help="Only this team's.")
@click.option("--limit", default=50, show_default=True, type=click.IntRange(1, 1000))
@format_option
@click.pass_context
def notices(context: click.Context, team: str | None, limit: int, form: str) -> None:
    """List the latest notices and who has had them, or send a test."""
    if context.invoked_subcommand:
        return
    rows = admin("GET", "notices", query={"limit": str(limit)} | ({"team": team} if team else {}))
    if form == "json":
        print_json(rows)
        return
    for row in rows:
        states = ", ".join(f"{each['receiver']} {each['state']}" for each in row["deliveries"])
        say(f"{row['at']}  {row['kind']}  {states}")
        say(f"  {row['text']}")
    if not rows:
        say("There are no recent notices.")


@notices.command()
@click.option("--team", help="Send it where this team's notices go.")
def test(team: str | None) -> None:
    """Send a test notice. Exit with 1 if an address does not take it."""
    results = admin("POST", "notices/test", {"team": team or None}, timeout=_TEST_TIMEOUT_S)
    for result in results:
        say(f"notices.{result['receiver']}: {result['state']}")
    if any(result["state"] != "sent" for result in results):
        raise click.ClickException("Check that address, and that the service can reach it.")
