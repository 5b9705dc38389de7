"""`permafrost login`, `logout` and `print-key`."""

import json
import os
import sys
from pathlib import Path

import click

from permafrost.cli import discovery, network, renewal, sign_in
from permafrost.cli.claude_settings import erase_keys, read_settings, write_private
from permafrost.cli.discovery import BASE_URL, LOGIN_FILE, SIGNED_OUT
from permafrost.cli.output import printable, say, warn

_TEST_S = 20


@click.command()
@click.argument("url")
@click.option(
    "--allow-http", is_flag=True, help="Send your key and prompts over the network unencrypted."
)
@click.option("--browser", "way", flag_value="browser", help="Sign in with this machine's browser.")
@click.option("--device", "way", flag_value="device", help="Sign in with a code, on any device.")
@click.option("--key", "way", flag_value="key", help="Give a key, although there is a sign-in.")
def login(url: str, allow_http: bool, way: str | None) -> None:
    """Sign in to a shared service, or store your key for it.

    If the service has an identity provider, you sign in there and get a key that renews itself.
    Otherwise the key is asked for. A key on standard input is always taken. It is kept in
    login.json in PERMAFROST_HOME, which only you can read, and is sent to no other URL.
    """
    url = network.checked(url, "URL").removesuffix("/permafrost").removesuffix("/v1")
    if url.startswith("http:") and not (allow_http or discovery.is_loopback(url)):
        raise click.ClickException(
            f"{url} is plain HTTP, so your key and prompts would cross the network unencrypted. "
            "Ask its operator for an https:// address. On a network that you trust, such as a "
            "VPN, add --allow-http."
        )
    if network.health(url) is None:
        raise click.ClickException(
            f"No Permafrost answers at {url}. Check the scheme and the port with its operator. "
            "For a private certificate authority, set SSL_CERT_FILE."
        )
    offer, key = {} if way == "key" else sign_in.offer(url), ""
    if way in (None, "key") and not sys.stdin.isatty():
        key = sys.stdin.buffer.readline(4096).decode("utf-8-sig", errors="replace").strip()
    elif way in (None, "key") and not offer:
        key = click.prompt("Key", hide_input=True, err=True).strip()
    if way in ("browser", "device") or (offer and not key):
        by_code = way == "device" if way else offer["device_code"] and not sign_in.has_browser()
        key, who = _sign_in(url, by_code)
    else:
        who = _store_key(url, key)
    say(f"Logged in to {url} as {who}. Now run: permafrost wrap")
    if not discovery.is_same(discovery.service_url(os.environ), url):
        warn("PERMAFROST_URL, _HOST or _PORT names another service, and wins. Unset it.")
    elif path := read_settings(os.environ, Path.cwd()).source.get(BASE_URL):
        warn(
            f"{path} sets {BASE_URL}. For a plain `claude`, renew it from "
            "`permafrost env --format settings`."
        )
    elif discovery.key_for(url, os.environ) != key:
        warn("ANTHROPIC_AUTH_TOKEN or ANTHROPIC_API_KEY holds another key, and wins. Unset it.")


def _sign_in(url: str, by_code: bool) -> tuple[str, str]:
    issued = sign_in.by_device(url) if by_code else sign_in.by_browser(url)
    with renewal.turn():
        key = renewal.store(url, issued)
    if not issued["is_renewable"]:
        warn(
            "the identity provider gave no refresh token, so your key cannot be renewed. "
            "Ask the operator to allow refresh tokens there."
        )
    about = ", ".join(filter(None, [issued["role"], issued["team"]]))
    return key, printable(f"{issued['developer']} ({about})")


def _store_key(url: str, key: str) -> str:
    if not key:
        raise click.ClickException(
            "No key was given. The operator issues one with `permafrost keys add`."
        )
    stats = network.parsed(network.ask(url, "permafrost/stats", key, None))
    try:
        network.ask(url, "v1/models", key, None, timeout=_TEST_S)
    except click.ClickException as error:
        if stats["payer"] == "own" and getattr(error, "status", 0) in (401, 403):
            raise click.ClickException(f"The provider refused the key: {error.message}") from None
        warn(f"the service knows you, but its provider did not answer well: {error.message}")

    with renewal.turn():
        text = json.dumps({"url": url, "key": key})
        write_private(discovery.home(os.environ) / LOGIN_FILE, text)
    return str(stats["developer"])


@click.command()
@click.argument("url", required=False)
@click.option("--home", metavar="FOLDER", help="In place of PERMAFROST_HOME.")
def print_key(url: str | None, home: str | None) -> None:
    """Print the key of your login, renewed if need be. This is Claude Code's apiKeyHelper."""
    if home:
        os.environ["PERMAFROST_HOME"] = home
    url = network.checked(url or discovery.service_url(os.environ), "URL")
    # With no key at all, Claude Code would send its own login.
    if (key := discovery.login_key(url, os.environ) or SIGNED_OUT) == SIGNED_OUT:
        warn(f"you are not signed in. Run: permafrost login {url}")
    click.echo(renewal.tested(url, key, network.call))


@click.command()
def logout() -> None:
    """Delete every key that Permafrost has stored, and go back to a service on this machine."""
    with renewal.turn():
        stored = discovery.stored(os.environ, LOGIN_FILE)
        (discovery.home(os.environ) / LOGIN_FILE).unlink(missing_ok=True)
    key = stored.get("key")
    if stored.get("renewal"):
        try:
            sign_in.post(stored.get("url", ""), "end", _TEST_S, renewal=stored["renewal"])
        except click.ClickException as error:
            warn(f"the service was not told, so the key works until it expires. {error.message}")
    erase_keys(os.environ)
    say(f"No key is stored in {discovery.home(os.environ)}.")
    for source in read_settings(os.environ, Path.cwd()).sources:
        if key in source.values.values():
            warn(f"your own {source.name} still holds the key. Remove it there.")
