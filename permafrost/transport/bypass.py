"""Sends a stream's plain events from one connection straight to the other, framed as they came.

Nearly every read of a stream is one such event. Waking the layers between would cost as much
again as the system calls do, so they are given the events later, many at a time.
"""

from collections.abc import Callable

_HEX = {size: b"%x" % size for size in range(1, 4096)}
# How a read that is one chunk begins, by the length of the read.
_LEADS = {len(digits) + size + 4: digits + b"\r\n" for size, digits in _HEX.items()}
_EVENT_ENDS = b"\n\n", b"\r\n\r\n"


def whole_chunks(data: bytes) -> tuple[bytes, bytes]:
    """What the chunks at the start of a read hold, and the rest of the read."""
    parts = data.split(b"\r\n")
    whole = (len(parts) - 1) // 2 * 2
    if whole and not parts[whole - 1]:  # the last chunk, which is empty
        whole -= 2
    pieces = parts[1:whole:2]
    if pieces and [*map(_HEX.get, map(len, pieces))] == parts[:whole:2]:
        return b"".join(pieces), b"\r\n".join(parts[whole:])
    return b"", data


class Bypass:
    """It takes `room` more bytes, and is shut while that is 0. Open it only between two events.

    `write` sends to a client that expects chunks. An event in which `is_telling` finds anything
    is left for the long way.
    """

    __slots__ = ("_is_telling", "_now", "_passed", "_write", "room", "used_at")

    def __init__(
        self,
        write: Callable[[bytes], object],
        is_telling: Callable[[bytes], object],
        now: Callable[[], float],
    ) -> None:
        self.room = 0
        self.used_at = now()
        self._write, self._is_telling, self._now = write, is_telling, now
        self._passed = bytearray()

    def take(self, read: bytes) -> bool:
        """`read` begins with a chunk. False if it is not all whole chunks of plain events."""
        size = len(read)
        if size > self.room or not read.endswith(b"\r\n"):
            return False
        if (lead := _LEADS.get(size)) and read.startswith(lead):
            events = read[len(lead) : -2]
        else:
            events, rest = whole_chunks(read)
            if rest:
                return False
        if not events.endswith(_EVENT_ENDS) or self._is_telling(events):
            return False
        self.room -= size
        self.used_at = self._now()
        self._passed += events
        self._write(read)
        return True

    def shut(self) -> bytes:
        """Gives the events that have passed since it was opened."""
        passed, self._passed, self.room = bytes(self._passed), bytearray(), 0
        return passed
