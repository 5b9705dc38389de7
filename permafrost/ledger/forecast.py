"""What a request that went as it came would have cost, had its group's traffic been aligned.

The one planner plans it again, against lineages and lessons that are kept apart and in memory. One
shadow cache is fed the aligned prompts, and another the real ones. Where the second is wrong about
the provider's real count, the first is taken to be wrong in the same way.
"""

import math
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from permafrost.dialects import bodies
from permafrost.dialects.targets import Target
from permafrost.dialects.usage import Usage
from permafrost.doctor.shadow_cache import Chain, Reach, ShadowCache, chain_of
from permafrost.doctor.verdict import IDLE_S
from permafrost.learning.lessons import InMemory
from permafrost.lineage import relatives, teaching
from permafrost.lineage.planned import PlannedRequest, answered
from permafrost.lineage.planner import PlanSettings
from permafrost.lineage.request import ParsedRequest, parse
from permafrost.lineage.table import Table
from permafrost.memory import room
from permafrost.providers import Model, Profile
from permafrost.providers.facts import LONG_LIFETIME_S
from permafrost.warmth.marker_history import MarkerHistory

DAY_S = 86_400
MAX_VOTES = 5


class Sketch(Struct, frozen=True):
    """A request in both forms, while its reply is awaited. It holds no turn."""

    planned: PlannedRequest
    direct: Chain
    aligned: Chain
    profile: Profile
    model: Model
    opens: bool  # a session


class Forecaster:
    """One thread makes all the calls."""

    def __init__(self, max_bytes: int, retention_s: float) -> None:
        self._table = Table(max_bytes, retention_s)
        self._lessons = InMemory(room.FORECAST_LESSONS)
        self._markers = MarkerHistory()
        self._retention_s = retention_s
        self._direct = ShadowCache(room.FORECAST_DIRECT)
        self._aligned = ShadowCache(room.FORECAST_ALIGNED)
        self._lives: dict[str, float] = {}  # of each credential's cache
        self._shares: dict[str, int] = {}  # votes on whether two sessions share it

    def sketch(
        self,
        request: ParsedRequest,
        target: Target,
        settings: PlanSettings,
        cache: str,
        now: float,
    ) -> Sketch | None:
        """`settings` are those of the mode to forecast, and `cache` is that of the real request."""
        under, profile, model = (
            partial(self._table.under, settings.key),
            settings.profile,
            settings.model,
        )
        family = relatives.find(request, under)
        if not relatives.is_complete(request.ancestry, family.parent):
            request = parse(request.body, request.client) or request
            family = relatives.find(request, under)
        if profile.cache == "ephemeral":
            scope = f"{settings.key} {settings.served_by} {request.body.model}"
            settings = replace(settings, marking=self._markers.advise(scope, request, family, now))
        outgoing, planned = teaching.plan_and_learn(self._lessons, request, family, settings, now)
        sent = bodies.read(outgoing.body, target).prompt
        if sent is None:
            return None
        direct = chain_of(request.prompt, cache, profile, model)
        aligned = chain_of(sent, planned.cache, profile, model)
        opens = not (request.prompt.history or request.client.agent or request.ancestry.compacted)
        return Sketch(planned, direct, aligned, profile, model, opens)

    def usage(self, sketch: Sketch, real: Usage, now: float) -> Usage:
        """The counts that the aligned request would have had. It is then remembered."""
        profile, shapes = sketch.profile, sketch.planned.shapes
        own_bytes = max(1, shapes.sent_bytes - shapes.added_bytes)
        density = sketch.planned.snapshot.tokens_per_byte or real.prompt / own_bytes
        prompt = max(0, real.prompt + round(shapes.added_bytes * density))
        since = self._oldest_held(sketch, real)
        hit = max(0, min(prompt, self._hit(sketch, real, prompt - real.prompt, since)))
        output = real.output * (profile.cache == "prefix")
        key = sketch.planned.snapshot.key
        self._direct.store(key, sketch.direct, real.prompt, output, since, now)
        self._aligned.store(key, sketch.aligned, prompt, output, since, now)

        is_written = real.write or (profile.cache == "ephemeral" and sketch.aligned.is_cached)
        write = max(0, prompt - hit - real.miss * bool(real.write or real.hit)) * bool(is_written)
        long_write = write * bool(real.long_write)
        usage = replace(
            real, hit=hit, miss=prompt - hit - write, write=write, long_write=long_write
        )
        self._table.add(answered(sketch.planned, usage, profile, now))
        return usage

    def forget(self, key: str) -> None:
        self._table.forget(key)
        self._lessons.drop(self._lessons.of_key(key))

    def expire(self, now: float) -> None:
        self._table.expire(now)
        oldest = now - self._retention_s
        self._lessons.drop([lesson for lesson in self._lessons.all() if lesson.used_at < oldest])

    def _oldest_held(self, sketch: Sketch, real: Usage) -> float:
        """By the provider's stated lifetime, until real hits and misses have shown another.

        Only a miss can show that a cache which lasts for hours does not last the night.
        """
        snapshot, profile = sketch.planned.snapshot, sketch.profile
        life = profile.cache_life_s
        is_known = "cache_life_s" in profile.stated or profile.lapsed_by_s > life
        if life > LONG_LIFETIME_S and not is_known:
            life = max(life, DAY_S)
        life = self._lives.get(snapshot.served_by, life)
        ever = self._direct.reach(sketch.direct, -math.inf, profile, sketch.model)
        pause = snapshot.at - ever.used_at
        recent = self._direct.reach(sketch.direct, snapshot.at - life, profile, sketch.model)
        doubt = 2 * profile.grain
        if ever.tokens > recent.tokens + doubt and real.hit > (ever.tokens + recent.tokens) / 2:
            life = self._lives[snapshot.served_by] = pause + 1
        elif self._has_lapsed(sketch, real, recent):
            life = self._lives[snapshot.served_by] = snapshot.at - recent.used_at
        return snapshot.at - life

    def _has_lapsed(self, sketch: Sketch, real: Usage, due: Reach) -> bool:
        """Another session's head may miss only because the client's user id splits the cache."""
        snapshot, interval = sketch.planned.snapshot, sketch.profile.unit_interval
        where, pause = snapshot.served_by, snapshot.at - due.used_at
        if due.of_prompt:
            return pause >= IDLE_S and real.hit < due.of_prompt - interval
        if not (due.tokens and sketch.opens):
            return False
        if pause < LONG_LIFETIME_S:
            votes = self._shares.get(where, 0) + (1 if real.hit else -1)
            self._shares[where] = max(-MAX_VOTES, min(MAX_VOTES, votes))
            return False
        has_missed = not real.hit or real.hit < due.tokens - interval
        return has_missed and self._shares.get(where, 0) > 0

    def _hit(self, sketch: Sketch, real: Usage, added: int, since: float) -> int:
        profile, model = sketch.profile, sketch.model
        direct = self._direct.reach(sketch.direct, since, profile, model)
        aligned = self._aligned.reach(sketch.aligned, since, profile, model)
        if direct.of_prompt and real.hit < direct.of_prompt - profile.unit_interval:
            # The provider has dropped it, and so would have dropped all that is as old.
            newer = self._aligned.reach(sketch.aligned, direct.used_at, profile, model)
            return max(newer.tokens, min(real.hit, aligned.tokens))
        if direct.of_prompt and aligned.of_prompt:
            return real.hit + aligned.of_prompt - direct.of_prompt
        if real.hit > direct.tokens + profile.unit_interval:
            # It is from before a restart, or from another node, so no change is claimed.
            return max(aligned.tokens, real.hit + added)
        return aligned.tokens
