"""A thread for work that would block the reactor, with a bounded queue that keys share."""

import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from twisted.internet.defer import Deferred, fail
from twisted.python.failure import Failure

from permafrost.settings.spelling import counted
from permafrost.tenants.shares import Asker, Shares
from permafrost.tenants.turns import Turns

T = TypeVar("T")

# It is given a key that has more jobs waiting, the CPU seconds of its last, and a way to go on.
Pacer = Callable[[Asker, float, Callable[[], None]], object]


class Backlog(Exception):
    """The worker has as many jobs as it may queue."""


class OverShare(Backlog):
    """The asker has as many as they may, and the rest of the queue is kept for others."""


class Worker:
    """Runs jobs in order, except that those with an asker take turns, as `Turns` describes.

    Cancelling a job's Deferred does not stop the job. The threads are daemons, unlike those of
    Twisted's pool, so a hung disk cannot prevent an exit.
    """

    def __init__(
        self,
        name: str,
        call_from_thread: Callable[..., object],
        max_jobs: int | Callable[[], int],
        threads: int = 1,
        pacer: Pacer | None = None,
    ) -> None:
        self._pacer = pacer
        self.pending = 0
        self.shares = Shares()
        self._max_jobs = max_jobs
        self._call_from_thread = call_from_thread
        self._turns: Turns[tuple[Callable[[], Any], Deferred[Any]]] = Turns(threads)
        self._lock = threading.Lock()
        self._bell: SimpleQueue[bool] = SimpleQueue()  # False is for stopping
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(threads)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        for _ in self._threads:
            self._bell.put(False)

    def run(self, job: Callable[[], T], asker: Asker | None = None) -> Deferred[T]:
        most = self._max_jobs() if callable(self._max_jobs) else self._max_jobs
        if self.pending >= most:
            return fail(Backlog(f"the queue is full, with {counted(self.pending, 'job')}"))
        if asker:
            nobodys = self.pending - self.shares.total
            if not self.shares.allows(asker, 1, most - nobodys):
                return fail(OverShare("this key has its share of the queue"))
            self.shares.add(asker, 1)
        self.pending += 1
        done: Deferred[T] = Deferred()
        with self._lock:
            self._turns.put((job, done), asker)
        self._bell.put(True)
        return done

    def beside(self, name: str, job: Callable[[], T]) -> Deferred[T]:
        """In a thread of its own, so that it neither waits for these jobs nor holds them up."""
        other = Worker(name, self._call_from_thread, 1)
        other.start()
        done = other.run(job)
        other.stop()
        return done

    def _work(self) -> None:
        while self._bell.get():
            while self._do_one():
                pass

    def _do_one(self) -> bool:
        with self._lock:
            turn = self._turns.take()
        if turn is None:
            return False
        (job, done), asker = turn
        began = time.thread_time() if self._pacer else 0
        try:
            result = job()
        except Exception:
            result = Failure()
        with self._lock:
            pacer = self._pacer if asker and self._turns.has_more(asker) else None
            if not pacer:
                self._turns.done(asker)
        self._call_from_thread(self._finish, done, result, asker)
        if pacer:
            took_s = time.thread_time() - began
            self._call_from_thread(pacer, asker, took_s, partial(self._go_on, asker))
        return True

    def _go_on(self, asker: Asker | None) -> None:
        with self._lock:
            self._turns.done(asker)
        self._bell.put(True)

    def _finish(self, done: Deferred[Any], result: object, asker: Asker | None) -> None:
        self.pending -= 1
        if asker:
            self.shares.add(asker, -1)
        if not done.called:
            done.callback(result)  # a Failure goes to the errbacks
