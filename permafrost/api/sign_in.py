"""The routes under /permafrost/signin. None uses a cookie, so no other site can act for a user."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from permafrost.api.actors import address_of
from permafrost.auth.flows import Flows, Interrupted
from permafrost.dialects.refusal import Refusal
from permafrost.state.accounts import Accounts
from permafrost.transport.listener import Handler, Request

MAX_BODY_BYTES = 32 * 1024

T = TypeVar("T")


class _Begin(Struct, forbid_unknown_fields=True):
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    device: bool = False


class _Finish(Struct, forbid_unknown_fields=True):
    ticket: str
    state: str = ""
    code: str = ""


class _Held(Struct, forbid_unknown_fields=True):
    renewal: str


@dataclass
class SignInViews:
    flows: Flows
    accounts: Accounts

    @property
    def routes(self) -> Mapping[str, Mapping[bytes, Handler]]:
        return {
            "signin": {b"GET": self._describe},
            "signin/begin": {b"POST": self._begin},
            "signin/callback": {b"GET": self._callback},
            "signin/finish": {b"POST": self._finish},
            "signin/renew": {b"POST": self._renew},
            "signin/end": {b"POST": self._end},
        }

    async def _describe(self, request: Request) -> None:
        settings = self.accounts.config.sign_in
        device_code = bool(settings and settings.device_code)
        request.answer_json({"offered": bool(settings), "device_code": device_code})

    async def _begin(self, request: Request) -> None:
        given = _read(request, _Begin)
        begun = self.flows.begin_device() if given.device else self.flows.begin(given.port)
        request.answer_json(await begun)

    async def _callback(self, request: Request) -> None:
        request.setHeader("referrer-policy", "no-referrer")
        request.setHeader("location", self.flows.way_back(request.arguments))
        request.answer(303, b"", "text/plain")

    async def _finish(self, request: Request) -> None:
        given, address = _read(request, _Finish), address_of(request, self.accounts)
        request.answer_json(await self.flows.finish(given.ticket, given.state, given.code, address))

    async def _renew(self, request: Request) -> None:
        given, address = _read(request, _Held), address_of(request, self.accounts)
        try:
            request.answer_json(await self.flows.renew(given.renewal, address))
        except Interrupted as fault:
            error = {"type": "api_error", "message": fault.message}
            request.answer_json({"error": error, "renewal": fault.renewal}, fault.status)

    async def _end(self, request: Request) -> None:
        await self.flows.end(_read(request, _Held).renewal, address_of(request, self.accounts))
        request.answer_json({"ended": True})


def _read(request: Request, kind: type[T]) -> T:
    if set(request.header_values(b"sec-fetch-site")) - {b"same-origin"}:
        raise Refusal(403, "A browser may call this only from the service's own page.")
    try:
        return msgspec.json.decode(b"".join(request.take_pieces()), type=kind)
    except (ValueError, msgspec.DecodeError):
        fields = ", ".join(getattr(kind, "__struct_fields__", ()))
        raise Refusal(400, f"The body must be a JSON object that has only: {fields}.") from None


def screen(request: Request) -> None:
    """Anyone may call these routes, so a large body is refused before it is read."""
    length = b"".join(request.header_values(b"content-length"))
    if request.header_values(b"transfer-encoding") or int(length or 0) > MAX_BODY_BYTES:
        raise Refusal(413, f"The body needs a Content-Length of at most {MAX_BODY_BYTES:,}.")
