"""`permafrost rules`."""

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_json, say, table
from permafrost.settings.spelling import counted

_FIGURES = ("heads", "requests", "saved_tokens")


@click.command()
@format_option
def rules(form: str) -> None:
    """List what is recognised and learned, and the tokens that each saves."""
    report = admin("GET", "rules")
    if form == "json":
        print_json(report)
        return
    table(
        ["Known by", "Name", "State", "Seen in heads", "Acted in requests", "Tokens saved"],
        (
            [row["by"], row["name"], row["state"], *(f"{row[name]:,}" for name in _FIGURES)]
            for row in report["recognised"]
        ),
        names=3,
    )
    say(
        "These are this node's figures since it started. The saving is an estimate: the tokens "
        "that a request would have missed going direct, less those that it did miss, in equal "
        "parts for all that acted in it.\n"
    )
    learned = report["learned"]
    say("Learned, for all groups", "bold")
    for line in (
        f"Texts with a value that varies: {learned['texts_that_vary']:,} of "
        f"{learned['texts_seen']:,}, with {counted(learned['varying_values'], 'value')}",
        f"Shared instruction files: {learned['shared_files']:,} of {learned['files_seen']:,}",
        f"Shared entries: {learned['shared_entries']:,}, "
        f"in {counted(learned['lists_seen'], 'list')}",
    ):
        say(line, indent=2)
