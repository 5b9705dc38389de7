"""Passes over a body's bytes with vector instructions, at ten times the speed of `bytes`."""

from collections.abc import Callable

import stringzilla  # type: ignore[import-not-found]

_SMALL_LETTERS = bytes(range(256)).lower()

contains: Callable[[bytes | memoryview, bytes], bool] = stringzilla.contains
count: Callable[[bytes | memoryview, bytes], int] = stringzilla.count
translate: Callable[[bytes | memoryview, bytes], bytes] = stringzilla.translate
find: Callable[[bytes, bytes, int], int] = stringzilla.find


def lower(data: bytes | memoryview) -> bytes:
    return translate(data, _SMALL_LETTERS)
