"""Walks a period of the ledger in small steps, so that requests are booked between them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from permafrost.ledger.repricing import Summary, repriced
from permafrost.state.accounts import Accounts
from permafrost.store.reports import Place, Span
from permafrost.store.rows import Changes

AT_ONCE = 200


@dataclass
class Repricing:
    """One run, at the prices that were in force when it began."""

    accounts: Accounts
    span: Span
    approximate: bool
    summary: Summary = field(default_factory=Summary)

    def __post_init__(self) -> None:
        self._profiles = {name: u.profile for name, u in self.accounts.config.upstreams.items()}

    async def run(self, book: bool) -> dict[str, Any]:
        accounts, place = self.accounts, None
        totals = await accounts.readers.read(lambda: accounts.reports.sums(["kind"], self.span, {}))
        while True:
            changes, place = await accounts.readers.read(partial(self._changes_after, place))
            for was, row in await accounts.adjust(changes) if book and changes else changes:
                self.summary.changed(was, row)
            if place is None:
                calls = sum(kind["requests"] + kind["keepalive_replays"] for kind in totals)
                return self.summary.shown(calls)

    def _changes_after(self, place: Place | None) -> tuple[Changes, Place | None]:
        """Blocks. Also gives the place to go on from, unless that was the end."""
        rows, changes = [*self.accounts.reports.rows_after(self.span, {}, place, AT_ONCE)], []
        for was in rows:
            if was.state != "open":
                row, doubt = repriced(was, self._profiles.get(was.upstream), self.approximate)
                self.summary.saw(was, doubt)
                if row is not was:
                    changes.append((was, row))
        return changes, (rows[-1].at, rows[-1].id) if len(rows) == AT_ONCE else None
