"""Remembers what pure functions made of their arguments. A head comes again with every turn."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

MAX_BYTES = 24 * 1024 * 1024

_ENTRY_BYTES = 400

Given = TypeVarTuple("Given")
T = TypeVar("T")


class _Memo:
    """Two generations: what has not been asked for by the time that the newer is full is dropped.

    Threads share it with no lock. The worst that a race can do is to drop an entry.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.newer: dict[Hashable, Any] = {}
        self.older: dict[Hashable, Any] = {}
        self.size = 0

    def keep(self, name: Hashable, value: object, size: int) -> None:
        if size <= MAX_BYTES // 8:
            if self.size + size > MAX_BYTES // 2:
                self.older, self.newer, self.size = self.newer, {}, 0
            self.newer[name] = value
            self.size += size


_memo = _Memo()
clear = _memo.clear


def memoised(size: Callable[..., int]) -> Callable[[Callable[[*Given], T]], Callable[[*Given], T]]:
    """`size` gives, from the arguments, about the bytes that they and the result take.

    Nothing may change a result, and it must hold no view of a request's body.
    """

    def decorate(function: Callable[[*Given], T]) -> Callable[[*Given], T]:
        @wraps(function)
        def recall(*given: *Given) -> T:
            name = function, given
            entry = _memo.newer.get(name)
            if entry is None:
                entry = _memo.older.get(name) or (name, function(*given))
                _memo.keep(entry[0], entry, _ENTRY_BYTES + size(*given))
            result: T = entry[1]
            return result

        return recall

    return decorate


def parsed_size(*texts: bytes) -> int:
    """Of the texts and of what they are split into."""
    return sum(2 * len(text) + 300 * text.count(b"{") for text in texts)


@memoised(len)
def shared(text: bytes) -> bytes:
    """One copy, for all the open requests that hold the same text."""
    return text
