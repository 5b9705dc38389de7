"""Plays recorded requests through the service's own decisions and an emulated provider, offline."""

import hashlib
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from urllib.parse import parse_qs

from msgspec.structs import replace

from permafrost.align.plan import Plan
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.scope import CacheScope
from permafrost.dialects import bodies, client
from permafrost.dialects.bodies import Body
from permafrost.dialects.calls import Calls
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.dialects.trace import Record
from permafrost.dialects.usage import Usage
from permafrost.doctor.verdict import Verdict
from permafrost.emulator.base import Answer, BaseProvider, Rejected
from permafrost.learning.lessons import InMemory
from permafrost.ledger.totals import Charge, RunningTotals
from permafrost.lineage import relatives, teaching
from permafrost.lineage.planner import PlanSettings, as_it_came
from permafrost.lineage.request import parse
from permafrost.lineage.snapshot import with_reply
from permafrost.lineage.table import Table
from permafrost.providers import Profile
from permafrost.providers.bill import bill_for
from permafrost.warmth.marker_history import MarkerHistory

MAX_REMEMBERED_BYTES = 1024**3

_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")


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
            "cache_write_tokens": self.usage.write,
            "output_tokens": self.usage.output,
            "hit_rate": round(self.usage.hit_rate, 4),
            "missed_per_request": round(
                (self.usage.miss + self.usage.write) / max(1, self.requests)
            ),
            "cost_usd": float(round(self.cost, 6)),
        }


@dataclass(frozen=True)
class Place:
    """Where a request goes. It is aligned for `profile`, and priced as `account` would."""

    plan: Plan
    account: BaseProvider
    profile: Profile
    served_by: str = ""


@dataclass(frozen=True)
class Played:
    answer: Answer
    verdict: Verdict | None
    unpriced: bool


class Player:
    """A trace's times may count from its own start, so all is priced at `priced_at`, off-peak."""

    def __init__(self, priced_at: float, rules: Rules = SHIPPED) -> None:
        self.rules = rules
        self.table = Table(MAX_REMEMBERED_BYTES, retention_s=float("inf"))
        self.lessons = InMemory()
        self.totals = Totals()
        self.by_key = RunningTotals()
        self.keys: dict[str, None] = {}
        self.rejected = 0
        self._markers = MarkerHistory()
        self._priced_at = priced_at

    def play_at(self, place: Place, record: Record) -> Played:
        """Raises Rejected or Refusal."""
        headers = {name.lower(): value for name, value in record.headers}
        key, target, profile = _key_of(record, headers), record.target or TO_MESSAGES, place.profile
        body = bodies.read(record.body.encode(errors="replace"), target)
        if record.model not in ("", body.model):
            body = bodies.for_model(body, record.model)
        caller, model = client.identify(headers, body.prompt), profile.model(body.model)
        settings = PlanSettings(
            key, CacheScope(b"", key), place.plan, profile, model, place.served_by, rules=self.rules
        )
        if request := parse(body, caller):
            family = relatives.find(request, partial(self.table.under, key))
            if profile.cache == "ephemeral":
                scope = f"{key} {place.served_by} {body.model}"
                marking = self._markers.advise(scope, request, family, record.t)
                settings = replace(settings, marking=marking)
            outgoing, planned = teaching.plan_and_learn(
                self.lessons, request, family, settings, record.t
            )
        else:
            outgoing, planned = as_it_came(body, caller, settings), None
        answer = _answer(place.account, outgoing.body, record, body)

        self.keys[key] = None
        self.by_key.accept(key)
        biller = place.account.profile
        bill = bill_for(biller, body.model, answer.usage, self._priced_at, off_peak=True)
        charge = Charge(key, caller.session, answer.usage, False, bill, biller, planned)
        entry, verdict = self.by_key.book(charge, record.t)
        if verdict:
            calls = Calls()
            calls.read_blocks(record.reply)
            self.table.add(with_reply(verdict.snapshot, calls))
        self.totals.add(answer.usage, entry.cost)
        return Played(answer, verdict, bill.unpriced and not biller.self_hosted)


class Replay(Player):
    """Plays all to one account."""

    def __init__(
        self, plan: Plan, provider: BaseProvider, priced_at: float, rules: Rules = SHIPPED
    ) -> None:
        super().__init__(priced_at, rules)
        self.aligned_for = provider.profile
        self._plan = plan
        self._provider = provider

    def play(self, record: Record) -> tuple[Answer, Verdict | None] | None:
        """None if the provider would refuse the request."""
        try:
            played = self.play_at(Place(self._plan, self._provider, self.aligned_for), record)
        except (Rejected, Refusal):
            self.rejected += 1
            return None
        return played.answer, played.verdict


def _key_of(record: Record, headers: dict[str, str]) -> str:
    in_query = parse_qs(record.path.partition("?")[2]).get("key", [])
    secret = next(filter(None, [*map(headers.get, _KEY_HEADERS), *in_query]), "")
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:8]


def _answer(account: BaseProvider, data: bytes, record: Record, body: Body) -> Answer:
    account.script = lambda request: record.reply or []
    try:
        return account.answer(
            data, record.t, dialect=body.dialect.name, model=body.model, id=record.id or "emulated"
        )
    except (ValueError, LookupError, TypeError, AttributeError):  # a trace may be made by hand
        raise Rejected(400, "The request or its reply does not fit the schema.") from None
