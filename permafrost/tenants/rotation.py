"""A key's secrets: how a new one is made, and when each old one stops working."""

import hmac
from datetime import date, tzinfo
from math import inf

from permafrost.tenants import keys, periods
from permafrost.tenants.records import Hash, Key

MAX_OVERLAPPING = 4


def first_id(seed: bytes) -> str:
    return f"key-{hmac.digest(seed, b'id', 'sha256')[:6].hex()}"


def secret_after(last: Hash | None, seed: bytes) -> str:
    """It depends on the secret that it replaces, so a seed used again brings back no old one."""
    message = f"secret {last.sha256 if last else ''}".encode()
    return keys.ISSUED_PREFIX.decode() + hmac.digest(seed, message, "sha256")[:24].hex()


def is_current(key: Key, secret: str) -> bool:
    return key.hashes[-1:] == (Hash(keys.hashed(secret.encode())),)


def end_of(expires: date | None, zone: tzinfo | None) -> float:
    return periods.end_of(expires, zone) if expires and expires < date.max else inf


def old_ends(key: Key, now: float, zone: tzinfo | None) -> list[float]:
    """When each secret stops that was rotated out and still works, the oldest first."""
    if key.person or key.revoked_at is not None:
        return []
    ends = (min(h.until, end_of(key.expires, zone)) for h in key.hashes if h.until is not None)
    return [end for end in ends if end > now]


def ended_by(hashes: tuple[Hash, ...], end: float) -> tuple[Hash, ...]:
    """No old secret outlasts `end`. The current one is left alone."""
    return tuple(h if h.until is None else Hash(h.sha256, min(h.until, end)) for h in hashes)


def rotated(key: Key, secret: str, now: float, until: float) -> tuple[Hash, ...]:
    *earlier, last = key.hashes
    old = ended_by((*earlier, Hash(last.sha256, until)), until)[-MAX_OVERLAPPING:]
    if key.is_foreign and key.hashes[MAX_OVERLAPPING:]:  # if forgotten, it would be forwarded
        old = (Hash(earlier[0].sha256, min(now, earlier[0].until or 0)), *old)
    return (*old, Hash(keys.hashed(secret.encode())))
