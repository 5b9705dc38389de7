"""Where the caller's service is, and which key to show it.

The status line imports this, so it imports only what is quick.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from permafrost.tenants.proof import SECRET_FILE

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", "8787"
LOGIN_FILE, RECORD_FILE, ENGINE_KEY_FILE = "login.json", "proxy.json", "engine-key.json"

BASE_URL, TOKEN, API_KEY = "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"
HEADERS, HELPER = "ANTHROPIC_CUSTOM_HEADERS", "apiKeyHelper"
OWN_BASE, OWN_KEY = "PERMAFROST_BASE", "PERMAFROST_KEY"
GEMINI_BASE, GEMINI_KEY = "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"
KEYS = TOKEN, API_KEY
SECRETS = *KEYS, HEADERS, HELPER
# With no key, Claude Code would send its own login to the provider. The service refuses this.
NO_KEY = "pf-no-key-was-set"
# How the key of a sign-in begins, and what stands in for it once that has ended.
SIGNED_IN, SIGNED_OUT = "pf-sso-", "pf-sso-ended"
HELPER_COMMAND = "print-key"

Environ = Mapping[str, str]

_LOOPBACK = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")
_BASES = ("/api/anthropic", "/apps/anthropic", "/anthropic")  # the service answers under these too
_PROVIDERS = ("https://api.deepseek.com/anthropic", "https://api.anthropic.com")


def home(environ: Environ) -> Path:
    return Path(os.path.expanduser(environ.get("PERMAFROST_HOME") or "~/.permafrost"))  # noqa: PTH111


def stored(environ: Environ, name: str) -> dict[str, str]:
    """What one of our own small files holds. One that is missing or spoilt holds nothing."""
    try:
        return {k: str(v) for k, v in json.loads((home(environ) / name).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def asked_url(environ: Environ) -> str:
    """Where the caller's own service should be, if the port is free."""
    host = (environ.get("PERMAFROST_HOST") or DEFAULT_HOST).strip("[]")
    host = DEFAULT_HOST if host == "localhost" else host  # which is also ::1, where it is not
    port = environ.get("PERMAFROST_PORT") or DEFAULT_PORT
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def local_url(environ: Environ) -> str:
    """Where `permafrost up` last started one, unless the variables ask for another place."""
    record, asked = stored(environ, RECORD_FILE), asked_url(environ)
    chosen = environ.get("PERMAFROST_HOST") or environ.get("PERMAFROST_PORT")
    return asked if chosen and asked != record.get("asked") else record.get("url") or asked


def shared_url(environ: Environ) -> str | None:
    """The service that somebody else runs, if one is configured."""
    local = environ.get("PERMAFROST_HOST") or environ.get("PERMAFROST_PORT")
    url = environ.get("PERMAFROST_URL") or (
        None if local else stored(environ, LOGIN_FILE).get("url")
    )
    return url and url.strip().rstrip("/")


def service_url(environ: Environ) -> str:
    return shared_url(environ) or local_url(environ)


def is_named(url: str, environ: Environ) -> bool:
    """Whether the caller chose this service. A port on this machine can be anybody's."""
    names = [environ.get("PERMAFROST_URL"), stored(environ, LOGIN_FILE).get("url")]
    if not is_loopback(asked := asked_url(environ)):
        names.append(asked)
    return any(name and is_same(url, name) for name in names)


def secret_for(url: str, environ: Environ) -> bytes | None:
    """What the service must prove that it knows before it is sent anything. None if it need not."""
    if is_named(url, environ):
        return None
    try:
        return (home(environ) / SECRET_FILE).read_bytes().strip()
    except OSError:
        return b""


def variables_for(url: str, environ: Environ, files: Sequence[Environ] = ()) -> dict[str, str]:
    """The environment under Claude Code's settings files, without what is another gateway's.

    A key belongs to the base URL that is set beside it. One with none beside it is this service's
    only if there is no login, and either Permafrost issued it or no other gateway is named.
    """
    record, layers = stored(environ, RECORD_FILE), [environ, *files]
    ours = [url, *_PROVIDERS, environ.get("PERMAFROST_UPSTREAM", "")]
    if is_same(url, record.get("url", "")):
        ours += [record.get("asked", ""), record.get("upstream", "")]
    bases = [layer.get(BASE_URL, "") for layer in layers]
    others = {base for base in bases if base and not any(is_same(base, own) for own in ours)}
    unwanted = {*KEYS, HELPER} if login_key(url, environ) else set()
    values: dict[str, str] = {}
    for layer, base in zip(layers, bases, strict=True):
        if base in others:
            dropped = {HELPER, *(name for name in layer if name.startswith("ANTHROPIC_"))}
        elif is_same(base, url):
            dropped = set()
        elif others and not base:
            issued = {name for name in KEYS if layer.get(name, "").startswith("pf-")}
            dropped = set(SECRETS) - issued | unwanted
        else:
            dropped = unwanted
        if unwanted:  # a copy of a sign-in's key soon expires, and the login has the latest
            dropped = dropped | {name for name in KEYS if layer.get(name, "").startswith(SIGNED_IN)}
        values |= {name: value for name, value in layer.items() if name not in dropped}
    return values


def key_for(url: str, environ: Environ, files: Sequence[Environ] = ()) -> str | None:
    values = variables_for(url, environ, files)
    own = values.get(TOKEN) or values.get(API_KEY)
    other = permafrost_key(url, environ) or environ.get("DEEPSEEK_API_KEY")
    # A key for Anthropic is often in the environment for other work, and DeepSeek must not get it.
    key = other if other and (own or "").startswith("sk-ant-") else own or other
    return key and key.strip()


def permafrost_key(url: str, environ: Environ) -> str | None:
    """PERMAFROST_KEY, which belongs to the PERMAFROST_BASE beside it, or the login's key."""
    key, base = environ.get(OWN_KEY, "").strip(), environ.get(OWN_BASE)
    login = login_key(url, environ)
    if not base:
        return login or key or None
    is_stale = login and key.startswith(SIGNED_IN)
    return key if key and is_same(base, url) and not is_stale else login


def gemini_key(url: str, environ: Environ) -> str | None:
    """It is often set for other work, so something has to show that it is for this service."""
    key = environ.get(GEMINI_KEY, "").strip()
    if base := environ.get(GEMINI_BASE) or environ.get(OWN_BASE):
        is_meant = is_same(base, url)
    else:  # the caller's own service has to prove itself, and forwards nothing for our commands
        is_meant = key.startswith("pf-") or not is_named(url, environ)
    return key if key and is_meant else None


def login_key(url: str, environ: Environ) -> str | None:
    """A stored key goes only to the service that it was stored for."""
    login = stored(environ, LOGIN_FILE)
    return login.get("key") if is_same(url, login.get("url", "")) else None


def is_same(one: str, other: str) -> bool:
    return _address(one) == _address(other)


def is_loopback(url: str) -> bool:
    first, *others = _address(url)[1].split(".")
    return first == "127" and len(others) == 3 and all(map(str.isdecimal, others))


def _address(url: str) -> tuple[str, str, int, str]:
    try:
        parts = urlsplit(url.strip())
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", url, 0, ""
    host = DEFAULT_HOST if parts.hostname in _LOOPBACK else parts.hostname or ""
    path = parts.path.rstrip("/")
    base = next((base for base in _BASES if path.endswith(base)), "")
    return parts.scheme, host, port, path.removesuffix(base)
