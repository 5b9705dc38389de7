"""The lines that `wrap` adds to Claude Code's custom headers: the run's id, and the project."""

import re
import subprocess
from pathlib import Path
from urllib.parse import quote

from permafrost.tenants import projects
from permafrost.warmth.endings import RUN_HEADER

GIT_S = 3

# Our project follows the run's id, and one that the user set comes before it.
_OURS = re.compile(rf"(?m)^{RUN_HEADER}.*\n?(?:{projects.HEADER}:.*\n?)?")
_PROJECT = re.compile(rf"(?im)^\s*{projects.HEADER}\s*:")


def with_ours(theirs: str, run: str, folder: Path) -> str:
    project = "" if names_project(theirs) else project_in(folder)
    lines = theirs.rstrip(), f"{RUN_HEADER}: {run}", project and f"{projects.HEADER}: {project}"
    return "\n".join(filter(None, lines))


def names_project(headers: str) -> bool:
    return _PROJECT.search(headers) is not None


def without_ours(headers: str) -> str:
    return _OURS.sub("", headers).rstrip()


def project_in(folder: Path) -> str:
    """From the remote `origin`, or else the first, in ASCII. It is empty if there is none."""
    try:
        listed = subprocess.run(
            ["git", "remote", "-v"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_S,
            check=False,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""
    urls = dict(re.findall(r"(?m)^(\S+)\t(.+) \(fetch\)", listed))
    return quote(projects.from_remote(urls.get("origin") or next(iter(urls.values()), "")))
