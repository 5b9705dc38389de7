"""Checks the set-up of the clients that a developer uses, and says nothing of the others."""

import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from permafrost.cli import claude_code
from permafrost.cli.claude_code import Finding
from permafrost.cli.claude_settings import Settings
from permafrost.doctor.clients import CLAUDE_CODE, OTHER


def has_claude_code(environ: Mapping[str, str]) -> bool:
    return shutil.which("claude", path=environ.get("PATH", "")) is not None


def uses_claude_code(environ: Mapping[str, str], settings: Settings, seen: list[str]) -> bool:
    """`seen` names the clients whose requests have come. One that bypasses us is not among them."""
    if CLAUDE_CODE.name in seen or "CLAUDECODE" in environ:  # it sets that for its commands
        return True
    return not seen and (bool(settings.env) or has_claude_code(environ))


def examine(
    url: str,
    environ: Mapping[str, str],
    settings: Settings,
    stats: Mapping[str, Any],
    seen: list[str],
) -> Iterator[Finding]:
    if uses_claude_code(environ, settings, seen):
        return claude_code.examine(url, environ, settings, stats)
    return claude_code.about_the_service(url, stats)


def all_is_well(url: str, environ: Mapping[str, str], settings: Settings, seen: list[str]) -> str:
    """What to say if nothing serious was found."""
    if uses_claude_code(environ, settings, seen):
        return f"{CLAUDE_CODE.name} goes through {url}."
    if not seen:
        return f"No request has come yet. See that your client's base URL begins with {url}."
    names = ("your client" if name == OTHER.name else name for name in seen)
    return f"Requests from {' and '.join(names)} go through {url}."
