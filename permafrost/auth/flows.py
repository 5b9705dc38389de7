"""Begins, finishes, renews and ends a sign-in."""

import hmac
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlencode

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from permafrost.auth import tickets
from permafrost.auth.calls import Calls
from permafrost.auth.tickets import PENDING_S, Pending, Renewal, Return
from permafrost.dialects.refusal import Refusal
from permafrost.state.accounts import Accounts
from permafrost.tenants import keys, sign_in
from permafrost.tenants.admin import Admin
from permafrost.tenants.records import Hash
from permafrost.tenants.roles import Actor
from permafrost.tenants.sign_in import Identity
from permafrost.tenants.sign_in_settings import SignIn

T = TypeVar("T")
Json = dict[str, Any]


class Interrupted(Refusal):
    """The refresh token has been spent, so the caller must keep its successor to try again."""

    def __init__(self, cause: Refusal, renewal: str) -> None:
        super().__init__(cause.status, cause.message)
        self.renewal = renewal


class Flows:
    def __init__(
        self, accounts: Accounts, call_from_thread: Callable[..., object], clock: IReactorTime
    ) -> None:
        self._accounts = accounts
        self._seconds = clock.seconds
        # Anyone can begin a sign-in, and that must not hold up those who renew.
        self._new, self._known = Calls(call_from_thread, clock), Calls(call_from_thread, clock)

    def close(self) -> None:
        self._new.close()
        self._known.close()

    async def begin(self, port: int) -> Json:
        """In a browser, which comes back to this port on its own machine, or with 0 to the page."""
        settings, random = self._settings(), secrets.token_urlsafe
        pending = Pending(not port, self._seal(Return(port)), random(24), random(48))
        url = await self._new.run(settings, lambda provider: provider.address(pending))
        return {"url": url, "state": pending.state, "ticket": self._seal(pending)}

    async def begin_device(self) -> Json:
        if not (settings := self._settings()).device_code:
            raise Refusal(409, "The operator has turned device codes off. Use --browser.")
        found = await self._new.run(settings, lambda provider: provider.begin_device())
        interval = found.get("interval")
        return {
            "url": found.get("verification_uri_complete") or found["verification_uri"],
            "user_code": found["user_code"],
            "interval": min(max(interval, 1), 60) if isinstance(interval, int) else 5,
            "expires_in": PENDING_S,
            "ticket": self._seal(Pending(False, device_code=found["device_code"])),
        }

    def way_back(self, answer: dict[str, str]) -> str:
        """Only the page or loopback. The code is of no use without the ticket of who began."""
        self._settings()
        port = self._unseal(Return, answer.get("state", "")).port
        query = urlencode({n: v for n, v in answer.items() if n in ("code", "state", "error")})
        return f"http://127.0.0.1:{port}/?{query}" if port else f"../#{query}"

    async def finish(self, ticket: str, state: str, code: str, address: str) -> Json:
        settings, asked_at = self._settings(), self._seconds()
        pending = self._unseal(Pending, ticket)
        if not hmac.compare_digest(pending.state.encode(), state.encode()):
            raise Refusal(401, "That answer belongs to another sign-in. Begin again.")
        tokens = await self._new.run(settings, lambda provider: provider.redeem(pending, code))
        if tokens.get("error"):
            return {"waiting": tokens["error"]}
        who = await self._new.run(settings, lambda p: p.identify(tokens, pending.nonce))
        token = str(tokens.get("refresh_token") or "")
        renewal = Renewal("", pending.nonce, token, (), pending.is_page)
        return await self._issue(who, renewal, asked_at, address)

    async def renew(self, sealed: str, address: str) -> Json:
        settings, asked_at = self._settings(), self._seconds()
        old = self._unseal(Renewal, sealed)
        subject = sign_in.renewable(self._accounts.directory, settings, old.key, asked_at).subject
        if not old.refresh_token:
            raise Refusal(401, "That sign-in cannot be renewed.")
        held = self._accounts.directory.keys[old.key].hashes
        if old.is_page and not any(h.until and h.sha256 in old.secrets for h in held):
            raise Refusal(401, "That sign-in has ended. Sign in again.")
        try:
            tokens = await self._known.run(settings, lambda p: p.refresh(old.refresh_token))
        except Refusal as refusal:
            if refusal.status == 401:
                await self._withdraw(old, "sign_in_ended", address)
            raise
        new = replace(old, refresh_token=str(tokens.get("refresh_token") or old.refresh_token))
        try:
            who = await self._known.run(settings, lambda p: p.identify(tokens, old.nonce, subject))
            return await self._issue(who, new, asked_at, address)
        except Refusal as refusal:
            if refusal.status < 500:
                raise
            raise Interrupted(refusal, self._seal(new)) from None

    async def end(self, sealed: str, address: str) -> None:
        settings = self._settings()
        renewal = self._unseal(Renewal, sealed)
        await self._withdraw(renewal, "signed_out", address)
        # A provider may revoke the whole grant, which the page shares with `permafrost login`.
        if renewal.refresh_token and not renewal.is_page:
            with suppress(Refusal):
                await self._known.run(settings, lambda p: p.revoke(renewal.refresh_token))

    async def _issue(self, who: Identity, renewal: Renewal, asked_at: float, address: str) -> Json:
        """The secret's life runs from before the provider was asked, so no delay lengthens it."""
        settings, secret = self._settings(), keys.SIGNED_IN_PREFIX + secrets.token_hex(24).encode()
        held = Hash(keys.hashed(secret), until := asked_at + settings.key_minutes * 60)
        key = await self._change(
            lambda admin: sign_in.admit(admin, settings, who, held, renewal.key), address
        )
        if isinstance(key, Refusal):
            raise key
        renewal = replace(renewal, key=key.id, secrets=(*renewal.secrets[-1:], held.sha256))
        return {
            "key": secret.decode(),
            "id": key.id,
            "developer": key.developer,
            "team": self._accounts.directory.member("developer", key.developer).team,
            "role": key.role,
            "expires_in": int(until - self._seconds()),
            "renewal": self._seal(renewal),
            "is_renewable": bool(renewal.refresh_token),
        }

    async def _withdraw(self, renewal: Renewal, action: str, address: str) -> None:
        await self._change(
            lambda admin: sign_in.withdraw(admin, renewal.key, renewal.secrets, action), address
        )

    async def _change(self, operation: Callable[[Admin], T], address: str) -> T:
        """The next request may reach another node, so they are given time to hear of it."""
        actor = Actor("(sign-in)", "admin", address=address)
        result = await self._accounts.administer(actor, operation)
        with suppress(Refusal):
            await self._accounts.nodes.behind()
        return result

    def _settings(self) -> SignIn:
        if (settings := self._accounts.config.sign_in) is None:
            raise Refusal(409, "This service has no sign-in. Ask its operator for a key.")
        if not self._accounts.directory.complete:
            message = "The store of keys cannot be read; the service's log says why."
            raise Refusal(503, message, retry_after=10)
        return settings

    def _seal(self, value: Return | Pending | Renewal) -> str:
        return tickets.seal(value, self._accounts.directory.salt, self._seconds())

    def _unseal(self, kind: type[tickets.T], text: str) -> tickets.T:
        return tickets.unseal(kind, text, self._accounts.directory.salt, self._seconds())
