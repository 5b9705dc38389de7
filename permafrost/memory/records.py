"""Small values by name, packed end to end. One takes a tenth of what it would in a dict."""

from sys import getsizeof

from xxhash import xxh3_64_digest

_NAME_BYTES = 8


class Records:
    """Each value has `width` bytes. Only a hash of a name is kept, so these are for one key's.

    A search begins with the one that was put last, and passes a thousand in a few microseconds.
    """

    __slots__ = ("_data", "_step")

    def __init__(self, width: int) -> None:
        self._data, self._step = bytearray(), _NAME_BYTES + width

    def __len__(self) -> int:
        return len(self._data) // self._step

    @property
    def size(self) -> int:
        return 64 + getsizeof(self._data)

    def get(self, name: str) -> bytes | None:
        at = self._find(_digest(name))
        return None if at < 0 else bytes(self._data[at + _NAME_BYTES : at + self._step])

    def put(self, name: str, value: bytes) -> None:
        record = _digest(name) + value
        if len(record) != self._step:
            raise ValueError("the value is not as wide as the others")
        if (at := self._find(record[:_NAME_BYTES])) >= 0:
            del self._data[at : at + self._step]
        self._data += record

    def values(self) -> list[bytes]:
        data, step = bytes(self._data), self._step
        return [data[at + _NAME_BYTES : at + step] for at in range(0, len(data), step)]

    def keep_latest(self, count: int) -> None:
        if len(self) > count:
            self._data = self._data[len(self._data) - count * self._step :]

    def _find(self, digest: bytes) -> int:
        at = self._data.rfind(digest)
        while at > 0 and at % self._step:
            at = self._data.rfind(digest, 0, at + _NAME_BYTES - 1)
        return at


def _digest(name: str) -> bytes:
    return xxh3_64_digest(name.encode(errors="surrogatepass"))
