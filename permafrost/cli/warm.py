"""`permafrost warm`."""

import click

from permafrost.cli.network import fetch_json
from permafrost.cli.output import format_option, print_json, say


@click.command()
@format_option
def warm(form: str) -> None:
    """Replay your last request, so that the provider keeps its prefix. This is billed."""
    result = fetch_json("POST", "warm")
    if form == "json":
        print_json(result)
    else:
        usage = result["usage"]
        say(f"Warmed: {usage['hit']:,} tokens hit, and {usage['miss']:,} missed.")
