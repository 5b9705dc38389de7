"""Chooses where a body is worked on, so that a large one holds up no stream."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from permafrost.config.settings import MIB
from permafrost.dialects.refusal import Refusal
from permafrost.lineage.bookmarks import Bookmark
from permafrost.web.worker import Backlog, Worker

T = TypeVar("T")

# A body with more than this that is still to be read goes to a thread.
INLINE_BYTES = 256 * 1024
INLINE_OBJECTS = 1500
# So does one that takes long merely to copy. What has more to be read goes to a second thread.
LARGE_BYTES = 4 * MIB
_WORK_S = 0.008


@dataclass(frozen=True)
class Parser:
    worker: Worker | None = None
    pauses: bool = False

    async def run(self, job: Callable[[], T]) -> T:
        if self.worker is None:
            return job()
        try:
            return await self.worker.run(partial(_with_pauses, job) if self.pauses else job)
        except Backlog:
            raise Refusal(503, "Too many large requests are waiting.", retry_after=1) from None


@dataclass(frozen=True)
class Parsers:
    quick: Parser
    slow: Parser

    def for_copying(self, size: int) -> Parser:
        return self.quick if size > LARGE_BYTES else Parser()

    def for_reading(self, data: bytes, bookmark: Bookmark | None = None) -> Parser:
        known = bookmark.settled.span if bookmark else slice(0, 0)
        again = bookmark.hinted_bytes if bookmark else 0
        unread = len(data) - (known.stop - known.start) + again
        if unread > INLINE_BYTES or (bookmark and bookmark.settled.mended):
            return self.slow if unread > LARGE_BYTES else self.quick
        objects = data.count(b"{", 0, known.start) + data.count(b"{", known.stop) + again // 32
        return self.quick if objects > INLINE_OBJECTS else self.for_copying(len(data))


def _with_pauses(job: Callable[[], T]) -> T:
    """One pass over a huge body holds the interpreter for tens of milliseconds, and in between the
    reactor would get to make only one system call. This stops between calls to let it catch up.
    """
    clock = time.monotonic
    since = clock()

    def pause_if_due(frame: object, event: str, argument: object) -> None:
        nonlocal since
        if (worked := clock() - since) > _WORK_S:
            time.sleep(min(worked, 10 * _WORK_S) / 2)
            since = clock()

    sys.setprofile(pause_if_due)
    try:
        return job()
    finally:
        sys.setprofile(None)
