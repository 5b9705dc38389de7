"""The routes that list the latest notices, and send a test."""

from dataclasses import dataclass
from typing import Annotated, Any

from permafrost.api.arguments import body_of, parse, query_of
from permafrost.dialects.refusal import Refusal
from permafrost.jobs.notices import Notices
from permafrost.notices.outbox import Entry
from permafrost.settings.values import Name, between
from permafrost.tenants import periods
from permafrost.transport.listener import Handler, Request


@dataclass(frozen=True)
class _Whose:
    team: Name | None = None


@dataclass(frozen=True)
class _Listing(_Whose):
    limit: Annotated[int, between(1, 1000)] = 100


@dataclass
class NoticeViews:
    notices: Notices

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"notices": {b"GET": self._list}, "notices/test": {b"POST": self._test}}

    async def _list(self, request: Request) -> None:
        query, own = query_of(_Listing, request), request.actor.filters.get("team")
        if own is not None and (not own or (query.team or own).casefold() != own.casefold()):
            raise Refusal(403, "A lead can list only the notices of their own team.")
        entries = await self.notices.recent()
        if team := own or query.team:
            entries = [e for e in entries if e.notice.team.casefold() == team.casefold()]
        request.answer_json([self._row(entry) for entry in entries[: query.limit]])

    async def _test(self, request: Request) -> None:
        results = await self.notices.test(parse(_Whose, body_of(request)).team or "")
        request.answer_json(
            [{"receiver": to, "state": "sent" if ok else "failed"} for to, ok in results.items()]
        )

    def _row(self, entry: Entry) -> dict[str, Any]:
        notice = entry.notice
        return {
            "at": periods.spelt(notice.at, self.notices.accounts.config.time_zone),
            "kind": notice.kind,
            "team": notice.team or None,
            "text": notice.text,
            "deliveries": [
                {"receiver": place, "state": delivery.state, "attempts": delivery.attempts}
                for place, delivery in entry.deliveries.items()
            ],
        }
