"""The admin routes for keys, people, budgets and named tokens. `*` stands for an id."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from permafrost.api.arguments import (
    answer_read,
    body_of,
    key_id_in,
    parse,
    parse_list,
    query_of,
)
from permafrost.dialects.refusal import Refusal
from permafrost.settings.values import Dollars, MemberName, Tokens
from permafrost.state.accounts import Accounts
from permafrost.tenants import people, tokens
from permafrost.tenants.admin import Admin, NewKey, Rotation, describe
from permafrost.tenants.directory import Budget
from permafrost.tenants.importing import Import, Listed, Terms
from permafrost.tenants.leases import complaint
from permafrost.tenants.records import Key, Scope
from permafrost.transport.listener import Handler, Request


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
            "keys/*/revoke": {b"POST": self._revoke_key},
            "keys/*/name": {b"POST": self._name_key},
            "budgets": {b"GET": self._list_budgets, b"POST": self._set_budgets},
            "tokens": {b"GET": self._list_tokens, b"POST": self._add_token},
            "tokens/*/revoke": {b"POST": self._revoke_token},
        }

    async def _list_keys(self, request: Request) -> None:
        directory, now = self.accounts.directory, self.seconds()

        def is_theirs(key: Key) -> bool:
            team = directory.member("developer", key.developer).team
            return request.actor.sees(key.developer, team)

        theirs = filter(is_theirs, directory.keys.values())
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
        new = parse(NewKey, body_of(request))
        await self._issue(request, lambda admin: admin.add(new))

    async def _import_keys(self, request: Request) -> None:
        rows, terms = parse_list(Listed, body_of(request), "keys"), query_of(Terms, request)
        await self._issue(request, lambda admin: Import(admin, terms).run(rows))

    async def _stop(self, request: Request) -> None:
        person = parse(people.Person, body_of(request))
        await self._change(request, lambda admin: people.stop(admin, person.developer))

    async def _resume(self, request: Request) -> None:
        person = parse(people.Person, body_of(request))
        await self._change(request, lambda admin: people.resume(admin, person.developer))

    async def _rotate_key(self, request: Request) -> None:
        rotation = parse(Rotation, body_of(request))
        await self._issue(request, lambda admin: admin.rotate(key_id_in(request), rotation))

    async def _revoke_key(self, request: Request) -> None:
        await self._change(request, lambda admin: admin.revoke(key_id_in(request)))

    async def _name_key(self, request: Request) -> None:
        new = parse(NewKey, body_of(request))
        await self._change(request, lambda admin: admin.name(key_id_in(request), new))

    async def _list_budgets(self, request: Request) -> None:
        directory, now = self.accounts.directory, self.seconds()
        level = directory.config.budget_warning

        def is_theirs(budget: Budget) -> bool:
            if budget.scope == "developer":
                return request.actor.sees(
                    budget.name, directory.member("developer", budget.name).team
                )
            return request.actor.sees("", budget.name)

        theirs = filter(is_theirs, directory.budgets(now))
        request.answer_json(self.accounts.spending.report(theirs, level, now))

    async def _set_budgets(self, request: Request) -> None:
        body = body_of(request)
        given = parse(_Settings, body)
        if (given.scope == "organisation") == bool(given.name):
            raise Refusal(400, "A developer or a team needs a name, and the organisation has none.")
        if "team" in body and given.scope != "developer":
            raise Refusal(400, "Only a developer belongs to a team.")
        settings = {name: getattr(given, name) for name in body.keys() - {"scope", "name"}}

        def change(admin: Admin) -> dict[str, Any]:
            member = admin.set(given.scope, given.name or "", settings)
            return {f.name: getattr(member, f.name) for f in dataclasses.fields(_Settings)}

        await self._change(request, change)

    async def _change(self, request: Request, operation: Callable[[Admin], object]) -> None:
        result = await self.accounts.administer(request.actor, operation)
        if unconfirmed := await self._unconfirmed():
            raise Refusal(503, unconfirmed, retry_after=10)
        request.answer_json(result)

    async def _issue(self, request: Request, operation: Callable[[Admin], Any]) -> None:
        """A secret cannot be shown again, so it is given even if a node has not confirmed it."""
        result = await self.accounts.administer(request.actor, operation)
        if unconfirmed := await self._unconfirmed():
            for key in result if isinstance(result, list) else [result]:
                key["unconfirmed"] = unconfirmed
        request.answer_json(result)

    async def _unconfirmed(self) -> str:
        """What to tell the admin, unless every node has the change in force."""
        try:
            behind = await self.accounts.await_nodes()
        except Refusal as refusal:
            return f"The change is stored, but no other node has confirmed it. {refusal.message}"
        return complaint(behind, self.seconds()) if behind else ""
