"""`permafrost ledger`, `reconcile` and `audit`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import (
    format_option,
    print_csv,
    print_json,
    print_rows,
    rows_format_option,
    say,
    table,
    warn,
)
from permafrost.cli.period import days, once, period_options

PAGE = 2000
MAX_LIMIT = 100_000

_LIMIT = click.IntRange(1, MAX_LIMIT)
_ROW_COLUMNS = ("at", "developer", "model", "hit", "miss", "output", "cost_usd", "state", "cause")


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        once("--payer", type=click.Choice(["org", "own"], False), help="Whose key paid."),
        once("--project", help="Only this project's requests."),
        once("--team", help="Only this team's requests."),
        once("--developer", help="Only this developer's requests."),
    ):
        command = option(command)
    return command


def _ask(route: str, **query: Any) -> Any:
    return admin("GET", route, query=days(**query))


@click.command()
@period_options
@filter_options
@click.option("--limit", type=_LIMIT, metavar="N", help="Only the newest (100, but all for CSV).")
@rows_format_option
def ledger(form: str, limit: int | None, **query: Any) -> None:
    """List the ledger's rows, one for each billable call."""
    if form == "csv" and limit is None:
        print_csv(_pages(query), _ROW_COLUMNS)
        return
    rows = _ask("ledger", limit=limit, **query)
    print_rows(rows, form, [*_ROW_COLUMNS, *["unknown"] * any(r.get("unknown") for r in rows)])
    oldest = _ask("export", limit=1, **query)["rows"] if rows else []
    if oldest and oldest[0]["id"] != rows[0]["id"]:
        warn(f"This is cut to the newest {len(rows):,}. For every row, give --format csv alone.")


def _pages(query: dict[str, Any]) -> Iterator[tuple[list[dict[str, Any]], bool]]:
    """The next page is fetched while one is printed."""
    with ThreadPoolExecutor(1) as pool:
        page = _ask("export", limit=PAGE, **query)
        while page["next"]:
            coming = pool.submit(_ask, "export", limit=PAGE, after=page["next"], **query)
            yield page["rows"], True
            page = coming.result()
        yield page["rows"], False


@click.command()
@period_options
@click.option("--upstream", help="The default is the first that has an api_key.")
@click.option("--top-ups", metavar="X", help="What was paid in over the period, if you know it.")
@click.option("--rate", metavar="X", help="Units of the account's currency to the dollar.")
@format_option
def reconcile(form: str, **query: Any) -> None:
    """Set the ledger against the movement of the account's balance. Exit with 1 if they differ."""
    found = _ask("reconcile", **query)
    if form == "json":
        print_json(found)
    else:
        say(f"Upstream {found['upstream']}, from {found['since']} to {found['until']}", "bold")
        lines = {
            "Opening balance": "opening_balance",
            "Top-ups" if query["top_ups"] else "Top-ups, inferred": "top_ups",
            "Closing balance": "closing_balance",
            "Spent, by the balance": "spent_by_balance",
            "Spent, by the ledger": "spent_by_ledger",
            "Difference": "difference",
        }
        table(["", found["currency"]], ([name, f"{found[k]:,.4f}"] for name, k in lines.items()))
        if found["unchecked"]:
            say(f"{found['unchecked']} was spent around a top-up. Give --top-ups to check it too.")
        if found["agrees"]:
            checked = found["spent_by_ledger"] - found["unchecked"]
            say(f"They agree on the {checked} that could be checked, to within 1% and rounding.")
    if not found["agrees"]:
        raise click.ClickException(
            "They differ. Look for use of the account outside Permafrost, estimated or unpriced "
            "rows, a price change, a holiday that is not in the config, or credit that expired."
        )


@click.command()
@click.option("--limit", type=_LIMIT, metavar="N", default=100, help="How many of the newest.")
@rows_format_option
def audit(limit: int, form: str) -> None:
    """List who changed keys, tokens, budgets and the config, with the old and new values."""
    events = admin("GET", "audit", query={"limit": str(min(limit + 1, MAX_LIMIT))})
    print_rows(
        events[-limit:], form, ("at", "actor", "action", "subject", "was", "details", "source")
    )
    if len(events) > limit or len(events) == MAX_LIMIT:
        warn(f"This is cut to the newest {limit:,}. --limit gives up to {MAX_LIMIT:,}.")
