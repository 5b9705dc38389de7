"""`permafrost warm`."""

import click

from permafrost.cli.credentials import fetch_json
from permafrost.cli.output import format_option, show
from permafrost.settings.spelling import counted


@click.command()
@format_option
def warm(form: str) -> None:
    """Replay your last request, so that the provider keeps its prefix. This is billed."""
    result = fetch_json("POST", "warm")
    hit, missed = counted(result["usage"]["hit"], "token"), result["usage"]["miss"]
    show(form, result, f"Warmed: {hit} hit, and {missed:,} missed.")
