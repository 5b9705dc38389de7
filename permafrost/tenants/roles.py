"""Who is calling, and the one table of who may call what. A route that is not in it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from permafrost.dialects.refusal import Refusal
from permafrost.tenants.records import Event, Role

# Beside the four roles: a route that needs no credential, one that any key has for itself, and one
# that shows a key's prompt text, which a sealed key does not have. A named token is no key.
ANYONE, KEY, UNSEALED_KEY = "anyone", "key", "unsealed key"
# A key, a named token or the admin token. The handler confines it, with `api.usage.reader_of`.
CREDENTIAL = "any credential"

_ADMIN = ("admin",)
_READERS = ("admin", "viewer")
_MANAGERS = ("admin", "lead")
_TEAM_READERS = ("admin", "viewer", "lead")
_EVERY_ROLE = ("admin", "viewer", "lead", "developer")

# By the path under /permafrost/. `*` stands for an id, and HEAD counts as GET. Where a lead or a
# developer may read, the handler must put `Actor.filters` in its query.
ACCESS: Mapping[str, tuple[str, ...]] = {
    "GET page": (ANYONE,),
    "GET health": (ANYONE,),
    "GET ready": (ANYONE,),
    "GET proof": (ANYONE,),
    "GET /api/hello": (ANYONE,),
    "GET signin": (ANYONE,),
    "POST signin/begin": (ANYONE,),
    "GET signin/callback": (ANYONE,),
    "POST signin/finish": (ANYONE,),
    "POST signin/renew": (ANYONE,),
    "POST signin/end": (ANYONE,),
    "GET models": (KEY,),
    "POST models": (KEY,),
    "GET stats": (KEY,),
    "GET statusline": (KEY,),
    "GET engine": (KEY,),
    "GET offers": (KEY,),
    "GET sessions": (KEY,),
    "GET turns": (KEY,),
    "GET usage": (CREDENTIAL,),
    "GET page/view": (CREDENTIAL,),
    "POST warm": (KEY,),
    "POST project": (KEY,),
    "GET replays": (KEY,),
    "DELETE replays": (KEY,),
    "POST forget": (KEY,),
    "GET doctor": (UNSEALED_KEY,),
    "GET notes": (UNSEALED_KEY,),
    "GET record": (UNSEALED_KEY,),
    "POST record": (UNSEALED_KEY,),
    "DELETE record": (KEY,),
    "GET recording": (UNSEALED_KEY,),
    "GET admin/report": _EVERY_ROLE,
    "GET admin/timeline": _EVERY_ROLE,
    "GET admin/saving": _EVERY_ROLE,
    "GET admin/ledger": _EVERY_ROLE,
    "GET admin/export": _EVERY_ROLE,
    "GET admin/keys": _EVERY_ROLE,
    "GET admin/budgets": _EVERY_ROLE,
    "GET admin/keys.csv": _EVERY_ROLE,
    "GET admin/budgets.csv": _EVERY_ROLE,
    "GET admin/people.csv": _TEAM_READERS,
    "GET admin/audit.csv": _TEAM_READERS,
    "GET admin/prices": _EVERY_ROLE,
    "GET admin/drift": _EVERY_ROLE,
    "GET admin/notices": _TEAM_READERS,
    "GET admin/notices.csv": _TEAM_READERS,
    "GET admin/audit": _TEAM_READERS,
    "GET admin/reconcile": _READERS,
    "GET admin/reprice": _READERS,
    "GET admin/findings": _READERS,
    "GET admin/rules": _READERS,
    "POST admin/keys": _MANAGERS,
    "POST admin/import": _MANAGERS,
    "POST admin/keys/*/rotate": _MANAGERS,
    "POST admin/keys/*/revoke": _MANAGERS,
    "POST admin/keys/*/end-overlap": _MANAGERS,
    "POST admin/keys/*/expiry": _MANAGERS,
    "POST admin/budgets": _MANAGERS,
    "POST admin/stop": _MANAGERS,
    "POST admin/move": _ADMIN,
    "POST admin/resume": _ADMIN,
    "POST admin/keys/*/name": _ADMIN,
    "POST admin/keys/*/forget": _ADMIN,
    "POST admin/reprice": _ADMIN,
    "POST admin/probes": _ADMIN,
    "POST admin/findings": _ADMIN,
    "POST admin/findings/drop": _ADMIN,
    "POST admin/notices/test": _ADMIN,
    "POST admin/reload": _ADMIN,
    "GET admin/tokens": _ADMIN,
    "POST admin/tokens": _ADMIN,
    "POST admin/tokens/*/revoke": _ADMIN,
}


@dataclass(frozen=True)
class Actor:
    """A lead is confined to `team`. `credential` is the id of the key or the named token."""

    who: str
    role: Role
    team: str = ""
    address: str = ""
    credential: str = ""

    @property
    def filters(self) -> dict[str, str]:
        """What every query of theirs is confined to. It is empty for those who read everything."""
        if self.role == "developer":
            return {"developer": self.who} | ({"team": self.team} if self.team else {})
        return {"team": self.team} if self.role == "lead" else {}

    def sees(self, developer: str, team: str | None) -> bool:
        """`filters`, for what is held in memory."""
        given = {"developer": developer, "team": team or ""}
        return all(given[n].casefold() == own.casefold() for n, own in self.filters.items())

    def did(
        self,
        at: float,
        action: str,
        subject: str,
        details: Mapping[str, Any] | None = None,
        was: Mapping[str, Any] | None = None,
    ) -> Event:
        """The line for the audit. `details` has the new values, and `was` the old."""
        new, old = (msgspec.to_builtins(dict(values or {})) for values in (details, was))
        return Event(
            at, action, subject, new, self.address, self.who, self.role, self.credential, old
        )


def the_service(cause: str) -> Actor:
    """For what nobody asked for over HTTP. The audit shows the cause in place of an address."""
    return Actor("(service)", "admin", address=cause)


def callers_of(method: bytes, route: str) -> tuple[str, ...]:
    verb = "GET" if method == b"HEAD" else method.decode("latin-1")
    if (callers := ACCESS.get(f"{verb} {route}")) is None:
        raise Refusal(403, "Nobody may call this route: it is not in the table of roles.")
    return callers


def need_role(actor: Actor, callers: tuple[str, ...]) -> None:
    if actor.role not in callers:
        needed = " or ".join(callers)
        raise Refusal(403, f"This needs the role {needed}. {actor.who} is a {actor.role}.")
