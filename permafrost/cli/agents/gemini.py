"""Gemini CLI takes its address and headers from variables, if it signs in with an API key."""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import click

from permafrost.cli import discovery
from permafrost.cli.agents.agent import Access, Agent, Start, flags_in
from permafrost.cli.discovery import GEMINI_BASE, GEMINI_KEY
from permafrost.cli.output import warn
from permafrost.warmth.endings import RUN_HEADER

HEADERS, BY_KEY = "GEMINI_CLI_CUSTOM_HEADERS", "gemini-api-key"
SYSTEM_SETTINGS = {
    "darwin": "/Library/Application Support/GeminiCli/settings.json",
    "win32": r"C:\ProgramData\gemini-cli\settings.json",
}.get(sys.platform, "/etc/gemini-cli/settings.json")

# Its settings may have comments, so they are not read as JSON.
_METHOD = re.compile(r'(?m)^(?![ \t]*//).*?"(?:selectedType|enforcedType)"\s*:\s*"([^"]+)"')
_SANDBOX = re.compile(r'(?m)^(?![ \t]*//).*?"sandbox"\s*:\s*(?:true|"[a-z]|\{)')
_NEXT_HEADER = re.compile(r",(?=\s*[\w-]+\s*:)")


def _set_up(access: Access, arguments: Sequence[str], environ: Mapping[str, str]) -> Start:
    users = Path(environ.get("GEMINI_CLI_HOME") or Path.home(), ".gemini/settings.json")
    system = Path(environ.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or SYSTEM_SETTINGS)
    files = {path: _read(path) for path in (users, Path.cwd() / ".gemini/settings.json", system)}
    is_boxed = (
        environ.get("GEMINI_SANDBOX", "").lower() not in ("", "0", "false")
        or not {"-s", "--sandbox", "--sandbox=true"}.isdisjoint(flags_in(arguments))
        or any(map(_SANDBOX.search, files.values()))
    )
    for path, text in files.items():
        # The override beats only the user's file, and does not reach into the sandbox.
        if (path != users or is_boxed) and (others := set(_METHOD.findall(text)) - {BY_KEY}):
            raise click.ClickException(
                f"{path} has Gemini CLI sign in by {min(others)}, which would bypass Permafrost. "
                f"Change that to {BY_KEY}."
            )
    variables: dict[str, str | None] = {
        GEMINI_BASE: access.url,
        GEMINI_KEY: access.key,
        "GOOGLE_API_KEY": None,
        HEADERS: _headers(access, environ) or None,
    }
    if BY_KEY not in _METHOD.findall(files[users]):
        variables["GEMINI_CLI_AUTH_OVERRIDE"] = BY_KEY
    if access.key_command:
        warn("Gemini CLI cannot renew your key. When it is refused, start again with --resume.")
    return Start(arguments, variables)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", errors="replace")
    return ""


def _headers(access: Access, environ: Mapping[str, str]) -> str:
    """Gemini CLI names no session, so each run is one. Another gateway's headers are dropped."""
    ours = dict(access.headers)
    if run := ours.get(RUN_HEADER):
        ours["x-session-id"] = run
    given = environ.get(HEADERS, "")
    if not discovery.is_same(environ.get(GEMINI_BASE) or access.url, access.url):
        given = ""
    pairs = (each.partition(":") for each in _NEXT_HEADER.split(given.partition(RUN_HEADER)[0]))
    theirs = {name.strip().lower(): value.strip(" ,") for name, _, value in pairs if value}
    # Ours come last, beginning with the run's id, so a run inside this one can cut them off.
    merged = theirs | {name: value for name, value in ours.items() if name not in theirs}
    return ", ".join(f"{name}: {value}" for name, value in merged.items())


GEMINI_CLI = Agent("Gemini CLI", "gemini", "@google/gemini-cli", ("gemini",), _set_up)
