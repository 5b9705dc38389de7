"""`permafrost keys`."""

from typing import Any
from urllib.parse import quote

import click

from permafrost.cli.budgets import close_teams_option
from permafrost.cli.credentials import admin
from permafrost.cli.importing import import_
from permafrost.cli.output import (
    format_option,
    print_rows,
    rows_format_option,
    say,
    show,
)
from permafrost.settings.spelling import counted
from permafrost.tenants import cells, wording
from permafrost.tenants.keys import TOKEN_PREFIX

_LISTED = ("id", "developer", "team", "kind", "source", "status", "expires")

_team = click.option("--team", help="Put the developer in this team.")
_expires = click.option(
    "--expires", metavar="YYYY-MM-DD", type=cells.day, help="The last day on which it works."
)
_request_id = click.option(
    "--request-id", metavar="TEXT", help="Run again with the same text, it gives the same secret."
)


def _last_day(text: str) -> str:
    return "none" if text.lower() == "none" else cells.day(text)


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
@close_teams_option
@_request_id
@format_option
def add(name: str, form: str, **settings: str | bool | None) -> None:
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
@_request_id
@format_option
def rotate(key_id: str, form: str, **settings: str | None) -> None:
    """Give a key a new secret. Its id, its conversations and its warm cache stay."""
    result = admin("POST", _route(key_id, "rotate"), settings)
    _show_secret(result, form)
    if form != "json":
        say(result["summary"])
    _check_confirmed(result)


@keys.command("end-overlap")
@click.argument("key_id", metavar="ID")
@format_option
def end_overlap(key_id: str, form: str) -> None:
    """Stop the old secrets of a rotated key now. Its newest secret goes on working."""
    result = admin("POST", _route(key_id, "end-overlap"))
    show(form, result, f"Only the newest secret of key {result['id']} works now.")


@keys.command()
@click.argument("key_id", metavar="ID")
@click.argument("day", metavar="YYYY-MM-DD", type=_last_day)
@format_option
def expire(key_id: str, day: str, form: str) -> None:
    """Set the last day on which a key works. `none` takes it away."""
    result = admin("POST", _route(key_id, "expiry"), {"expires": None if day == "none" else day})
    show(form, result, wording.expiry(result))


@keys.command()
@click.argument("name")
@click.argument("team")
@close_teams_option
@format_option
def move(name: str, team: str, allow_close_teams: bool, form: str) -> None:
    """Move a developer, given by NAME or address, to TEAM or to `none`."""
    to = {"team": None if team.lower() == "none" else team, "allow_close_teams": allow_close_teams}
    result = admin("POST", "move", {"developer": name, **to})
    show(form, result, wording.move(result))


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
@close_teams_option
@format_option
def name(key_id: str, name: str, form: str, **settings: str | bool | None) -> None:
    """Book a developer's own DeepSeek key (own-...) to NAME from now on."""
    result = admin("POST", _route(key_id, "name"), {"developer": name, **settings})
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
@click.option("--allow-own-token", is_flag=True, help="Go ahead even if your token stops too.")
@format_option
def stop(name: str, allow_own_token: bool, form: str) -> None:
    """Stop all the keys and tokens of a person, by NAME or address, and let them get no other.

    The tokens that they issued to others stop too, since they have seen the secrets.
    """
    result = admin("POST", "stop", {"developer": name, "allow_own_token": allow_own_token})
    tokens = sum(each.startswith(TOKEN_PREFIX) for each in result["keys"])
    stopped = counted(len(result["keys"]) - tokens, "key")
    stopped += f" and {counted(tokens, 'token')}" if tokens else ""
    show(
        form, result, f"Stopped {result['developer']}, who has {stopped}. `keys resume` undoes it."
    )
    for line in wording.left_behind(result) if form != "json" else ():
        say(line)


@keys.command()
@click.argument("name")
@format_option
def resume(name: str, form: str) -> None:
    """Undo `stop`. The developer's keys work again, unless they are revoked or have expired."""
    result = admin("POST", "resume", {"developer": name})
    show(form, result, wording.resumption(result))


keys.add_command(import_)


def _check_confirmed(result: dict[str, Any]) -> None:
    if "unconfirmed" in result:
        raise click.ClickException(result["unconfirmed"])


def _route(key_id: str, action: str) -> str:
    return f"keys/{quote(key_id, safe='') or '-'}/{action}"


def _show_secret(result: dict[str, Any], form: str) -> None:
    lead = f"Key {result['id']} for {result['developer']}. It cannot be shown again:"
    show(form, result, f"{lead}\n{result['key']}")
