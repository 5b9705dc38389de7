"""`permafrost-statusline`: a program of its own, so that it starts in hundredths of a second."""

import json
import os
import socket
import sys
from contextlib import suppress
from urllib.parse import quote, urlsplit

from permafrost.cli import whereabouts

TIMEOUT_S = 1
OFF = "\u2744 permafrost: off"


def main() -> None:
    sys.stdout.buffer.write(f"{_line(os.environ)}\n".encode())


def _line(environ: whereabouts.Environ) -> str:
    url, session = whereabouts.service_url(environ), ""
    if not whereabouts.is_same(environ.get("ANTHROPIC_BASE_URL") or url, url):
        return OFF  # this session goes elsewhere
    with suppress(ValueError, TypeError, KeyError, OSError):
        session = "" if sys.stdin.isatty() else quote(json.load(sys.stdin.buffer)["session_id"])
    with suppress(OSError, ValueError):
        line = _get(
            f"{url}/permafrost/statusline?session={session}", whereabouts.key_for(url, environ)
        )
        if line.startswith(OFF[0]) and line.isprintable():
            return line
    return OFF


def _get(url: str, key: str | None) -> str:
    """Importing `http.client` would take as long as all the rest of this program."""
    parts, secure = urlsplit(url), url.startswith("https:")
    lines = (
        f"GET {parts.path}?{parts.query} HTTP/1.0",
        f"Host: {parts.netloc}",
        f"x-api-key: {key or ''}",
    )
    if not all(map(str.isprintable, lines)):
        return ""
    address = (parts.hostname or "").encode("ascii"), parts.port or (443 if secure else 80)
    connection = socket.create_connection(address, TIMEOUT_S)  # type: ignore[arg-type]
    if secure:
        import ssl

        connection = ssl.create_default_context().wrap_socket(
            connection, server_hostname=parts.hostname
        )
    with connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection.makefile("rb").read(4096).partition(b"\r\n\r\n")[2].decode()
