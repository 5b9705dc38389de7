"""Hold: the session's replays stop, and the request waits if another is paying for its head."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.usage import Usage
from permafrost.jobs.keepalive import Keep, Keepalive
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.proxy.plan import Planned
from permafrost.telemetry.metrics import Metrics
from permafrost.transport.clocks import steady
from permafrost.upstream.call import Cleanup, Settlement
from permafrost.warmth.coalescer import Coalescer, Event, Turn
from permafrost.warmth.paces import Paces

_NO_FAULT = ("ok", "client_left", "client_stalled", "shutdown")

# It is given the reply's counts, or None if the request went elsewhere, or as other bytes.
OnBegun = Callable[[Usage | None], None]


class Released(Struct, frozen=True):
    planned: Planned
    kept_alive: bool = False  # replays have bridged the pause before it
    keep_warm: Keep | None = None  # has it replayed in the next pause
    held_s: float = 0.0
    on_begun: OnBegun | None = None  # lets those go who wait for it in their turn


class Holding:
    def __init__(self, keepalive: Keepalive, clock: IReactorTime, metrics: Metrics) -> None:
        self._keepalive = keepalive
        self._clock = steady(clock)
        self._date = clock.seconds
        self._events: FairCache[str, Counter[Event]] = FairCache(room.COALESCE_EVENTS)
        self._metrics = metrics
        self._coalescer = Coalescer(self._clock.seconds, clock.callLater)
        metrics.watch("coalesce_waiting", "Followers held.", lambda: self._coalescer.waiting)
        self.paces = Paces()
        metrics.watch_each(
            "coalesce_keys",
            "Keys, by how many requests of a fan-out go without waiting.",
            ["upstream", "model", "leaders"],
            self.paces.counts,
        )
        metrics.watch_each(
            "coalesce_settle_seconds",
            "The median of the waits that keys have settled on.",
            ["upstream", "model"],
            self.paces.waits,
        )

    async def hold(self, planned: Planned, cleanup: Cleanup) -> Released:
        read, request, admitted = planned.read, planned.payload.planned, planned.read.admitted
        # A control is neither held nor replayed, as it would not be going direct.
        if request is None or read.request is None or request.snapshot.pins.plan.is_control:
            if read.intake.target.spends:
                self._keepalive.supersede(admitted.caller.key, read.client)
            return Released(planned)
        kept_alive, keep = self._keepalive.pause(read.request, request.snapshot, cleanup)
        keep, rules = None if read.bound_to else keep, admitted.setup.config.coalesce
        if not rules.enabled or admitted.incoming.mode == "forecast":
            return Released(planned, kept_alive, keep)
        came, released, held_s = self._clock.seconds(), Deferred[None](), 0.0
        to, key = planned.to, admitted.caller.key
        learns, rules = rules.learns(to.upstream.profile), rules.at(to.upstream.profile)
        model = read.intake.body.model if to.model.is_catch_all else to.model.name
        pace = partial(self.paces.of, key, to.name, model, to.model.name, rules) if learns else None
        go = partial(released.callback, None)  # which a cancelled Deferred ignores
        turn = Turn(request.marks, rules, go, partial(self._note, key), pace, key)
        promise = request.expectation.promise
        answered_at = promise.at if promise and not request.expectation.suspect else None
        cleanup.notify(partial(self._ended, turn))
        is_warm = answered_at is not None and self._date() - answered_at < rules.warm_s
        self._coalescer.enter(turn, is_warm)
        if not released.called:
            try:
                await released
            finally:
                held_s = self._clock.seconds() - came
                self._metrics.coalesce_wait.observe(held_s)
        return Released(planned, kept_alive, keep, held_s, partial(self._begun, turn))

    def events(self, key: str) -> Counter[Event]:
        return self._events.get(key) or Counter()

    def _begun(self, turn: Turn, usage: Usage | None) -> None:
        if usage is None:  # it warms nothing for the rest
            self._coalescer.end(turn, True, whole=False)
        else:
            self._coalescer.begun(turn, usage)

    def _ended(self, turn: Turn, settlement: Settlement) -> None:
        outcome = settlement.ending.outcome
        failed = outcome not in _NO_FAULT or len(settlement.results) > 1
        self._coalescer.end(turn, failed, outcome == "ok", settlement.usage)

    def _note(self, key: str, event: Event) -> None:
        self._metrics.coalesce.labels(event).inc()
        events = self.events(key)
        events[event] += 1
        self._events.put(key, key, events)
