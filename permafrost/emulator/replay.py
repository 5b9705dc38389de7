"""Plays recorded requests through the service's own decisions and an emulated provider, offline."""

import hashlib
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial

from permafrost.align.plan import Plan
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.scope import CacheScope
from permafrost.dialects import bodies, client
from permafrost.dialects.calls import Calls
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.trace import Record
from permafrost.dialects.usage import Usage
from permafrost.doctor.verdict import Verdict
from permafrost.emulator.base import Answer, Rejected
from permafrost.emulator.provider import Provider
from permafrost.learning.lessons import InMemory
from permafrost.ledger.totals import Charge, RunningTotals
from permafrost.lineage import relatives, teaching
from permafrost.lineage.planner import PlanSettings, as_it_came
from permafrost.lineage.request import parse
from permafrost.lineage.snapshot import with_reply
from permafrost.lineage.table import Table
from permafrost.providers import DEEPSEEK
from permafrost.providers.bill import bill_for

MAX_REMEMBERED_BYTES = 1024**3


@dataclass
class Totals:
    requests: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal = Decimal(0)

    def add(self, usage: Usage, cost: Decimal) -> None:
        self.requests += 1
        self.usage += usage
        self.cost += cost

    def report(self) -> dict[str, float]:
        return {
            "requests": self.requests,
            "cache_hit_tokens": self.usage.hit,
            "cache_miss_tokens": self.usage.miss,
            "output_tokens": self.usage.output,
            "hit_rate": round(self.usage.hit_rate, 4),
            "missed_per_request": round(self.usage.miss / max(1, self.requests)),
            "cost_usd": float(round(self.cost, 6)),
        }


class Replay:
    """A trace's times may count from its own start, so all is priced at `priced_at`, off-peak."""

    def __init__(
        self, plan: Plan, provider: Provider, priced_at: float, rules: Rules = SHIPPED
    ) -> None:
        self.rules = rules
        self.table = Table(MAX_REMEMBERED_BYTES, retention_s=float("inf"))
        self.lessons = InMemory()
        self.totals = Totals()
        self.by_key = RunningTotals()
        self.keys: dict[str, None] = {}
        self.rejected = 0
        self.aligned_for = DEEPSEEK  # the emulator and the prices are DeepSeek's in any case
        self._plan = plan
        self._provider = provider
        self._priced_at = priced_at

    def play(self, record: Record) -> tuple[Answer, Verdict | None] | None:
        """None if the provider would refuse the request."""
        try:
            return self._play(record)
        except (Rejected, Refusal):
            self.rejected += 1
            return None

    def _play(self, record: Record) -> tuple[Answer, Verdict | None]:
        headers = {name.lower(): value for name, value in record.headers}
        secret = headers.get("authorization") or headers.get("x-api-key") or ""
        key = hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:8]

        body = bodies.read(record.body.encode(errors="replace"))
        caller, model = client.identify(headers, body.prompt), self.aligned_for.model(body.model)
        settings = PlanSettings(
            key, CacheScope(b"", key), self._plan, self.aligned_for, model, rules=self.rules
        )
        if request := parse(body, caller):
            family = relatives.find(request, partial(self.table.under, key))
            outgoing, planned = teaching.plan_and_learn(
                self.lessons, request, family, settings, record.t
            )
        else:
            outgoing, planned = as_it_came(body, caller, settings), None
        self._provider.script = lambda request: record.reply or []
        answer = self._provider.answer(outgoing.body, record.t)

        self.keys[key] = None
        self.by_key.accept(key)
        bill = bill_for(DEEPSEEK, body.model, answer.usage, self._priced_at, off_peak=True)
        charge = Charge(key, caller.session, answer.usage, False, bill, DEEPSEEK, planned)
        entry, verdict = self.by_key.book(charge, record.t)
        if verdict:
            calls = Calls()
            calls.read_blocks(record.reply)
            self.table.add(with_reply(verdict.snapshot, calls))
        self.totals.add(answer.usage, entry.cost)
        return answer, verdict
