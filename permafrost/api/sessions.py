"""A key's own sessions, and their turns, from the ledger."""

from dataclasses import dataclass
from typing import Any

from twisted.internet.interfaces import IReactorTime

from permafrost.api.usage import named_period
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.advising import Adviser
from permafrost.ledger.rows import dollars, label, tokens_in
from permafrost.ledger.totals import RunningTotals
from permafrost.ledger.usage import ALL_TIME, Period, Query, Turn
from permafrost.state.accounts import Accounts
from permafrost.store import own
from permafrost.transport.listener import Handler, Request, as_json

MAX_SESSIONS = 100
MAX_TURNS = 1000


@dataclass
class Sessions:
    accounts: Accounts
    totals: RunningTotals
    clock: IReactorTime

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "sessions": {b"GET": self.sessions},
            "turns": {b"GET": self.turns},
        }

    async def sessions(self, request: Request) -> None:
        key, accounts, period = request.label.key, self.accounts, named_period(request) or Period()
        span = period.span(self.clock.seconds(), accounts.config.time_zone)

        def read() -> bytes:
            """Requests that name no session go by their lineage."""
            with accounts.reports.reading() as ledger:
                found = own.sessions(ledger, key, span, MAX_SESSIONS)
                if not all(sums["name"] for sums in found):
                    found += own.lineages(ledger, {"key": key, "session": ""}, span, MAX_SESSIONS)
            named = sorted((s for s in found if s["name"]), key=lambda sums: -sums["last"])
            return as_json([*map(_session, named[:MAX_SESSIONS])])

        request.answer(200, await accounts.readers.read(read))

    async def turns(self, request: Request) -> None:
        key, accounts, session = request.label.key, self.accounts, request.arguments.get("session")
        if session is None:
            raise Refusal(400, "Give the session, as ?session=ID.")
        is_sealed = accounts.directory.is_sealed(key)
        findings = {} if is_sealed else self.totals.of(key).diagnoses.findings()
        mode = accounts.directory.caller(key, self.clock.seconds()).policy.mode
        adviser = Adviser(mode, accounts.config.upstreams)
        period, name = named_period(request), label(session)
        span = period.span(self.clock.seconds(), accounts.config.time_zone) if period else ALL_TIME

        def newest(of: str) -> Query:
            return Query(
                by="turn", order="desc", limit=MAX_TURNS, place={"key": key, "session": of}
            )

        def read() -> bytes:
            with accounts.reports.reading() as ledger:
                _, turns = ledger.turns(newest(name), span, numbered_only=True)
                turns = turns or ledger.turns(newest(""), span, name, numbered_only=True)[1]
            return as_json([_turn(t, findings.get(t.row.id, {}), adviser) for t in reversed(turns)])

        request.answer(200, await accounts.readers.read(read))


def _session(sums: dict[str, Any]) -> dict[str, Any]:
    return {
        "session": sums["name"],
        **{name: sums[name] for name in ("client", "first", "last", "requests")},
        "keepalive_replays": sums["keepalive_replays"],
        "hit_rate": tokens_in(sums).shown_hit_rate(),
        "tokens": tokens_in(sums).tokens,
        "avoidable_tokens": sums["avoidable_tokens"],
        "cost_usd": dollars(sums["cost"]),
        "avoidable_usd": dollars(sums["avoidable_cost"]),
    }


def _turn(turn: Turn, finding: dict[str, Any], adviser: Adviser) -> dict[str, Any]:
    """The doctor keeps the excerpts of only its latest findings, and only in memory."""
    plain = (
        "at",
        "lineage",
        "model",
        "state",
        "hit",
        "miss",
        "write",
        "unknown",
        "output",
        "cause",
    )
    row = turn.row
    return {
        "number": turn.number,
        "conversation": turn.conversation,
        **{name: getattr(row, name) for name in plain},
        "cost_usd": dollars(row.cost),
        "avoidable_tokens": row.avoidable_tokens,
        "avoidable_usd": dollars(row.avoidable_cost),
        **adviser.about(row.cause, row.client, row.upstream, row.model),
        **{name: finding.get(name) for name in ("where", "was", "now")},
    }
