"""`permafrost login` and `logout`."""

import json
import os
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

import click

from permafrost.cli import network, whereabouts
from permafrost.cli.claude_code import BASE_URL, read_settings
from permafrost.cli.output import say, warn
from permafrost.cli.whereabouts import LOGIN_FILE

_TEST_S = 20


@click.command()
@click.argument("url")
def login(url: str) -> None:
    """Store your key for a shared service, once it has been tested.

    The key is asked for, or read from standard input. It is kept in login.json in PERMAFROST_HOME,
    which only you can read, and is sent to no other URL.
    """
    url = network.checked(url, "URL").removesuffix("/permafrost").removesuffix("/v1")
    if network.health(url) is None:
        raise click.ClickException(
            f"No Permafrost answers at {url}. Check the scheme and the port with its operator. "
            "For a private certificate authority, set SSL_CERT_FILE."
        )
    if url.startswith("http:") and not whereabouts.is_loopback(url):
        warn("this is plain HTTP, so your key and prompts cross the network unencrypted.")
    if sys.stdin.isatty():
        key = click.prompt("Key", hide_input=True, err=True).strip()
    else:
        key = sys.stdin.buffer.readline(4096).decode("utf-8-sig", errors="replace").strip()
    if not key:
        raise click.ClickException(
            "No key was given. The operator issues one with `permafrost keys add`."
        )
    stats = network.parsed(network.ask(url, "permafrost/stats", key))
    try:
        network.ask(url, "v1/models", key, timeout=_TEST_S)
    except click.ClickException as error:
        if stats["payer"] == "own" and getattr(error, "status", 0) in (401, 403):
            raise click.ClickException(f"The provider refused the key: {error.message}") from None
        warn(f"the service knows you, but its provider did not answer well: {error.message}")

    write_private(whereabouts.home(os.environ) / LOGIN_FILE, json.dumps({"url": url, "key": key}))
    say(f"Logged in to {url} as {stats['developer']}. Now run: permafrost wrap")
    if not whereabouts.is_same(whereabouts.service_url(os.environ), url):
        warn("PERMAFROST_URL, _HOST or _PORT names another service, and wins. Unset it.")
    elif path := read_settings(os.environ, Path.cwd()).source.get(BASE_URL):
        warn(
            f"{path} sets {BASE_URL}. For a plain `claude`, renew it from "
            "`permafrost env --format settings`."
        )
    elif whereabouts.key_for(url, os.environ) != key:
        warn("ANTHROPIC_AUTH_TOKEN or ANTHROPIC_API_KEY holds another key, and wins. Unset it.")


@click.command()
def logout() -> None:
    """Delete the stored key, and go back to a service on this machine."""
    (whereabouts.home(os.environ) / LOGIN_FILE).unlink(missing_ok=True)
    say("No key is stored.")


def write_private(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:  # made with mode 0600
            file.write(text)
        Path(file.name).replace(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write to {path.parent}: {error.strerror}.") from None
