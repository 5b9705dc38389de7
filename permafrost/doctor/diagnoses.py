"""The doctor's file on one key: its misses by cause, the latest of them, and what to do."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from math import inf
from sys import intern
from typing import Any

from permafrost.align.state import Break, Cause
from permafrost.dialects.usage import Usage
from permafrost.doctor.advice import EXPECTED, UNSHARED, advice
from permafrost.doctor.clients import Kind, kind_of
from permafrost.doctor.findings import Findings
from permafrost.doctor.patterns import REPEATS, Alarm, Patterns
from permafrost.doctor.resending import Blocks
from permafrost.doctor.verdict import Verdict
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.snapshot import anchor_of
from permafrost.providers.prices import usd
from permafrost.settings.spelling import counted

MAX_PREFIX_CHANGES = 20
COLD_HEAD = 2560  # tokens. A warm head may miss up to DeepSeek's interval between stored prefixes.

PREFIX_UNCHANGED = EXPECTED | UNSHARED | {"lapsed_while_idle", "provider_miss", "no_marker"}
PREFIX_UNCHANGED |= {"resent_text"}
_FILE_BYTES, _CAUSE_BYTES = 6000, 1000
_OF_THE_HISTORY = ("history_edited", "moving_tail")


@dataclass
class Total:
    requests: int = 0
    tokens: int = 0
    cost: Decimal = Decimal(0)
    advice: dict[Kind, str] = field(default_factory=dict)  # for each client that had the miss


@dataclass
class Counts:
    """Of some requests. The service has them from its ledger, and an analysis counts its own."""

    requests: int = 0
    unknown: int = 0  # those with no cached count
    causes: dict[Cause, Total] = field(default_factory=lambda: defaultdict(Total))
    span: tuple[float, float] | None = None


class Diagnoses:
    def __init__(self) -> None:
        self._counts = Counts()
        self._findings = Findings()
        self._last: dict[str, Any] | None = None
        self._patterns = Patterns()
        self._blocks = Blocks()
        self._clients: set[Kind] = set()
        self._volatile: dict[str, int] = {}
        self._cold_heads = Total()  # that no finding explains
        self._had_relative = False
        self._parted: Break | None = None  # where the latest of them left a warm head

    @property
    def size(self) -> int:
        fixed = _FILE_BYTES + _CAUSE_BYTES * len(self._counts.causes)
        return fixed + self._findings.size + self._patterns.size + self._blocks.size

    def record(self, planned: PlannedRequest, verdict: Verdict, usage: Usage, row_id: str) -> None:
        self._counts.requests += 1
        self._counts.unknown += usage.unknown > 0
        expectation, miss, snapshot = planned.expectation, verdict.miss, verdict.snapshot
        client = kind_of(snapshot.product)
        self._clients.add(client)
        if verdict.resent:
            self._blocks.saw(client.name, verdict.resent)
        if planned.new_head:
            self._volatile = planned.new_head.volatile
        if expectation.promise:
            lost = miss is not None and miss.reason.cause in _OF_THE_HISTORY
            self._patterns.saw_turn(expectation.tail_moved and lost)
            lapsed = miss and miss.reason.cause == "lapsed_while_idle"
            if not (expectation.suspect or lapsed or usage.unknown):
                self._patterns.saw_unchanged_prefix(verdict.promised, usage.hit)
        self._last = self._describe(planned)
        if miss is None:
            return
        cause = miss.reason.cause
        if cause not in (*EXPECTED, *_OF_THE_HISTORY, "resent_text"):
            self._patterns.saw_miss(miss.reason)
        if miss.of_head >= COLD_HEAD:
            self._cold_heads.requests += 1
            self._cold_heads.tokens += miss.of_head
            self._had_relative |= miss.had_relative
            self._parted = miss.reason if miss.reason.now else self._parted
        total = self._counts.causes[cause]
        total.requests += 1
        total.tokens += miss.tokens
        total.cost += verdict.missed_usd
        total.advice[client] = intern(advice(cause, planned.mode, client, verdict.repairable))
        self._findings.add(
            {
                "request": self._counts.requests,
                "id": row_id,
                "at": round(snapshot.at, 3),
                "session": snapshot.session,
                "lineage": snapshot.lineage,
                "cause": cause,
                "promised_tokens": verdict.promised,
                "hit_tokens": usage.hit,
                "missed_tokens": miss.tokens,
                "missed_usd": usd(verdict.missed_usd),
                "where": str(miss.reason.where),
                "was": str(miss.reason.was),
                "now": str(miss.reason.now),
                "from": expectation.anchor,
                "to": anchor_of(snapshot),
                "diverged_at_byte": miss.reason.at_byte,
                "volatile_found": self._volatile,
            },
            total.advice[client],
        )

    def findings(self) -> dict[str, dict[str, Any]]:
        """By the id of the request's row in the ledger."""
        return {fields["id"]: fields for fields in self._findings}

    @property
    def prefix_changes(self) -> int:
        causes = self._counts.causes.items()
        return sum(total.requests for cause, total in causes if cause not in PREFIX_UNCHANGED)

    def report(self, counts: Counts | None = None) -> dict[str, Any]:
        counts = counts or self._counts
        since, until = counts.span or (-inf, inf)
        misses = [f for f in self._findings if since <= f["at"] < until]
        misses.sort(key=lambda finding: finding["request"])
        totals = sorted(counts.causes.items(), key=lambda pair: (-pair[1].cost, -pair[1].tokens))
        alarms = [Alarm("resent_text", said) for said in self._blocks.described(costly=True)]
        alarms += self._patterns.alarms()
        sentences = [alarm.message for alarm in alarms] + [
            f"{cause.replace('_', ' ').capitalize()}: {said}"
            for cause, total in totals
            if cause not in EXPECTED
            for said in dict.fromkeys(total.advice.values())
        ]
        sentences += self._blocks.described(costly=False)
        if self._had_relative or self._cold_heads.requests >= REPEATS:
            sentences.append(self._about_cold_heads())
        if counts.unknown:
            requests = counted(counts.unknown, "request")
            sentences.append(f"No miss can be judged for {requests} with no cached count.")
        if not sentences:
            quiet = "All is stable: each request hit what the one before it had sent."
            if "changing_tail" in counts.causes:
                quiet = "All is stable: only the end of each prompt changes, and it repeats little."
            when = "in this period" if counts.span else "yet"
            sentences = [
                quiet if counts.requests else f"This key has had no answered request {when}."
            ]
        changes = [f for f in misses if f["cause"] not in PREFIX_UNCHANGED]
        return {
            "requests": counts.requests,
            "unknown_requests": counts.unknown,
            "causes": [
                {
                    "cause": cause,
                    "avoidable": cause not in EXPECTED,
                    "requests": total.requests,
                    "missed_tokens": total.tokens,
                    "missed_usd": usd(total.cost),
                }
                for cause, total in totals
            ],
            "misses": misses,
            "resent": self._blocks.report(),
            "clients": sorted(client.name for client in self._clients),
            "alarms": [asdict(alarm) for alarm in alarms],
            "advice": sentences,
            "prefix_changes": changes[-MAX_PREFIX_CHANGES:],
            "last_request": self._last,
        }

    def _about_cold_heads(self) -> str:
        cold, parted = self._cold_heads, self._parted
        sentence = (
            f"{counted(cold.requests, 'conversation')} began cold, and paid for about "
            f"{counted(cold.tokens, 'token')} of system prompt, tools and context. This is not "
            "counted as avoidable, since that text may be new, private to you, or have lapsed."
        )
        if parted is None:
            return sentence
        return (
            f"{sentence} The latest left a warm head at {parted.now!r}. Where: {parted.where}. "
            "If your team has that text too, see that your copy is the same as theirs."
        )

    def _describe(self, planned: PlannedRequest) -> dict[str, Any]:
        pins, counts = planned.snapshot.pins, planned.counts
        return {
            "mode": planned.mode,
            "lineage": planned.snapshot.lineage,
            "steps": sorted(planned.applied),
            "tools_count": counts["tools_count"],
            "tools_sorted": "tool_order" in planned.applied,
            "cache_control_stripped": counts.get("cache_control_stripped", 0),
            "metadata_stabilized": "billing_block" in planned.applied,
            "blocks_relocated": counts.get("blocks_relocated", 0),
            "relocated_chars": counts.get("relocated_chars", 0),
            "env_frozen": "env_delta_lines" in counts and "pins" in pins.plan.steps,
            "env_delta_lines": counts.get("env_delta_lines", 0),
            "volatile_found": self._volatile,
            "anchor_fingerprint": anchor_of(planned.snapshot),
            "anchor_bytes": len(pins.sent.system) + len(pins.sent.tools),
            "notes": [
                f"The step {step} failed and was skipped." for step in sorted(planned.failed)
            ],
        }
