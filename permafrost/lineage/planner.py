"""The one planner: from a request, what is remembered and the settings, to the bytes to send.

It does no I/O. The service, `permafrost analyze`, the probe and the property tests all call it.
"""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import for_templates, isolation, pipeline
from permafrost.align.breakpoints import own_marks
from permafrost.align.cache_control import markers_in
from permafrost.align.credit import Credit, of_a_new_head
from permafrost.align.head import Head
from permafrost.align.isolation import Fence
from permafrost.align.plan import Draw, Plan
from permafrost.align.rules import SHIPPED, Rules, restored
from permafrost.align.scope import CacheScope
from permafrost.align.state import NO_ADDITIONS, Break, Context, Draft, Marking, Pins, Places
from permafrost.dialects import bodies, rawjson
from permafrost.dialects.bodies import Body
from permafrost.dialects.chat import CHAT
from permafrost.dialects.client import Client
from permafrost.dialects.prompt import Prompt
from permafrost.learning.learned import NOTHING_LEARNED, Learned
from permafrost.lineage import ancestry, loose, repairs, resent, tails
from permafrost.lineage.expectation import expect
from permafrost.lineage.moving import tail_moved
from permafrost.lineage.planned import NewHead, PlannedRequest
from permafrost.lineage.prefixes import Marks, marks
from permafrost.lineage.relatives import Relatives, is_next_turn
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.shapes import Shape, measure
from permafrost.lineage.snapshot import Promise, Snapshot
from permafrost.lineage.trial import draw_for, trial_of
from permafrost.lineage.volatility import volatile_found
from permafrost.providers import Model, Profile
from permafrost.providers.steps import StepName


class PlanSettings(Struct, frozen=True):
    """What the caller's key and the settings say about a request."""

    key: str
    scope: CacheScope
    plan: Plan
    profile: Profile
    model: Model
    served_by: str = ""  # the upstream and the credential
    marking: Marking = Marking()
    is_guest: bool = False  # it goes to a fallback, at another provider than its conversation's
    rules: Rules = SHIPPED
    learned: Learned = NOTHING_LEARNED  # about this request's head
    draw: Draw | None = None  # for a conversation that begins now

    def plan_in(self, draw: Draw | None, body: Body) -> Plan:
        """A control keeps only the steps without which it would fail, or not be private."""
        plan = replace(self.plan, draw=draw) if draw else self.plan
        if not plan.is_control:
            return plan
        kept = _kept(self, None)
        if not (self.profile.splits_by_user and isolation.own_id(body)):
            kept |= {"private"}
        return replace(plan, mode="off", steps=plan.steps & kept)

    def fence(self, body: Body, plan: Plan, marked: bool = False) -> Fence:
        share = self.plan.share or "org"
        return isolation.fence(plan, marked, body, self.scope, self.profile, share)


class Outgoing(Struct, frozen=True):
    body: bytes
    betas: tuple[str, ...]
    hides_usage: bool = False  # it asks for the counts, and the client did not


def plan_request(
    request: ParsedRequest, family: Relatives, settings: PlanSettings, now: float
) -> tuple[Outgoing, PlannedRequest]:
    """A request that has a tail is planned without it, unless its pins then cannot be kept."""
    found = None if settings.plan.mode == "off" else tails.detached(request, family)
    if found is None:
        return _planned(request, family, settings, now)
    try:
        return _planned(found.request, found.family, settings, now, found, request)
    except _Unpinned as unpinned:
        return _planned(request, found.family, settings, now, broke=unpinned.broke)


class _Unpinned(Exception):
    def __init__(self, broke: Break | None) -> None:
        self.broke = broke


def _planned(
    request: ParsedRequest,
    family: Relatives,
    settings: PlanSettings,
    now: float,
    tail: tails.Detached | None = None,
    asked: ParsedRequest | None = None,
    broke: Break | None = None,
) -> tuple[Outgoing, PlannedRequest]:
    """`asked` is the request with its `tail`."""
    prompt, client, line = request.prompt, request.client, request.ancestry
    asked = asked or request
    # A first request never inherits a pin, though it may repeat one that was answered.
    parent = family.parent if prompt.history else None
    if parent and not _suits(parent.pins.plan, settings.profile.steps_for(prompt.dialect)):
        parent = None  # it has moved to a provider that its steps do not suit
    if _keeps_markers(request, parent, settings.profile):
        marking = Marking(tail=tail_moved(request, family))
        settings = replace(settings, plan=settings.plan.keeping_markers(), marking=marking)
    if parent and parent.pins.plan.keeps_markers != settings.plan.keeps_markers:
        parent = None  # it has moved to the provider's other cache
    is_off = settings.plan.mode == "off"
    draw = draw_for(request, family, None if is_off else settings.draw)
    born = parent.pins.plan if parent else settings.plan_in(draw, request.body)
    plan = replace(settings.plan, draw=draw) if is_off else born
    context = Context(
        plan,
        settings.model,
        client,
        settings.scope,
        line.places,
        parent.pins if parent else None,
        family.parent.pins.betas if family.parent else (),
        family.latest.pins.told.tools if family.latest else b"[]",
        settings.key if settings.profile.wants_cache_key(settings.model) else "",
        settings.marking,
        rules=restored(parent.pins.rules) if parent else settings.rules,
        now=now,
        learned=settings.learned,
        sorts_tools=settings.profile.sorts_tools and not plan.keeps_markers,
        confines_calls=settings.profile.confines_calls,
        tool_form=settings.profile.tool_form if settings.plan.late_tools == "auto" else "auto",
        recent_tools=_recent_tools(family, settings, now),
        tail=tail.parts if tail else (),
    )
    aligned = pipeline.align(prompt, request.head, context, broke)
    broke = aligned.broke
    if tail and (broke or not parent or "pins" not in plan.steps):
        raise _Unpinned(broke)
    if broke and plan.share != settings.plan.share:  # it misses anyway, so it can change its scope
        born = plan = settings.plan_in(draw, request.body)
        aligned = pipeline.align(prompt, request.head, replace(context, plan=plan, parent=None))
    draft, pins = aligned.draft, aligned.pins
    fence = settings.fence(request.body, plan, pins.marked)
    if parent and (plan.mode, plan.steps) != (born.mode, born.steps):
        pins = pipeline.as_the_client_sent(replace(pins, plan=born), request.head, ())
        was = parent.pins
        if was.sent != was.told or was.additions != NO_ADDITIONS or was.reordered:
            broke = Break("rewrite_dropped", "the mode was switched off in mid-conversation")

    effort = _effort(request.body, prompt, settings.profile)
    setting = f"{fence.user_id or fence.marker} {settings.model.name} {effort}"
    own_cache = f"{settings.scope.developer} {settings.served_by} {settings.model.name} {effort}"
    earlier = family.predecessor if prompt.history else None
    newest, turnover = resent.compare(asked, earlier, draft.prompt, bool(tail and not tail.stays))
    before = earlier.shape if earlier else Shape()
    shapes = measure(prompt, request.head, draft.prompt, pins.sent, setting, settings.model, before)
    shapes = replace(shapes, added_bytes=shapes.added_bytes - tail.size) if tail else shapes
    foreign = repairs.foreign_thinking(request, family.parent, settings.profile, settings.is_guest)
    snapshot = Snapshot(
        id=_snapshot_id(asked, settings.model, effort),
        key=settings.key,
        lineage=_lineage(request, family),
        root=line.root,
        thread=line.thread,
        handles=tuple(dict.fromkeys([*line.handles, *asked.ancestry.handles])),
        at=now,
        session=client.session,
        agent=client.agent,
        product=client.product,
        effort=effort,
        served_by=settings.served_by,
        turns=line.turns,
        pins=pins,
        shape=shapes.now,
        tokens_per_byte=parent.tokens_per_byte if parent else 0.0,
        foreign_thinking=foreign,
        newest=newest,
        loose=None if tail and tail.size else _loose(request, family, plan),
    )
    expectation = expect(
        request, family, snapshot, broke, partial(_unpinned_break, request, settings)
    )
    promise = replace(expectation.promise or Promise(), pending=expectation.suspect)
    mended = repairs.repaired(draft.prompt, line.places, settings.profile, foreign)
    data = _written(mended, request.body, plan, fence)
    is_adopted, moved = tail is not None and tail.is_new, settings.marking.tail
    return _outgoing(data, draft.betas, request.body, settings.profile), PlannedRequest(
        replace(snapshot, promise=promise),
        plan.mode,
        expectation,
        shapes,
        pins_are_new=is_adopted or not parent or _binding(snapshot) != _binding(parent),
        head_is_new=not parent or broke is not None,
        rewritten=(draft.prompt, draft.betas) != (asked.prompt, client.betas),
        applied=draft.applied,
        failed=draft.failed,
        suspects=aligned.suspects - _kept(settings, family.parent),
        counts={**draft.counts, "tools_count": len(prompt.tools)},
        marks=_marks(draft.prompt, pins.sent, settings, setting),
        cache=f"{settings.served_by} {fence.salt} {setting}",
        new_head=_new_head(pins, context) if broke or not parent else None,
        credit=_credit(draft, pins, context, is_new=not parent or broke is not None),
        trial=trial_of(request, family, draw, own_cache) if draw and not is_off else None,
        turnover=turnover,
        own_marks=own_marks(prompt, moved) if moved and "breakpoints" in draft.applied else None,
        tail_stays=tail is not None and tail.stays,
    )


def _loose(request: ParsedRequest, family: Relatives, plan: Plan) -> loose.Loose | None:
    """Results are held only of a client that may have taken text out of one."""
    if "pins" not in plan.steps or plan.mode == "off":
        return None
    parent = family.parent
    goes_on = is_next_turn(request.ancestry, parent) and not (parent and parent.pins.has_tail)
    held = loose.hold(request.prompt, request.ancestry.roles, with_results=not goes_on)
    return held or (parent.loose if parent and goes_on else None)


def _suits(plan: Plan, offered: frozenset[StepName]) -> bool:
    return (plan.without(["breakpoints"]) if plan.keeps_markers else plan).steps <= offered


def _keeps_markers(request: ParsedRequest, parent: Snapshot | None, profile: Profile) -> bool:
    """A conversation that has had none is free to be aligned for the automatic cache."""
    if not profile.favours_markers(request.body.model):
        return False
    return bool(parent and parent.pins.plan.keeps_markers) or markers_in(request.prompt) > 0


def _recent_tools(family: Relatives, settings: PlanSettings, now: float) -> bytes:
    """Only while the provider may still have the head that declared them."""
    other = family.better_equipped
    if not other or (other.pins.model, other.served_by) != (
        settings.model.name,
        settings.served_by,
    ):
        return b"[]"
    return other.pins.told.tools if now - other.at < settings.profile.cache_life_s else b"[]"


def _credit(draft: Draft, pins: Pins, context: Context, is_new: bool) -> Credit:
    if not is_new:
        return Credit(acted=draft.acted)
    moved = "shared_head" in draft.applied
    return of_a_new_head(pins.told, pins.sent, context.rules, context.learned, moved)


def _new_head(pins: Pins, context: Context) -> NewHead:
    marker = context.scope.marker() if pins.marked else ""
    return NewHead(marker, dict(volatile_found(pins.told, context.rules)))


def unaligned(
    request: ParsedRequest, plan: Plan, settings: PlanSettings, parent: Snapshot | None = None
) -> Outgoing:
    """The request to try when the provider refuses what `plan` made of it."""
    body, profile = request.body, settings.profile
    foreign = repairs.foreign_thinking(request, parent, profile, settings.is_guest)
    steps = plan.steps & _kept(settings, parent)
    prompt = for_templates.fitted(request.prompt, steps, settings.model)
    mended = repairs.repaired(prompt, request.ancestry.places, profile, foreign)
    data = _written(mended, body, plan, settings.fence(body, plan))
    return _outgoing(data, request.client.betas, body, profile)


def as_it_came(body: Body, client: Client, settings: PlanSettings) -> Outgoing:
    """For a request that has no lineage on this upstream. It is still kept to its scope."""
    data = body.original if settings.plan.mode == "off" else body.mended
    data = _fitted(body, settings) or data
    fence = settings.fence(body, replace(settings.plan, steps=frozenset()))
    return _outgoing(isolation.behind(data, body, fence), client.betas, body, settings.profile)


def unbilled(body: Body, client: Client, settings: PlanSettings) -> Outgoing:
    """For a request that runs no model. An engine renders a prompt even to count its tokens."""
    return Outgoing(_fitted(body, settings) or body.original, client.betas)


def _fitted(body: Body, settings: PlanSettings) -> bytes | None:
    steps = settings.plan.steps & _kept(settings, None)
    if not (body.prompt and steps):
        return None
    return bodies.write(for_templates.fitted(body.prompt, steps, settings.model), body)


def _kept(settings: PlanSettings, parent: Snapshot | None) -> frozenset[StepName]:
    accepted = parent is not None and parent.promise.tokens > 0
    return for_templates.kept_when_unaligned(settings.profile, accepted)


def _outgoing(data: bytes, betas: tuple[str, ...], body: Body, profile: Profile) -> Outgoing:
    """Asks for the counts of a Chat stream that would have none."""
    if body.dialect is CHAT and profile.must_ask_usage and CHAT.asking_usage(body.fields or {}):
        fields = rawjson.split_object(rawjson.mend_surrogates(data) if body.was_mended else data)
        return Outgoing(rawjson.join_object(CHAT.asking_usage(fields) or fields), betas, True)
    return Outgoing(data, betas)


def _written(prompt: Prompt, body: Body, plan: Plan, fence: Fence) -> bytes:
    if (fence.user_id or (fence.salt and not body.repeats)) and not fence.marker:
        fields = isolation.labelled(prompt.fields, body, fence)  # with no second pass over the body
        return bodies.write(replace(prompt, fields=fields), body)
    is_untouched = plan.mode == "off" and (not plan.is_control or prompt == body.prompt)
    data = body.original if is_untouched else bodies.write(prompt, body)
    return isolation.behind(data, body, fence)


def _binding(snapshot: Snapshot) -> tuple[object, ...]:
    """All that the bytes of later requests depend on."""
    pins = snapshot.pins
    tools = pins.references, pins.tools_hidden, pins.loads or (), pins.reordered
    return pins.texts(), pins.plan, pins.betas, pins.model, tools, snapshot.foreign_thinking or ()


def _unpinned_break(
    request: ParsedRequest, settings: PlanSettings, earlier: Snapshot
) -> Break | None:
    """How the head differs from that of a relative whose pins this request does not inherit."""
    context = Context(
        settings.plan.without(["pins", "late_tools", "shared_head", "todo_reminder"]),
        settings.model,
        request.client,
        settings.scope,
        Places(),
        replace(earlier.pins, additions=NO_ADDITIONS, loads=None, reordered=(), wrote=()),
        rules=settings.rules,
        sorts_tools=settings.profile.sorts_tools,
    )
    return pipeline.align(request.prompt, request.head, context).broke


def _effort(body: Body, prompt: Prompt, profile: Profile) -> str:
    effort = body.dialect.effort(prompt.fields)[:32] or profile.default_effort or ""
    return "thinking off" if effort == "none" else profile.efforts.get(effort, effort)


def _marks(prompt: Prompt, head: Head, settings: PlanSettings, setting: str) -> Marks:
    """Empty if no other request could gain by waiting for this one."""
    scope = f"{settings.key} {settings.served_by} {setting}"
    if settings.profile.cache == "ephemeral":  # tools come first, and it stores up to a marker
        return marks(scope, head.tools, head.system) if markers_in(prompt) else ()
    if settings.profile.cache != "prefix" or not settings.model.shares_heads:
        return ()
    return marks(scope, head.system, head.tools, *[turn.json for turn in prompt.opening[:8]])


def _snapshot_id(request: ParsedRequest, model: Model, effort: str) -> bytes:
    head = request.head
    setting = f"{model.name} {effort}".encode()
    who = rawjson.encode([request.client.session, request.client.agent])
    parts = head.system, head.tools, head.opening
    return ancestry.digest(*request.ancestry.handles, setting, who, *parts)


def _lineage(request: ParsedRequest, family: Relatives) -> str:
    """A name for people. Each session and agent has its own, and so has a known side request."""
    client, line = request.client, request.ancestry
    if client.side_request:
        return ancestry.digest(b"side", *line.handles)[:8].hex()
    if client.session:
        who = rawjson.encode([client.session, client.agent])
        return ancestry.digest(line.root, who)[:8].hex()
    earlier = family.predecessor
    return earlier.lineage if earlier else ancestry.digest(*line.handles)[:8].hex()
