"""Running totals for one key, whole and by session and lineage."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from cachetools import LRUCache
from msgspec import Struct

from permafrost.dialects.usage import Usage
from permafrost.doctor.advice import EXPECTED
from permafrost.ledger.first_tokens import FirstTokens
from permafrost.providers.prices import usd

MAX_BUCKETS = 200  # the most recent sessions, and lineages, of a key


class Entry(Struct, frozen=True):
    """One forwarded request."""

    at: float
    session: str
    usage: Usage
    cost: Decimal
    cost_if_all_miss: Decimal
    estimated: bool = False
    unpriced: bool = False
    proxy_saved: Decimal = Decimal(0)
    lineage: str = ""
    anchor: str = ""
    changed_prefix: bool = False
    is_replay: bool = False
    keepalive_saved: Decimal = Decimal(0)
    is_upkeep: bool = False
    cause: str = ""
    first_token_s: float | None = None
    count_advice: str = ""  # if the reply gave no cached count


@dataclass
class Bucket:
    requests: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal = Decimal(0)
    cost_if_all_miss: Decimal = Decimal(0)
    proxy_saved: Decimal = Decimal(0)
    prefix_changes: int = 0
    last: Entry | None = None
    last_break: str = ""
    since_break: int = 0  # requests
    count_advice: str = ""  # until a reply gives a count

    def add(self, entry: Entry) -> None:
        self.cost += entry.cost
        self.proxy_saved += entry.proxy_saved
        if entry.is_replay:  # which would flatter the hit rate
            return
        self.requests += not entry.is_upkeep
        self.usage += entry.usage
        self.cost_if_all_miss += entry.cost_if_all_miss
        self.prefix_changes += entry.changed_prefix
        self.since_break += 1
        if entry.usage.prompt and (entry.count_advice or not entry.estimated):
            self.count_advice = entry.count_advice
        if entry.cause and entry.cause not in EXPECTED:
            self.last_break, self.since_break = entry.cause, 0
        self.last = self.last if entry.is_upkeep else entry

    def report(self, started: float) -> dict[str, Any]:
        return {
            "requests": self.requests,
            "hit": self.usage.hit,
            "miss": self.usage.miss,
            "write": self.usage.write,
            "unknown": self.usage.unknown,
            "output": self.usage.output,
            "hit_rate": self.usage.shown_hit_rate(3),
            "cost_usd": usd(self.cost),
            "saved_usd": usd(self.cost_if_all_miss - self.cost),
            "proxy_saved_usd": usd(self.proxy_saved),
            "last_seen": round(self.last.at - started, 1) if self.last else None,
        }


class Tally:
    def __init__(self) -> None:
        self._whole = Bucket()
        self._replays = 0
        self._replayed = Usage()
        self._replay_cost = Decimal(0)
        self._replay_errors = 0
        self._keepalive_saved = Decimal(0)
        self._forecast_cost = self._forecast_saved = Decimal(0)
        self._estimated = 0
        self._unpriced = 0
        self._first_tokens = FirstTokens()
        self._sessions: LRUCache[str, Bucket] = LRUCache(MAX_BUCKETS)
        self._lineages: LRUCache[str, Bucket] = LRUCache(MAX_BUCKETS)

    def add(self, entry: Entry) -> None:
        if entry.is_replay:
            self._replays += 1
            self._replayed += entry.usage
            self._replay_cost += entry.cost
            self._replay_errors += not entry.usage.prompt
            if session := self._sessions.get(entry.session or "(none)"):
                session.add(entry)
        self._keepalive_saved += entry.keepalive_saved
        self._whole.add(entry)
        if entry.is_replay or entry.is_upkeep:
            return
        self._estimated += entry.estimated
        self._unpriced += entry.unpriced
        if entry.first_token_s is not None:
            self._first_tokens.add(entry.usage, entry.first_token_s)
        self._sessions.setdefault(entry.session or "(none)", Bucket()).add(entry)
        if entry.lineage:
            self._lineages.setdefault(entry.lineage, Bucket()).add(entry)

    def add_forecast(self, cost: Decimal, saved: Decimal) -> None:
        self._forecast_cost += cost
        self._forecast_saved += saved

    def of_session(self, session: str | None) -> Bucket:
        """Or of the whole key."""
        return self._whole if session is None else self._sessions.get(session) or Bucket()

    def anchors(self) -> int:
        return len({bucket.last.anchor for _, bucket in _by_age(self._lineages) if bucket.last})

    def keepalive(self, now: float) -> dict[str, Any]:
        last = self._whole.last
        return {
            "fires": self._replays,
            "errors": self._replay_errors,
            "hit_tokens": self._replayed.hit,
            "miss_tokens": self._replayed.miss,
            "cost_usd": usd(self._replay_cost),
            "saved_usd": usd(self._keepalive_saved),
            "net_usd": usd(self._keepalive_saved - self._replay_cost),
            "idle_s": round(now - last.at, 1) if last else None,
        }

    def report(self, started: float) -> dict[str, Any]:
        whole, usage = self._whole, self._whole.usage
        saved = whole.cost_if_all_miss - whole.cost
        percent = 100 * saved / whole.cost_if_all_miss if whole.cost_if_all_miss else Decimal(0)
        return {
            "requests": whole.requests,
            "estimated_requests": self._estimated,
            "unpriced_requests": self._unpriced,
            "cache_hit_tokens": usage.hit,
            "cache_miss_tokens": usage.miss,
            "cache_write_tokens": usage.write,
            "cache_unknown_tokens": usage.unknown,
            "count_advice": whole.count_advice or None,
            "first_token": self._first_tokens.report(),
            "output_tokens": usage.output,
            "hit_rate": usage.shown_hit_rate(),
            "cost_usd": usd(whole.cost),
            "cost_usd_if_all_miss": usd(whole.cost_if_all_miss),
            "saved_usd": usd(saved),
            "saved_pct": float(round(percent, 1)),
            "proxy_saved_usd": usd(whole.proxy_saved),
            "forecast_cost_usd": usd(self._forecast_cost),
            "forecast_saved_usd": usd(self._forecast_saved),
            "prefix_changes": whole.prefix_changes,
            "sessions": {name: b.report(started) for name, b in _by_age(self._sessions)},
            "lineages": {
                name: {
                    **bucket.report(started),
                    "session": bucket.last.session,
                    "prev_anchor": bucket.last.anchor,
                    "transitions": bucket.prefix_changes,
                }
                for name, bucket in _by_age(self._lineages)
                if bucket.last
            },
        }


def _by_age(buckets: LRUCache[str, Bucket]) -> list[tuple[str, Bucket]]:
    """Reading a bucket makes it the most recent, so they are read again from oldest to newest."""
    found = sorted(buckets.items(), key=lambda pair: pair[1].last.at if pair[1].last else 0)
    return [(name, buckets[name]) for name, _ in found]
