"""What Claude Code should be given, and what is wrong with what it has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from permafrost.cli.claude_settings import Settings, read_settings
from permafrost.cli.discovery import BASE_URL, SECRETS, is_loopback, is_same, key_for
from permafrost.providers.for_clients import CLAUDE_KEY, StandIn, told_by

_CLOUDS = "BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"
# Each of these sends requests elsewhere, whatever the base URL.
BYPASSES = (*(f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS), "ANTHROPIC_UNIX_SOCKET")
NO_PROXY = "NO_PROXY", "no_proxy"

_LONG_CONTEXT = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
)
_HELPERS = ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL")
MODEL_VARIABLES = (*_LONG_CONTEXT, *_HELPERS)


@dataclass(frozen=True)
class Finding:
    serious: bool
    message: str


def claude_codes_key(url: str, environ: Mapping[str, str]) -> str | None:
    """The one that Claude Code would send. A project's settings cannot choose where it goes."""
    return key_for(url, environ, read_settings(environ, Path.cwd()).layers)


def no_proxy(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Without these, Claude Code asks HTTPS_PROXY even for loopback, and in the clear."""
    hosts = [host for name in NO_PROXY for host in _hosts(environ.get(name, ""))]
    host = urlsplit(url).hostname or ""
    hosts += ["localhost", "127.0.0.1", "::1", host, *([f"[{host}]"] if ":" in host else [])]
    return dict.fromkeys(NO_PROXY, "*" if "*" in hosts else ",".join(dict.fromkeys(hosts)))


def is_proxied(url: str, env: Mapping[str, str]) -> bool:
    proxies = ("http_proxy", "https_proxy", "all_proxy")
    lists = [_hosts(env[name]) for name in NO_PROXY if env.get(name)] or [[]]
    exempt = all({"*", urlsplit(url).hostname} & set(hosts) for hosts in lists)
    return not exempt and any(value for name, value in env.items() if name.lower() in proxies)


def managed_conflict(url: str, wanted: Mapping[str, str], managed: Mapping[str, str]) -> str | None:
    """A managed setting that would send the wrong key, or send it to the wrong place."""
    if not is_same(managed.get(BASE_URL, url), url):
        return BASE_URL
    if bypasses := _bypasses(managed):
        return bypasses[0]
    if is_loopback(url) and is_proxied(url, {**wanted, **managed}):
        return next(name for name in NO_PROXY if name in managed)
    return next((n for n in SECRETS if n in managed and managed[n] != wanted.get(n, "")), None)


def _hosts(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _bypasses(env: Mapping[str, str]) -> list[str]:
    return [name for name in BYPASSES if env.get(name, "").lower() not in ("", "0", "false")]


def chosen_model(arguments: Sequence[str], environ: Mapping[str, str], settings: Settings) -> str:
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith("--model=") else [word])
    ]
    asked = [name for flag, name in pairwise(words) if flag == "--model"]
    return next(iter(asked[-1:]), "") or environ.get("ANTHROPIC_MODEL") or settings.model


def tool_search_saves(billed: StandIn, stats: Mapping[str, Any]) -> bool:
    """Tool search keeps the head small, but each tool that it loads may break the prefix."""
    setting = stats.get("late_tools")
    is_found = setting == "auto" and billed.name in stats.get("inline_models", ())
    inline = (is_found or setting in ("inline", "text")) and stats.get("mode") == "aggressive"
    return inline or billed.loads_tools_in_place


def defaults(model: str, stats: Mapping[str, Any]) -> dict[str, str]:
    """`model` is the user's choice, if any. `stats` are the service's, if it could be asked."""
    values = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    }
    if stats.get("confines_calls"):  # a tool that a search loads would have to change the head
        values["ENABLE_TOOL_SEARCH"] = "false"
    if not (billed := told_by(stats).serving(stats.get("model") or model)):
        return values
    name = billed.name
    values |= dict.fromkeys(_LONG_CONTEXT[bool(model) :], f"{name}[1m]") | dict.fromkeys(
        _HELPERS, name
    )
    return {"ENABLE_TOOL_SEARCH": str(tool_search_saves(billed, stats)).lower()} | values


def about_the_service(url: str, stats: Mapping[str, Any]) -> Iterator[Finding]:
    """These hold for any client."""
    if url.startswith("http:") and not is_loopback(url):
        yield Finding(False, "The service is reached by plain HTTP. Ask the operator for TLS.")
    if stats.get("prompts_are_dumped"):
        yield Finding(
            False, "The operator has set dump_dir, so whole prompts are saved on the box."
        )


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

    for name in _bypasses(env):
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
    if is_loopback(url) and is_proxied(url, env):
        yield Finding(
            True,
            "A plain `claude` here sends your key and prompts to your HTTP proxy. Add "
            f"{urlsplit(url).hostname} to NO_PROXY, or start it with `permafrost wrap`.",
        )
    yield from about_the_service(url, stats)
    if env.get("CLAUDE_CODE_GATEWAY_HINT_HEADERS") != "1":
        yield Finding(
            False, "Set CLAUDE_CODE_GATEWAY_HINT_HEADERS=1, so that side requests are known."
        )
    facts = told_by(stats)
    if not facts.stand_ins:
        return
    if not facts.takes_claude_keys and any(
        env.get(name, "").startswith(CLAUDE_KEY)
        for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    ):
        yield Finding(
            True,
            "A key for Anthropic is set, so this service, which goes to "
            "another provider, will refuse. Unset it.",
        )
    model = chosen_model(arguments, env, settings) or "opus"  # Claude Code's own default
    billed = facts.serving(stats.get("model") or model)
    if billed and env.get("ENABLE_TOOL_SEARCH") != "false" and not tool_search_saves(billed, stats):
        yield Finding(
            True,
            f"On {billed.name} each tool search breaks the cache. Set ENABLE_TOOL_SEARCH=false.",
        )
    others = [env[name] for name in (*_LONG_CONTEXT, "CLAUDE_CODE_SUBAGENT_MODEL") if env.get(name)]
    if not stats.get("model") and len({facts.serving(name) for name in (model, *others)}) > 1:
        yield Finding(
            False, "Your model settings name more than one model, and each has its own cache."
        )
    if not env.get("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"):
        yield Finding(
            False, "Set CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1, to spare side requests."
        )
