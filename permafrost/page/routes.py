"""Serves the web page: its files, which hold no data, and one whole view for each request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl

from permafrost.api.actors import address_of
from permafrost.dialects.refusal import Refusal
from permafrost.page.rendering import render
from permafrost.page.views import View, Viewer, Visit
from permafrost.state.accounts import Accounts
from permafrost.tenants import keys
from permafrost.transport.listener import Handler, Request

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types view"
)
_NARROWEST, _WIDEST = 280, 1200


@dataclass
class Page:
    """`views` are in the order of the navigation. A viewer starts at the first that is theirs."""

    accounts: Accounts
    views: Sequence[View]

    @property
    def routes(self) -> dict[str, Handler]:
        routes: dict[str, Handler] = {"": _to_the_page, "/permafrost/page/view": self._view}
        for file in (files("permafrost.page") / "static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "" if file.name == "index.html" else f"/page/{file.name}"
                routes[f"/permafrost{path}"] = partial(_serve, file.read_bytes(), kind)
        return routes

    async def _view(self, request: Request) -> None:
        now, given = self.accounts.clock.seconds(), request.arguments
        viewer = self._viewer(request, now)
        place = dict(parse_qsl(given.get("place", "")))
        visit = Visit(viewer, place, now, _width(given.get("width", "")))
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
            page = await self.accounts.read(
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

    def _viewer(self, request: Request, now: float) -> Viewer:
        directory = self.accounts.directory
        presented = keys.presented(request.header_values, request.query)
        caller = None
        if not (directory.is_admin(presented) or directory.token_in(presented)):
            caller = directory.caller(directory.authenticate(presented, now), now)
            if caller.key not in directory.keys:
                return Viewer(None, caller)
        return Viewer(directory.actor(presented, address_of(request, self.accounts), now), caller)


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
