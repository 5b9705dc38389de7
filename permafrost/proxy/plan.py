"""Plan: what is remembered of the conversation is fetched, and the planner gives the bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align.plan import ModeSetting
from permafrost.align.rules import restored
from permafrost.align.state import Pins
from permafrost.dialects.responses import RESPONSES
from permafrost.learning.learned import NOTHING_LEARNED, Learned
from permafrost.ledger.totals import RunningTotals
from permafrost.lineage import planner, teaching
from permafrost.lineage.bookmarks import Unread
from permafrost.lineage.planned import PlannedRequest, diverted, rebased
from permafrost.lineage.planner import PlanSettings
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest, parse
from permafrost.lineage.snapshot import with_reply
from permafrost.lineage.trial import draw_for
from permafrost.proxy.read import Read, unless_it_fails
from permafrost.state.executors import Executor, Executors
from permafrost.state.learning import Learning
from permafrost.state.lineages import Lineages
from permafrost.telemetry.faults import Faults
from permafrost.tenants import holdout
from permafrost.upstream.attempts import destination
from permafrost.upstream.call import Cleanup, Destination, Payload, Settlement
from permafrost.warmth.marker_history import MarkerHistory


class Planned(Struct, frozen=True):
    """`payload` is for `to`, the upstream that is asked first."""

    read: Read
    family: Relatives
    to: Destination
    payload: Payload
    learned: Learned = NOTHING_LEARNED


@dataclass
class Planning:
    lineages: Lineages
    learning: Learning
    totals: RunningTotals
    executors: Executors
    faults: Faults
    now: Callable[[], float]
    markers: MarkerHistory = field(default_factory=MarkerHistory)

    async def plan(self, read: Read, cleanup: Cleanup) -> Planned:
        found = await unless_it_fails(self._with_relatives(read), self.faults)
        read, family = found or (replace(read, request=None), Relatives())
        if (request := read.request) and request.prompt.tools_item and not family.parent:
            found = await unless_it_fails(self._begun_with_tools_as_a_turn(read), self.faults)
            read, family = found or (read, family)
        caller, is_forgotten = read.admitted.caller, read.admitted.incoming.is_forgotten
        to = _first_destination(read, family)
        if caller.payer == "org" or family.parent:  # the provider accepted it before a restart
            self.totals.accept(caller.key)
        payload, learned = await self._with_learning(read, family, to, cleanup)
        if payload.planned is None:  # so a fallback gets it as it came, too
            return Planned(replace(read, request=None), family, to, payload)

        snapshot = self.lineages.table.sharing_texts(payload.planned.snapshot)
        planned = replace(payload.planned, snapshot=snapshot)
        may_store = self.totals.accepted(caller.key) and not is_forgotten()
        cleanup.notify(partial(self._remember, snapshot.pins if may_store else None))
        if may_store:
            if read.keep_bookmark and not planned.tail_stays:  # the last one will fit for longer
                read.keep_bookmark()
            if planned.pins_are_new:  # stored first, so that any node can go on from them
                await self.lineages.remember(snapshot, urgent=True)
        return Planned(read, family, to, replace(payload, planned=planned), learned)

    async def for_fallback(self, first: Planned, to: Destination) -> Payload:
        is_guest, own = not _are_alike(first.to, to), first.payload.planned
        # A guest has no pins, so its head must come out the same on every turn.
        learned = NOTHING_LEARNED if is_guest else first.learned
        payload = await self._payload(first.read, first.family, to, learned, is_guest)
        rewritten = payload.planned is not None and payload.planned.rewritten
        return Payload(payload.outgoing, own and diverted(own, to.served_by, rewritten, is_guest))

    async def unaligned(
        self, first: Planned, refused: PlannedRequest, to: Destination, error: bytes
    ) -> Payload:
        """`error` is what the provider said of the rewritten request."""
        read, settings = first.read, settings_for(first.read, to, not _are_alike(first.to, to))
        assert read.request
        plan, planned, parent = settings.plan, replace(refused, rewritten=False), None
        if not settings.is_guest:  # or the refusal says nothing about the lineage's own pins
            plan, overflowed = (
                refused.snapshot.pins.plan,
                to.upstream.profile.overflow.encode() in error,
            )
            planned = rebased(refused, read.request.head, overflowed)
            parent = first.family.parent
        work = partial(planner.unaligned, read.request, plan, settings, parent)
        return Payload(await read.executor.run(work), planned)

    async def _with_learning(
        self, read: Read, family: Relatives, to: Destination, cleanup: Cleanup
    ) -> tuple[Payload, Learned]:
        """A later turn is planned first, since it has no use for learning unless it is rebased."""
        request, learned, payload = read.request, NOTHING_LEARNED, None
        if not (request and read.intake.target.spends and teaching.is_first(request, family)):
            payload = await self._payload(read, family, to, learned)
            if not (payload.planned and payload.planned.head_is_new):
                return payload, learned
        settings = settings_for(read, to, False)
        if request and teaching.gets_a_shared_head(settings, payload.planned if payload else None):
            is_forgotten = read.admitted.incoming.is_forgotten
            afterwards = partial(_when_settled, cleanup)
            asked = self.learning.about(request, settings, is_forgotten, afterwards)
            learned = await unless_it_fails(asked, self.faults) or learned
        if payload is None or learned != NOTHING_LEARNED:
            payload = await self._payload(read, family, to, learned)
        return payload, learned

    async def _with_relatives(self, read: Read) -> tuple[Read, Relatives]:
        while request := read.request:
            if family := await self.lineages.find(read.admitted.caller.key, request):
                return read, family
            # The parent is not where the bookmark points, so every turn has to be traced.
            whole = Unread(len(read.data), request.prompt.history.indexed.commas)
            executor = self.executors.for_reading(whole.size, whole)
            traced = await executor.run(partial(parse, request.body, request.client))
            read = replace(read, request=traced, executor=executor)
        return read, Relatives()

    async def _begun_with_tools_as_a_turn(self, read: Read) -> tuple[Read, Relatives] | None:
        """A stored conversation may have its leading tools as a turn. It goes on that way."""
        body = read.intake.body
        if not (body.prompt and body.prompt.history):
            return None

        def read_again() -> ParsedRequest | None:
            prompt = RESPONSES.split(body.fields or {}, tools_lead=False)
            return parse(replace(body, prompt=prompt), read.client)

        whole = Unread(len(read.data), body.prompt.history.indexed.commas)
        executor = self.executors.for_reading(whole.size, whole)
        request = await executor.run(read_again)
        family = request and await self.lineages.find(read.admitted.caller.key, request)
        if not (family and family.parent):
            return None
        return replace(read, request=request, executor=executor, keep_bookmark=None), family

    async def _payload(
        self,
        read: Read,
        family: Relatives,
        to: Destination,
        learned: Learned,
        is_guest: bool = False,
    ) -> Payload:
        body, settings = (
            read.intake.body,
            replace(settings_for(read, to, is_guest), learned=learned),
        )
        if not read.intake.target.spends:
            unbilled = partial(planner.unbilled, body, read.client, settings)
            return Payload(await read.executor.run(unbilled))

        async def align(request: ParsedRequest) -> Payload:
            now, marked = self.now(), settings
            if settings.profile.cache == "ephemeral":
                scope = f"{settings.key} {settings.served_by} {body.model}"
                marked = replace(settings, marking=self.markers.advise(scope, request, family, now))
            if is_guest:  # it has no pins there, but stays in its arm
                marked = replace(marked, draw=draw_for(request, family, settings.draw))
            relatives = Relatives() if is_guest else family
            work = partial(planner.plan_request, request, relatives, marked, now)
            outgoing, planned = await self._executor(read, request, relatives, settings).run(work)
            for step, fault in planned.failed.items():
                self.faults.in_step(step, fault)
            return Payload(outgoing, planned)

        if read.request and (aligned := await unless_it_fails(align(read.request), self.faults)):
            return aligned
        as_it_came = partial(planner.as_it_came, body, read.client, settings)
        return Payload(await read.executor.run(as_it_came))

    def _executor(
        self, read: Read, request: ParsedRequest, family: Relatives, settings: PlanSettings
    ) -> Executor:
        """An operator's patterns never run on the reactor, however small the request."""
        if read.executor.worker:
            return read.executor
        pins = family.parent.pins if family.parent else None
        born_with = restored(pins.rules) if pins else settings.rules
        if not (settings.rules.are_all_shipped and born_with.are_all_shipped):
            return self.executors.quick
        if family.unfinished or (pins and pins.has_tail):  # a tail is compared line by line
            return self.executors.quick
        earlier = pins.told if pins and request.prompt.history else None
        return self.executors.for_aligning(request.head, earlier)

    def _remember(self, stored: Pins | None, settlement: Settlement) -> None:
        if settlement.snapshot and (planned := settlement.results[-1].planned):
            snapshot, scanner = settlement.snapshot, settlement.ending.scanner
            snapshot = with_reply(snapshot, scanner.calls) if scanner else snapshot
            is_urgent = planned.pins_are_new and planned.snapshot.pins is not stored
            self.lineages.remember(snapshot, is_urgent)


def _when_settled(cleanup: Cleanup, tell: Callable[[bool], None]) -> None:
    """Tells whether the provider accepted the request."""
    cleanup.notify(lambda settled: tell(any(0 < one.status < 300 for one in settled.results)))


def _first_destination(read: Read, family: Relatives) -> Destination:
    """A conversation stays on its credential, and a request goes where what it names is stored."""
    caller, name = read.admitted.caller, read.admitted.upstream
    holder, _, credential = read.bound_to.partition("/")
    upstreams = read.admitted.setup.config.upstreams
    name = holder if holder == caller.policy.fallback else name
    is_bound = holder == name and credential in upstreams[name].credentials
    wanted = credential if is_bound else caller.policy.credential
    earlier = family.predecessor.served_by if family.predecessor else ""
    return destination(caller, upstreams, name, read.intake.body.model, wanted, earlier)


def settings_for(
    read: Read, to: Destination, is_guest: bool, mode: ModeSetting | None = None
) -> PlanSettings:
    admitted, dialect = read.admitted, read.intake.body.dialect.name
    caller, mode = admitted.caller, mode or admitted.incoming.mode
    plan = admitted.setup.config.plan(mode, to.upstream, dialect, caller.policy.share)
    profile, rules = to.upstream.profile, admitted.setup.config.rules_in_force
    now, zone = admitted.incoming.started, admitted.setup.config.time_zone
    return PlanSettings(
        caller.key,
        admitted.scope,
        plan,
        profile,
        profile.cached_as(read.intake.body.model) if to.model.is_catch_all else to.model,
        to.served_by,
        is_guest=is_guest,
        rules=rules,
        draw=holdout.draw(admitted.scope, caller.policy.holdout or 0, now, zone),
    )


def _are_alike(one: Destination, other: Destination) -> bool:
    """Whether what was pinned for one suits the other."""
    first, second = one.upstream.profile, other.upstream.profile
    return (first.name, first.cache) == (second.name, second.cache)
