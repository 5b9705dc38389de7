"""Which requests the learner sees, and what it sees of them."""

from msgspec.structs import replace

from permafrost.align.gathering import gathered
from permafrost.align.head import head_of
from permafrost.align.observed import observe
from permafrost.dialects.memo import memoised
from permafrost.learning.learner import learn
from permafrost.learning.lessons import Lessons
from permafrost.learning.sighting import Sighting, Teacher, sight
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.planner import Outgoing, PlanSettings, plan_request
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest


def is_first(request: ParsedRequest, family: Relatives) -> bool:
    return not ((family.parent and request.prompt.history) or family.summed_up)


def gets_a_shared_head(settings: PlanSettings, planned: PlannedRequest | None = None) -> bool:
    """Only such a request teaches, or is told anything.

    A later turn gets one if it is rebased, which is known only once it has been `planned`.
    """
    plan = planned.snapshot.pins.plan if planned else settings.plan
    is_control = settings.draw is not None and settings.draw.arm == "control"
    is_new = planned.head_is_new if planned else not is_control
    return is_new and settings.plan.mode != "off" and "shared_head" in plan.steps


def plan_and_learn(
    kept: Lessons, request: ParsedRequest, family: Relatives, settings: PlanSettings, now: float
) -> tuple[Outgoing, PlannedRequest]:
    """The planner with its learning, for callers that have no store to wait for."""
    done = None if is_first(request, family) else plan_request(request, family, settings, now)
    if gets_a_shared_head(settings, done[1] if done else None):
        learned = learn(kept, sighting_of(request, settings, now), now)
        settings, done = replace(settings, learned=learned), None
    return done or plan_request(request, family, settings, now)


def sighting_of(request: ParsedRequest, settings: PlanSettings, now: float) -> Sighting:
    scope = settings.scope
    group, developer = scope.id_of(settings.plan.share or "org"), scope.id_of("developer")
    teacher = Teacher(scope.secret, group, developer, settings.key, settings.model.name)
    prompt, cuts = gathered(request.prompt, request.ancestry.places, settings.rules)
    head = head_of(prompt) if cuts else request.head
    return sight(_observed(head, settings.rules, now - now % 3600), teacher)


_observed = memoised(lambda head, *_: 3 * head.size)(observe)
