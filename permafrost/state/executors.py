"""Chooses where a body is worked on, so that a large one holds up no stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from permafrost.align.head import Head
from permafrost.config.schema import MIB
from permafrost.dialects.refusal import Refusal
from permafrost.lineage.bookmarks import Unread
from permafrost.state.worker import Backlog, Worker
from permafrost.tenants.shares import ASKER, Asker, Shares

T = TypeVar("T")

THREADS = 3  # of each worker: a key has one, so nobody waits for the end of another's job
# A body with more than this that is still to be read goes to a thread.
INLINE_BYTES = 256 * 1024
INLINE_COMMAS = 4000
# So does one that takes long merely to copy. What has more to be read goes to a second thread.
LARGE_BYTES = 4 * MIB
# A head that is new or has changed is searched line by line, which is far slower than reading it.
INLINE_HEAD_BYTES, INLINE_HEAD_LINES = 16 * 1024, 400


MAX_REST_S = 0.1


@dataclass(frozen=True)
class GivingWay:
    """A thread at work slows the reactor, as they share the interpreter.

    So while others have bodies waiting, a key with a backlog rests as long as its last job took.
    """

    bodies: Shares
    call_later: Callable[[float, Callable[[], None]], object]

    def __call__(self, asker: Asker, took_s: float, go_on: Callable[[], None]) -> None:
        if self.bodies.total > self.bodies.of(asker):
            self.call_later(min(took_s, MAX_REST_S), go_on)
        else:
            go_on()


@dataclass(frozen=True)
class Executor:
    worker: Worker | None = None

    @property
    def has_the_askers_work(self) -> bool:
        asker = ASKER.get()
        return bool(asker and self.worker and self.worker.shares.of(asker))

    async def run(self, job: Callable[[], T]) -> T:
        if self.worker is None:
            return job()
        try:
            return await self.worker.run(job, ASKER.get())
        except Backlog:
            raise Refusal(503, "Too many large requests are waiting.", retry_after=1) from None


@dataclass(frozen=True)
class Executors:
    quick: Executor
    slow: Executor

    def for_copying(self, size: int) -> Executor:
        """Many bodies of one key, each soon copied, would hold up the reactor between them."""
        is_one_of_many = size > INLINE_BYTES and self.quick.has_the_askers_work
        return self.quick if size > LARGE_BYTES or is_one_of_many else Executor()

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
