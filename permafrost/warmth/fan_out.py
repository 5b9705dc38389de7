"""One leader's followers: when the next may go, and what their counts say of the plan.

The first to go is a scout. If it hits, the rest follow. If it misses, it has shown the provider the
head once more, and the next goes when twice as long has passed.
"""

from dataclasses import dataclass
from math import inf

from permafrost.dialects.usage import Usage
from permafrost.lineage.prefixes import STEP_TOKENS
from permafrost.warmth.pace import Pace, Result

PATIENCE_S = 5  # for a scout's reply to begin
LEAST_GAP_S = 0.5
MAX_WATCHED = 16
_SLACK_S = 0.001


@dataclass(eq=False, kw_only=True)
class Member:
    came_at: float = 0
    sent_at: float = 0
    begun_at: float | None = None
    shared: int = 0  # steps of its head, with its leader
    usage: Usage | None = None
    ended: bool = False


class FanOut:
    def __init__(self, leader: Member, pace: Pace, min_tokens: int) -> None:
        self._pace, self._plan = pace, pace.plan()
        self._leaders = {"one": 1, "two": 2, "all": MAX_WATCHED + 1}[self._plan.leaders]
        self._min_tokens = min_tokens
        self._sent = [leader]
        self._teaches = True

    @property
    def is_stored(self) -> bool:
        return any(map(self._hit, self._sent[1:]))

    @property
    def has_ended(self) -> bool:
        return all(member.ended for member in self._sent)

    def sent(self, follower: Member) -> None:
        if len(self._sent) < MAX_WATCHED:
            self._sent.append(follower)

    def due(self, follower: Member) -> float:
        """When it may go, as things stand. Infinity while a leader's reply has yet to begin."""
        plan, scouts = self._plan, self._sent[self._leaders :]
        if len(self._sent) < self._leaders:
            return -inf
        if not scouts:
            return self._written_at() + plan.wait_s
        # It stays as far behind the second request as it came, so it loses no hit that it had.
        behind_s = follower.came_at - self._sent[1].came_at
        spaced = self._sent[1].sent_at + behind_s + min(behind_s, _SLACK_S)
        missed = [scout for scout in scouts if self._hit(scout) is False]
        if missed and missed[-1] is scouts[-1]:
            return max(spaced, self._after(missed[-1]))
        scout = scouts[scouts.index(missed[-1]) + 1 if missed else 0]
        if not missed and (not plan.scouts or scout.sent_at == scout.came_at):
            return -inf
        if scout.begun_at is None:
            return max(spaced, scout.sent_at + PATIENCE_S)
        return max(spaced, self._after(scout)) if plan.wary else spaced

    def ended(self, member: Member, failed: bool) -> None:
        if member in self._sent and (failed or member.begun_at is None):
            self._teaches = False
            if member is not self._sent[0]:
                self._sent.remove(member)  # the next takes its part

    def teach(self) -> None:
        """Call when nobody waits. Some dialects give counts last, so every reply must be over."""
        if self._teaches and self.has_ended and (result := self._result()):
            self._teaches = False
            self._pace.learn(self._plan, result)

    def _written_at(self) -> float:
        return max(inf if m.begun_at is None else m.begun_at for m in self._sent[: self._leaders])

    def _after(self, scout: Member) -> float:
        if scout.sent_at - self._written_at() < self._plan.usual_s - _SLACK_S:
            return self._written_at() + self._plan.usual_s
        begun_at = scout.sent_at if scout.begun_at is None else scout.begun_at
        return begun_at + max(scout.sent_at - self._written_at(), LEAST_GAP_S)

    def _hit(self, follower: Member) -> bool | None:
        """Whether it read what the leader wrote. None if unknown, or if that was warm anyway."""
        before, after = self._sent[0].usage, follower.usage
        if not (before and after and before.prompt and after.prompt):
            return None
        cold = min(follower.shared * STEP_TOKENS, before.prompt) - before.hit
        if before.unknown or after.unknown or cold < self._min_tokens:
            return None
        return after.hit - before.hit >= cold / 4  # steps are estimates, and units are coarse

    def _result(self) -> Result | None:
        scouts, written_at = self._sent[self._leaders :], self._written_at()
        hit = self._hit(scouts[0]) if scouts else None
        if hit is None or scouts[0].sent_at - written_at < self._plan.wait_s - _SLACK_S:
            return None  # or its deadline cut the wait short
        first = next(filter(self._hit, scouts), None)
        if first is None:
            last = [scout for scout in scouts if self._hit(scout) is False][-1]
            return Result(False, last.sent_at - written_at, any_hit=False)
        second_at = self._sent[1].begun_at
        after_s = None if second_at is None else first.sent_at - second_at
        helped = after_s is not None and after_s >= LEAST_GAP_S
        return Result(hit, first.sent_at - written_at, True, after_s if helped else None)
