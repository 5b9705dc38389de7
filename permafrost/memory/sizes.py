"""The bytes that a value takes in this interpreter."""

from collections import deque
from dataclasses import fields, is_dataclass
from sys import getsizeof
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

_PLAIN = frozenset((str, bytes, int, float))
_ROUNDING = 8  # on average, by the allocator


def size_of(value: Any) -> int:
    """With all that it holds, which must have no cycle. What is held twice is counted twice."""
    if type(value) in _PLAIN:
        return getsizeof(value) + _ROUNDING
    if value is None or isinstance(value, bool):
        return 0
    size = getsizeof(value) + _ROUNDING
    if isinstance(value, (tuple, list, set, frozenset, deque)):
        return size + sum(map(size_of, value))
    if isinstance(value, dict):
        return size + sum(map(size_of, value)) + sum(map(size_of, value.values()))
    if isinstance(value, Struct):
        return size + sum(map(size_of, astuple(value)))
    if is_dataclass(value):
        return size + size_of([getattr(value, field.name) for field in fields(value)])
    return size
