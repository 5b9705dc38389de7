"""What a request in a holdout would hit going direct, and what a control loses to aligned days.

Going direct, the first requests of a day can hit the head that the same developer sent the day
before. A control cannot, which would flatter the saving. Only a developer's own heads are compared.
"""

import math
from array import array

from permafrost.dialects.usage import Usage
from permafrost.doctor.shadow_cache import Chain, ShadowCache
from permafrost.doctor.verdict import IDLE_S
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.prefixes import STEP_BYTES
from permafrost.lineage.snapshot import Snapshot
from permafrost.memory import room
from permafrost.providers import Profile

# What would hit going direct, if the cache lasts as long as it may, if it lasts only as long as is
# stated, and if sessions do not share it. The controls' costs show which is nearest the truth.
Hits = tuple[int, int, int]
NO_HITS = (0, 0, 0)


class CarryOver:
    def __init__(self) -> None:
        self._asked, self._sent = ShadowCache(room.HOLDOUT_ALL), ShadowCache(room.HOLDOUT_CONTROLS)
        # For each credential: how long its cache lasts, and whether two sessions share it.
        self._lives: dict[str, float] = {}
        self._shares: dict[str, bool] = {}

    def tokens(
        self, planned: PlannedRequest, answered: Snapshot, usage: Usage, profile: Profile
    ) -> tuple[Hits, int]:
        """The hits going direct, and the loss. It has to be shown the requests of both arms.

        Nothing that only one arm can teach may move the hits, or it would bias the saving.
        """
        trial, where, now = planned.trial, answered.served_by, planned.snapshot.at
        if trial is None or usage.unknown or not planned.cache:
            return NO_HITS, 0
        life = self._lives.get(where, profile.cache_life_s if profile.fixed_lifetime else math.inf)
        since, model = now - life, profile.model(answered.pins.model)
        self._learn_life(life, planned, usage, profile)
        # It goes on from its head in a way of its own.
        prefixes = array("Q", [*trial.head, int.from_bytes(answered.id[:8])])
        sizes = array("Q", range(STEP_BYTES, STEP_BYTES * (len(prefixes) + 1), STEP_BYTES))
        chain, size = Chain(prefixes, sizes, -1, True), round(sizes[-1] * answered.tokens_per_byte)
        shapes, promise = planned.shapes, planned.expectation.promise

        def hit(oldest: float) -> int:
            if shapes.now.rendered == shapes.before.rendered and promise and promise.at > oldest:
                return trial.repeated
            return self._asked.reach(chain, oldest, profile, model).tokens

        likely, brief = hit(since), hit(max(since, now - profile.cache_life_s))
        hits = likely, brief, likely if trial.repeated else 0
        direct = self._asked.reach(chain, since, profile, model).tokens
        self._asked.store(answered.key, chain, size, 0, since, now)
        if trial.draw.arm != "control":
            return hits, 0
        own = self._sent.reach(chain, since, profile, model).tokens
        self._sent.store(answered.key, chain, size, 0, since, now)
        if own and trial.opens and not answered.agent:
            self._shares[where] = usage.hit > 0
        shares = self._shares.get(where, True)  # in doubt, whatever makes the saving smaller
        is_lost = shares and direct > own and not (profile.cache == "ephemeral" and not usage.write)
        return hits, max(0, min(direct, usage.prompt) - usage.hit) if is_lost else 0

    def _learn_life(
        self, life: float, planned: PlannedRequest, usage: Usage, profile: Profile
    ) -> None:
        """Unless it is fixed, it is taken to be endless until a pause has shown otherwise."""
        where, promise = planned.snapshot.served_by, planned.expectation.promise
        pause = planned.snapshot.at - promise.at if promise else 0
        if promise and pause >= IDLE_S and not planned.expectation.suspect:
            has_lapsed = usage.hit < promise.tokens - profile.unit_interval
            self._lives[where] = (min if has_lapsed else max)(life, pause)
