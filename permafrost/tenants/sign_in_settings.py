"""The settings of sign-in: the identity provider, and what its groups mean here."""

from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from permafrost.settings.reader import Invalid, Verbatim
from permafrost.settings.values import MemberName, Name, Secret, StoredId, Url, between
from permafrost.tenants.records import Role

_OUR_PARAMETERS = {
    *("client_id", "code_challenge", "code_challenge_method", "nonce", "redirect_uri"),
    *("response_mode", "response_type", "scope", "state"),
}


@dataclass(frozen=True)
class Membership:
    team: MemberName | None = None
    role: Role = "developer"

    def __post_init__(self) -> None:
        if self.role == "lead" and not self.team:
            raise ValueError("a lead needs a team")


@dataclass(frozen=True)
class SignIn:
    url: Url
    issuer: Url
    client_id: StoredId
    groups: dict[Verbatim, Membership]
    client_secret: Secret | None = field(default=None, repr=False)
    groups_claim: StoredId = "groups"
    key_minutes: Annotated[int, between(10, 1440)] = 60
    device_code: bool = True
    trust_email: bool = False
    subjects: dict[Name, StoredId] = field(default_factory=dict)
    scopes: tuple[StoredId, ...] = ()
    parameters: dict[StoredId, StoredId] = field(default_factory=lambda: {"prompt": "consent"})
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        for name in ("url", "issuer"):
            if not is_private(getattr(self, name)):
                raise Invalid([name], "must start with https://, unless it is on loopback")
        if not self.groups:
            raise Invalid(["groups"], "must name a group, since only their members are let in")
        if taken := _OUR_PARAMETERS & self.parameters.keys():
            raise Invalid(["parameters", min(taken)], "is one that the service sets itself")
        if len(set(self.subjects.values())) < len(self.subjects):
            raise Invalid(["subjects"], "gives two developers the same subject")

    @property
    def redirect_uri(self) -> str:
        return f"{self.url.removesuffix('/permafrost')}/permafrost/signin/callback"


def is_private(url: str) -> bool:
    """Whether what is sent there is safe from the network."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme != "http":
            return parts.scheme == "https"
        return parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
    return False
