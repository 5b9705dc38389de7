"""Finds the caller's key in a request, and gives it names that are safe to keep."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from typing import Literal
from urllib.parse import parse_qsl

from permafrost.dialects.refusal import Refusal

Share = Literal["org", "team", "developer"]

KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key")
ISSUED_PREFIX = b"pf-"


def presented(header: Callable[[bytes], Sequence[bytes]], query: bytes) -> list[bytes]:
    """Every key in the request, in the order of precedence."""
    values = [value for name in KEY_HEADERS for value in header(name)]
    values += [v.encode() for k, v in parse_qsl(query.decode("latin-1")) if k == "key"]
    words = (value.split() for value in values)
    return [parts[-1] for parts in words if parts and parts[-1].lower() != b"bearer"]


def identify(keys: Sequence[bytes], salt: bytes) -> str:
    """The id of the caller's key: a salted fingerprint, which is all that is logged or stored."""
    if not keys:
        raise Refusal(401, "No API key was sent. Set ANTHROPIC_AUTH_TOKEN to your DeepSeek key.")
    if any(key.startswith(ISSUED_PREFIX) for key in keys):
        raise Refusal(401, "This service did not issue that pf- key. Use your own DeepSeek key.")
    return "own-" + hmac.digest(salt, keys[0], "sha256")[:8].hex()


def cache_group(share: Share, key_id: str) -> str:
    """The opaque `user_id` of those who share a provider cache. A key with no team is alone."""
    group = "org" if share == "org" else f"key {key_id}"
    return hashlib.sha256(f"permafrost {group}".encode()).hexdigest()[:32]
