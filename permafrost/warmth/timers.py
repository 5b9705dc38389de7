"""The little that warmth needs of a clock."""

from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    def active(self) -> bool: ...

    def cancel(self) -> None: ...


Schedule = Callable[[float, Callable[[], object]], Timer]


def cancel(timer: Timer | None) -> None:
    if timer and timer.active():
        timer.cancel()
