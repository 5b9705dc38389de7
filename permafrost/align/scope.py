"""Who sent a request, as digests that only the service can make."""

import hashlib
import hmac
import re

from msgspec import Struct

from permafrost.align.plan import Share
from permafrost.dialects.memo import memoised

LINE = re.compile(r"<!-- cache scope [0-9]{21} -->")
# Whoever could send the start of such a line could guess the rest, a token at a time.
LOOKALIKE = re.compile(r"<!--\s*cache\s*scope")

_ORGANISATION = hashlib.sha256(b"permafrost org").hexdigest()[:32]


class CacheScope(Struct, frozen=True):
    """All nodes have the same `secret`. A developer with no team is alone in theirs."""

    secret: bytes
    developer: str
    team: str = ""

    def id_of(self, share: Share) -> str:
        """The opaque user id of the group, for a provider that splits its cache by one."""
        if share == "org":
            return _ORGANISATION
        in_team = share == "team" and self.team
        group = f"team {self.team}" if in_team else f"developer {self.developer}"
        return _id_of(self.secret, group.casefold())

    def marker(self, share: Share = "developer") -> str:
        """A line that only the group's requests have, so no other can match past it."""
        return self._line(b"marker", self.id_of(share))

    def seal(self, text: str) -> str:
        """A line that only those who have the whole text get, so it cannot be guessed in pieces."""
        return self._line(b"seal", text)

    def salt(self, share: Share) -> str:
        """For an engine that splits its cache by one. Even the organisation's is secret."""
        return self._digest(b"salt", self.id_of(share)).hex()

    def affinity(self, conversation: str) -> str:
        """Tells a router nothing but that two requests belong together."""
        return self._digest(b"affinity", f"{self.developer.casefold()} {conversation}")[:16].hex()

    def control_id(self, share: Share, own: str) -> str:
        """A user id that splits the cache as the client's `own` does, and that no other has."""
        return self._digest(b"control", f"{self.id_of(share)} {own}")[:16].hex()

    def lot(self, day: str) -> float:
        """From 0 up to 1, evenly, and unrelated to that of any other developer or day."""
        digest = self._digest(b"holdout", f"{day} {self.developer.casefold()}")
        return int.from_bytes(digest[:6]) / 2**48

    def _digest(self, purpose: bytes, text: str) -> bytes:
        return _digest(self.secret, purpose, text)

    def _line(self, purpose: bytes, text: str) -> str:
        digest = int.from_bytes(self._digest(purpose, text))
        # 69 bits. Digits, unlike hex, come to the same few tokens whatever their values.
        return f"<!-- cache scope {digest % 10**21:021} -->"


@memoised(lambda _, group: len(group))
def _id_of(secret: bytes, group: str) -> str:
    return hmac.digest(secret, group.encode(), "sha256")[:16].hex()


@memoised(lambda _, purpose, text: 2 * len(text))
def _digest(secret: bytes, purpose: bytes, text: str) -> bytes:
    # The secret also makes the ids of own keys, which are chosen by clients and shown to them.
    key = hashlib.blake2b(secret, person=purpose).digest()
    return hmac.digest(key, text.encode(), "sha256")
