"""Two kinds of time. Dates come from the wall clock, which may step. Waits come from a steady one.

`clock.seconds()` is a date: it may be stored, or compared with what another machine says.
`steady(clock).seconds()` is for every deadline and duration. Timers are steady on both.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from twisted.internet.interfaces import IReactorTime


class _Dated:
    def __init__(self, timers: IReactorTime, wall: Callable[[], float]) -> None:
        self.timers = timers
        self.seconds = wall
        self.callLater = timers.callLater
        self.getDelayedCalls = timers.getDelayedCalls


def with_dates(timers: IReactorTime, wall: Callable[[], float]) -> IReactorTime:
    return cast(IReactorTime, _Dated(timers, wall))


def steady(clock: IReactorTime) -> IReactorTime:
    return clock.timers if isinstance(clock, _Dated) else clock


def make_steady(reactor: Any) -> None:
    """Twisted's own timers go by the wall clock. This counts a laptop's sleep too, as that does."""
    before = reactor.seconds()
    if sys.platform == "win32":
        read = time.monotonic
    else:
        read = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    offset = before - read()  # so that a timer which is already set keeps its meaning
    reactor.seconds = lambda: read() + offset
