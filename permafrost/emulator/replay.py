"""Plays recorded requests through the service's own decisions and an emulated provider, offline."""

import hashlib
import json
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
from permafrost.dialects.client import Client
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.dialects.trace import Record
from permafrost.dialects.usage import Usage
from permafrost.doctor.verdict import Verdict
from permafrost.emulator.base import Answer, BaseProvider, Rejected
from permafrost.learning.lessons import InMemory
from permafrost.ledger.totals import Charge, RunningTotals
from permafrost.lineage import relatives, teaching
from permafrost.lineage.ancestry import Ancestry
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.planner import Outgoing, PlanSettings, as_it_came
from permafrost.lineage.request import parse
from permafrost.lineage.snapshot import Snapshot, with_reply
from permafrost.lineage.table import Table
from permafrost.providers import Profile
from permafrost.providers.bill import bill_for
from permafrost.warmth.marker_history import MarkerHistory

MAX_REMEMBERED_BYTES = 1024**3

KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")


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
        self.replies_are_scripted = False
        self.table = Table(MAX_REMEMBERED_BYTES, retention_s=float("inf"))
        self.lessons = InMemory()
        self.totals = Totals()
        self.by_key = RunningTotals()
        self.keys: dict[str, None] = {}
        self.rejected = self.undiagnosed = 0
        self._markers = MarkerHistory()
        self._priced_at = priced_at

    def play_at(self, place: Place, record: Record) -> Played:
        """Raises Rejected or Refusal."""
        headers = {name.lower(): value for name, value in record.headers}
        key, target, profile = _key_of(record, headers), record.target or TO_MESSAGES, place.profile
        body = bodies.read(record.body.encode(errors="replace"), target)
        if record.model not in ("", body.model):
            body = bodies.for_model(body, record.model)
        caller, model = client.identify(headers, body.prompt), profile.cached_as(body.model)
        settings = PlanSettings(
            key, CacheScope(b"", key), place.plan, profile, model, place.served_by, rules=self.rules
        )
        outgoing, planned = self._planned(body, caller, settings, record.t)
        answer = _answer(place.account, outgoing.body, record, body)
        if planned is None and target.route == "responses" and place.plan.mode == "off":
            # The provider holds the earlier turns, so the doctor is shown the whole that it read.
            whole = {k: v for k, v in answer.request.items() if k != "previous_response_id"}
            read = bodies.read(json.dumps(whole).encode(), target)
            planned = self._planned(read, caller, settings, record.t)[1]
        self.undiagnosed += planned is None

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

    def _planned(
        self, body: Body, caller: Client, settings: PlanSettings, now: float
    ) -> tuple[Outgoing, PlannedRequest | None]:
        if (request := parse(body, caller)) is None:
            return as_it_came(body, caller, settings), None
        family = relatives.find(request, partial(self._under, settings, request.ancestry))
        if settings.profile.cache == "ephemeral":
            scope = f"{settings.key} {settings.served_by} {body.model}"
            settings = replace(settings, marking=self._markers.advise(scope, request, family, now))
        return teaching.plan_and_learn(self.lessons, request, family, settings, now)

    def _under(self, settings: PlanSettings, line: Ancestry, name: bytes) -> list[Snapshot]:
        found = self.table.under(settings.key, name)
        if not self.replies_are_scripted:
            return found
        # A script gives every conversation the same replies, so those are no sign of kinship.
        is_second = name == line.thread and line.replies(0) == 1
        model = settings.model.name
        return [one for one in found if one.pins.model == model and not (is_second and one.turns)]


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
    secret = next(filter(None, [*map(headers.get, KEY_HEADERS), *in_query]), "")
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:8]


def _answer(account: BaseProvider, data: bytes, record: Record, body: Body) -> Answer:
    account.script = lambda request: record.reply or []
    try:
        return account.answer(
            data, record.t, dialect=body.dialect.name, model=body.model, id=record.id or "emulated"
        )
    except (ValueError, LookupError, TypeError, AttributeError):  # a trace may be made by hand
        raise Rejected(400, "The request or its reply does not fit the schema.") from None
