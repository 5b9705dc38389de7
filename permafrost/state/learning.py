"""Asks the store what is known about a head, and teaches it. A store that fails knows nothing."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from twisted.internet.defer import Deferred

from permafrost.dialects.refusal import Refusal
from permafrost.learning.learned import NOTHING_LEARNED, Learned
from permafrost.learning.learner import Role
from permafrost.learning.sighting import Sighting
from permafrost.learning.summary import Summary
from permafrost.lineage import teaching
from permafrost.lineage.planner import PlanSettings
from permafrost.lineage.request import ParsedRequest
from permafrost.state.executors import Executor
from permafrost.state.lineages import PATIENT_S, Lineages
from permafrost.telemetry.logs import log_failure

MAX_ON_TRIAL = 4  # open requests of one key that the provider has yet to accept


@dataclass(eq=False)
class Learning:
    lineages: Lineages
    executor: Executor
    is_accepted: Callable[[str], bool]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._store = self.lineages.store.lessons
        self._on_trial: Counter[str] = Counter()

    async def about(
        self,
        request: ParsedRequest,
        settings: PlanSettings,
        is_forgotten: Callable[[], bool],
        afterwards: Callable[[Callable[[bool], None]], object],
    ) -> Learned:
        """A key that may be made up gets the same answer, but teaches only `afterwards`.

        That is given a function, to call with whether the provider accepted the request.
        """
        key = settings.key
        head = await self.executor.run(partial(teaching.sighting_of, request, settings, self.now()))
        role: Role = "teach"
        if is_forgotten() or (self._on_trial[key] >= MAX_ON_TRIAL and not self.is_accepted(key)):
            role = "read"
        elif not self.is_accepted(key):
            role = "try"
            self._on_trial[key] += 1
            afterwards(partial(self._end_trial, head, is_forgotten))
        return await self._learn(head, role) or NOTHING_LEARNED

    async def summary(self, group: str | None = None) -> Summary:
        """Of the group with that id, or of all groups."""
        found = await self.lineages.attempt("find", partial(self._store.summary, group), PATIENT_S)
        if found is None:
            raise Refusal(503, "What is learned cannot be read, since the store is failing.")
        return found

    def _end_trial(self, head: Sighting, is_forgotten: Callable[[], bool], accepted: bool) -> None:
        self._on_trial[head.key] -= 1
        if not self._on_trial[head.key]:
            del self._on_trial[head.key]
        now, is_erased = self.now(), is_forgotten()

        def teach() -> None:
            self._store.learn(head, now, "teach")
            if is_erased:  # its tries are spent all the same
                self._store.forget(head.key)

        if accepted and head.names:
            taught = Deferred.fromCoroutine(self.lineages.attempt("learn", teach))
            taught.addErrback(log_failure, "learning_failed")

    async def _learn(self, head: Sighting, role: Role) -> Learned | None:
        if not head.names:
            return NOTHING_LEARNED
        return await self.lineages.attempt(
            "learn", partial(self._store.learn, head, self.now(), role)
        )
