"""Chooses where a body is worked on, so that a large one holds up no stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from permafrost.align.head import Head
from permafrost.config.schema import MIB
from permafrost.dialects.refusal import Refusal
from permafrost.lineage.bookmarks import Unread
from permafrost.state.worker import Backlog, Worker

T = TypeVar("T")

# A body with more than this that is still to be read goes to a thread.
INLINE_BYTES = 256 * 1024
INLINE_COMMAS = 4000
# So does one that takes long merely to copy. What has more to be read goes to a second thread.
LARGE_BYTES = 4 * MIB
# A head that is new or has changed is searched line by line, which is far slower than reading it.
INLINE_HEAD_BYTES, INLINE_HEAD_LINES = 16 * 1024, 400


@dataclass(frozen=True)
class Executor:
    worker: Worker | None = None

    async def run(self, job: Callable[[], T]) -> T:
        if self.worker is None:
            return job()
        try:
            return await self.worker.run(job)
        except Backlog:
            raise Refusal(503, "Too many large requests are waiting.", retry_after=1) from None


@dataclass(frozen=True)
class Executors:
    quick: Executor
    slow: Executor

    def for_copying(self, size: int) -> Executor:
        return self.quick if size > LARGE_BYTES else Executor()

    def for_aligning(self, head: Head, earlier: Head | None) -> Executor:
        """`earlier` is the head of the conversation's last turn."""
        if earlier and (head.system, head.opening) == (earlier.system, earlier.opening):
            return Executor()
        is_short = head.size <= INLINE_HEAD_BYTES and head.lines <= INLINE_HEAD_LINES
        return Executor() if is_short else self.quick

    def for_reading(self, size: int, unread: Unread) -> Executor:
        if unread.size > LARGE_BYTES:
            return self.slow
        if unread.size > INLINE_BYTES or unread.commas > INLINE_COMMAS:
            return self.quick
        return self.for_copying(size)
