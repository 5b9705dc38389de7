"""`permafrost report`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import click

from permafrost.cli import credentials
from permafrost.cli.credentials import admin, fetch_json
from permafrost.cli.ledger import filter_options
from permafrost.cli.output import format_of, print_csv, print_json, print_rows, say, table, warn
from permafrost.cli.period import days, period_options, today_option
from permafrost.cli.saving import print_saving
from permafrost.ledger import focus, shown, usage
from permafrost.ledger.report import BY, PERIOD, Query, figures, grouping

PAGE = 1000

Rows = list[dict[str, Any]]

_MONEY = {
    "Spend": "cost_usd",
    "Avoidable": "avoidable_usd",
    "Proxy saved": "proxy_saved_usd",
    "Peak extra": "peak_surcharge_usd",
}
_TOKENS = ("Prompt tokens", "Output tokens", "Avoidable tokens")
_OWN_BY = [name for name in usage.BY if name in BY]


def _grouping(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    try:
        return grouping(",".join(values))
    except ValueError as error:
        raise click.BadParameter(f"It {error}") from None


@click.command()
@click.option(
    "--by",
    multiple=True,
    default=["developer"],
    callback=_grouping,
    metavar="A,B",
    help=f"One or more of {', '.join(BY)}. The default is developer.",
)
@today_option
@period_options
@filter_options
@click.option("--saving", is_flag=True, help="Give the saving that a holdout has measured.")
@format_of("text", "table", "json", "csv", "focus")
def report(by: str, form: str, saving: bool, **options: Any) -> None:
    """Say who spent what, what missed avoidably, what was saved, and what peak hours cost.

    With only your key, it gives your own spend. Try --by day and --by session.
    """
    query = days(**options)
    if saving and (form in ("csv", "focus") or by != "developer"):
        raise click.UsageError("--saving has no rows, so it takes no --by and gives no CSV.")
    if form == "focus" and by != "developer":
        raise click.UsageError(f"FOCUS takes no --by. Its rows are by {focus.BY}.")
    if credentials.has_only_an_own_key():
        if saving or form == "focus" or "payer" in query or by not in _OWN_BY:
            raise click.ClickException(
                "That needs a pf- key or a token. With a key of your own, give no --saving, "
                f"--payer or FOCUS, and one --by of: {', '.join(_OWN_BY)}."
            )
        _print(_own_rows(by, query, form == "csv"), by, form, _period_name(query), {})
    elif saving:
        (print_json if form == "json" else print_saving)(
            admin("GET", "saving", query=_dated(query))
        )
    elif form == "focus":
        rows = admin("GET", "report", query=_dated(query) | {"form": form})
        print_csv([(rows, False)], focus.COLUMNS, for_excel=False)
    else:
        asked = _dated(query) | {"by": by} | ({"form": "dated"} if form == "csv" else {})
        rows = admin("GET", "report", query=asked)
        drifted = {alarm["client"]: alarm for alarm in admin("GET", "drift")}
        _print(rows, by, form, _period_name(query), drifted)


def _dated(query: dict[str, str]) -> dict[str, str]:
    """The admin routes take only days, and the service knows which day it is."""
    if "period" not in query:
        return query
    period = credentials.with_role("GET", "usage?period=today&limit=0")["period"]
    others = {name: value for name, value in query.items() if name != "period"}
    return others | {name: period[name] for name in ("since", "until")}


def _period_name(query: Mapping[str, str]) -> str:
    """The service has accepted these days."""
    since, until = (
        date.fromisoformat(d) if (d := query.get(n, "").strip()) else None
        for n in ("since", "until")
    )
    period = usage.Period("today" if "period" in query else "month", since, until)
    return str(period.described(0, None)["name"])


def _own_rows(by: str, query: Mapping[str, str], is_dated: bool) -> Rows:
    """They are paged by name, in which order a new request moves none back."""
    names, rows = Query(by).columns, dict[str, dict[str, Any]]()
    for offset in range(0, usage.MAX_ROWS, PAGE):
        page = {"by": by, "sort": "name", "offset": offset, "limit": PAGE}
        found = fetch_json("GET", "usage", {**query, **page})
        ends = found["period"]["since"], found["period"]["until"]
        period = dict(zip(PERIOD, ends, strict=True)) if is_dated else {}
        for row in found["rows"]:
            rows[row[by]] = {name: row[name] for name in (*names, *found["totals"])} | period
        if offset + PAGE >= found["count"]:
            return sorted(rows.values(), key=lambda row: 0 if by == "day" else -row["cost_usd"])
    raise click.ClickException("That is too many rows. Choose a shorter period.")


def _print(rows: Rows, by: str, form: str, period: str, drifted: Mapping[str, Any]) -> None:
    names = Query(by).columns
    if form == "json" and "client" in names:
        rows = [row | {"drift": drifted.get(row["client"])} for row in rows]
    if form != "text":
        for alarm in drifted.values():
            warn(alarm["message"])
        print_rows(rows, form, [*names, *figures(Counter()), *PERIOD])
        return
    say(f"Period: {period}", "bold")
    if not rows:
        say("Nothing was booked for that period and those names. See --since, and `keys list`.")
        return
    total: dict[str, Any] = {n: sum(row[n] or 0 for row in rows) for n in figures(Counter())}
    _print_table([*rows, total | dict.fromkeys(names, " ") | {names[0]: "Total"}], names)
    for remark in shown.remarks(total):
        say(remark)
    if total["failed_calls"] and "outcome" not in names:
        more = "" if credentials.has_only_an_own_key() else ", and --by outcome how each ended"
        say(f"`permafrost status` names your own last error{more}.", "dim")
    for alarm in drifted.values():
        say(alarm["message"], "yellow")


def _print_table(rows: Rows, names: Sequence[str]) -> None:
    """The last row is the total."""
    unpriced = bool(rows[-1]["unpriced_requests"])
    money = _MONEY if rows[-1]["cost_usd"] or not unpriced else {}

    def cells(row: dict[str, Any]) -> list[str]:
        tokens = shown.prompt_tokens(row), row["output_tokens"], row["avoidable_tokens"]
        return [
            *(row[name] or "(none)" for name in names),
            f"{row['requests']:,}",
            shown.hit_rate(row),
            *(shown.tokens(count) for count in tokens if unpriced),
            *(shown.spend(row, field) for field in money.values()),
        ]

    headings = [*map(str.capitalize, names), "Requests", "Hit rate", *_TOKENS * unpriced, *money]
    table(headings, map(cells, rows), names=len(names))
