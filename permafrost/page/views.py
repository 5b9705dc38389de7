"""What a view of the page is, and what it is told of who asks."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from permafrost.api.usage import Reader
from permafrost.tenants.directory import Caller
from permafrost.tenants.roles import ACCESS, Actor
from permafrost.transport.listener import Request

Values = Mapping[str, Any]
# Gives a template's values. It runs in the reports thread, so it may read the store.
Reading = Callable[[], Values]

PERIOD = ("period", "since", "until")


@dataclass(frozen=True)
class Viewer:
    """A token has no `caller`, and an own key that nobody has named has no `actor`."""

    actor: Actor | None
    caller: Caller | None

    @property
    def reader(self) -> Reader:
        return Reader(self.caller.key if self.caller else "", self.actor)

    def may(self, route: str) -> bool:
        """`route` is a row of `ACCESS`, such as "POST admin/keys"."""
        return self.actor is not None and self.actor.role in ACCESS[route]


@dataclass(frozen=True)
class Visit:
    """`place` is what follows the # in the page's URL, and `width` the room for the view."""

    viewer: Viewer
    place: Mapping[str, str]
    now: float
    width: int
    request: Request

    def link(self, **changes: object) -> str:
        """To this place with some changes, on its first page. None takes a field away."""
        return _address({**self.place, "offset": None, **changes})

    def link_to(self, **place: object) -> str:
        """To another place, in the same period."""
        return _address({**place, **{name: self.place.get(name) for name in PERIOD}})


@dataclass(frozen=True)
class View:
    """It is at #view=NAME, and is drawn by templates/NAME.html.

    `prepare` runs on the reactor, and may raise Refusal. Its reading then runs off the reactor.
    """

    name: str
    title: str
    is_for: Callable[[Viewer], bool]
    prepare: Callable[[Visit], Awaitable[Reading]]


def _address(place: Mapping[str, object]) -> str:
    return "#" + urlencode({name: value for name, value in place.items() if value is not None})
