"""Has glibc reuse and give back the memory that large bodies took. Elsewhere it does nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_FREE, _LARGEST_IN_THE_HEAP = 64 * 1024 * 1024, 16 * 1024 * 1024
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """By default each thread has a heap, whose free space is of no use to the others."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def reuse_pages() -> None:
    """By default a large body's pages go back at once, and the next one needs cleared pages."""
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_THE_HEAP)


def give_back() -> None:
    """Otherwise free pages that lie below one in use stay resident for good."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
