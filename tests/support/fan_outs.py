"""Fan-outs through the coalescer to the emulator's cache, on a fake clock and with no sockets."""

from array import array
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

from twisted.internet.task import Clock

from permafrost.dialects.usage import Usage
from permafrost.emulator.cache import Cache, CacheRule
from permafrost.lineage.prefixes import STEP_TOKENS
from permafrost.providers import DEEPSEEK
from permafrost.warmth.coalescer import Coalescer, Turn
from permafrost.warmth.paces import Paces
from permafrost.warmth.settings import Coalesce

HEAD, TASK = 8192, 130  # tokens
TWICE = 2**20  # an interval so long that only a prefix that was seen twice is stored


@dataclass(frozen=True)
class Case:
    delay_s: float = 2
    interval: int = 128
    jitter: float = 0  # each head's delay is off by up to this share
    size: int = 4
    apart_s: float = 0
    counts: str = "first"  # where in a reply: first, last or none
    first_byte_s: float = 0.3
    reply_s: float = 4
    warm: bool = False  # somebody else has sent the head
    fails: bool = False  # every follower does, after its counts


@dataclass
class Tally:
    hit: int = 0
    prompt: int = 0
    waits: list = field(default_factory=list)

    @property
    def rate(self):
        return 100 * self.hit / self.prompt


class Bench:
    def __init__(self, seed=0, **settings):
        self._rules, self._random, self._names = Coalesce(**settings), Random(seed), count(1)
        self._clock, self._paces = Clock(), Paces()
        self._coalescer = Coalescer(self._clock.seconds, self._clock.callLater)

    @property
    def pace(self):
        return self._paces.of("key", "deepseek", "flash", "flash", self._rules.at(DEEPSEEK))

    def run(self, case, times=1):
        """Each fan-out has a new head, and ends before the next begins."""
        tally, clock = Tally(), self._clock
        for _ in range(times):
            delay_s = case.delay_s * (1 + case.jitter * self._random.uniform(-1, 1))
            cache, head = Cache(CacheRule(case.interval, delay_s)), next(self._names)
            if case.warm:
                cache.write("", array("I", [head]) * HEAD, clock.seconds() - delay_s)
            for n in range(case.size):
                one = replace(case, fails=case.fails and n > 0)
                clock.callLater(n * case.apart_s, self._request, one, cache, head, tally)
            while calls := clock.getDelayedCalls():
                clock.advance(max(0, min(call.getTime() for call in calls) - clock.seconds()))
        return tally

    def _request(self, case, cache, head, tally):
        clock, coalescer, came = self._clock, self._coalescer, self._clock.seconds()
        tokens = array("I", [head]) * HEAD + array("I", [next(self._names)]) * TASK

        def go():
            hit = cache.read("", tokens, clock.seconds())
            cache.write("", tokens, clock.seconds())
            tally.hit, tally.prompt = tally.hit + hit, tally.prompt + len(tokens)
            tally.waits.append(clock.seconds() - came)
            usage = Usage(hit=hit, miss=len(tokens) - hit)
            first = usage if case.counts == "first" else Usage()
            last = usage.with_hit_unknown() if case.counts == "none" else usage
            clock.callLater(case.first_byte_s, coalescer.begun, turn, first)
            ends_s = case.first_byte_s + case.reply_s
            clock.callLater(ends_s, coalescer.end, turn, case.fails, not case.fails, last)

        marks = tuple(head * 1000 + n for n in range(HEAD // STEP_TOKENS))
        pace = (lambda: self.pace) if self._rules.learns(DEEPSEEK) else None
        turn = Turn(marks, self._rules.at(DEEPSEEK), go, lambda _: None, pace)
        coalescer.enter(turn, known_warm=not self._rules.enabled)


def direct(case, times=1):
    return Bench(enabled=False).run(case, times)


def best_fixed(case, times=1):
    """The best `settle_ms`, where a longer one never hits less until it meets the timeout."""
    waits = (0, 2500, round(case.delay_s * (1 + case.jitter) * 1000) + 1)
    return max((Bench(settle_ms=ms).run(case, times) for ms in waits), key=lambda t: t.rate)
