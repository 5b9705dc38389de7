"""Claude Code's settings: the files that it reads, and the one that `wrap` gives it."""

import json
import plistlib
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from xml.parsers.expat import ExpatError

import click

from permafrost.cli import discovery
from permafrost.cli.discovery import HELPER, HELPER_COMMAND, KEYS, NO_KEY, SECRETS, Environ

MANAGED = Path(
    {
        "darwin": "/Library/Application Support/ClaudeCode",
        "win32": r"C:\Program Files\ClaudeCode",
    }.get(sys.platform, "/etc/claude-code")
)
KEPT_S = 90 * 86_400

_PROFILES = Path("/Library/Managed Preferences")
_OURS = "claude-*.json"


@dataclass(frozen=True)
class Source:
    name: str
    content: dict[str, Any]
    managed: bool = False  # by an administrator, and nothing that we set beats it

    @property
    def values(self) -> dict[str, str]:
        """Its variables, and its key helper as if that were one."""
        env, helper = self.content.get("env"), self.content.get(HELPER)
        values = {n: str(v) for n, v in env.items()} if isinstance(env, dict) else {}
        return values | ({HELPER: str(helper)} if helper else {})


@dataclass(frozen=True)
class Settings:
    """A later source beats an earlier one, and each beats the process's own environment."""

    sources: Sequence[Source] = ()

    @property
    def layers(self) -> list[dict[str, str]]:
        return [source.values for source in self.sources]

    @property
    def env(self) -> dict[str, str]:
        return {name: value for layer in self.layers for name, value in layer.items()}

    @property
    def source(self) -> dict[str, str]:
        return {name: source.name for source in self.sources for name in source.values}

    @property
    def model(self) -> str:
        return next((str(m) for s in self.sources[::-1] if (m := s.content.get("model"))), "")

    @property
    def managed(self) -> "Settings":
        return Settings([source for source in self.sources if source.managed])


def read_settings(environ: Environ, folder: Path, given: Source | None = None) -> Settings:
    """`given` is the user's own --settings."""
    moved = environ.get("CLAUDE_CONFIG_DIR")
    paths = (
        Path(moved or Path.home(), ".claude.json"),
        Path(moved or Path.home() / ".claude", "settings.json"),
        folder / ".claude/settings.json",
        *(place / ".claude/settings.local.json" for place in (folder, *_roots(folder))),
    )
    files = [Source(str(path), _read(path)) for path in paths]
    return Settings([*files, *([given] if given else []), *_managed()])


def take_flag(arguments: Sequence[str]) -> tuple[Source | None, list[str]]:
    """Claude Code obeys only the last --settings, so the user's has to be merged into ours."""
    words, others, text = iter(arguments), [], None
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word == "--settings":
            text = next(words, "")
        elif word.startswith("--settings="):
            text = word.partition("=")[2]
        else:
            others.append(word)
    if text is None:
        return None, others
    try:
        content = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise click.ClickException(f"Cannot read what --settings gives: {cause}.") from None
    if not (isinstance(content, dict) and isinstance(content.get("env", {}), dict)):
        raise click.ClickException("What --settings gives, and its `env`, must be JSON objects.")
    return Source("--settings", content), others


def write_flag(environ: Environ, given: Source | None, values: Mapping[str, str]) -> Path:
    """A file, because others could read a key in the list of processes."""
    text = _with(given.content if given else {}, values)
    folder = discovery.home(environ).absolute()
    for old in folder.glob(_OURS):
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - KEPT_S:
                old.unlink()
    path = folder / _OURS.replace("*", sha256(text.encode()).hexdigest()[:16])
    write_private(path, text)
    return path


def erase_keys(environ: Environ) -> None:
    """The files stay, since one may be all that keeps an open session from another base URL."""
    for path in discovery.home(environ).glob(_OURS):
        source = Source(str(path), _read(path))
        held = [name for name in SECRETS if source.values.get(name)]
        if f" {HELPER_COMMAND} " in source.values.get(HELPER, ""):  # ours, which has no key now
            held.remove(HELPER)
        write_private(path, _with(source.content, {n: NO_KEY if n in KEYS else "" for n in held}))


def write_private(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:  # made with mode 0600
            file.write(text)
        Path(file.name).replace(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write to {path.parent}: {error.strerror}.") from None


def _with(content: dict[str, Any], values: Mapping[str, str]) -> str:
    env = {**content.get("env", {}), **values}
    helper = {HELPER: env.pop(HELPER)} if HELPER in env else {}
    return json.dumps(content | helper | {"env": env})


def _read(path: Path) -> dict[str, Any]:
    """Claude Code itself reports a file that is spoilt."""
    with suppress(OSError, ValueError, TypeError, ExpatError):
        data = path.read_bytes()
        return dict(plistlib.loads(data) if path.suffix == ".plist" else json.loads(data))
    return {}


def _roots(folder: Path) -> Iterator[Path]:
    """The top of the git checkout, and of the main one if this is a linked worktree."""
    with suppress(OSError, ValueError, StopIteration):
        root = next(place for place in (folder, *folder.parents) if (place / ".git").exists())
        yield root
        own = root / (root / ".git").read_text().removeprefix("gitdir:").strip()
        yield (own / (own / "commondir").read_text().strip()).resolve().parent


def _managed() -> Iterator[Source]:
    if sys.platform == "win32":
        import winreg

        for hive in (winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE):
            place = r"SOFTWARE\Policies\ClaudeCode"
            with suppress(OSError, ValueError, TypeError), winreg.OpenKey(hive, place) as key:
                yield Source(place, dict(json.loads(winreg.QueryValueEx(key, "Settings")[0])), True)
    for path in (
        MANAGED / "managed-settings.json",
        *sorted(MANAGED.glob("managed-settings.d/[!.]*.json")),
        _PROFILES / "com.anthropic.claudecode.plist",
        _PROFILES / Path.home().name / "com.anthropic.claudecode.plist",
    ):
        yield Source(str(path), _read(path), managed=True)
