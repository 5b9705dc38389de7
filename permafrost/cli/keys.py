"""`permafrost keys`."""

from typing import Any
from urllib.parse import quote

import click

from permafrost.cli.importing import import_
from permafrost.cli.network import admin
from permafrost.cli.output import (
    format_option,
    print_rows,
    rows_format_option,
    say,
    show,
)
from permafrost.settings.spelling import counted
from permafrost.tenants import cells

_LISTED = ("id", "developer", "team", "kind", "source", "status", "expires")

_team = click.option("--team", help="Put the developer in this team.")
_expires = click.option(
    "--expires", metavar="YYYY-MM-DD", type=cells.day, help="The last day on which it works."
)


@click.group()
def keys() -> None:
    """Issue and manage developers' keys. This needs an admin or a team's lead."""


@keys.command()
@click.argument("name")
@_team
@click.option("--daily-usd", metavar="X", help="Set the developer's daily budget.")
@click.option("--monthly-usd", metavar="X", help="Set the developer's monthly budget.")
@click.option("--daily-tokens", metavar="N", help="Set their daily budget in tokens.")
@click.option("--monthly-tokens", metavar="N", help="Set their monthly budget in tokens.")
@click.option("--project", help="The project of its requests that name none.")
@_expires
@format_option
def add(name: str, form: str, **settings: str | None) -> None:
    """Issue a key to the developer NAME. It is shown only this once."""
    result = admin("POST", "keys", {"developer": name, **settings})
    _show_secret(result, form)
    _check_confirmed(result)


@keys.command("list")
@rows_format_option
def list_(form: str) -> None:
    """List the keys, without their secrets."""
    print_rows(admin("GET", "keys"), form, _LISTED)


@keys.command()
@click.argument("key_id", metavar="ID")
@click.option("--overlap-hours", metavar="H", help="How long the old secret still works (24).")
@_expires
@format_option
def rotate(key_id: str, form: str, **settings: str | None) -> None:
    """Give a key a new secret. Its id, its conversations and its warm cache stay."""
    result = admin("POST", _route(key_id, "rotate"), settings)
    _show_secret(result, form)
    if form != "json":
        say(f"The old secret works until {result['old_key_works_until']}.")
    _check_confirmed(result)


@keys.command()
@click.argument("key_id", metavar="ID")
@format_option
def revoke(key_id: str, form: str) -> None:
    """Stop a key from working, at once and for good. Its open streams finish."""
    result = admin("POST", _route(key_id, "revoke"))
    show(form, result, f"Revoked key {result['id']} of {result['developer']}.")


@keys.command()
@click.argument("key_id", metavar="ID")
@click.argument("name")
@_team
@format_option
def name(key_id: str, name: str, team: str | None, form: str) -> None:
    """Book a developer's own DeepSeek key (own-...) to NAME from now on."""
    result = admin("POST", _route(key_id, "name"), {"developer": name, "team": team})
    show(form, result, f"Key {result['id']} is now {result['developer']}'s.")


@keys.command()
@click.argument("key_id", metavar="ID")
@format_option
def forget(key_id: str, form: str) -> None:
    """Erase the prompt text that the service holds for a key. Its ledger rows stay."""
    result = admin("POST", _route(key_id, "forget"))
    forgotten = counted(result["requests_forgotten"], "request")
    show(form, result, f"Forgot {forgotten} of key {key_id}.")


@keys.command()
@click.argument("name")
@format_option
def stop(name: str, form: str) -> None:
    """Stop all the keys of a developer, given by NAME or address, and let them get no other."""
    result = admin("POST", "stop", {"developer": name})
    stopped = counted(len(result["keys"]), "key")
    show(
        form, result, f"Stopped {result['developer']}, who has {stopped}. `keys resume` undoes it."
    )


@keys.command()
@click.argument("name")
@format_option
def resume(name: str, form: str) -> None:
    """Undo `stop`. The developer's keys work again, unless they are revoked or have expired."""
    result = admin("POST", "resume", {"developer": name})
    show(form, result, f"Resumed {result['developer']}.")


keys.add_command(import_)


def _check_confirmed(result: dict[str, Any]) -> None:
    if "unconfirmed" in result:
        raise click.ClickException(result["unconfirmed"])


def _route(key_id: str, action: str) -> str:
    return f"keys/{quote(key_id, safe='') or '-'}/{action}"


def _show_secret(result: dict[str, Any], form: str) -> None:
    lead = f"Key {result['id']} for {result['developer']}. It cannot be shown again:"
    show(form, result, f"{lead}\n{result['key']}")
