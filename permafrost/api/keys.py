"""The admin routes for keys, people, budgets and named tokens. `*` stands for an id."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any

from permafrost.api.answers import answer_read
from permafrost.api.arguments import (
    body_of,
    key_id_in,
    parse,
    parse_list,
    query_of,
)
from permafrost.dialects.refusal import Refusal
from permafrost.settings.values import Dollars, Id, MemberName, Tokens
from permafrost.state.accounts import Accounts
from permafrost.tenants import keys, people, tokens
from permafrost.tenants.admin import Admin
from permafrost.tenants.importing import Import, Listed, Terms
from permafrost.tenants.key_admin import KeyAdmin, NewKey, Rotation, describe
from permafrost.tenants.leases import complaint
from permafrost.tenants.records import BUDGETS, Scope
from permafrost.transport.listener import Handler, Request

_SETTABLE = ("team", *BUDGETS)


@dataclass(frozen=True)
class _Issue(NewKey):
    request_id: Id | None = None
    allow_close_teams: bool = False


@dataclass(frozen=True)
class _Rotation(Rotation):
    request_id: Id | None = None


@dataclass(frozen=True)
class _Expiry:
    expires: date | None = None


@dataclass(frozen=True)
class _Stop(people.Person):
    allow_own_token: bool = False


@dataclass(frozen=True)
class _Move(people.Person):
    team: MemberName | None = None
    allow_close_teams: bool = False


@dataclass(frozen=True)
class _Settings:
    """Only the fields that are given are changed, and null takes one away."""

    scope: Scope
    name: MemberName | None = None
    team: MemberName | None = None
    daily_usd: Dollars | None = None
    monthly_usd: Dollars | None = None
    daily_tokens: Tokens | None = None
    monthly_tokens: Tokens | None = None
    allow_close_teams: bool = False


@dataclass
class KeyViews:
    accounts: Accounts
    seconds: Callable[[], float]

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "keys": {b"GET": self._list_keys, b"POST": self._add_key},
            "import": {b"POST": self._import_keys},
            "stop": {b"POST": self._stop},
            "resume": {b"POST": self._resume},
            "keys/*/rotate": {b"POST": self._rotate_key},
            "move": {b"POST": self._move},
            "keys/*/end-overlap": {b"POST": self._end_overlap},
            "keys/*/expiry": {b"POST": self._set_expiry},
            "keys/*/revoke": {b"POST": self._revoke_key},
            "keys/*/name": {b"POST": self._name_key},
            "budgets": {b"GET": self._list_budgets, b"POST": self._set_budgets},
            "tokens": {b"GET": self._list_tokens, b"POST": self._add_token},
            "tokens/*/revoke": {b"POST": self._revoke_token},
        }

    async def _list_keys(self, request: Request) -> None:
        directory, now = self.accounts.directory, self.seconds()
        every = directory.keys.values()
        theirs = (k for k in every if directory.shows(request.actor, "developer", k.developer))
        await answer_read(
            request, self.accounts, lambda: [describe(directory, key, now) for key in theirs]
        )

    async def _list_tokens(self, request: Request) -> None:
        directory, now = self.accounts.directory, self.seconds()
        made = directory.tokens.values()
        await answer_read(
            request, self.accounts, lambda: [tokens.describe(directory, t, now) for t in made]
        )

    async def _add_token(self, request: Request) -> None:
        new = parse(tokens.NewToken, body_of(request))
        await self._issue(request, lambda admin: tokens.create(admin, new))

    async def _revoke_token(self, request: Request) -> None:
        await self._change(request, lambda admin: tokens.revoke(admin, key_id_in(request)))

    async def _add_key(self, request: Request) -> None:
        new = parse(_Issue, body := body_of(request))
        seed = self._seed(request, body)
        await self._issue(request, lambda admin: KeyAdmin(_with_team(admin, new)).add(new, seed))

    async def _import_keys(self, request: Request) -> None:
        body, terms = body_of(request), query_of(Terms, request)

        def bring_in(admin: Admin) -> object:
            return Import(admin, terms).run(parse_list(Listed, body, "keys"))

        await self._issue(request, bring_in, is_long=True)

    async def _stop(self, request: Request) -> None:
        given = parse(_Stop, body_of(request))
        await self._change(
            request,
            lambda a: people.stop(a, people.find(a, given.developer), given.allow_own_token),
        )

    async def _resume(self, request: Request) -> None:
        person = parse(people.Person, body_of(request))
        await self._change(request, lambda admin: people.resume(admin, person.developer))

    async def _rotate_key(self, request: Request) -> None:
        terms = parse(_Rotation, body := body_of(request))
        seed = self._seed(request, body)
        await self._issue(
            request, lambda admin: KeyAdmin(admin).rotate(key_id_in(request), terms, seed)
        )

    async def _end_overlap(self, request: Request) -> None:
        await self._change(request, lambda admin: KeyAdmin(admin).end_overlap(key_id_in(request)))

    async def _set_expiry(self, request: Request) -> None:
        expires = parse(_Expiry, body := body_of(request)).expires
        if "expires" not in body:
            raise Refusal(400, "The last day is missing. A null takes it away.", field="expires")
        await self._change(
            request, lambda admin: KeyAdmin(admin).set_expiry(key_id_in(request), expires)
        )

    async def _move(self, request: Request) -> None:
        to = parse(_Move, body := body_of(request))
        if "team" not in body:
            raise Refusal(400, "The team is missing. A null stands for no team.", field="team")
        await self._change(
            request, lambda admin: people.move(_with_team(admin, to), to.developer, to.team)
        )

    async def _revoke_key(self, request: Request) -> None:
        await self._change(request, lambda admin: KeyAdmin(admin).revoke(key_id_in(request)))

    async def _name_key(self, request: Request) -> None:
        new, key_id = parse(_Issue, body_of(request)), key_id_in(request)
        await self._change(
            request, lambda admin: KeyAdmin(_with_team(admin, new)).name(key_id, new)
        )

    async def _list_budgets(self, request: Request) -> None:
        directory, now = self.accounts.directory, self.seconds()
        level = directory.config.budget_warning
        every = directory.budgets(now)
        theirs = (b for b in every if directory.shows(request.actor, b.scope, b.name))
        request.answer_json(self.accounts.spending.report(theirs, level, now))

    async def _set_budgets(self, request: Request) -> None:
        body = body_of(request)
        given = parse(_Settings, body)
        if (given.scope == "organisation") == bool(given.name):
            raise Refusal(400, "A developer or a team needs a name, and the organisation has none.")
        if "team" in body and given.scope != "developer":
            raise Refusal(400, "Only a developer belongs to a team.")
        settings = {name: getattr(given, name) for name in _SETTABLE if name in body}

        def change(admin: Admin) -> dict[str, Any]:
            member = _with_team(admin, given).set(given.scope, given.name or "", settings)
            return {name: getattr(member, name) for name in ("scope", "name", *_SETTABLE)}

        await self._change(request, change)

    def _seed(self, request: Request, body: dict[str, Any]) -> bytes:
        """What a new secret is made from, so that a request sent twice gets one, on any node.

        It needs the caller's credential, so nothing in the store can give the secret away.
        """
        if not body.get("request_id"):
            return b""
        credential = b" ".join(keys.presented(request.header_values, request.query))
        asked = ascii((request.path, sorted(body.items()))).encode()
        return hmac.digest(self.accounts.directory.salt + credential, asked, "sha256")

    async def _change(self, request: Request, operation: Callable[[Admin], object]) -> None:
        result = await self.accounts.administer(request.actor, operation)
        if unconfirmed := await self._unconfirmed():
            raise Refusal(503, unconfirmed, retry_after=10)
        request.answer_json(result)

    async def _issue(
        self, request: Request, operation: Callable[[Admin], Any], is_long: bool = False
    ) -> None:
        """A secret cannot be shown again, so it is given even if a node has not confirmed it."""
        result = await self.accounts.administer(request.actor, operation, is_long)
        if unconfirmed := await self._unconfirmed():
            for key in result if isinstance(result, list) else [result]:
                key["unconfirmed"] = unconfirmed
        request.answer_json(result)

    async def _unconfirmed(self) -> str:
        """What to tell the admin, unless every node has the change in force."""
        try:
            behind = await self.accounts.nodes.behind()
        except Refusal as refusal:
            return f"The change is stored, but no other node has confirmed it. {refusal.message}"
        return complaint(behind, self.seconds()) if behind else ""


def _with_team(admin: Admin, given: _Issue | _Move | _Settings) -> Admin:
    if given.team and given.allow_close_teams:
        admin.make_team(given.team, however_close=True)
    return admin
