"""Lets one request pay for a cold head while the others that share it wait.

A request *leads* if enough of its head is cold, and *follows* a leader with which it shares enough
that is cold. The marks of a head are salted with the key, so no request ever meets another key's.

With a fixed wait, followers go together once it is over. Otherwise a `FanOut` says when each goes.
If the leader fails they are placed afresh, in order, so the first of them leads. Each follower has
one deadline for all of its waiting, and a leader older than that takes no more followers.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from permafrost.dialects.usage import Usage
from permafrost.lineage.prefixes import STEP_TOKENS, Marks
from permafrost.memory.prefixes import PrefixTable
from permafrost.warmth.fan_out import FanOut, Member
from permafrost.warmth.pace import Pace
from permafrost.warmth.settings import Coalesce
from permafrost.warmth.timers import Schedule, Timer, cancel

HEAD_BYTES = 3072  # what the table takes for the 128 marks of a head of 32,000 tokens
_MOMENT_S = 1e-6  # a timer may fire a rounding error early

Event = Literal["led", "held", "released", "promoted", "timed_out", "left"]


@dataclass(eq=False)
class Turn(Member):
    """One request's part. `go` is called once, unless the request ends while it is waiting."""

    marks: Marks
    rules: Coalesce
    go: Callable[[], object]
    note: Callable[[Event], object]
    pace: Callable[[], Pace] | None = None  # None: the wait is fixed
    key: str = ""
    leader: "Turn | None" = None  # while it waits
    went_behind: "Turn | None" = None
    fan_out: FanOut | None = None  # a leader's, from its first follower on
    followers: list["Turn"] = field(default_factory=list)
    led_at: float | None = None
    timer: Timer | None = None  # a follower's deadline, or a leader's time to settle


class Coalescer:
    def __init__(self, seconds: Callable[[], float], schedule: Schedule) -> None:
        self.waiting = 0
        self._seconds = seconds
        self._schedule = schedule
        self._used_at: PrefixTable[float] = PrefixTable(0, 2)  # marks share their times
        self._leaders: dict[int, Turn] = {}
        self._ready: deque[Turn] = deque()
        self._releasing = False

    def enter(self, turn: Turn, known_warm: bool) -> None:
        """`known_warm`: it continues a conversation that was answered a short while ago."""
        turn.came_at = self._seconds()
        if not known_warm and self._place(turn):
            self.waiting += 1
            turn.timer = self._later(turn.rules.timeout_s, lambda: self._time_out(turn))
            turn.note("held")
            self._step(turn.leader)
            self._release()
        else:
            turn.go()

    def begun(self, turn: Turn, usage: Usage) -> None:
        """The provider has read the prompt, and says how much of it was cached already."""
        turn.begun_at, turn.usage = self._seconds(), usage
        if turn.led_at is None:
            self._warm(turn)
            self._step(turn.went_behind)
            self._release()
            return
        # Another key, or the time before a restart, may have left the head warm after all.
        little_missed = usage.hit > 0 and usage.prompt - usage.hit < turn.rules.min_tokens
        stored = len(turn.marks) if little_missed else usage.hit // STEP_TOKENS
        self._warm(turn, stored)
        for follower in [f for f in turn.followers if not _worth_it(f.shared - stored, f)]:
            self._free(follower, "released", watched=False)
        if turn.pace and stored < len(turn.marks):
            self._step(turn)
        elif turn.pace:
            self._done(turn)
        elif turn.rules.release == "first_byte":
            turn.timer = self._later((turn.rules.settle_ms or 0) / 1000, lambda: self._done(turn))
        self._release()

    def end(self, turn: Turn, failed: bool, whole: bool, usage: Usage | None = None) -> None:
        """Call on every way out. A leader that left after its reply began has still written."""
        if turn.ended:
            return
        turn.ended, turn.usage = True, usage or turn.usage
        first = turn.went_behind or turn.leader or turn
        if first.fan_out:
            first.fan_out.ended(turn, failed)
        if turn.led_at is None:
            self._free(turn, "left")
            self._step(first)
        elif failed or turn.begun_at is None or (turn.rules.release == "completion" and not whole):
            self._hand_over(turn)
        elif turn.fan_out:
            self._step(turn)
        elif turn.rules.release == "completion" or not turn.followers:
            self._done(turn)
        if first.fan_out and not first.followers:
            first.fan_out.teach()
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
        """Makes it a follower, a leader or neither. True for a follower that must wait."""
        now, rules = self._seconds(), turn.rules
        used = self._used_at.known(turn.marks)
        warm = next((n for n, at in enumerate(used) if now - at > rules.warm_s), len(used))
        for shared in range(len(turn.marks), warm, -1):
            leader = self._leaders.get(turn.marks[shared - 1])
            young = leader and leader.led_at is not None and now - leader.led_at < rules.timeout_s
            if leader and young and _worth_it(shared - warm, turn):
                turn.shared = shared
                return self._follow(turn, leader)
        if _worth_it(len(turn.marks) - warm, turn):
            turn.led_at = now
            self._leaders.update(dict.fromkeys(turn.marks[warm:], turn))
            turn.note("led")
        return False

    def _follow(self, turn: Turn, leader: Turn) -> bool:
        if leader.pace and not leader.fan_out:
            leader.fan_out = FanOut(leader, leader.pace(), leader.rules.min_tokens)
        if leader.fan_out and not leader.followers and leader.fan_out.due(turn) <= self._seconds():
            self._watch(turn, leader)
            return False
        turn.leader = leader
        leader.followers.append(turn)
        return True

    def _watch(self, follower: Turn, leader: Turn) -> None:
        if leader.fan_out:
            follower.went_behind, follower.sent_at = leader, self._seconds()
            leader.fan_out.sent(follower)

    def _step(self, leader: Turn | None) -> None:
        """Sends those of its followers that are due, and sets a timer for what comes next."""
        if leader is None or leader.pace is None or leader.led_at is None:
            return
        cancel(leader.timer)
        now, fan_out = self._seconds(), leader.fan_out
        if fan_out and fan_out.is_stored:
            self._done(leader)
            return
        while fan_out and leader.followers:
            left_s = fan_out.due(leader.followers[0]) - now
            if left_s > _MOMENT_S:
                if left_s < inf:
                    leader.timer = self._later(left_s, lambda: self._step(leader))
                return
            self._free(leader.followers[0], "released")
        if leader.begun_at is None:
            return
        # Those who come after the wait do not wait, but their counts show if it was too short.
        left_s = leader.led_at + leader.rules.timeout_s - now
        if left_s <= _MOMENT_S or (fan_out and fan_out.has_ended):
            self._done(leader)
        else:
            leader.timer = self._later(left_s, lambda: self._step(leader))

    def _time_out(self, follower: Turn) -> None:
        leader = follower.leader
        self._free(follower, "timed_out")
        self._step(leader)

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
            self._step(follower.leader)

    def _step_down(self, leader: Turn) -> None:
        cancel(leader.timer)
        leader.led_at = None
        for mark in leader.marks:
            if self._leaders.get(mark) is leader:  # not a successor's
                del self._leaders[mark]

    def _free(self, follower: Turn, event: Event, watched: bool = True) -> None:
        leader, follower.leader = follower.leader, None
        if leader:
            leader.followers.remove(follower)
            self._stop_waiting(follower, event)
            if watched and not follower.ended:
                self._watch(follower, leader)
            is_over = leader.ended and leader.led_at is not None and not leader.followers
            if is_over and not leader.fan_out:
                self._done(leader)

    def _stop_waiting(self, follower: Turn, event: Event) -> None:
        cancel(follower.timer)
        self.waiting -= 1
        follower.note(event)
        self._ready.append(follower)

    def _warm(self, turn: Turn, upto: int | None = None) -> None:
        if not _worth_it(len(turn.marks), turn):
            return  # nobody would wait for so short a head, so it is not worth its room
        now, marks = self._seconds(), turn.marks[:upto]
        used = self._used_at.known(marks)
        used += [-inf] * (len(marks) - len(used))
        if not marks or (upto is None and now - used[-1] < turn.rules.warm_s / 100):
            return  # the last mark stands for all before it, and was renewed a moment ago
        # What a leader is still writing is not warm yet, whoever else has sent it.
        writing = self._leaders if upto is None else ()
        times = [at if mark in writing else now for mark, at in zip(marks, used, strict=True)]
        self._used_at.runs.max_bytes = HEAD_BYTES * turn.rules.heads
        self._used_at.put(turn.key, marks, times)


def _worth_it(steps: int, turn: Turn) -> bool:
    return steps * STEP_TOKENS >= turn.rules.min_tokens
