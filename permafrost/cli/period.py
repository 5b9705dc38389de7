"""The options that name a period. Its days are in the service's time zone."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from permafrost.cli.output import Command
from permafrost.tenants import periods


def once(name: str, **settings: Any) -> Callable[[Command], Command]:
    """Click would take the last of several, and drop the others in silence."""

    def only(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(set(values)) > 1:
            raise click.UsageError(f"Give {name} only once. To see several, use `report --by`.")
        return values[0] if values else None

    return click.option(name, multiple=True, callback=only, **settings)


def period_options(command: Command) -> Command:
    for option in (
        once("--month", type=click.DateTime(["%Y-%m"]), help="The default is this month."),
        once("--until", metavar="YYYY-MM-DD", help="The last day."),
        once("--since", metavar="YYYY-MM-DD", help="The first day, in the service's zone."),
    ):
        command = option(command)
    return command


today_option = click.option("--today", is_flag=True, help="Only today, in the service's zone.")


def days(month: datetime | None, today: bool = False, **query: Any) -> dict[str, str]:
    """The options that were given, with --month as its first and last days."""
    has_days = bool(query.get("since") or query.get("until"))
    if month and has_days:
        raise click.UsageError("Give --month, or --since and --until, but not both.")
    if today and (month or has_days):
        raise click.UsageError("Give --today with no other period.")
    if month:
        query |= {"since": month.date(), "until": periods.last_day("monthly", month.date())}
    if today:
        query["period"] = "today"
    return {name: str(value) for name, value in query.items() if value is not None}
