"""Learns from followers' own hits how long to hold them, behind how many leaders, or not at all.

Two misses make the plan more careful: a longer wait, then a second leader, then no holding. Now and
then one follower tries a bolder plan, which is adopted if it hits three times running.
"""

from collections import deque
from dataclasses import dataclass
from typing import Literal

SHORTER = 0.7  # one step down
MARGIN = 1.25  # over a wait that was seen to be enough
LEAST_S = 0.25  # not worth shortening
PROOF = 3  # hits that make a trial the plan
REST = 20  # fan-outs after a trial that failed, as each may cost a miss
MEMORY = 8  # fan-outs

Leaders = Literal["one", "two", "all"]


@dataclass(frozen=True)
class Plan:
    leaders: Leaders  # how many go without waiting
    wait_s: float  # from the beginning of their replies
    scouts: bool = True  # one follower goes ahead of the rest
    wary: bool = False  # a scout whose count is not in yet is taken to have missed
    trial: bool = False
    usual_s: float = 0  # what the rest fall back on, when the scout tries a shorter wait


@dataclass(frozen=True)
class Result:
    """Of one fan-out. The ages are the time for which a follower let the leaders' write settle."""

    hit: bool  # the first follower
    age_s: float  # of the first that hit, or else of the last that missed
    any_hit: bool
    after_second_s: float | None = None  # that hit's age, from the second request's reply


class Pace:
    leaders: Leaders
    wait_s: float
    _hits: deque[bool]  # of each fan-out's first follower, under this plan
    _rest: int  # fan-outs until the next trial
    _proof: int  # trials that have hit in a row
    _if_twice_s: float | None  # the wait, should it be a second request that helps

    def __init__(self, start_s: float, longest_s: float) -> None:
        self._start_s, self._longest_s = start_s, max(start_s, longest_s)
        self._trials = 0  # that have failed
        self._adopt("one", start_s)

    def plan(self) -> Plan:
        """For a fan-out that begins now. A trial counts as failed until it is known to have hit."""
        trial = self._bolder() if self._rest <= 0 and self._is_steady() else None
        if trial:
            self._rest, self._trials = REST, self._trials + 1
            self._proof, self._proof_so_far = 0, self._proof
            return trial
        self._rest -= 1
        wary = self._if_twice_s is not None or not all(list(self._hits)[-1:])
        sure = self.wait_s == 0 or self._hits.count(True) == MEMORY
        return Plan(self.leaders, self.wait_s, scouts=wary or not sure, wary=wary)

    def learn(self, plan: Plan, result: Result) -> None:
        if plan.trial:
            self._tried(plan, result)
        elif (plan.leaders, plan.wait_s) == (self.leaders, self.wait_s):  # or it is out of date
            self._hits.append(result.hit)
            if self._is_steady():
                self._if_twice_s = None
            elif list(self._hits)[-2:] == [False, False]:
                self._retreat(result)
            elif self._hits.count(False) > 1:  # the delay varies, and the wait is within its range
                self._adopt(self.leaders, max(self.wait_s / SHORTER, LEAST_S), REST)

    def _adopt(self, leaders: Leaders, wait_s: float, rest: int = 0) -> None:
        self.leaders = leaders
        self.wait_s = min(wait_s, self._longest_s)
        self._hits = deque(maxlen=MEMORY)
        self._rest = rest
        self._proof = self._proof_so_far = 0
        self._if_twice_s = None

    def _is_steady(self) -> bool:
        return self.leaders == "all" or list(self._hits)[-2:] == [True, True]

    def _bolder(self) -> Plan | None:
        if self.leaders == "all":
            return Plan("one", self._longest_s, wary=True, trial=True)
        if self.leaders == "two" and (self._trials % 2 == 0 or self.wait_s <= LEAST_S):
            return Plan("one", self.wait_s, wary=True, trial=True)
        if self.wait_s > LEAST_S:
            shorter_s = self.wait_s * SHORTER
            return Plan(self.leaders, shorter_s, wary=True, trial=True, usual_s=self.wait_s)
        return None

    def _tried(self, plan: Plan, result: Result) -> None:
        if self.leaders == "all":
            worked = result.any_hit
        else:  # one that came late anyway says nothing of a shorter wait
            worked = result.hit and (plan.leaders != self.leaders or result.age_s < self.wait_s)
        if not worked:
            return
        self._rest, self._trials, self._proof = 0, self._trials - 1, self._proof_so_far + 1
        if self._proof < PROOF:
            return
        if self.leaders == "all":
            self._adopt("one", self._start_s)
        else:
            self._adopt(plan.leaders, plan.wait_s)
            self._hits.extend([True] * PROOF)

    def _retreat(self, result: Result) -> None:
        """A late hit after a miss may be owed to the time, or to the request that missed."""
        can_wait = self.wait_s < self._longest_s
        second_s = None if result.after_second_s is None else result.after_second_s * MARGIN
        if self.leaders == "one" and (self._if_twice_s is not None or not can_wait):
            self._adopt("two", self._if_twice_s or second_s or self.wait_s, REST // 4)
            self._hits.extend([True] * 2)  # so that pairs, which now teach nothing, get trials
        elif can_wait:
            longer_s = result.age_s * (MARGIN if result.any_hit else 2)
            self._adopt(self.leaders, max(longer_s, self.wait_s * MARGIN, 2 * LEAST_S))
            self._if_twice_s = second_s if self.leaders == "one" else None
        elif not result.any_hit:
            self._adopt("all", 0, REST)
