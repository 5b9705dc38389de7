"""Lets one request pay for a cold head while the others that share it wait.

A request *leads* if enough of its head is cold, and *follows* a leader with which it shares enough
that is cold. The marks of a head are salted with the key, so no request ever meets another key's.

Followers go together once the leader's write has had time to settle. If the leader fails they are
placed afresh, in order, so the first of them leads. Each follower has one deadline for all of its
waiting, and a leader older than that takes no more followers.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from permafrost.dialects.usage import Usage
from permafrost.lineage.prefixes import STEP_TOKENS, Marks
from permafrost.warmth.settings import Coalesce
from permafrost.warmth.timers import Schedule, Timer, cancel

MARKS_PER_HEAD = 128

Event = Literal["led", "held", "released", "promoted", "timed_out", "left"]


@dataclass(eq=False)
class Turn:
    """One request's part. `go` is called once, unless the request ends while it is waiting."""

    marks: Marks
    rules: Coalesce
    go: Callable[[], object]
    note: Callable[[Event], object]
    leader: "Turn | None" = None
    shared: int = 0
    followers: list["Turn"] = field(default_factory=list)
    led_at: float | None = None
    begun: bool = False
    ended: bool = False
    timer: Timer | None = None  # a follower's deadline, or a leader's time to settle


class Coalescer:
    def __init__(self, seconds: Callable[[], float], schedule: Schedule) -> None:
        self.waiting = 0
        self._seconds = seconds
        self._schedule = schedule
        self._used_at: OrderedDict[int, float] = OrderedDict()
        self._leaders: dict[int, Turn] = {}
        self._ready: deque[Turn] = deque()
        self._releasing = False

    def enter(self, turn: Turn, known_warm: bool) -> None:
        """`known_warm`: it continues a conversation that was answered a short while ago."""
        if not known_warm and self._place(turn):
            self.waiting += 1
            turn.timer = self._later(turn.rules.timeout_s, lambda: self._free(turn, "timed_out"))
            turn.note("held")
        else:
            turn.go()

    def begun(self, turn: Turn, usage: Usage) -> None:
        """The provider has read the prompt, and says how much of it was cached already."""
        turn.begun = True
        if turn.led_at is None:
            self._warm(turn)
            return
        # Another key, or the time before a restart, may have left the head warm after all.
        little_missed = usage.hit > 0 and usage.prompt - usage.hit < turn.rules.min_tokens
        stored = len(turn.marks) if little_missed else usage.hit // STEP_TOKENS
        self._warm(turn, stored)
        for follower in [f for f in turn.followers if not _worth_it(f.shared - stored, f)]:
            self._free(follower, "released")
        if turn.rules.release == "first_byte":
            turn.timer = self._later((turn.rules.settle_ms or 0) / 1000, lambda: self._done(turn))
        self._release()

    def end(self, turn: Turn, failed: bool, whole: bool) -> None:
        """Call on every way out. A leader that left after its reply began has still written."""
        turn.ended = True
        if turn.leader:
            self._free(turn, "left")
        elif turn.led_at is None:
            return
        elif failed or not turn.begun or (turn.rules.release == "completion" and not whole):
            self._hand_over(turn)
        elif turn.rules.release == "completion" or not turn.followers:
            self._done(turn)
        self._release()

    def _later(self, seconds: float, action: Callable[[], None]) -> Timer:
        def run() -> None:
            action()
            self._release()

        return self._schedule(seconds, run)

    def _release(self) -> None:
        """One that goes may fail at once and promote the next, so this loops and never recurses."""
        if self._releasing:
            return
        self._releasing = True
        try:
            while self._ready:
                if not (turn := self._ready.popleft()).ended:
                    turn.go()
        finally:
            self._releasing = False

    def _place(self, turn: Turn) -> bool:
        """Makes it a follower, a leader or neither. True for a follower."""
        now, rules = self._seconds(), turn.rules
        used = (self._used_at.get(mark) for mark in turn.marks)
        cold = (n for n, at in enumerate(used) if at is None or now - at > rules.warm_s)
        warm = next(cold, len(turn.marks))
        for shared in range(len(turn.marks), warm, -1):
            leader = self._leaders.get(turn.marks[shared - 1])
            young = leader and leader.led_at is not None and now - leader.led_at < rules.timeout_s
            if leader and young and _worth_it(shared - warm, turn):
                turn.leader, turn.shared = leader, shared
                leader.followers.append(turn)
                return True
        if _worth_it(len(turn.marks) - warm, turn):
            turn.led_at = now
            self._leaders.update(dict.fromkeys(turn.marks[warm:], turn))
            turn.note("led")
        return False

    def _done(self, leader: Turn) -> None:
        self._step_down(leader)
        self._warm(leader)
        for follower in list(leader.followers):
            self._free(follower, "released")

    def _hand_over(self, leader: Turn) -> None:
        self._step_down(leader)
        followers, leader.followers = leader.followers, []
        for follower in followers:
            follower.leader = None
            if not self._place(follower):
                self._stop_waiting(follower, "promoted")

    def _step_down(self, leader: Turn) -> None:
        cancel(leader.timer)
        leader.led_at = None
        for mark in leader.marks:
            if self._leaders.get(mark) is leader:  # not a successor's
                del self._leaders[mark]

    def _free(self, follower: Turn, event: Event) -> None:
        leader, follower.leader = follower.leader, None
        if leader:
            leader.followers.remove(follower)
            self._stop_waiting(follower, event)
            if leader.ended and leader.led_at is not None and not leader.followers:
                self._done(leader)

    def _stop_waiting(self, follower: Turn, event: Event) -> None:
        cancel(follower.timer)
        self.waiting -= 1
        follower.note(event)
        self._ready.append(follower)

    def _warm(self, turn: Turn, upto: int | None = None) -> None:
        now, marks = self._seconds(), turn.marks[:upto]
        age = now - self._used_at.get(marks[-1], -inf) if marks else 0
        if upto is None and age < turn.rules.warm_s / 100:
            return  # the last mark stands for all before it, and was renewed a moment ago
        for mark in marks:
            # What a leader is still writing is not warm yet, whoever else has sent it.
            if upto is not None or mark not in self._leaders:
                self._used_at[mark] = now
                self._used_at.move_to_end(mark)
        while len(self._used_at) > MARKS_PER_HEAD * turn.rules.heads:
            self._used_at.popitem(last=False)


def _worth_it(steps: int, turn: Turn) -> bool:
    return steps * STEP_TOKENS >= turn.rules.min_tokens
