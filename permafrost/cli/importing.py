"""`permafrost keys import`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import print_rows, printable, rows_format_option
from permafrost.settings.reader import suggestion
from permafrost.tenants import roster, wording

_SHOWN = ("developer", "team", "id", "kind", "status", "action", "key")


def _chosen(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    pairs = (text.rpartition("=") for text in given)
    chosen = {title: column.strip().lower() for title, _, column in pairs}
    for title, column in chosen.items():
        if not title or column not in (*roster.COLUMNS, roster.SKIP):
            raise click.BadParameter(f"Write TITLE=COLUMN. {suggestion(column, roster.COLUMNS)}")
    return chosen


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--column",
    "chosen",
    metavar="TITLE=COLUMN",
    multiple=True,
    callback=_chosen,
    help=f"Read a column as another, such as 'Cost Centre=team', or as `{roster.SKIP}`.",
)
@click.option("--stop-missing", is_flag=True, help="Stop the developers who are not in the file.")
@click.option("--max-stops", type=click.IntRange(0), metavar="N", help="The default is a tenth.")
@click.option("--allow-moves", is_flag=True, help="Change the team of one known only by name.")
@click.option("--allow-raises", is_flag=True, help="Raise a budget that a command has set.")
@click.option("--allow-close-teams", is_flag=True, help="Make a team that looks like a slip.")
@click.option("--issue-keys", is_flag=True, help="Give newcomers keys, though they could sign in.")
@rows_format_option
def import_(
    file: Path, chosen: dict[str, str], stop_missing: bool, form: str, **terms: bool | int | None
) -> None:
    """Bring developers and their keys in line with a CSV file: all of them, or none.

    The columns are developer (or name) or email, and any of team, status, daily_usd, monthly_usd,
    daily_tokens, monthly_tokens, expires, project, key, sha256, kind and blocked. The usual titles
    of an HR export, such as Work Email and Department, are understood.
    """
    try:
        with file.open("rb") as opened:
            found = roster.read(opened.read(roster.MAX_BYTES + 1), chosen)
    except (roster.RosterError, OSError) as error:
        raise click.ClickException(f"{file}: {error}. Nothing was imported.") from None
    if found.renamed:
        _note(f"Columns read: {', '.join(f'{t!a} as {c}' for t, c in found.renamed.items())}")
    if found.ignored_columns:
        _note(f"Columns passed over: {', '.join(map(ascii, found.ignored_columns))}")
    query = {name: str(value) for name, value in terms.items() if value is not None}
    query["missing"] = "stop" if stop_missing else "list"
    results = admin("POST", "import", found.rows, query)
    # Otherwise there is one row for each in the file, from which keys are handed out.
    has_missing = stop_missing or terms["dry_run"]
    print_rows([r for r in results if has_missing or r["action"] != "missing"], form, _SHOWN)
    for result in results:
        for remark in _remarks(result):
            _note(f"{result['developer']}: {remark}")
    if any(r["action"] == "added" and not r["added"] for r in results):
        _note("Newcomers get their keys by signing in. To hand keys out, give --issue-keys.")
    counts = ", ".join(f"{n:,} {a}" for a, n in Counter(r["action"] for r in results).items())
    _note(f"A dry run, so nothing was stored: {counts}." if terms["dry_run"] else f"{counts}.")
    if unconfirmed := results[0].get("unconfirmed"):
        raise click.ClickException(unconfirmed)


def _remarks(result: dict[str, Any]) -> list[str]:
    remarks = [
        f"{name} {'(none)' if change['old'] is None else change['old']} -> {change['new']}"
        for name, change in result["changes"].items()
    ]
    remarks += [
        f"{name} stays at {held['kept']}. For the file's {held['listed']}, give --allow-raises."
        for name, held in result["kept"].items()
    ]
    is_stopped = result["status"] == "stopped"
    if result["action"] == "missing":
        remarks.append(f"not in the file, {'so is stopped' if is_stopped else 'and still active'}.")
    elif result["action"] == "skipped":
        remarks.append("gets no key, being away, gone or past the expiry date.")
    elif is_stopped:
        is_new = result["action"] == "stopped"
        remarks.append(
            "has left, so is stopped." if is_new else "stays stopped. See `keys resume`."
        )
    return remarks + wording.left_behind(result)


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
