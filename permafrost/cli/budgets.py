"""`permafrost budgets`."""

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_json, print_rows, rows_format_option, say
from permafrost.tenants.wording import whose

_LISTED = ("scope", "name", "period", "limit_usd", "spent_usd", "warning", "resets")
_IN_TOKENS = ("limit_tokens", "spent_tokens")

close_teams_option = click.option(
    "--allow-close-teams", is_flag=True, help="Make the team even if its name looks like a slip."
)


@click.group()
def budgets() -> None:
    """See and set daily and monthly budgets. Setting needs an admin or a team's lead."""


@budgets.command("list")
@rows_format_option
def list_(form: str) -> None:
    """List each budget, and what has been spent of it."""
    rows, columns = admin("GET", "budgets"), [*_LISTED]
    if form != "json" and any("limit_tokens" in row for row in rows):
        columns += _IN_TOKENS
        rows = [dict.fromkeys(columns) | row for row in rows]
    print_rows(rows, form, columns)


@budgets.command("set")
@click.argument("scope", type=click.Choice(["developer", "team", "organisation"], False))
@click.argument("name", required=False)
@click.option("--daily-usd", metavar="X", help="0 refuses every request; `none` lifts the budget.")
@click.option("--monthly-usd", metavar="X", help="The same, for the calendar month.")
@click.option("--daily-tokens", metavar="N", help="Prompt and output tokens, cached or not.")
@click.option("--monthly-tokens", metavar="N", help="The same, for the calendar month.")
@click.option("--team", help="Move the developer to this team, or to `none`.")
@close_teams_option
@format_option
def set_(
    scope: str, name: str | None, allow_close_teams: bool, form: str, **options: str | None
) -> None:
    """Set the budgets of a developer, a team or the organisation."""
    given = {k: None if v.lower() == "none" else v for k, v in options.items() if v is not None}
    if not given:
        raise click.UsageError("Give a budget, such as --daily-usd or --monthly-tokens, or --team.")
    result = admin(
        "POST",
        "budgets",
        {"scope": scope, "name": name, "allow_close_teams": allow_close_teams, **given},
    )
    if form == "json":
        print_json(result)
    else:
        say(f"Saved. These are now the settings of {whose(scope, result['name'])}:")
        print_rows([result], form, list(result))
