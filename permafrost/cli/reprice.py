"""`permafrost reprice`."""

from typing import Any

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_json, say, table, waiting
from permafrost.cli.period import days, period_options
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted

PATIENT_S = 3600

_REASONS = {
    "no_upstream": "The config has no upstream of that name, so they stay as they are.",
    "no_price": "The model, or a tool that it used, has no price. Give it one in the config.",
    "old_cache_row": "An earlier release did not keep the time that this rent was for.",
    "old_tier": "An earlier release did not keep the tier of service, so it is taken as standard.",
    "old_row": "An earlier release did not keep the cache's lifetime, the speed or the region, "
    "on which this price depends. Those that had no price get the standard one. "
    "The rest do so only with --approximate.",
}


@click.command()
@period_options
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--yes", is_flag=True, help="Book the adjustments without asking.")
@click.option("--approximate", is_flag=True, help="Include old rows that cannot be made exact.")
@format_option
def reprice(form: str, dry_run: bool, yes: bool, approximate: bool, **period: Any) -> None:
    """Book a period again at the prices that the service has now."""
    if dry_run and yes:
        raise click.UsageError("Give --dry-run or --yes, but not both.")
    if form == "json" and not (dry_run or yes):
        raise click.UsageError("With --format json, give --dry-run or --yes.")
    query = days(**period) | {"rows": "all" if approximate else "exact"}

    def ask(book: bool) -> Any:
        with waiting("Booking" if book else "Reading the ledger"):
            if book:
                return admin("POST", "reprice", query, timeout=PATIENT_S)
            return admin("GET", "reprice", query=query, timeout=PATIENT_S)

    found = ask(book=yes)
    if form == "json":
        print_json(found)
        return
    _show(found)
    if found["changed"] and not yes:
        say(f"This would adjust {_total(found)}.")
        if dry_run:
            return
        click.confirm("Book it?", abort=True)
        found = ask(book=True)
    unchanged = f"Nothing changes in the {counted(found['rows'], 'row')} of that period."
    say(f"Adjusted {_total(found)}." if found["changed"] else unchanged)


def _total(found: dict[str, Any]) -> str:
    return f"{counted(found['changed'], 'row')}, by {money(found['adjustment_usd'])} in all"


def _show(found: dict[str, Any]) -> None:
    if found["changes"]:
        table(
            ["Upstream", "Model", "Rows", "Was", "Now", "Change"],
            (
                [c["upstream"], c["model"], f"{c['rows']:,}"]
                + [money(n) for n in (c["was_usd"], c["now_usd"], c["now_usd"] - c["was_usd"])]
                for c in found["changes"]
            ),
            names=2,
        )
    for group in found["inexact"]:
        which = f"{counted(group['rows'], 'row')} of {group['model']} on {group['upstream']}"
        say(f"{which} cannot be repriced exactly, such as {group['examples'][0]}.")
        say(_REASONS[group["reason"]], indent=2)
    if expired := found["expired_requests"]:
        gone = counted(expired, "request")
        say(f"Only totals are left of {gone} older than ledger_days, and those stay as they are.")
