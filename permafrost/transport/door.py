"""Accepts no more connections than there is room for. The rest wait in the kernel's backlog."""

from collections.abc import Callable
from typing import Any, Protocol

from twisted.internet.interfaces import IReactorTime

from permafrost.warmth.timers import Timer, cancel

GRACE_S = 1  # for a client to send its request, before it may have to give way
AT_ONCE = 64


class Guest(Protocol):
    def give_way(self) -> None: ...


class Door:
    """When it is full and someone knocks, the connection that has been idle longest is closed."""

    def __init__(self, clock: IReactorTime, room: Callable[[], int]) -> None:
        self._clock = clock
        self._room = room
        self._idle: dict[Guest, float] = {}  # since when, in that order
        self._shut: Any = None
        self._timer: Timer | None = None

    def guard(self, port: Any) -> None:
        accept = port.doRead

        def knocked() -> None:
            if (room := self._room()) > 0:
                port.numberAccepts = min(room, AT_ONCE)
                accept()
            else:
                self._shut_on(port)

        port.doRead = knocked

    def idle(self, guest: Guest) -> None:
        self.busy(guest)
        self._idle[guest] = self._clock.seconds()

    def busy(self, guest: Guest) -> None:
        self._idle.pop(guest, None)

    def left(self, guest: Guest) -> None:
        self.busy(guest)
        self._open()

    def _shut_on(self, port: Any) -> None:
        port.stopReading()
        cancel(self._timer)
        self._shut, self._timer = port, self._clock.callLater(GRACE_S / 4, self._open)
        guest = next(iter(self._idle), None)
        if guest and self._clock.seconds() - self._idle[guest] >= GRACE_S:
            self.busy(guest)
            guest.give_way()

    def _open(self) -> None:
        port, self._shut = self._shut, None
        cancel(self._timer)
        if port and port.connected and not port.disconnecting:
            port.startReading()
