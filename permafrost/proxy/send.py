"""Send: the request goes to the attempt loop, with a body planned for each attempt."""

from dataclasses import dataclass

from msgspec import Struct
from twisted.web.iweb import IResponse

from permafrost.jobs.cache_objects import CacheObjects
from permafrost.ledger.rows import label
from permafrost.lineage.snapshot import anchor_of
from permafrost.proxy.hold import OnBegun, Released
from permafrost.proxy.plan import Planned, Planning
from permafrost.state.recorder import Capture, Recorder
from permafrost.tenants.projects import HEADER, Projects
from permafrost.upstream import headers
from permafrost.upstream.call import Attempt, Call, Cleanup, Payload, Result, Settlement
from permafrost.upstream.dispatch import Dispatcher
from permafrost.upstream.headers import Envelope
from permafrost.upstream.meter import Meter


class Answered(Struct, frozen=True):
    """The reply's headers have come. Only a `capture` still holds the request's body."""

    response: IResponse
    result: Result
    hides_usage: bool
    on_begun: OnBegun | None
    capture: Capture | None
    meter: Meter | None


@dataclass
class Sender:
    dispatcher: Dispatcher
    planning: Planning
    cache_objects: CacheObjects
    recorder: Recorder
    projects: Projects

    async def send(self, released: Released, results: list[Result], cleanup: Cleanup) -> Answered:
        first, call = released.planned, _call_for(released, self.projects)
        read, capture = first.read, self._capture(first, cleanup)

        async def prepare(attempt: Attempt, error: bytes) -> Payload:
            refused = results[-1].planned if results else None
            if attempt.purpose == "first":
                payload = await self.cache_objects.apply(
                    call, first.to, first.payload, read.executor, cleanup
                )
            elif attempt.purpose == "fallback":
                payload = await self.planning.for_fallback(first, attempt.to)
            elif attempt.purpose == "unaligned" and refused:
                payload = await self.planning.unaligned(first, refused, attempt.to, error)
            else:
                payload = first.payload
            if (folder := call.setup.config.dump_dir) and call.target.spends:
                name = anchor_of(payload.planned.snapshot) if payload.planned else "none"
                self.recorder.dump(folder, call.caller.key, name, payload.outgoing.body)
            return payload

        response, payload = await self.dispatcher.send(call, first.to, prepare, results, cleanup)
        if response.code < 300:
            if (use := results[0].cache_use) and results[-1].attempt.purpose == "whole":
                self.cache_objects.lost(use.cache_object, vanished=results[0].status != 400)
            if released.keep_warm and not read.admitted.incoming.is_forgotten():
                released.keep_warm(results[-1], payload.outgoing)
        if capture is None:
            read.admitted.incoming.http.release_body()
        reserved, meter = results[-1].reservation, None
        if reserved and reserved.stoppable and response.code < 300:
            meter = Meter(reserved, results[-1], self.dispatcher.bookkeeper, self.dispatcher.clock)
        return Answered(
            response, results[-1], payload.outgoing.hides_usage, released.on_begun, capture, meter
        )

    def _capture(self, planned: Planned, cleanup: Cleanup) -> Capture | None:
        incoming, key = planned.read.admitted.incoming, planned.read.admitted.caller.key
        if not (incoming.target.spends and self.recorder.is_on(key)):
            return None
        sent = headers.as_text(incoming.http.requestHeaders)
        model, data = planned.read.intake.body.model, planned.read.data
        capture = Capture(incoming.started, incoming.target, model, sent, data)

        def keep(settlement: Settlement) -> None:
            if incoming.is_forgotten():
                return
            if settlement.ending.outcome == "ok":
                to = settlement.results[-1].attempt.to
                self.recorder.keep(key, capture, to.name, to.upstream)
            else:
                self.recorder.leave_out(key, "no whole reply came")

        cleanup.notify(keep)
        return capture


def _call_for(released: Released, projects: Projects) -> Call:
    read, planned = released.planned.read, released.planned.payload.planned
    incoming, body = read.admitted.incoming, read.intake.body
    lineage = planned.snapshot.lineage if planned else ""
    # What is stored on a replica is asked for by a request that has no lineage.
    is_stored = not lineage or body.dialect.stores(body.fields or {})
    conversation = label(read.client.session) or ("" if is_stored else lineage)
    caller, session = read.admitted.caller, read.client.session
    upstreams = read.admitted.setup.config.upstreams.values()  # a fallback may be any of them
    has_a_router = any(upstream.profile.affinity_header for upstream in upstreams)
    named = b"".join(incoming.http.header_values(HEADER.encode())[:1])
    return Call(
        caller=caller,
        target=read.intake.target,
        client=read.client,
        envelope=Envelope(incoming.http.query, incoming.http.requestHeaders),
        setup=read.admitted.setup,
        started=incoming.started,
        started_steady=incoming.started_steady,
        model=body.model,
        size=len(read.data),
        max_tokens=body.max_tokens,
        streamed=body.streamed,
        lineage=lineage,
        affinity=read.admitted.scope.affinity(conversation) if has_a_router else "",
        asks_for_an_hour=body.dialect.asks_for_an_hour(body.fields or {}),
        stores_reply=read.intake.stores_reply,
        code_is_free=read.intake.code_is_free,
        names_stored_ids=bool(read.bound_to),
        held_s=released.held_s,
        kept_alive=released.kept_alive,
        trial=planned.trial if planned else None,
        project=projects.of(caller.key, session, named, caller.policy.project, incoming.started),
    )
