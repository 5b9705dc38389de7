"""The developer's side of a sign-in, in a browser or by a device code."""

import json
import os
import sys
import threading
import time
import webbrowser
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import click

from permafrost.cli import network
from permafrost.cli.output import printable
from permafrost.tenants.sign_in_settings import is_private

WAIT_S = 600

_TOO_LATE = "Nobody signed in within ten minutes. Run the command again."


def offer(url: str) -> dict[str, Any]:
    """Empty if the service has no sign-in."""
    with suppress(click.ClickException):
        found = network.parsed(network.ask(url, "permafrost/signin", "", None))
        return dict(found) if found["offered"] else {}
    return {}


def has_browser() -> bool:
    if os.environ.get("BROWSER"):
        return True
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return bool(has_screen) and "SSH_CONNECTION" not in os.environ


def post(url: str, step: str, timeout: float = network.TIMEOUT_S, **body: object) -> Any:
    route, data = f"permafrost/signin/{step}", json.dumps(body).encode()
    return network.parsed(network.ask(url, route, "", None, "POST", data, timeout))


def by_device(url: str) -> Any:
    begun, deadline = post(url, "begin", device=True), time.monotonic() + WAIT_S
    code, interval = printable(begun["user_code"]), int(begun["interval"])
    click.echo(f"On any device, open {_address(begun)} and give the code {code}", err=True)
    while time.monotonic() < deadline:
        time.sleep(interval)
        if "waiting" not in (found := post(url, "finish", ticket=begun["ticket"])):
            return found
        interval += 5 * (found["waiting"] == "slow_down")
    raise click.ClickException(_TOO_LATE)


def by_browser(url: str) -> Any:
    answers: SimpleQueue[dict[str, str]] = SimpleQueue()

    class Callback(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            answer = dict(parse_qsl(urlsplit(self.path).query))
            is_ours = answer.get("state") == begun["state"]
            self.send_response(200 if is_ours else 404)
            self.send_header("content-type", "text/plain")
            self.end_headers()
            if is_ours:
                self.wfile.write(b"You can close this tab, and go back to the terminal.\n")
                answers.put(answer)

        def log_message(self, format: str, *args: Any) -> None:
            """It would print the code."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Callback) as server:
        begun = post(url, "begin", port=server.server_port)
        click.echo(f"Sign in at {(address := _address(begun))}", err=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        if has_browser():  # one may not return until it is closed
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        try:
            answer = answers.get(timeout=WAIT_S)
        except Empty:
            raise click.ClickException(_TOO_LATE) from None
        finally:
            server.shutdown()
    if "code" not in answer:
        why = printable(answer.get("error", "no code")[:40])
        raise click.ClickException(f"The identity provider refused the sign-in ({why}).")
    return post(url, "finish", ticket=begun["ticket"], state=answer["state"], code=answer["code"])


def _address(begun: Any) -> str:
    """Another scheme could make the browser start a program."""
    if not is_private(address := str(begun["url"])):
        raise click.ClickException("The address to sign in at does not start with https://.")
    return printable(address)
