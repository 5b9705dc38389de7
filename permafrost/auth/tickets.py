"""What a sign-in has to remember. Its caller keeps it, sealed, so any node can go on from it."""

import base64
from typing import TypeVar

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Struct

from permafrost.dialects.refusal import Refusal

PENDING_S = 900

T = TypeVar("T", bound=Struct)


class Return(Struct, frozen=True):
    """The `state`: where the browser goes from the callback. Port 0 is the page."""

    port: int


class Pending(Struct, frozen=True):
    is_page: bool
    state: str = ""
    nonce: str = ""
    verifier: str = ""
    device_code: str = ""


class Renewal(Struct, frozen=True):
    """`secrets` are the hashes of the last two that this sign-in was given."""

    key: str
    nonce: str
    refresh_token: str
    secrets: tuple[str, ...]
    is_page: bool = False


def seal(value: Struct, salt: bytes, now: float) -> str:
    sealed = _cipher(type(value), salt).encrypt_at_time(msgspec.json.encode(value), int(now))
    return sealed.decode().rstrip("=")


def unseal(kind: type[T], text: str, salt: bytes, now: float) -> T:
    """A renewal lasts for as long as the identity provider says."""
    cipher, padded = _cipher(kind, salt), text + "=" * (-len(text) % 4)
    try:
        if kind is Renewal:
            return msgspec.json.decode(cipher.decrypt(padded), type=kind)
        return msgspec.json.decode(cipher.decrypt_at_time(padded, PENDING_S, int(now)), type=kind)
    except (InvalidToken, ValueError):
        raise Refusal(401, "That sign-in is too old, or did not begin here. Begin again.") from None


def _cipher(kind: type, salt: bytes) -> Fernet:
    """Each kind has its own key, so none can pass for another."""
    key = HKDF(SHA256(), 32, None, f"sign-in {kind.__name__}".encode()).derive(salt)
    return Fernet(base64.urlsafe_b64encode(key))
