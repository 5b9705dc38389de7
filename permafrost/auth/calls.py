"""Runs calls to the identity provider in threads, which start when they are first needed."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from twisted.internet import defer
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.state.worker import Backlog, Worker
from permafrost.tenants.sign_in_settings import SignIn
from permafrost.transport.clocks import steady

if TYPE_CHECKING:
    from permafrost.auth.provider import Provider

T = TypeVar("T")

THREADS, MAX_WAITING = 4, 32  # the second is for each thread
QUEUE_S, WAIT_S = 10, 45


class Calls:
    def __init__(self, call_from_thread: Callable[..., object], clock: IReactorTime) -> None:
        self._call_from_thread = call_from_thread
        self._clock = clock
        self._workers: list[Worker] = []
        self._provider: Provider | None = None

    async def run(self, settings: SignIn, job: "Callable[[Provider], T]") -> T:
        """A job that has queued for long is not begun, so that no refresh token is spent unseen."""
        latest = steady(self._clock).seconds() + QUEUE_S
        busy = Refusal(503, "The identity provider is slow to answer.", retry_after=10)

        def work() -> T:
            if steady(self._clock).seconds() > latest:
                raise busy
            provider = self._provider
            if provider is None or provider.settings != settings:
                kind = import_module("permafrost.auth.provider").Provider
                provider = self._provider = kind(
                    settings, self._clock.seconds, steady(self._clock).seconds
                )
            return job(provider)

        if len(self._workers) < THREADS and all(worker.pending for worker in self._workers):
            self._workers.append(Worker("sign-in", self._call_from_thread, MAX_WAITING))
            self._workers[-1].start()
        worker = min(self._workers, key=lambda worker: worker.pending)
        try:
            return await worker.run(work).addTimeout(WAIT_S, self._clock)
        except (Backlog, defer.TimeoutError):
            raise busy from None

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
