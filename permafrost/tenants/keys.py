"""Finds the keys in a request, and gives a key forms that are safe to keep."""

import hashlib
import hmac
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote_to_bytes

KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"x-litellm-api-key")
PROBE = "(probe)"  # in place of a key's id, for the probe's calls
ISSUED_PREFIX = b"pf-"
SIGNED_IN_PREFIX = b"pf-sso-"
SIGNED_OUT = b"pf-sso-ended"  # what the key helper prints when it has no key
OWN_PREFIX = "own-"
TOKEN_PREFIX = "token-"  # of a named token's id
MIN_LENGTH = 20

_FINGERPRINT = re.compile(rf"{OWN_PREFIX}[0-9a-f]{{16}}")
_LITELLM = re.compile(rb"sk-[\w-]{22}")


def presented(header: Callable[[bytes], Sequence[bytes]], query: bytes) -> list[bytes]:
    """Every key in the request, in the order of precedence."""
    values = [value for name in KEY_HEADERS for value in header(name)]
    values += [unquote_to_bytes(p.partition(b"=")[2]) for p in query.split(b"&") if is_key(p)]
    words = (word.strip(b"\"'") for value in values for word in value.replace(b",", b" ").split())
    return [word for word in words if word and word.lower() not in (b"bearer", b"basic")]


def is_key(pair: bytes) -> bool:
    return unquote_to_bytes(pair.partition(b"=")[0]) == b"key"


def is_issued(secret: bytes) -> bool:
    """Whether its shape shows it to be ours, or LiteLLM's. No provider takes either."""
    return secret.startswith(ISSUED_PREFIX) or is_litellms(secret)


def is_litellms(secret: bytes) -> bool:
    return _LITELLM.fullmatch(secret) is not None


def hashed(key: bytes) -> str:
    """An issued key is long and random, so a fast hash with no salt is enough."""
    return hashlib.sha256(key).hexdigest()


def token_hash(token: bytes) -> str:
    """Apart from the keys' hashes, so that a named token can never pass for a key."""
    return hashed(b"token " + token)


def fingerprint(key: bytes, salt: bytes) -> str:
    """The id of a developer's own key."""
    return OWN_PREFIX + hmac.digest(salt, key, "sha256")[:8].hex()


def is_fingerprint(key_id: str) -> bool:
    return _FINGERPRINT.fullmatch(key_id) is not None
