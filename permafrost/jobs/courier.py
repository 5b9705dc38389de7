"""Hands a message to Apprise, in a thread of its own, so that one receiver holds up no other."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.notices.due import TITLES, Kind
from permafrost.notices.outbox import Message
from permafrost.notices.settings import service_at
from permafrost.state.worker import Worker
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics

TIMEOUT_S = 25
MAX_THREADS = 200  # one that has timed out counts until it ends

_LEVELS = {"test": "info"} | dict.fromkeys(
    ("budget_spent", "credential_dead", "store_failing"), "failure"
)


class Courier:
    def __init__(
        self, call_from_thread: Callable[..., object], clock: IReactorTime, metrics: Metrics
    ) -> None:
        self._call_from_thread = call_from_thread
        self._clock = clock
        self._threads: list[Worker] = []
        self._count = metrics.counter(
            "notices",
            "Attempts to send a message of notices.",
            kind=get_args(Kind),
            result=("sent", "failed"),
        )

    async def send(self, message: Message, address: str) -> bool:
        """Whether it arrived. No reason is given, since Apprise's quote the address."""
        try:
            arrived = await self._start(message, address).addTimeout(TIMEOUT_S, self._clock)
        except defer.TimeoutError:
            arrived = False
        result, level = ("sent", LogLevel.info) if arrived else ("failed", LogLevel.warn)
        self._count.labels(message.kind, result).inc()
        log(f"notice_{result}", level, kind=message.kind, receiver=message.place)
        return arrived

    def _start(self, message: Message, address: str) -> Deferred[bool]:
        self._threads = [thread for thread in self._threads if thread.pending]
        if len(self._threads) >= MAX_THREADS:
            return defer.succeed(False)
        self._threads.append(thread := Worker("notice", self._call_from_thread, 1))
        thread.start()
        sending = thread.run(partial(deliver, message, address))
        thread.stop()
        return sending


def deliver(message: Message, address: str) -> bool:
    """Blocks. The text is declared as plain, so Apprise escapes it where a service needs that."""
    import apprise

    try:
        service = service_at(address)
        return bool(
            apprise.Apprise(service, asset=service.asset).notify(
                message.text,
                f"Permafrost: {TITLES[message.kind]}",
                _LEVELS.get(message.kind, "warning"),
                body_format="text",
            )
        )
    except Exception:
        return False
