"""The status line. Every open session asks for it several times a second."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from permafrost.api.usage import named_period
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.report import Span, figures
from permafrost.ledger.rows import Row, label
from permafrost.ledger.status_line import BREAK_SHOWN_FOR, Glance, status_line
from permafrost.ledger.usage import ALL_TIME, Period
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.providers.settings import Upstream
from permafrost.state.accounts import Accounts
from permafrost.store import own
from permafrost.store.usage import LedgerReading
from permafrost.tenants.directory import Caller
from permafrost.transport.listener import Handler, Request

FRESH_S = 1  # for which a row that another node has booked may go unseen
PATIENT_S = 0.5  # the script that asks gives up after a second


class _Kept(NamedTuple):
    glance: Glance
    at: float
    change: int | None


@dataclass
class StatusLines:
    accounts: Accounts
    spender: Callable[[Request], tuple[Caller, Upstream]]

    def __post_init__(self) -> None:
        self._kept: FairCache[object, _Kept] = FairCache(room.STATUS_LINES)
        self._changes: FairCache[str, int] = FairCache(room.STATUS_CHANGES)  # by key: its latest
        self._numbers = count()
        self.accounts.ledger_writer.on_close = self._changed

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"statusline": {b"GET": self._line}}

    async def _line(self, request: Request) -> None:
        (caller, _), accounts = self.spender(request), self.accounts
        session = label(request.arguments.get("session", ""))
        period = named_period(request) or (None if session else Period())
        glance, is_current = await self._glance(caller.key, session, period)
        spending, now = accounts.spending, accounts.clock.seconds()
        budgets = spending.report(caller.budgets, accounts.config.budget_warning, now)
        ceiling = caller.policy.session_usd if spending.ceiling_reached(caller, session) else None
        line = status_line(glance, is_current and accounts.health.is_up, budgets, ceiling)
        request.answer(200, line.encode(), "text/plain; charset=utf-8")

    async def _glance(
        self, key: str, session: str, period: Period | None
    ) -> tuple[Glance | None, bool]:
        """If the store does not answer, this is the last that it gave."""
        now, zone = self.accounts.clock.seconds(), self.accounts.config.time_zone
        span: Span = period.span(now, zone) if period else ALL_TIME
        named = period.described(now, zone)["name"] if period else ""
        name, change = (key, session, span, named), self._changes.get(key)
        kept = self._kept.get(name)
        if kept and kept.change == change and 0 <= now - kept.at < FRESH_S:
            return kept.glance, True

        def read(ledger: LedgerReading) -> Glance:
            place = {"key": key} | ({"session": session} if session else {})
            causes = own.latest_causes(ledger, place, span, BREAK_SHOWN_FOR)
            return Glance(figures(ledger.whole(span, place)), causes, named)

        with suppress(Refusal):
            glance = await self.accounts.readers.glance(read, PATIENT_S)
            self._kept.put(key, name, _Kept(glance, now, change))
            return glance, True
        return kept.glance if kept else None, False

    def _changed(self, row: Row) -> None:
        self._changes.put(row.key, row.key, next(self._numbers))
