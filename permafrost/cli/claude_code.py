"""What Claude Code should be given, and what is wrong with what it has."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from permafrost.cli.whereabouts import is_loopback, is_same, key_for
from permafrost.profiles import DEEPSEEK, OTHER, Model

BASE_URL = "ANTHROPIC_BASE_URL"
OTHER_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")

_LONG_CONTEXT = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
)
_HELPERS = ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL")


@dataclass
class Settings:
    """From Claude Code's settings files. Their `env` beats the process's own."""

    env: dict[str, str] = field(default_factory=dict)
    source: dict[str, Path] = field(default_factory=dict)
    model: str = ""
    has_key_helper: bool = False

    def for_service(self, url: str) -> dict[str, str]:
        """Without the keys and models that were meant for another gateway."""
        base = self.env.get(BASE_URL, url)
        ours = is_same(base, url) or is_same(base, f"{DEEPSEEK.url}/anthropic")
        return {n: v for n, v in self.env.items() if ours or not n.startswith("ANTHROPIC_")}


@dataclass(frozen=True)
class Finding:
    serious: bool
    message: str


def read_settings(environ: Mapping[str, str], folder: Path) -> Settings:
    user = Path(environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    found = Settings()
    for path in (
        user / "settings.json",
        folder / ".claude/settings.json",
        folder / ".claude/settings.local.json",
    ):
        with suppress(
            OSError, ValueError, AttributeError
        ):  # Claude Code reports such a file itself
            values = json.loads(path.read_bytes())
            env = {name: str(value) for name, value in values.get("env", {}).items()}
            found.env |= env
            found.source |= dict.fromkeys(env, path)
            found.model = str(values.get("model") or found.model)
            found.has_key_helper |= bool(values.get("apiKeyHelper"))
    return found


def callers_key(url: str, environ: Mapping[str, str]) -> str | None:
    """The one that Claude Code would send. A project's settings cannot choose where it goes."""
    theirs = read_settings(environ, Path.cwd()).for_service(url)
    names = theirs.keys() & {"ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"}
    return key_for(url, {**environ, **{name: theirs[name] for name in names}})


def chosen_model(arguments: Sequence[str], environ: Mapping[str, str], settings: Settings) -> str:
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith("--model=") else [word])
    ]
    asked = [name for flag, name in pairwise(words) if flag == "--model"]
    return next(iter(asked[-1:]), "") or environ.get("ANTHROPIC_MODEL") or settings.model


def billed_as(name: str) -> Model:
    """A name such as `opus` is short for one of Claude's."""
    name = name.removesuffix("[1m]")
    model = DEEPSEEK.model(name)
    return DEEPSEEK.model(f"claude-{name}") if model is OTHER else model


def search_pays(model: str, stats: Mapping[str, Any]) -> bool:
    """Tool search keeps the head small, but on Pro each tool that it loads breaks the prefix."""
    inline = stats.get("late_tools") in ("inline", "text") and stats.get("mode") == "aggressive"
    return inline or billed_as(stats.get("model") or model).loads_tools_in_place


def defaults(model: str, stats: Mapping[str, Any]) -> dict[str, str]:
    """`model` is the user's choice, if any. `stats` are the service's, if it could be asked."""
    values = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    }
    if stats.get("provider", "deepseek") != "deepseek":
        return values
    name = billed_as(stats.get("model") or model).name
    values |= dict.fromkeys(_LONG_CONTEXT[bool(model) :], f"{name}[1m]") | dict.fromkeys(
        _HELPERS, name
    )
    return values | {"ENABLE_TOOL_SEARCH": str(search_pays(model, stats)).lower()}


def examine(
    url: str,
    environ: Mapping[str, str],
    settings: Settings,
    stats: Mapping[str, Any],
    arguments: Sequence[str] = (),
) -> Iterator[Finding]:
    """Judges a `claude` that is started with this environment."""
    env = {**environ, **settings.env}

    def where(name: str) -> str:
        return f"{name}, in {settings.source[name]}," if name in settings.source else name

    for name in (name for name in OTHER_CLOUDS if env.get(name, "") not in ("", "0", "false")):
        yield Finding(True, f"{where(name)} bypasses the proxy whatever the base URL. Unset it.")
    if not env.get(BASE_URL):
        how = "Start it with `permafrost wrap`, or see `permafrost env`."
        yield Finding(
            True, f"{BASE_URL} is not set, so a plain `claude` here bypasses the proxy. {how}"
        )
        return
    if not is_same(env[BASE_URL], url):
        shown = env[BASE_URL].rpartition("@")[2].partition("?")[0]
        yield Finding(
            True, f"{where(BASE_URL)} is {shown}, which bypasses the proxy. Set it to {url}."
        )
        return
    if url.startswith("http:") and not is_loopback(url):
        yield Finding(False, "The service is reached by plain HTTP. Ask the operator for TLS.")
    if stats.get("prompts_are_dumped"):
        yield Finding(
            False, "The operator has set dump_dir, so whole prompts are saved on the box."
        )
    if env.get("CLAUDE_CODE_GATEWAY_HINT_HEADERS") != "1":
        yield Finding(
            False, "Set CLAUDE_CODE_GATEWAY_HINT_HEADERS=1, so that side requests are known."
        )
    if stats.get("provider", "deepseek") != "deepseek":
        return
    if any(
        env.get(name, "").startswith("sk-ant-")
        for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    ):
        yield Finding(
            True,
            "A key for Anthropic is set, so this service, which goes to "
            "DeepSeek, will refuse. Unset it.",
        )
    model = chosen_model(arguments, env, settings) or "opus"  # Claude Code's own default
    if env.get("ENABLE_TOOL_SEARCH") != "false" and not search_pays(model, stats):
        yield Finding(
            True,
            "On deepseek-v4-pro each tool search breaks the cache. Set ENABLE_TOOL_SEARCH=false.",
        )
    others = [env[name] for name in (*_LONG_CONTEXT, "CLAUDE_CODE_SUBAGENT_MODEL") if env.get(name)]
    if not stats.get("model") and len({billed_as(name).name for name in (model, *others)}) > 1:
        yield Finding(
            False, "Your model settings name both Pro and Flash, and each has its own cache."
        )
    if not env.get("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"):
        yield Finding(
            False, "Set CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1, to spare side requests."
        )
