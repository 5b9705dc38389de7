"""`permafrost up` and `down`."""

import os
from collections.abc import Mapping
from typing import get_args

import click

from permafrost.align.plan import ModeSetting
from permafrost.cli import daemon, discovery
from permafrost.cli.discovery import BASE_URL
from permafrost.cli.network import (
    UnverifiedService,
    health,
)
from permafrost.cli.output import say, warn
from permafrost.cli.setup import has_claude_code


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8787.")
@click.option("--mode", type=click.Choice(get_args(ModeSetting), case_sensitive=False))
@click.option("--upstream", metavar="URL", help="A Messages base URL, in place of DeepSeek's.")
@click.option("--engine", metavar="URL", help="Your own llama.cpp, vLLM, SGLang or Ollama.")
@click.option("--if-routed", is_flag=True, help="Only if ANTHROPIC_BASE_URL points at it.")
@click.option("--print-url", is_flag=True, help="Print only its address, for another client.")
def up(port: int | None, if_routed: bool, print_url: bool, **flags: str | None) -> None:
    """Start a service in the background, unless yours answers already.

    It takes the PERMAFROST_* variables, and logs to proxy.log in PERMAFROST_HOME (~/.permafrost).
    """
    # As variables, since anyone can read a process's arguments and a URL may hold a token.
    given = {f"PERMAFROST_{name.upper()}": value for name, value in flags.items() if value}
    environ = {**os.environ, **given, **({"PERMAFROST_PORT": str(port)} if port else {})}
    base, own = environ.get(BASE_URL, ""), not discovery.shared_url(environ)
    here, asked = discovery.local_url(environ), discovery.asked_url(environ)
    routed = if_routed and own and any(discovery.is_same(base, url) for url in (here, asked))
    autostart = environ.get("PERMAFROST_AUTOSTART", "").lower() in ("1", "true")
    if if_routed and not (routed or autostart):
        return
    if routed and not discovery.is_same(base, here):
        raise UnverifiedService(base)
    url, pid = daemon.ensure(environ, may_move=not (port or routed))
    if print_url:
        if given and not pid:
            warn("the flags were not applied. Run `permafrost down` first.")
        click.echo(url)
        return
    found = health(url) or {}
    lead = f"Started at {url}, pid {pid}" if pid else f"Already running at {url}"
    say(f"{lead}: mode {found.get('mode')}, upstream {found.get('upstream')}", "bold")
    if given and not pid:
        say("The flags were not applied. Run `permafrost down` first.")
    elif not given:
        warn_of_unapplied(found)
    how = "Give a client that address as its base URL"
    if has_claude_code(os.environ):
        how += ", or start Claude Code with `permafrost wrap`"
    say(f"{how}. Watch it at {url}/permafrost/")


def warn_of_unapplied(running: Mapping[str, str]) -> None:
    for name in ("mode", "upstream"):
        wanted = os.environ.get(variable := f"PERMAFROST_{name.upper()}", "").strip().rstrip("/")
        shown, hidden, _ = running.get(name, wanted).lower().partition("/...")
        same = wanted.lower().startswith(f"{shown}/") if hidden else wanted.lower() == shown
        if wanted and not same:
            warn(
                f"{variable} is not in force: the running service has "
                f"{running[name]}. Run `permafrost down`."
            )


@click.command()
def down() -> None:
    """Stop the service that `up` or `wrap` started, once its open streams have finished."""
    if pid := daemon.stop(os.environ):
        say(f"Stopped process {pid}.")
    elif health(url := discovery.local_url(os.environ)):
        say(f"The service at {url} was not started by `permafrost up`, so it is left alone.")
    else:
        say("No service was running.")
