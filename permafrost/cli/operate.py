"""`permafrost check`, `reload`, `backup`, `book` and `move-to-postgres`."""

import os
import time
from pathlib import Path
from typing import TextIO

import click

from permafrost.cli.credentials import admin
from permafrost.cli.discovery import home
from permafrost.cli.output import format_option, print_json, say, show, table
from permafrost.config.sources import load
from permafrost.ledger import unbooked
from permafrost.settings.reader import ConfigError
from permafrost.settings.spelling import counted
from permafrost.store import late_rows
from permafrost.store.copies import back_up, move
from permafrost.store.interface import StoreError


@click.command()
@click.argument("file", envvar="PERMAFROST_CONFIG")
@format_option
def check(file: str, form: str) -> None:
    """Validate a config FILE, with the variables that it uses. Exit with 1 if it is wrong."""
    from permafrost.transport import certificates
    from permafrost.transport.client import check_settings

    try:
        for upstream in load({"config": file}, os.environ, certificates.check).upstreams.values():
            check_settings(upstream, os.environ)
    except ConfigError as error:
        if form == "json":
            print_json({"valid": False, "error": str(error)})
        raise click.ClickException(str(error)) from None
    show(form, {"valid": True, "error": None}, f"{file} is valid.")


@click.command()
@format_option
def reload(form: str) -> None:
    """Have the service read its config again, as SIGHUP does. No stream is dropped."""
    result = admin("POST", "reload")
    if form == "json":
        print_json(result)
    else:
        if "unconfirmed" not in result:
            say("The new config is in force.")
        if unused := result["unused_keys"]:
            say(f"Entries under `keys` that match none, or clash: {', '.join(unused)}.")
        if result["needs_restart"]:
            say(f"These wait for a restart: {', '.join(result['needs_restart'])}.")
    if "unconfirmed" in result:
        raise click.ClickException(result["unconfirmed"])


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--state-dir", "folder", type=click.Path(path_type=Path), help="The service's.")
def backup(file: Path, folder: Path | None) -> None:
    """Copy the keys, budgets and ledger to a new FILE. The service may be running."""
    try:
        back_up(folder or home(os.environ), file)
    except StoreError as error:
        raise click.ClickException(f"No backup was made: {error}.") from None
    say(f"Saved {counted(file.stat().st_size, 'byte')} to {file}.")


@click.command()
@click.argument("log", type=click.File(encoding="utf-8", errors="replace"))
@click.option("--config", metavar="FILE", help="The service's.")
@click.option("--state-dir", metavar="DIR", help="In place of the config's.")
@format_option
def book(log: TextIO, config: str | None, state_dir: str | None, form: str) -> None:
    """Book the ledger rows that a service with a full disk left in its LOG.

    LOG may be - for the standard input. No row is booked twice. On SQLite, stop the service first.
    """
    changes, damaged = unbooked.found_in(log)
    if not (changes or damaged):
        raise click.ClickException(f"That log has no {unbooked.EVENT} line.")
    try:
        settings = load({"config": config, "state-dir": state_dir}, os.environ)
        counts = late_rows.book(settings, changes, time.time())
    except (ConfigError, StoreError) as error:
        raise click.ClickException(f"The rows could not be booked: {error}.") from None
    text = f"Booked {counted(counts['booked'], 'row')}. In the ledger already: "
    text += (
        f"{counts['there_already']:,}. Left out as older than ledger_days: {counts['too_old']:,}."
    )
    show(form, counts, text)
    if damaged:
        raise click.ClickException(
            f"{counted(len(damaged), 'line')} could not be read. The first is line {damaged[0]}."
        )


@click.command("move-to-postgres")
@click.option(
    "--config", metavar="FILE", help="With the new `database` in it, and the old `state_dir`."
)
@click.option("--state-dir", metavar="DIR", help="In place of the config's.")
@format_option
def move_to_postgres(config: str | None, state_dir: str | None, form: str) -> None:
    """Move a stopped SQLite installation to an empty PostgreSQL database, whole.

    The database is the config's, or PERMAFROST_DATABASE. accounts.db is kept as accounts.moved.
    """
    try:
        settings = load({"config": config, "state-dir": state_dir}, os.environ)
        if not settings.database:
            raise ConfigError("set `database` in the config, or PERMAFROST_DATABASE")
        counts = move(
            settings.state_dir,
            settings.database,
            time.time(),
            lambda name: click.echo(f"Copying {name} ...", err=True),
        )
    except (ConfigError, StoreError) as error:
        raise click.ClickException(f"Nothing was moved: {error}.") from None
    if form == "json":
        print_json(counts)
    else:
        table(["Table", "Rows"], ([name, f"{count:,}"] for name, count in counts.items()))
        say("Start the service with this config. Give every node the same admin_token.")
