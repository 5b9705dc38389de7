"""The Prometheus metrics. Every label takes its values from the operator or a fixed list.

There are two exceptions: the version of a known client, of which only the latest few are kept, and
the first few models that an engine has answered for.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import product
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from permafrost import __version__
from permafrost.align.state import Cause
from permafrost.dialects.client import product_label
from permafrost.dialects.names import DIALECT_NAMES
from permafrost.dialects.usage import Usage
from permafrost.doctor.advice import EXPECTED
from permafrost.doctor.verdict import Verdict
from permafrost.ledger.first_tokens import Cache, cache_of
from permafrost.ledger.totals import Entry
from permafrost.providers import OTHER, Profile
from permafrost.providers.steps import STEP_NAMES
from permafrost.warmth.coalescer import Event
from permafrost.warmth.replays import Stop

Outcome = Literal[
    "ok",
    "refused",
    "client_left",
    "client_stalled",
    "upstream_error",
    "upstream_failed",
    "upstream_timeout",
    "shutdown",
    "internal_error",
]

Blame = Literal["provider", "credential", "caller"]

Samples = Callable[[], Iterable[tuple[Sequence[str], float]]]

MAX_CLIENTS = 100
MAX_OWN_MODELS = 20  # of one upstream
TICK_S = 0.25

_PRIVATE_WORDS = frozenset({"usd", "booked", "budget", "balance"})  # in a family's name
_MODEL_NAME = re.compile(r"[\w./:@+-]{1,128}", re.ASCII)
_FAST = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_SLOW = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_TOKENS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144, 524288)
_STORE_OPERATIONS = (
    "open",
    "find",
    "learn",
    "save",
    "sweep",
    "close",
    "record",
    "ledger",
    "spool",
    "accounts",
)


@dataclass(eq=False)
class _Watched(Collector):
    name: str
    text: str
    labels: Sequence[str]
    read: Samples

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(self.name, self.text, labels=self.labels)
        for values, amount in self.read():
            family.add_metric(values, amount)
        yield family


@dataclass(eq=False)
class _Public(Collector):
    """Every family, but no series that is money or names a team or a developer."""

    registry: CollectorRegistry

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            if _PRIVATE_WORDS.isdisjoint(family.name.split("_")):
                yield family
            else:
                yield Metric(family.name, family.documentation, family.type)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(namespace="permafrost", registry=self._registry)
        info = Gauge("permafrost_build_info", "The version.", ["version"], registry=self._registry)
        info.labels(__version__).set(1)

        counter, histogram = self.counter, self._histogram
        routes, causes = (*DIALECT_NAMES, "keepalive"), get_args(Cause)
        by_model = partial(counter, upstream=(), model=())
        self._by_model = {
            "hit": by_model("cache_hit_tokens", "Prompt tokens read from the cache."),
            "miss": by_model("cache_miss_tokens", "Prompt tokens neither read nor written."),
            "write": by_model("cache_write_tokens", "Prompt tokens billed as cache writes."),
            "unknown": by_model("cache_unknown_tokens", "Prompt tokens with no cached count."),
            "output": by_model("output_tokens", "Output tokens, thinking included."),
            "cost": by_model("cost_usd", "Dollars spent."),
            "saved": by_model("saved_usd", "Dollars saved against missing every token."),
            "proxy_saved": by_model("proxy_saved_usd", "Estimated dollars saved against direct."),
            "proxy_added": by_model("proxy_added_usd", "Estimated dollars added against direct."),
            "keepalive_cost": by_model(
                "keepalive_cost_usd", "The part of the cost that is replays."
            ),
            "keepalive_saved": by_model("keepalive_saved_usd", "The most that replays saved."),
            "keepalive_tokens": by_model("keepalive_tokens", "Tokens of replays."),
            "forecast_cost": by_model("forecast_cost_usd", "The spend that has a forecast."),
            "forecast_saved": by_model("forecast_saved_usd", "Forecast: alignment would save."),
            "forecast_added": by_model("forecast_added_usd", "Forecast: alignment would add."),
            "searches": by_model("web_searches", "Billable web searches."),
            "estimated": by_model("estimated_requests", "Requests booked without final counts."),
            "unpriced": by_model("unpriced_requests", "Requests with a part that has no price."),
            "unexplained": by_model(
                "unexplained_requests", "Replies whose total exceeded their counts."
            ),
        }
        self._declared: dict[tuple[str, ...], dict[str, Counter]] = {}
        self._own_models: dict[str, set[str]] = {}
        self._self_hosted: dict[str, bool] = {}
        self.watch_each(
            "upstream_self_hosted",
            "1 where a model with no price is free.",
            ["upstream"],
            lambda: (([name], own) for name, own in self._self_hosted.items()),
        )
        self._first_token = histogram(
            "first_token_seconds",
            "From a request's last byte to its stream's first token.",
            _SLOW,
            ("upstream", "cache"),
        )
        self.requests = counter(
            "requests", "Requests, by how they ended.", route=routes, outcome=get_args(Outcome)
        )
        self.upstream_failures = counter(
            "upstream_failures", "Requests that failed at the provider.", blame=get_args(Blame)
        )
        self._missed_tokens = counter("missed_tokens", "Missed tokens, by cause.", cause=causes)
        self._missed_usd = counter("missed_usd", "What they cost over a hit.", cause=causes)
        self._clients: dict[str, list[Counter]] = {}
        self._by_client = (
            counter("client_prompt_tokens", "Prompt tokens, by client.", client=()),
            counter("client_avoidable_tokens", "Of those, the avoidable misses.", client=()),
        )
        self._book_client("other", 0, 0)
        self.step_failures = counter(
            "step_failures", "Steps that were skipped.", step=(*STEP_NAMES, "lineage", "forecast")
        )
        self.rewrites_refused = counter(
            "rewrites_refused", "Rewritten requests that passed only once sent unaligned."
        )
        self.store_errors = counter(
            "store_errors", "Failed store calls.", operation=_STORE_OPERATIONS
        )
        self.fallbacks = counter("fallbacks", "Requests that it lost to a fallback.", upstream=())
        self.coalesce = counter(
            "coalesce_events", "What happened to requests.", event=get_args(Event)
        )
        self.coalesce_wait = histogram("coalesce_wait_seconds", "A follower's wait.", _SLOW)
        self.keepalive_stops = counter(
            "keepalive_stops", "Why replays ended.", reason=get_args(Stop)
        )
        self.cache_object_events = counter(
            "cache_object_events",
            "What happened to Gemini's cache objects.",
            event=("created", "renewed", "deleted", "lost", "failed"),
        )
        self.reloads = counter(
            "config_reloads", "Attempts to reload the config.", result=("reloaded", "refused")
        )
        self._request_misses = histogram(
            "request_missed_tokens", "Prompt tokens that a request did not hit.", _TOKENS
        )
        self.first_byte = histogram(
            "upstream_first_byte_seconds", "From sending a request to its reply's headers.", _SLOW
        )
        self.added_latency = histogram(
            "added_latency_seconds", "From a request's last byte to sending it on.", _FAST
        )
        self._ticked_at = 0.0
        self._reactor_lag = histogram("reactor_lag_seconds", "How late timers ran.", _FAST)

    def declare(self, profiles: Mapping[str, Profile]) -> None:
        self._self_hosted = {name: profile.self_hosted for name, profile in profiles.items()}
        for upstream, profile in profiles.items():
            for cache in get_args(Cache):
                self._first_token.labels(upstream, cache)
            self.fallbacks.labels(upstream)
            for model in (*profile.usual_models, OTHER):
                self._series(upstream, model.name)

    def label_for(self, upstream: str, model: str, answered: bool) -> str:
        """For a model that no profile lists. Some engines answer to any name, hence the bound."""
        names = self._own_models.setdefault(upstream, set())
        if answered and len(names) < MAX_OWN_MODELS and _MODEL_NAME.fullmatch(model):
            names.add(model)
        return model if model in names else OTHER.name

    def _series(self, *labels: str) -> dict[str, Counter]:
        if labels not in self._declared:
            self._declared[labels] = {n: c.labels(*labels) for n, c in self._by_model.items()}
        return self._declared[labels]

    def watch_each(self, name: str, text: str, labels: Sequence[str], read: Samples) -> None:
        """A gauge whose series are those that `read` gives at each scrape, and no others."""
        self._registry.register(_Watched(f"permafrost_{name}", text, labels, read))

    def watch(self, name: str, text: str, read: Callable[[], float]) -> None:
        """A gauge that reads live state when it is scraped."""
        Gauge(f"permafrost_{name}", text, registry=self._registry).set_function(read)

    def book_forecast(self, upstream: str, model: str, cost: Decimal, saved: Decimal) -> None:
        series = self._series(upstream, model)
        series["forecast_cost"].inc(float(cost))
        series["forecast_saved" if saved > 0 else "forecast_added"].inc(float(abs(saved)))

    def book(self, upstream: str, model: str, entry: Entry, verdict: Verdict | None) -> None:
        usage = Usage() if entry.is_replay else entry.usage
        amounts = {
            "hit": usage.hit,
            "miss": usage.miss,
            "write": usage.write,
            "unknown": usage.unknown,
            "output": usage.output,
            "cost": float(entry.cost),
            "saved": 0 if entry.is_replay else float(entry.cost_if_all_miss - entry.cost),
            "proxy_saved": float(entry.proxy_saved),
            "proxy_added": -float(entry.proxy_saved),
            "keepalive_cost": float(entry.cost) * entry.is_replay,
            "keepalive_saved": float(entry.keepalive_saved),
            "keepalive_tokens": entry.usage.tokens * entry.is_replay,
            "searches": entry.usage.searches,
            "estimated": entry.estimated and not entry.is_replay,
            "unpriced": entry.unpriced,
            "unexplained": usage.unexplained > 0,
        }
        series = self._series(upstream, model)
        for name, amount in amounts.items():
            if amount > 0:
                series[name].inc(amount)
        if entry.first_token_s is not None:
            self._first_token.labels(upstream, cache_of(usage)).observe(entry.first_token_s)
        if verdict and not usage.unknown:
            self._request_misses.observe(usage.prompt - usage.hit)
            miss = verdict.miss
            avoidable = miss.tokens if miss and miss.reason.cause not in EXPECTED else 0
            self._book_client(product_label(verdict.snapshot.product), usage.prompt, avoidable)
        if verdict and verdict.miss:
            self._missed_tokens.labels(verdict.miss.reason.cause).inc(verdict.miss.tokens)
            self._missed_usd.labels(verdict.miss.reason.cause).inc(float(verdict.missed_usd))

    def _book_client(self, client: str, *amounts: int) -> None:
        series = self._clients.pop(client, None) or [c.labels(client) for c in self._by_client]
        self._clients[client] = series
        for counter, amount in zip(series, amounts, strict=True):
            counter.inc(amount)
        if len(self._clients) > MAX_CLIENTS:
            del self._clients[oldest := next(iter(self._clients))]
            for counter in self._by_client:
                counter.remove(oldest)

    def tick(self, now: float) -> None:
        """To be called every TICK_S. It notes how late the call has come."""
        if self._ticked_at:
            self._reactor_lag.observe(max(0, now - self._ticked_at - TICK_S))
        self._ticked_at = now

    def scrape(self, private: bool) -> bytes:
        return generate_latest(self._registry if private else _Public(self._registry))

    def counter(self, name: str, text: str, **labels: Sequence[str]) -> Counter:
        """The labels' known values start at zero, so that a series shows its first increase."""
        counter = Counter(f"permafrost_{name}", text, labels, registry=self._registry)
        for values in product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

    def _histogram(
        self, name: str, text: str, buckets: tuple[float, ...], labels: Sequence[str] = ()
    ) -> Histogram:
        return Histogram(
            f"permafrost_{name}", text, labels, buckets=buckets, registry=self._registry
        )
