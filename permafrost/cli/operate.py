"""`permafrost check`, `reload` and `backup`."""

import os
from pathlib import Path

import click

from permafrost.cli.network import admin
from permafrost.cli.output import format_option, print_json, say
from permafrost.cli.whereabouts import home
from permafrost.config.reader import ConfigError
from permafrost.config.sources import load
from permafrost.store.accounts import back_up
from permafrost.store.interface import StoreError


@click.command()
@click.argument("file", envvar="PERMAFROST_CONFIG")
@format_option
def check(file: str, form: str) -> None:
    """Validate a config FILE, with the variables that it uses. Exit with 1 if it is wrong."""
    from permafrost.web.upstream import check_settings

    try:
        for upstream in load({"config": file}, os.environ).upstreams.values():
            check_settings(upstream, os.environ)
    except ConfigError as error:
        if form == "json":
            print_json({"valid": False, "error": str(error)})
        raise click.ClickException(str(error)) from None
    if form == "json":
        print_json({"valid": True, "error": None})
    else:
        say(f"{file} is valid.")


@click.command()
@format_option
def reload(form: str) -> None:
    """Have the service read its config again, as SIGHUP does. No stream is dropped."""
    result = admin("POST", "reload")
    if form == "json":
        print_json(result)
        return
    say("The new config is in force.")
    if result["unused_keys"]:
        say(f"Entries under `keys` that match none, or clash: {', '.join(result['unused_keys'])}.")
    if result["needs_restart"]:
        say(f"These wait for a restart: {', '.join(result['needs_restart'])}.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--state-dir", "folder", type=click.Path(path_type=Path), help="The service's.")
def backup(file: Path, folder: Path | None) -> None:
    """Copy the keys, budgets and ledger to a new FILE. The service may be running."""
    try:
        back_up(folder or home(os.environ), file)
    except StoreError as error:
        raise click.ClickException(f"No backup was made: {error}.") from None
    say(f"Saved {file.stat().st_size:,} bytes to {file}.")
