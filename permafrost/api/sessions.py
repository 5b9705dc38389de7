"""A key's own sessions, and their turns, from the ledger."""

from dataclasses import dataclass
from typing import Any

from twisted.internet.interfaces import IReactorTime

from permafrost.align.state import CAUSES
from permafrost.dialects.refusal import Refusal
from permafrost.doctor.advice import EXPECTED, advice
from permafrost.doctor.clients import kind_of
from permafrost.ledger.rows import Row, dollars, label, tokens_in
from permafrost.ledger.totals import RunningTotals
from permafrost.state.accounts import Accounts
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
        key, accounts = request.label.key, self.accounts

        def read() -> bytes:
            return as_json([*map(_session, accounts.reports.sessions(key, MAX_SESSIONS))])

        request.answer(200, await accounts.read(read))

    async def turns(self, request: Request) -> None:
        key, accounts, session = request.label.key, self.accounts, request.arguments.get("session")
        if session is None:
            raise Refusal(400, "Give the session, as ?session=ID.")
        is_sealed = accounts.directory.is_sealed(key)
        findings = {} if is_sealed else self.totals.of(key).diagnoses.findings()
        mode = accounts.directory.caller(key, self.clock.seconds()).policy.mode or ""

        def read() -> bytes:
            rows = accounts.reports.turns(key, label(session), MAX_TURNS)
            return as_json([_turn(row, findings.get(row.id, {}), mode) for row in rows])

        request.answer(200, await accounts.read(read))


def _session(sums: dict[str, Any]) -> dict[str, Any]:
    return {
        **{name: sums[name] for name in ("session", "client", "first", "last", "requests")},
        "keepalive_replays": sums["keepalive_replays"],
        "hit_rate": tokens_in(sums).shown_hit_rate(),
        "tokens": tokens_in(sums).tokens,
        "avoidable_tokens": sums["avoidable_tokens"],
        "cost_usd": dollars(sums["cost"]),
        "avoidable_usd": dollars(sums["avoidable_cost"]),
    }


def _turn(row: Row, finding: dict[str, Any], mode: str) -> dict[str, Any]:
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
    cause = next((known for known in CAUSES if known == row.cause), None)
    return {
        **{name: getattr(row, name) for name in plain},
        "cost_usd": dollars(row.cost),
        "avoidable": cause is not None and cause not in EXPECTED,
        "avoidable_tokens": row.avoidable_tokens,
        "avoidable_usd": dollars(row.avoidable_cost),
        "advice": cause and advice(cause, mode, kind_of(row.client)),
        **{name: finding.get(name) for name in ("where", "was", "now")},
    }
