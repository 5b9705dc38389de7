"""The steps, in order. What comes out is a pure function of the request and the lineage."""

from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import (
    billing_block,
    breakpoints,
    cache_control,
    cache_key,
    for_templates,
    late_tools,
    lifetime,
    loads,
    notes,
    pins,
    private,
    shared_head,
    stable_bytes,
    sticky_beta,
    todo_reminder,
    tool_order,
)
from permafrost.align.head import Head, head_of
from permafrost.align.state import NO_ADDITIONS, Break, Context, Draft, Pins, tools_hidden
from permafrost.dialects.fault import Fault
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model
from permafrost.providers.steps import StepName

Step = Callable[[Draft, Context], Draft]
Steps = tuple[tuple[StepName, Step], ...]


def _on_the_prompt(step: Callable[[Prompt, Model], Prompt]) -> Step:
    return lambda draft, context: replace(draft, prompt=step(draft.prompt, context.model))


# These run on every request, before its head is compared with the parent's.
HEAD_STEPS: Steps = (
    ("lift_lifetime", lifetime.lift),
    ("cache_control", cache_control.strip),
    ("billing_block", billing_block.pin),
    ("stable_bytes", stable_bytes.stabilise),
    ("tool_order", tool_order.order),
    ("sticky_beta", sticky_beta.stick),
)
# These run only when a head is made, since a pinned head has been through them.
NEW_HEAD_STEPS: Steps = (
    ("late_tools", late_tools.keep_passing),
    ("shared_head", shared_head.share),
    ("private", private.mark),
)
# These run on the prompt as it will be sent.
LAST_STEPS: Steps = (
    ("todo_reminder", todo_reminder.drop),
    *((name, _on_the_prompt(step)) for name, step in for_templates.STEPS.items()),
    ("cache_key", cache_key.name),
    ("breakpoints", breakpoints.mark),
)
# With none of these, the parent's head serves only to name what changed.
_KEEP_THE_HEAD: frozenset[StepName] = frozenset({"tool_order", "shared_head", "pins", "late_tools"})
# Suspending one of these would change whose cache the lineage is in.
_NEVER_SUSPECTED: frozenset[StepName] = frozenset({"stable_bytes", "private"})


class Aligned(Struct, frozen=True):
    """`broke` is set if the parent's head could not be kept.

    `suspects` are the steps to blame if the provider refuses the result.
    """

    draft: Draft
    pins: Pins
    broke: Break | None
    suspects: frozenset[StepName]


def align(prompt: Prompt, head: Head, context: Context, broke: Break | None = None) -> Aligned:
    """`head` is the prompt's own. `broke` is why the parent's cannot be kept, if that is known."""
    draft = _run(HEAD_STEPS, Draft(prompt, context.client.betas), context)
    told = replace(head, tools=draft.prompt.tools.unmarked().json)

    parent = context.parent
    outcome: pins.Carried | Break | None = broke
    if parent and not broke:
        try:
            outcome = pins.carry(draft.prompt, told, parent, context)
        except Exception as error:
            draft = replace(draft, failed={**draft.failed, "pins": Fault.of(error)})
            outcome = Break("rewrite_dropped", "the pinned head could not be used")
    suspects, places = draft.applied, context.places
    # A pinned head has no cache markers.
    keeps_the_head = context.plan.steps & _KEEP_THE_HEAD and not context.plan.keeps_markers
    if parent and isinstance(outcome, pins.Carried) and keeps_the_head:
        sent, additions, marked = outcome.sent, outcome.additions.encode(), parent.marked
        places, sent_loads, reordered = outcome.places, outcome.loads, outcome.reordered
        counts = {**draft.counts, "env_delta_lines": outcome.lines_noted}
        draft = replace(
            draft,
            prompt=outcome.prompt,
            applied=draft.applied | outcome.by,
            counts=counts,
            acted=outcome.noted,
        )
        # The provider has accepted the rest before, so what is new is the likelier fault.
        moved = sent.opening != told.opening
        suspects = outcome.by or suspects | (
            context.plan.steps & {"shared_head"} if moved else set()
        )
    else:
        if not (parent and isinstance(outcome, pins.Carried)) or parent.marked:
            draft = _run(NEW_HEAD_STEPS, draft, context)
        suspects = draft.applied
        sent, marked, reordered = head_of(draft.prompt), "private" in draft.applied, ()
        additions, sent_loads = draft.added.encode(), loads.found_in(prompt.history, places)
        draft = draft.edited(history=notes.inserted(draft.prompt.history, places, draft.added))
    before = draft.applied
    draft = _run(LAST_STEPS, draft, context)
    suspects |= draft.applied - before - {"todo_reminder"}

    loaded = prompt.references()
    state = Pins(
        context.plan,
        told,
        sent,
        context.model.name,
        len(places),
        loaded and loaded.intersection(tool.name for tool in prompt.tools),
        tools_hidden(prompt),
        sticky_beta.worth_keeping(draft.betas),
        additions,
        marked,
        rules=context.rules.stored,
        loads=sent_loads,
        reordered=reordered,
    )
    broke = outcome if isinstance(outcome, Break) else None
    return Aligned(draft, state, broke, suspects - _NEVER_SUSPECTED)


def as_the_client_sent(state: Pins, head: Head, suspend: Collection[StepName]) -> Pins:
    """Pins for a request that went unaligned, so that the next one extends it."""
    # That request held its nudges, and dropping them from here on would be one more break.
    plan = state.plan.without([*suspend, "todo_reminder"])
    state = replace(state, plan=plan, told=head, sent=head, betas=(), marked=False)
    return replace(state, additions=NO_ADDITIONS, loads=None, reordered=())


def _run(steps: Steps, draft: Draft, context: Context) -> Draft:
    """Those that the plan has. A step that fails is reported and skipped."""
    for name, step in steps:
        try:
            result = step(draft, context) if name in context.plan.steps else draft
        except Exception as error:
            draft = replace(draft, failed={**draft.failed, name: Fault.of(error)})
            continue
        if result is draft:
            continue
        if (result.prompt, result.betas) == (draft.prompt, draft.betas):
            draft = replace(draft, shared_blocks=result.shared_blocks)
        else:
            draft = replace(result, applied=draft.applied | {name})
    return draft
