"""Serves the web page: its files, which hold no data, and one whole view for each request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl

from permafrost.api.stats import Stats
from permafrost.api.usage import reader_of
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.usage import Period
from permafrost.page.rendering import render
from permafrost.page.views import View, Viewer, Visit
from permafrost.state.accounts import Accounts
from permafrost.transport.listener import Handler, Request

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types view"
)
_NEVER_USED = (
    "That is no key or token of this service, and no request has come with it. Check it for a "
    "mistake. If it is your own key at the provider, send a request with it first."
)
_NARROWEST, _WIDEST = 280, 1200


@dataclass
class Page:
    """`views` are in the order of the navigation. A viewer starts at the first that is theirs."""

    accounts: Accounts
    stats: Stats
    views: Sequence[View]

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"page/view": {b"GET": self._view}}

    @property
    def files(self) -> dict[str, Handler]:
        routes: dict[str, Handler] = {"": _to_the_page}
        for file in (files("permafrost.page") / "static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "" if file.name == "index.html" else f"/page/{file.name}"
                routes[f"/permafrost{path}"] = partial(_serve, file.read_bytes(), kind)
        return routes

    async def _view(self, request: Request) -> None:
        now, given = self.accounts.clock.seconds(), request.arguments
        viewer = await self._viewer(request, now)
        place = dict(parse_qsl(given.get("place", ""), keep_blank_values=True))
        visit = Visit(viewer, place, now, _width(given.get("width", "")), request)
        theirs = [view for view in self.views if view.is_for(viewer)]
        frame = {
            "visit": visit,
            "viewer": viewer,
            "views": theirs,
            "zone": self.accounts.config.time_zone,
        }
        view = next((v for v in theirs if place.get("view", v.name) == v.name), None)
        try:
            if view is None:
                raise Refusal(404, "There is no such view, or it is not for your role.")
            read = await view.prepare(visit)
            page = await self.accounts.readers.read(
                lambda: render(view.name, {**frame, "view": view, **read()})
            )
        except Refusal as refusal:
            if refusal.status == 401 or refusal.status >= 500:
                raise
            request.setHeader("content-security-policy", _POLICY)
            page = render("refused", {**frame, "view": view, "message": refusal.message})
            request.answer(refusal.status, page, "text/html; charset=utf-8")
        else:
            await _serve(page, "text/html", request)

    async def _viewer(self, request: Request, now: float) -> Viewer:
        """Any text passes for an own key, so one that was never used is taken for a mistake."""
        reader = reader_of(request, self.accounts)
        if reader.actor is None:
            known = (await self.stats.report(request, Period("today")))["known"]
            if known is False:  # it is None while the store fails
                raise Refusal(401, _NEVER_USED)
        caller = self.accounts.directory.caller(reader.key, now) if reader.key else None
        return Viewer(reader.actor, caller)


def _width(text: str) -> int:
    is_number = text.isascii() and text.isdigit() and len(text) < 6
    return min(max(int(text), _NARROWEST), _WIDEST) if is_number else _WIDEST


async def _serve(content: bytes, kind: str, request: Request) -> None:
    if request.path.endswith(b"/permafrost"):  # its links are relative, to work under a prefix
        await _to_the_page(request)
        return
    request.setHeader("content-security-policy", _POLICY)
    request.setHeader("x-content-type-options", "nosniff")
    request.setHeader("referrer-policy", "no-referrer")
    request.answer(200, content, f"{kind}; charset=utf-8")


async def _to_the_page(request: Request) -> None:
    request.setHeader("location", "permafrost/")
    request.answer(302, b"", "text/plain")
