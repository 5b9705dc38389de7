"""Where notices go. An address holds a secret, so everything else knows it by its place."""

import logging
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from permafrost.settings.reader import Invalid
from permafrost.settings.values import Dollars, MemberName, between, filled_in

if TYPE_CHECKING:
    from apprise import NotifyBase


def service_at(address: str) -> "NotifyBase":
    """Raises ValueError. Nothing is sent, but the first call takes a second."""
    import apprise

    logging.getLogger("apprise").propagate = False  # its lines quote addresses
    asset = apprise.AppriseAsset(
        app_id="Permafrost", app_desc="Permafrost", image_url_mask="", async_mode=False
    )
    try:
        service = apprise.Apprise.instantiate(address, asset) if len(address.split()) == 1 else None
    except Exception:  # each service has a parser of its own, whose error may quote the address
        service = None
    if service is None:
        raise ValueError(
            "has an address that Apprise cannot use. Give Slack's own webhook URL, "
            "mailtos://user:password@host?to=a@example.com, or jsons://host/path for a webhook"
        )
    return service


def _usable(address: str) -> str:
    service_at(address)
    return address


Address = Annotated[str, filled_in, _usable]
Addresses = tuple[Address | None, ...]  # None for a variable that is not set


@dataclass(frozen=True)
class Notifying:
    to: Addresses = field(default=(), repr=False)
    teams: dict[MemberName, Addresses] = field(default_factory=dict, repr=False)
    key_expiry_days: Annotated[int, between(0, 365)] = 7
    low_balance: Dollars = Decimal(5)

    def __post_init__(self) -> None:
        folded = [name.casefold() for name in self.teams]
        for name in self.teams:
            if folded.count(name.casefold()) > 1:
                raise Invalid(["teams", name], "differs from another name only by its case")

    @cached_property
    def _by_team(self) -> dict[str, dict[str, str]]:
        teams = {name.casefold(): _placed(f"teams.{name}", to) for name, to in self.teams.items()}
        return teams | {"": _placed("to", self.to)}

    @cached_property
    def addresses(self) -> dict[str, str]:
        """By their places, such as `teams.research[1]`."""
        return {place: to for own in self._by_team.values() for place, to in own.items()}

    def places_for(self, team: str) -> list[str]:
        return list(self._by_team.get(team.casefold()) or self._by_team[""])


def _placed(name: str, addresses: Addresses) -> dict[str, str]:
    return {f"{name}[{addresses.index(to) + 1}]": to for to in addresses if to}
