"""Where the caller's service is, and which key to show it.

The status line imports this, so it imports only what is quick.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", "8787"
LOGIN_FILE, RECORD_FILE = "login.json", "proxy.json"

Environ = Mapping[str, str]

_LOOPBACK = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")


def home(environ: Environ) -> Path:
    return Path(os.path.expanduser(environ.get("PERMAFROST_HOME") or "~/.permafrost"))  # noqa: PTH111


def stored(environ: Environ, name: str) -> dict[str, str]:
    """What one of our own small files holds. One that is missing or spoilt holds nothing."""
    try:
        return {k: str(v) for k, v in json.loads((home(environ) / name).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def local_url(environ: Environ) -> str:
    """With neither variable, it is where `permafrost up` last started one."""
    host, port = environ.get("PERMAFROST_HOST"), environ.get("PERMAFROST_PORT")
    if not (host or port) and (url := stored(environ, RECORD_FILE).get("url")):
        return url
    host = (host or DEFAULT_HOST).strip("[]")
    return f"http://{f'[{host}]' if ':' in host else host}:{port or DEFAULT_PORT}"


def shared_url(environ: Environ) -> str | None:
    """The service that somebody else runs, if one is configured."""
    local = environ.get("PERMAFROST_HOST") or environ.get("PERMAFROST_PORT")
    url = environ.get("PERMAFROST_URL") or (
        None if local else stored(environ, LOGIN_FILE).get("url")
    )
    return url and url.strip().rstrip("/")


def service_url(environ: Environ) -> str:
    return shared_url(environ) or local_url(environ)


def key_for(url: str, environ: Environ) -> str | None:
    """A stored key goes only to the service that it was stored for."""
    login = stored(environ, LOGIN_FILE)
    own = environ.get("ANTHROPIC_AUTH_TOKEN") or environ.get("ANTHROPIC_API_KEY")
    other = login.get("key") if is_same(url, login.get("url", "")) else None
    other = other or environ.get("DEEPSEEK_API_KEY")
    # A key for Anthropic is often in the environment for other work, and DeepSeek must not get it.
    key = other if other and (own or "").startswith("sk-ant-") else own or other
    return key and key.strip()


def is_same(one: str, other: str) -> bool:
    return _address(one) == _address(other)


def is_loopback(url: str) -> bool:
    return _address(url)[1] == DEFAULT_HOST


def _address(url: str) -> tuple[str, str, int, str]:
    try:
        parts = urlsplit(url.strip())
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", url, 0, ""
    host = DEFAULT_HOST if parts.hostname in _LOOPBACK else parts.hostname or ""
    return parts.scheme, host, port, parts.path.rstrip("/")
