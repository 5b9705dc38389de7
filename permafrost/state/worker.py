"""A thread for work that would block the reactor, with a bounded queue."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from twisted.internet.defer import Deferred, fail
from twisted.python.failure import Failure

from permafrost.settings.spelling import counted

T = TypeVar("T")


class Backlog(Exception):
    """The worker has as many jobs as it may queue."""


class Worker:
    """Runs jobs one at a time, in order. Cancelling a job's Deferred does not stop the job.

    The thread is a daemon, unlike those of Twisted's pool, so a hung disk cannot prevent an exit.
    """

    def __init__(self, name: str, call_from_thread: Callable[..., object], max_jobs: int) -> None:
        self.pending = 0
        self._max_jobs = max_jobs
        self._call_from_thread = call_from_thread
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Deferred[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._jobs.put(None)

    def run(self, job: Callable[[], T]) -> Deferred[T]:
        if self.pending >= self._max_jobs:
            return fail(Backlog(f"the queue is full, with {counted(self.pending, 'job')}"))
        self.pending += 1
        done: Deferred[T] = Deferred()
        self._jobs.put((job, done))
        return done

    def beside(self, name: str, job: Callable[[], T]) -> Deferred[T]:
        """In a thread of its own, so that it neither waits for these jobs nor holds them up."""
        other = Worker(name, self._call_from_thread, 1)
        other.start()
        done = other.run(job)
        other.stop()
        return done

    def _work(self) -> None:
        while item := self._jobs.get():
            try:
                result = item[0]()
            except Exception:
                result = Failure()
            self._call_from_thread(self._finish, item[1], result)
            del item, result  # or an idle worker would keep the last request's body

    def _finish(self, done: Deferred[Any], result: object) -> None:
        self.pending -= 1
        if not done.called:
            done.callback(result)  # a Failure goes to the errbacks
