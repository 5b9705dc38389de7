"""`permafrost tokens`."""

from typing import get_args
from urllib.parse import quote

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_rows, rows_format_option, show
from permafrost.tenants.records import Role

_LISTED = ("id", "name", "role", "team", "status", "expires", "issued_by")


@click.group()
def tokens() -> None:
    """Give a person or a script a role. This needs an admin."""


@tokens.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role), False), required=True)
@click.option("--team", help="The team that a lead leads.")
@click.option("--expires", metavar="YYYY-MM-DD", help="The last day on which it works.")
@format_option
def add(name: str, form: str, **settings: str | None) -> None:
    """Make a token that the audit knows as NAME. It is shown only this once.

    Its holder sets PERMAFROST_ADMIN_TOKEN to it. It cannot call the models.
    """
    made = admin("POST", "tokens", {"name": name, **settings})
    lead = f"Token {made['id']} for {made['name']} ({made['role']}). It cannot be shown again:"
    show(form, made, f"{lead}\n{made['token']}")
    if "unconfirmed" in made:
        raise click.ClickException(made["unconfirmed"])


@tokens.command("list")
@rows_format_option
def list_(form: str) -> None:
    """List the tokens, without their secrets."""
    print_rows(admin("GET", "tokens"), form, _LISTED)


@tokens.command()
@click.argument("token_id", metavar="ID")
@format_option
def revoke(token_id: str, form: str) -> None:
    """Stop a token from working, at once and for good."""
    result = admin("POST", f"tokens/{quote(token_id, safe='') or '-'}/revoke")
    show(form, result, f"Revoked token {result['id']} of {result['name']}.")
