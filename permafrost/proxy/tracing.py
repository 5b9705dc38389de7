"""The span of a settled request. It holds counts and names, and nothing of a body or a key."""

from contextlib import suppress
from dataclasses import dataclass

from twisted.internet import defer
from twisted.internet.interfaces import IReactorTime

from permafrost.ledger.rows import dollars, label
from permafrost.proxy.admit import Incoming
from permafrost.settings.reader import KEY_LIKE
from permafrost.state.worker import Worker
from permafrost.telemetry.traces import Traces
from permafrost.upstream.call import Settlement

FLUSH_S = 0.5  # that a stop gives the last spans

Attributes = dict[str, str | int | float]


@dataclass
class Tracing:
    traces: Traces
    worker: Worker
    clock: IReactorTime
    reactor: IReactorTime

    def write(self, incoming: Incoming, settlement: Settlement) -> None:
        if spans := self.traces.spans:
            found = attributes(incoming, settlement)
            name = f"{found['gen_ai.operation.name']} {found.get('gen_ai.request.model', '')}"
            parent = b",".join(incoming.http.header_values(b"traceparent")).decode("latin-1")
            spans.write(name.strip(), parent, (incoming.started, self.clock.seconds()), found)

    async def close(self) -> None:
        if spans := self.traces.spans:
            closing = self.worker.run(spans.close)
            if not spans.is_failing:
                with suppress(defer.TimeoutError):
                    await closing.addTimeout(FLUSH_S, self.reactor)


def attributes(incoming: Incoming, settlement: Settlement) -> Attributes:
    caller, target, ending, row = (
        incoming.caller,
        incoming.target,
        settlement.ending,
        settlement.row,
    )
    last, refusal = settlement.results[-1] if settlement.results else None, ending.refusal
    status = refusal.status if refusal and not ending.relayed else last and last.status
    found: dict[str, str | int | float | None] = {
        "gen_ai.operation.name": "chat" if target.spends else target.route,
        "http.response.status_code": status or None,
        "error.type": None if ending.outcome in ("ok", "client_left") else ending.outcome,
        "permafrost.outcome": ending.outcome,
        "permafrost.route": target.route,
        "permafrost.team": caller.team,
        # An own key that nobody has named goes by its fingerprint.
        "permafrost.developer": None if caller.developer == caller.key else caller.developer,
    }
    if last:
        found |= {
            "gen_ai.provider.name": last.attempt.to.upstream.profile.name,
            "gen_ai.request.model": KEY_LIKE.sub(r"\1...", label(last.call.model)),
            "gen_ai.conversation.id": KEY_LIKE.sub(r"\1...", last.call.session),
            "permafrost.project": last.call.project,
            "permafrost.upstream": last.attempt.to.name,
        }
    if row and row.state != "failed":
        found |= {
            "gen_ai.usage.input_tokens": row.hit + row.miss + row.write + row.unknown,
            "gen_ai.usage.cache_read.input_tokens": None if row.unknown else row.hit,
            "gen_ai.usage.cache_write.input_tokens": row.write,
            "gen_ai.usage.output_tokens": row.output,
            "permafrost.cost_usd": float(dollars(row.cost)),
            "permafrost.estimated": row.state == "estimate",
            "permafrost.miss_cause": row.cause,
        }
    return {name: value for name, value in found.items() if value is not None and value != ""}
