"""What is kept of a planned request while its reply streams, and what each outcome makes of it."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import pipeline
from permafrost.align.credit import NO_CREDIT, Credit
from permafrost.align.head import Head
from permafrost.align.state import Break, OwnMarks
from permafrost.dialects.fault import Fault
from permafrost.dialects.usage import Usage
from permafrost.lineage.expectation import SLACK, Expectation
from permafrost.lineage.prefixes import Marks
from permafrost.lineage.resent import Turnover
from permafrost.lineage.shapes import Shapes
from permafrost.lineage.snapshot import Promise, Snapshot
from permafrost.lineage.trial import Trial
from permafrost.providers import Profile
from permafrost.providers.steps import StepName


class NewHead(Struct, frozen=True):
    marker: str  # the developer's, if the head has it
    volatile: dict[str, int]


class PlannedRequest(Struct, frozen=True):
    """Of the turns it holds only the excerpts in `turnover`, and its snapshot's loose text."""

    snapshot: Snapshot
    mode: str
    expectation: Expectation
    shapes: Shapes
    pins_are_new: bool
    head_is_new: bool  # it begins a lineage, or is rebased
    rewritten: bool  # it differs from what the client sent, by more than its scope
    applied: frozenset[StepName]
    failed: Mapping[StepName, Fault]
    suspects: frozenset[StepName]
    counts: dict[str, int]
    marks: Marks
    cache: str  # all that splits the provider's cache; empty if it was not sent as planned
    new_head: NewHead | None  # None if it goes on under its parent's
    credit: Credit = NO_CREDIT
    trial: Trial | None = None  # if its conversation is in an arm of a holdout
    turnover: Turnover = Turnover()
    own_marks: OwnMarks | None = None  # if `breakpoints` acted on a client that has markers
    tail_stays: bool = False  # it lies ahead of the latest reply, where the client will take it off


def rebased(planned: PlannedRequest, head: Head, overflowed: bool) -> PlannedRequest:
    """For a request that is sent again unaligned. The steps at fault stay off for its lineage."""
    suspend, why = planned.suspects, "the provider refused the rewritten request"
    if overflowed:
        suspend, why = frozenset(), "the context had no room for notes"
    pins = pipeline.as_the_client_sent(planned.snapshot.pins, head, suspend)
    expectation = planned.expectation
    if expectation.promise:
        expectation = replace(expectation, suspect=Break("rewrite_dropped", why))
    return replace(
        planned,
        snapshot=replace(planned.snapshot, pins=pins),
        expectation=expectation,
        shapes=planned.shapes.unaligned(),
        pins_are_new=True,
        rewritten=False,
        applied=frozenset(),
        credit=NO_CREDIT,
        cache="",
        counts={"tools_count": planned.counts["tools_count"]},
    )


def diverted(
    planned: PlannedRequest, fallback: str, rewritten: bool, elsewhere: bool
) -> PlannedRequest:
    """For a request that a fallback takes. It keeps its pins, to go on with when it is back."""
    failed = planned.snapshot.served_by
    suspect = Break("upstream_changed", "the fallback took the request", failed, fallback)
    return replace(
        planned,
        snapshot=replace(planned.snapshot, served_by=fallback, answered_elsewhere=elsewhere),
        rewritten=rewritten,
        cache="",
        expectation=replace(planned.expectation, suspect=suspect),
    )


def refused(planned: PlannedRequest) -> PlannedRequest:
    """A 400 clears the sticky betas."""
    return replace(
        planned, snapshot=replace(planned.snapshot, pins=replace(planned.snapshot.pins, betas=()))
    )


def answered(planned: PlannedRequest, usage: Usage, profile: Profile, now: float) -> Snapshot:
    density = planned.snapshot.tokens_per_byte or usage.prompt / max(1, planned.shapes.sent_bytes)
    added = round(planned.shapes.added_bytes * density)
    tokens = usage.prompt * (
        usage.prompt >= profile.minimum(profile.model(planned.snapshot.pins.model))
    )
    unmarked = profile.cache == "ephemeral" and usage.miss > SLACK
    pending = Break("no_marker", "the end of the last request") if unmarked else None
    promise = Promise(tokens, usage.hit, added, now, pending)
    return replace(planned.snapshot, at=now, promise=promise, tokens_per_byte=density)
