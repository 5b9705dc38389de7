"""Holds each main conversation's last request in memory, and replays it in a pause."""

import random
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial

from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from permafrost.config.schema import MIB, Config
from permafrost.dialects.client import Client
from permafrost.dialects.dialect import REPLAY_TOKENS
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.jobs.replay import Busy, Replayer, SentRequest, Unwanted
from permafrost.ledger.rows import label
from permafrost.lineage.planner import Outgoing
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Snapshot
from permafrost.providers import Profile
from permafrost.providers.facts import LIFETIME_S, LONG_LIFETIME_S
from permafrost.providers.prices import Rates
from permafrost.telemetry.logs import log, log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.directory import Directory
from permafrost.transport.clocks import steady
from permafrost.upstream.call import Call, Cleanup, Result, Settlement
from permafrost.warmth import replays
from permafrost.warmth.endings import RUN_HEADER, End, Endings, Origin
from permafrost.warmth.replays import Stop
from permafrost.warmth.settings import Keepalive as Settings
from permafrost.warmth.timers import Timer, cancel

MAX_PER_KEY = 8
MAX_IN_FLIGHT = 8
JITTER = 0.1  # a replay comes early by up to this part of the interval, and never late
MAX_DEFERRAL_S = 30

_OVERHEAD_BYTES = 4096


@dataclass(eq=False)
class KeptRequest:
    """A request as it was sent. `usage` is that of its latest answer, once there is one."""

    sent: SentRequest
    has_tools: bool
    usage: Usage | None = None
    idle_since: float = 0.0  # on the steady clock, like its other times
    renewed_at: float = 0.0
    spent: Decimal = Decimal(0)
    sent_again: int = 0
    replays: int = 0  # that hit, and none if the last one missed
    due: float = 0.0
    paused_by: Cleanup | None = None
    in_flight: bool = False
    stopped: Stop | None = None
    timer: Timer | None = None

    @property
    def name(self) -> tuple[str, str]:
        return self.sent.call.caller.key, self.sent.call.session

    @property
    def size(self) -> int:
        return len(self.sent.outgoing.body) + _OVERHEAD_BYTES

    @property
    def origin(self) -> Origin:
        call = self.sent.call
        runs = call.envelope.headers.getRawHeaders(RUN_HEADER.encode()) or [b""]
        return Origin(*self.name, label(runs[-1].decode("latin-1")), call.started)

    @cached_property
    def is_long(self) -> bool:
        """Whether all of its cache markers ask for the long lifetime."""
        body = self.sent.outgoing.body
        is_marked = body.count(b'"1h"') >= body.count(b'"ephemeral"') > 0
        return is_marked or self.sent.call.asks_for_an_hour


Keep = Callable[[Result, Outgoing], None]


@dataclass
class Keepalive:
    replayer: Replayer
    config: Callable[[], Config]
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self.size = 0
        self._kept: OrderedDict[tuple[str, str], KeptRequest] = OrderedDict()
        self._sessions: dict[str, dict[str, KeptRequest]] = {}
        self._in_flight: set[Deferred[None]] = set()
        self._closed = False
        self._endings = Endings()
        self._by_key: dict[str, Settings] = {}  # until the next review, or a change
        self._read_from: tuple[object, object] = None, None
        self.metrics.watch("keepalive_held_bytes", "Requests held for replay.", lambda: self.size)

    def of_key(self, key: str) -> list[KeptRequest]:
        """Oldest first."""
        return list(self._sessions.get(key, {}).values())

    def running(self, key: str) -> list[KeptRequest]:
        """Those that are to be replayed, or will be once their reply has ended."""
        return [kept for kept in self.of_key(key) if self._is_running(kept)]

    def end(self, end: End) -> list[KeptRequest]:
        """Gives those that were running. Requests that are still open are not replayed either."""
        self._endings.add(end)
        running = self.running(end.key)
        for kept in self.of_key(end.key):
            if self._endings.cover(kept.origin):
                self._stop(kept, "ended")
        return [kept for kept in running if kept.stopped]

    def pause(
        self, request: ParsedRequest, snapshot: Snapshot, cleanup: Cleanup
    ) -> tuple[bool, Keep | None]:
        """Puts off the session's replays until a newer turn has ended, since that may yet fail.

        Gives whether they bridged the pause, and what to call to have the new turn replayed.
        """
        kept = self._kept.get((snapshot.key, label(snapshot.session) or snapshot.lineage))
        has_tools, role = bool(request.prompt.tools), replays.role(request.prompt, request.client)
        other = kept and kept.has_tools and kept.sent.call.lineage != snapshot.lineage
        if role == "aside" or (other and not has_tools):
            return False, None
        kept_alive = False
        if kept and kept.replays:
            lifetime = self.config().keepalive.lifetime_s or self._profile(kept).lapsed_by_s
            kept_alive = steady(self.clock).seconds() - kept.idle_since > lifetime
        if kept:
            kept.paused_by = cleanup
            cancel(kept.timer)
            cleanup.callback(self._resume, kept.name, cleanup)  # by name, or its body would stay
            if role == "supersedes":
                self._drop(kept, "newer_turn")
        return kept_alive, partial(self._keep, has_tools, cleanup) if role == "replayable" else None

    def supersede(self, key: str, client: Client) -> None:
        """The session has gone on with a request that cannot be placed in a lineage."""
        if not client.agent and (kept := self._kept.get((key, label(client.session)))):
            self._drop(kept, "newer_turn")

    def _resume(self, name: tuple[str, str], paused_by: Cleanup) -> None:
        if (kept := self._kept.get(name)) and kept.paused_by is paused_by:
            kept.paused_by = None
            self._plan(kept, max(kept.due - steady(self.clock).seconds(), 0))

    def _keep(self, has_tools: bool, cleanup: Cleanup, result: Result, outgoing: Outgoing) -> None:
        """With keepalive off only a key's last request is kept, for `warm`, in less room."""
        sent = SentRequest(result.call, result.attempt.to, outgoing, result.sent_at)
        kept = KeptRequest(sent, has_tools, renewed_at=result.sent_steady)
        settings, (key, session) = self._settings(kept), kept.name
        kept.stopped = "ended" if self._endings.cover(kept.origin) else None
        if earlier := self._kept.get(kept.name):
            self._drop(earlier, "newer_turn")
        whole = settings.memory_mib * MIB
        room = whole if settings.enabled else whole // 4
        if self._closed or kept.size > room:
            return
        self._kept[key, session] = self._sessions.setdefault(key, {})[session] = kept
        self.size += kept.size
        cleanup.notify(partial(self._answered, kept.name, result.call))
        # What is held only for `warm` never takes the place of what is being replayed.
        earlier_ones = sorted(self.of_key(key)[:-1], key=lambda old: not old.stopped)
        most = MAX_PER_KEY if settings.enabled else 1
        for old in earlier_ones[: max(0, len(earlier_ones) + 1 - most)]:
            self._drop(old, "evicted")
        while self.size > room:
            spare = (old for old in self._kept.values() if not self._is_running(old))
            oldest = next((old for old in spare if old is not kept), None)
            if oldest is None and self.size <= whole:
                break
            oldest = oldest or (next(iter(self._kept.values())) if settings.enabled else kept)
            self._drop(oldest, "evicted")

    def _answered(self, name: tuple[str, str], call: Call, settlement: Settlement) -> None:
        kept = self._kept.get(name)
        if kept is None or kept.sent.call is not call:
            return
        # A turn that the user interrupted is in the provider's cache all the same.
        if not (settlement.ending.outcome in ("ok", "client_left") and settlement.usage):
            self._drop(kept, "refused")
            return
        kept.usage = settlement.usage
        kept.idle_since = steady(self.clock).seconds()
        if not self._is_running(kept):
            return
        if self._profile(kept).cache == "ephemeral":  # its lifetime runs from the request's start
            self._plan(kept, max(0, self._times(kept)[0] - (kept.idle_since - kept.renewed_at)))
        else:
            self._plan(kept)

    def forget(self, key: str) -> None:
        for kept in self.of_key(key):
            self._drop(kept, "switched_off")

    def review(self, directory: Directory) -> None:
        """Lets go of what is too old to be warm, and of all that is a dead key's."""
        now = steady(self.clock).seconds()
        self._by_key.clear()
        dead = {key for key in self._sessions if not directory.works(key, self.clock.seconds())}
        for kept in list(self._kept.values()):
            if kept.name[0] in dead:
                self._drop(kept, "refused")
            elif kept.usage and now - kept.idle_since > self._times(kept)[1]:
                self._drop(kept, "idle")
            elif kept.timer is None:  # keepalive may have been switched on since
                self._plan(kept)
            elif kept.timer.active() and kept.due - now > self._times(kept)[0]:
                cancel(kept.timer)  # the interval has been shortened
                self._plan(kept, max(0, kept.renewed_at + self._times(kept)[0] - now))

    def close(self) -> None:
        self._closed = True
        for kept in list(self._kept.values()):
            self._drop(kept, "switched_off")
        for replay in list(self._in_flight):
            replay.cancel()

    async def warm(self, key: str) -> Usage:
        """Replays the key's last request now. Raises Refusal."""
        kept = next((kept for kept in reversed(self.of_key(key)) if kept.usage), None)
        if not (kept and kept.usage):
            raise Refusal(409, "No request of this key is held that could be replayed.")
        settlement = await self.replayer.replay(kept.sent, kept.usage, yielding=False)
        if refusal := settlement.ending.refusal:
            raise Refusal(409, refusal.message)
        if settlement.ending.outcome != "ok" or settlement.usage is None:
            status = settlement.results[-1].status if settlement.results else 0
            raise Refusal(409, f"The upstream answered with status {status}.")
        return settlement.usage

    def _settings(self, kept: KeptRequest) -> Settings:
        """Those in force now. If the key no longer works, its next replay is refused."""
        caller, config = kept.sent.call.caller, self.config()
        directory = self.replayer.accounts.directory
        if config is not self._read_from[0] or directory is not self._read_from[1]:
            self._read_from = config, directory
            self._by_key.clear()
        if (settings := self._by_key.get(caller.key)) is None:
            with suppress(Refusal):
                caller = directory.caller(caller.key, self.clock.seconds())
            settings = self._by_key[caller.key] = config.keepalive.under(caller.policy.keepalive)
        return settings

    def _is_running(self, kept: KeptRequest) -> bool:
        return not kept.stopped and self._settings(kept).enabled

    def _profile(self, kept: KeptRequest) -> Profile:
        config = self.config()
        upstream = config.upstreams.get(kept.sent.to.name, config.upstream)
        return upstream.for_model(kept.sent.call.model).profile

    def _times(self, kept: KeptRequest) -> tuple[float, float]:
        settings, profile = self._settings(kept), self._profile(kept)
        interval = settings.interval_s or profile.keepalive_interval_s
        if profile.fixed_lifetime:
            usual = profile.keepalive_interval_s * (
                LONG_LIFETIME_S / LIFETIME_S if kept.is_long else 1
            )
            interval = min(settings.interval_s or usual, usual)
        return interval, settings.idle_stop_s or max(profile.keepalive_idle_stop_s, 4 * interval)

    def _plan(self, kept: KeptRequest, delay: float | None = None) -> None:
        if kept.in_flight or not (kept.usage and self._is_running(kept)):
            return
        delay = self._times(kept)[0] * random.uniform(1 - JITTER, 1) if delay is None else delay
        kept.due = steady(self.clock).seconds() + delay
        if not kept.paused_by:
            kept.timer = self.clock.callLater(delay, self._fire, kept)

    def _fire(self, kept: KeptRequest) -> None:
        if stop := self._reason_to_stop(kept):
            self._stop(kept, stop)
        elif len(self._in_flight) >= MAX_IN_FLIGHT:
            self._defer(kept)
        elif kept.usage:
            replay = Deferred.fromCoroutine(self._replay(kept, kept.usage))
            self._in_flight.add(replay)
            replay.addErrback(log_failure, "background_error")
            replay.addBoth(lambda _: self._in_flight.discard(replay))

    def _reason_to_stop(self, kept: KeptRequest) -> Stop | None:
        config, now = self.config(), steady(self.clock).seconds()
        if not self._settings(kept).enabled or kept.sent.to.name not in config.upstreams:
            return "switched_off"
        if now - kept.idle_since > self._times(kept)[1]:
            return "idle"
        profile = self._profile(kept)
        lifetime = LONG_LIFETIME_S if kept.is_long else LIFETIME_S
        if profile.fixed_lifetime and now - kept.renewed_at > lifetime:
            return "miss"  # and a replay would pay for a write
        rates = profile.rates(kept.sent.to.model, self.clock.seconds())
        if not (rates and kept.usage and _pays(kept, kept.usage, rates, profile)):
            return "not_worth_it"
        return None

    async def _replay(self, kept: KeptRequest, last: Usage) -> None:
        stored = self._profile(kept).stored(kept.sent.to.model, last)
        kept.in_flight, began = True, steady(self.clock).seconds()
        try:
            settlement = await self.replayer.replay(kept.sent, last, yielding=True)
        except Busy:
            settlement = None
        except Unwanted as unwanted:
            self._stop(kept, unwanted.why)
            return
        finally:
            kept.in_flight = False
        if settlement is None:
            self._defer(kept)
            return
        kept.spent += settlement.cost
        kept.sent_again += bool(settlement.results)
        if settlement.ending.outcome != "ok" or settlement.usage is None:
            self._stop(kept, "refused")
        elif replays.missed(settlement.usage, stored):
            kept.replays = 0  # so that no saving is claimed
            self._stop(kept, "miss")
        else:
            kept.usage, kept.replays, kept.renewed_at = settlement.usage, kept.replays + 1, began
            self._plan(kept)

    def _defer(self, kept: KeptRequest) -> None:
        self._plan(kept, min(MAX_DEFERRAL_S, self._times(kept)[0] * JITTER))

    def _stop(self, kept: KeptRequest, why: Stop) -> None:
        """The request stays held, for `warm` and to tell whether its replays paid."""
        was_running = kept.timer is not None and not kept.stopped
        kept.stopped = kept.stopped or why
        cancel(kept.timer)
        if was_running:
            self.metrics.keepalive_stops.labels(why).inc()
            if why != "newer_turn":
                log("keepalive_stopped", key=kept.name[0], session=kept.name[1], reason=why)

    def _drop(self, kept: KeptRequest, why: Stop) -> None:
        self._stop(kept, why)
        key, session = kept.name
        del self._kept[key, session], self._sessions[key][session]
        if not self._sessions[key]:
            del self._sessions[key]
        self.size -= kept.size


def _pays(kept: KeptRequest, usage: Usage, rates: Rates, profile: Profile) -> bool:
    # A Messages stream is closed before it has said anything; a whole reply has to be paid for.
    output = usage.output
    if kept.sent.call.target.route != "messages":
        output = REPLAY_TOKENS
    elif kept.sent.call.streamed or (profile.prewarms and not kept.replays):
        output = 0
    stored = profile.stored(kept.sent.to.model, usage)
    return replays.is_worth_another(kept.spent, replace(usage, output=output), stored, rates)
