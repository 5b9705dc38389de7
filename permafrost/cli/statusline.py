"""`permafrost-statusline`: a program of its own, so that it starts in hundredths of a second.

With --guard it is the plugin's check before each prompt, which has to be as quick. With
--session-end it is the plugin's word to the service that a session needs no more replays, and with
--project its word on which project a session is for.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from urllib.parse import quote, urlsplit

from permafrost.cli import discovery
from permafrost.tenants import proof

TIMEOUT_S = 1
GUARD_S = 10
BLOCKED = 3  # the exit status
OFF = "\u2744 permafrost: off"


def main() -> None:
    if sys.argv[1:] == ["--guard"]:
        sys.exit(_guard(os.environ))
    if sys.argv[1:] == ["--session-end"]:
        _session_end(os.environ)
        return
    if sys.argv[1:] == ["--project"]:
        _name_project(os.environ)
        return
    sys.stdout.buffer.write(f"{_line(os.environ)}\n".encode())


def _guard(environ: discovery.Environ) -> int:
    url = environ.get(discovery.BASE_URL, "")
    secret = discovery.secret_for(url, environ)
    if secret is None or not discovery.is_same(url, discovery.asked_url(environ)):
        return 0
    with suppress(OSError, ValueError), _connect(url, GUARD_S) as connection:
        if proof.is_given(connection, secret):
            return 0
    sys.stderr.write(
        f"Permafrost held this prompt back: your own service does not answer at {url}. Run "
        "`permafrost up` in a terminal, or go on with `permafrost wrap --continue`.\n"
    )
    return BLOCKED


def _session_end(environ: discovery.Environ) -> None:
    url = discovery.service_url(environ)
    if discovery.is_same(environ.get(discovery.BASE_URL, ""), url):
        with suppress(ValueError, TypeError, KeyError, OSError):
            session = quote(json.load(sys.stdin.buffer)["session_id"])
            end_replays(url, discovery.key_for(url, environ), f"session={session}")


def _name_project(environ: discovery.Environ) -> None:
    from pathlib import Path

    from permafrost.cli.custom_headers import names_project, project_in

    url = discovery.service_url(environ)
    is_routed = discovery.is_same(environ.get(discovery.BASE_URL, ""), url)
    if is_routed and not names_project(environ.get(discovery.HEADERS, "")):
        with suppress(ValueError, TypeError, KeyError, OSError):
            event = json.load(sys.stdin.buffer)
            if project := project_in(Path(environ.get("CLAUDE_PROJECT_DIR") or event["cwd"])):
                query = f"session={quote(event['session_id'])}&name={project}"
                key, secret = discovery.key_for(url, environ), discovery.secret_for(url, environ)
                _ask("POST", f"{url}/permafrost/project?{query}", key, secret, TIMEOUT_S)


def end_replays(url: str, key: str | None, query: str) -> None:
    """Nobody waits for this, or hears if it fails."""
    with suppress(OSError, ValueError):
        secret = discovery.secret_for(url, os.environ)
        _ask("DELETE", f"{url}/permafrost/replays?{query}", key, secret, GUARD_S)


def _line(environ: discovery.Environ) -> str:
    url, session = discovery.service_url(environ), ""
    if not discovery.is_same(environ.get("ANTHROPIC_BASE_URL") or url, url):
        return OFF  # this session goes elsewhere
    with suppress(ValueError, TypeError, KeyError, OSError):
        session = "" if sys.stdin.isatty() else quote(json.load(sys.stdin.buffer)["session_id"])
    with suppress(OSError, ValueError):
        key, secret = discovery.key_for(url, environ), discovery.secret_for(url, environ)
        line = _ask("GET", f"{url}/permafrost/statusline?session={session}", key, secret, TIMEOUT_S)
        if line.startswith(OFF[0]) and line.isprintable():
            return line
    return OFF


def _ask(method: str, url: str, key: str | None, secret: bytes | None, timeout: float) -> str:
    """Importing `http.client` would take as long as all the rest of this program."""
    parts = urlsplit(url)
    lines = (
        f"{method} {parts.path}?{parts.query} HTTP/1.0",
        f"Host: {parts.netloc}",
        f"x-api-key: {key or ''}",
        *["Content-Length: 0"] * (method == "POST"),
    )
    if not all(map(str.isprintable, lines)):
        return ""
    with _connect(url, timeout) as connection:
        if secret is not None and not proof.is_given(connection, secret):
            return ""
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection.makefile("rb").read(4096).partition(b"\r\n\r\n")[2].decode()


def _connect(url: str, timeout: float) -> socket.socket:
    parts, secure = urlsplit(url), url.startswith("https:")
    address = (parts.hostname or "").encode("ascii"), parts.port or (443 if secure else 80)
    connection = socket.create_connection(address, timeout)  # type: ignore[arg-type]
    if not secure:
        return connection
    import ssl

    return ssl.create_default_context().wrap_socket(connection, server_hostname=parts.hostname)
