"""`permafrost budgets`."""

import click

from permafrost.cli.network import admin
from permafrost.cli.output import format_option, print_json, print_rows, rows_format_option

_LISTED = ("scope", "name", "period", "limit_usd", "spent_usd", "warning", "resets")
_IN_TOKENS = ("limit_tokens", "spent_tokens")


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
@format_option
def set_(scope: str, name: str | None, form: str, **options: str | None) -> None:
    """Set the budgets of a developer, a team or the organisation."""
    given = {k: None if v.lower() == "none" else v for k, v in options.items() if v is not None}
    if not given:
        raise click.UsageError("Give a budget, such as --daily-usd or --monthly-tokens, or --team.")
    result = admin("POST", "budgets", {"scope": scope, "name": name, **given})
    if form == "json":
        print_json(result)
    else:
        print_rows([result], form, list(result))
