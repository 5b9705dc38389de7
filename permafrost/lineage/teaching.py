"""Which requests the learner sees, and what it sees of them."""

from msgspec.structs import replace

from permafrost.align.head import Head
from permafrost.align.observed import observe
from permafrost.align.rules import Rules
from permafrost.dialects.memo import memoised
from permafrost.learning.learner import learn
from permafrost.learning.lessons import Lessons
from permafrost.learning.sighting import Sighting, Teacher, sight
from permafrost.lineage.planner import PlanSettings
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest

_STEPS = frozenset({"shared_head", "pins"})


def has_use_for_learning(request: ParsedRequest, family: Relatives, settings: PlanSettings) -> bool:
    """Only a request whose text may be moved or annotated teaches, or is told anything."""
    parent = family.parent if request.prompt.history else None
    plan = parent.pins.plan if parent and settings.plan.mode != "off" else settings.plan
    return bool(plan.steps & _STEPS & settings.profile.steps_for(request.prompt.dialect))


def taught(
    kept: Lessons, request: ParsedRequest, family: Relatives, settings: PlanSettings, now: float
) -> PlanSettings:
    """The settings with what is learned about the request, for callers that have no store."""
    if not has_use_for_learning(request, family, settings):
        return settings
    return replace(settings, learned=learn(kept, sighting_of(request, settings, now), now))


def sighting_of(request: ParsedRequest, settings: PlanSettings, now: float) -> Sighting:
    scope = settings.scope
    group, developer = scope.id_of(settings.plan.share or "org"), scope.id_of("developer")
    teacher = Teacher(scope.secret, group, developer, settings.key, settings.model.name)
    return _sighting(request.head, settings.rules, teacher, now - now % 3600)


@memoised(lambda head, *_: 4 * head.size)
def _sighting(head: Head, rules: Rules, teacher: Teacher, hour: float) -> Sighting:
    return sight(observe(head, rules, hour), teacher)
