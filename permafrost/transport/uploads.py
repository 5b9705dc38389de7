"""Reads a key's many large bodies a piece at a time, so that others are heard in between."""

from collections.abc import Callable

from twisted.internet.interfaces import IPushProducer

from permafrost.tenants.shares import Asker

PIECE_BYTES = 64 * 1024  # once this much has been read, a connection waits for its turn


class Uploads:
    """In each turn of the reactor one connection of each key goes on: that of its oldest request.

    It is not waited for, so a slow sender holds up none of the rest.
    """

    def __init__(self, next_turn: Callable[[Callable[[], None]], object]) -> None:
        self._next_turn = next_turn
        self._paused: dict[IPushProducer, Asker] = {}
        self._is_due = False

    def wait(self, connection: IPushProducer, asker: Asker) -> None:
        connection.pauseProducing()
        self._paused[connection] = asker
        self._plan()

    def left(self, connection: IPushProducer) -> None:
        self._paused.pop(connection, None)

    def _plan(self) -> None:
        if self._paused and not self._is_due:
            self._is_due = True
            self._next_turn(self._resume)

    def _resume(self) -> None:
        self._is_due = False
        newest_first = sorted(self._paused.items(), key=lambda pair: -pair[1].arrival)
        for connection in {asker.key: connection for connection, asker in newest_first}.values():
            del self._paused[connection]
            connection.resumeProducing()
        self._plan()
