"""Remembers what pure functions made of their arguments. A head comes again with every turn."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

from permafrost.dialects.scanning import count
from permafrost.memory import room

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

    def age(self) -> None:
        self.older, self.newer, self.size = self.newer, {}, 0

    def keep(self, entry: tuple[Hashable, object], size: int) -> None:
        if (size := size + _ENTRY_BYTES) <= room.MEMO // 8:
            if self.size + size > room.MEMO // 2:
                self.age()
            self.newer[entry[0]] = entry
            self.size += size


_memo = _Memo()
age, clear = _memo.age, _memo.clear


def recall(name: Hashable, size: Callable[[], int], compute: Callable[[], T]) -> T:
    """`size` gives about the bytes that the name and the result take.

    Nothing may change a result, and neither may hold a view of a request's body.
    """
    return recall_sized(name, lambda _: size(), compute)


def recall_sized(name: Hashable, size: Callable[[T], int], compute: Callable[[], T]) -> T:
    """For a result whose size only the result shows."""
    entry = _memo.newer.get(name)
    if entry is None:
        entry = _memo.older.get(name) or (name, compute())
        _memo.keep(entry, size(entry[1]))
    result: T = entry[1]
    return result


def memoised(size: Callable[..., int]) -> Callable[[Callable[[*Given], T]], Callable[[*Given], T]]:
    """The arguments are the name, and `size` is given them too."""

    def decorate(function: Callable[[*Given], T]) -> Callable[[*Given], T]:
        @wraps(function)
        def remembering(*given: *Given) -> T:
            entry = _memo.newer.get(name := (function, given))
            if entry is None:
                entry = _memo.older.get(name) or (name, function(*given))
                _memo.keep(entry, size(*given))
            result: T = entry[1]
            return result

        return remembering

    return decorate


def parsed_size(*texts: bytes) -> int:
    """Of the texts and of what they are split into."""
    return sum(2 * len(text) + 300 * count(text, b"{") for text in texts)


@memoised(len)
def shared(text: bytes) -> bytes:
    """One copy, for all the open requests that hold the same text."""
    return text
