"""`permafrost report`, `ledger`, `reconcile` and `audit`."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

import click

from permafrost.cli.keepalive import net_gain
from permafrost.cli.network import admin
from permafrost.cli.output import (
    dollars,
    format_of,
    format_option,
    percent,
    print_csv,
    print_json,
    print_rows,
    rows_format_option,
    say,
    table,
    warn,
)
from permafrost.cli.saving import forecast_line, print_saving
from permafrost.dialects.usage import Usage
from permafrost.ledger import focus
from permafrost.ledger.report import BY, PERIOD, Query, figures, grouping
from permafrost.tenants import periods

PAGE = 2000
MAX_LIMIT = 100_000

_LIMIT = click.IntRange(1, MAX_LIMIT)
_MONEY = {
    "Spend": "cost_usd",
    "Avoidable": "avoidable_usd",
    "Proxy saved": "proxy_saved_usd",
    "Peak extra": "peak_surcharge_usd",
}
_KINDS = ("hit", "miss", "write", "unknown")
_TOKENS = ("Prompt tokens", "Output tokens", "Avoidable tokens")
_ROW_COLUMNS = ("at", "developer", "model", "hit", "miss", "output", "cost_usd", "state", "cause")


def _once(name: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Click would take the last of several, and drop the others in silence."""

    def only(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(set(values)) > 1:
            raise click.UsageError(f"Give {name} only once. To see several, use `report --by`.")
        return values[0] if values else None

    return click.option(name, multiple=True, callback=only, **settings)


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _once("--month", type=click.DateTime(["%Y-%m"]), help="The default is this month."),
        _once("--until", metavar="YYYY-MM-DD", help="The last day."),
        _once("--since", metavar="YYYY-MM-DD", help="The first day, in the service's zone."),
    ):
        command = option(command)
    return command


def _filters(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _once("--payer", type=click.Choice(["org", "own"], False), help="Whose key paid."),
        _once("--project", help="Only this project's requests."),
        _once("--team", help="Only this team's requests."),
        _once("--developer", help="Only this developer's requests."),
    ):
        command = option(command)
    return command


def _grouping(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    try:
        return grouping(",".join(values))
    except ValueError as error:
        raise click.BadParameter(f"It {error}") from None


def days(month: datetime | None, **query: Any) -> dict[str, str]:
    """The options that were given, with --month as its first and last days."""
    if month:
        if query["since"] or query["until"]:
            raise click.UsageError("Give --month, or --since and --until, but not both.")
        query |= {"since": month.date(), "until": periods.last_day("monthly", month.date())}
    return {name: str(value) for name, value in query.items() if value is not None}


def _ask(route: str, **query: Any) -> Any:
    return admin("GET", route, query=days(**query))


@click.command()
@click.option(
    "--by",
    multiple=True,
    default=["developer"],
    callback=_grouping,
    metavar="A,B",
    help=f"One or more of {', '.join(BY)}. The default is developer.",
)
@period_options
@_filters
@click.option("--saving", is_flag=True, help="Give the saving that a holdout has measured.")
@format_of("text", "table", "json", "csv", "focus")
def report(by: str, form: str, saving: bool, **query: Any) -> None:
    """Say who spent what, what missed avoidably, what was saved, and what peak hours cost."""
    if saving:
        if form in ("csv", "focus") or by != "developer":
            raise click.UsageError("--saving has no rows, so it takes no --by and gives no CSV.")
        (print_json if form == "json" else print_saving)(_ask("saving", **query))
        return
    if form == "focus":
        if by != "developer":
            raise click.UsageError(f"FOCUS takes no --by. Its rows are by {focus.BY}.")
        print_csv([(_ask("report", form=form, **query), False)], focus.COLUMNS, for_excel=False)
        return
    rows = _ask("report", by=by, form="dated" if form == "csv" else None, **query)
    names = Query(by).columns
    drifted = {alarm["client"]: alarm for alarm in admin("GET", "drift")}
    if form == "json" and "client" in names:
        rows = [row | {"drift": drifted.get(row["client"])} for row in rows]
    if form != "text":
        for alarm in drifted.values():
            warn(alarm["message"])
        print_rows(rows, form, [*names, *figures(Counter()), *PERIOD])
        return
    if not rows:
        say("Nothing was booked for that period and those names. See --since, and `keys list`.")
        return
    total: dict[str, Any] = {n: sum(row[n] or 0 for row in rows) for n in figures(Counter())}
    total |= dict.fromkeys(names, " ") | {names[0]: "Total"}
    total["hit_rate"] = _usage(total).shown_hit_rate()
    unpriced = bool(total["unpriced_requests"])
    money = _MONEY if total["cost_usd"] or not unpriced else {}
    table(
        [*map(str.capitalize, names), "Requests", "Hit rate", *_TOKENS * unpriced, *money],
        (
            [row[name] or "(none)" for name in names]
            + [f"{row['requests']:,}", percent(row["hit_rate"]) if row["requests"] else "-"]
            + [f"{n:,}" for n in _tokens(row) if unpriced]
            + [_money(row, field) for field in money.values()]
            for row in [*rows, total]
        ),
        names=len(names),
    )
    for field, remark in (
        (
            "own_cost_usd",
            f"Developers' own keys paid {dollars(total['own_cost_usd'])} of the spend.",
        ),
        (
            "keepalive_replays",
            "Keepalive, which is in the spend but not in the requests: "
            + net_gain(*(total[f"keepalive_{n}"] for n in ("replays", "cost_usd", "saved_usd")))
            + ".",
        ),
        ("probe_cost_usd", f"The probe cost {dollars(total['probe_cost_usd'])} of it."),
        (
            "other_cost_usd",
            f"Web search and cache storage cost {dollars(total['other_cost_usd'])} of it.",
        ),
        ("forecast_cost_usd", f"Forecast: {forecast_line(total)}."),
        ("estimated_requests", f"Requests booked as estimates: {total['estimated_requests']:,}."),
        ("unpriced_requests", f"Requests with no price, at $0: {total['unpriced_requests']:,}."),
        (
            "cache_unknown_tokens",
            "Prompt tokens with no cached count, which the hit rate leaves out: "
            f"{total['cache_unknown_tokens']:,}. `permafrost doctor` says how to get the count.",
        ),
        ("failed_calls", f"Calls that failed: {total['failed_calls']:,}. See --by outcome."),
        ("adjustment_usd", f"Repricing changed the spend by {dollars(total['adjustment_usd'])}."),
    ):
        if total[field]:
            say(remark)
    for alarm in drifted.values():
        say(alarm["message"], "yellow")


def _usage(row: dict[str, Any]) -> Usage:
    hit, miss, write, unknown = (row.get(f"cache_{kind}_tokens", 0) for kind in _KINDS)
    return Usage(hit, miss, write, row["output_tokens"], unknown=unknown)


def _tokens(row: dict[str, Any]) -> tuple[int, ...]:
    return _usage(row).prompt, row["output_tokens"], row["avoidable_tokens"]


def _money(row: dict[str, Any], field: str) -> str:
    return "-" if row["unpriced_requests"] and not row["cost_usd"] else dollars(row[field])


@click.command()
@period_options
@_filters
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
