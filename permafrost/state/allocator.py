"""Has glibc reuse and give back the memory that large bodies took. Elsewhere it does nothing."""

import ctypes
import platform

_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """By default each thread has a heap, whose free space is of no use to the others."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Otherwise free pages that lie below one in use stay resident for good."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
