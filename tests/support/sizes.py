"""What a value really takes in memory."""

import gc
import sys
from types import FunctionType, MethodType, ModuleType

from msgspec import Struct
from msgspec.structs import astuple


def held_by(root):
    """The bytes of every object that it leads to, each once."""
    seen, left = {}, [root]
    while left:
        one = left.pop()
        if id(one) not in seen and not isinstance(
            one, type | ModuleType | FunctionType | MethodType
        ):
            seen[id(one)] = one
            left += astuple(one) if isinstance(one, Struct) else gc.get_referents(one)
    return sum(map(sys.getsizeof, seen.values()))
