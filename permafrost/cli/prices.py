"""`permafrost prices`."""

import os
import time
from decimal import Decimal
from typing import Any

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import print_rows, rows_format_option, say, table
from permafrost.settings.spelling import counted

_FIGURES = {
    "Hit": "hit_usd",
    "Miss": "miss_usd",
    "Write": "write_usd",
    "Long write": "long_write_usd",
    "Output": "output_usd",
}


@click.command()
@click.argument("model", required=False)
@click.option("--config", metavar="FILE", help="Read this config, and ask no service.")
@rows_format_option
def prices(model: str | None, config: str | None, form: str) -> None:
    """Show the prices in force, and where each came from.

    With a MODEL, exit with 1 if no upstream has a price for it. Asking the service needs the admin
    token.
    """
    rows = _read(config, model) if config else admin("GET", "prices", query={"model": model or ""})
    if form == "text" and rows:
        _show(rows, model)
    else:
        print_rows(rows, form, ())
    if model and not any(row["source"] for row in rows):
        raise click.ClickException(
            f"{model!a} has no price. Give it one in the config, under an upstream's `prices`."
        )


def _read(config: str, model: str | None) -> list[dict[str, Any]]:
    from permafrost.config.sources import load
    from permafrost.providers.listing import price_list
    from permafrost.settings.reader import ConfigError

    try:
        return price_list(load({"config": config}, os.environ).upstreams, model, time.time())
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def _show(rows: list[dict[str, Any]], model: str | None) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        since = f", since {row['since'][:10]}" if row["since"] else ""
        source = f"{row['source'] or 'no price'}{since}{', at peak' if row['peak'] else ''}"
        return [row["upstream"], row["model"], source, *(_plain(row[k]) for k in _FIGURES.values())]

    table(["Upstream", "Billed as", "Source", *_FIGURES], map(cells, rows), 3)
    say("Prices are in US dollars per million tokens.")
    for row in rows:
        if model and row["long_prompt_above"]:
            say(
                f"On {row['upstream']}, above {counted(row['long_prompt_above'], 'token')} "
                f"a prompt's price is multiplied by {_plain(row['long_prompt_input_multiplier'])}, "
                f"and its output's by {_plain(row['long_prompt_output_multiplier'])}."
            )


def _plain(figure: Decimal | float | None) -> str:
    return "" if figure is None else f"{Decimal(str(figure)).normalize():f}"
