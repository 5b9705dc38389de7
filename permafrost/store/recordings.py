"""Recorded traffic on disk. Calls block."""

import lzma
import os
from collections.abc import Iterator
from pathlib import Path

from permafrost.dialects.trace import Record
from permafrost.store.interface import StoreError

MAX_FILE_BYTES = 128 * 1024 * 1024
MAX_TOTAL_BYTES = 1024 * 1024 * 1024  # of the recordings, and of the dumps
MAX_DUMPS = 10_000

_PART_BYTES = 256 * 1024


def packed(record: Record) -> bytes:
    """Each record is an xz stream of its own, so a file is whole after every one."""
    return lzma.compress(record.line(), preset=0)


class Recordings:
    """A file for each key."""

    def __init__(self, folder: Path, retention_s: float) -> None:
        self._folder = folder
        self._retention_s = retention_s

    def append(self, key: str, record: Record) -> None:
        data = packed(record)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        size = self.size(key)
        total = sum(path.stat().st_size for path in self._folder.iterdir())
        if size + len(data) > MAX_FILE_BYTES or total + len(data) > MAX_TOTAL_BYTES:
            raise StoreError("the recording is full")
        self._path(key).touch(mode=0o600)
        try:
            with self._path(key).open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(self._path(key), size)
            raise

    def size(self, key: str) -> int:
        path = self._path(key)
        return path.stat().st_size if path.exists() else 0

    def read(self, key: str) -> Iterator[bytes]:
        """The records that it has now. It is opened for each part, so an erasure ends this."""
        path = self._path(key)
        size = path.stat().st_size
        for at in range(0, size, _PART_BYTES):
            wanted = min(_PART_BYTES, size - at)
            with path.open("rb") as file:
                file.seek(at)
                part = file.read(wanted)
            if len(part) < wanted:
                raise FileNotFoundError("the recording has been erased")
            yield part

    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def sweep(self, now: float) -> None:
        for path in self._folder.glob("*.jsonl.xz"):
            if path.stat().st_mtime < now - self._retention_s:
                path.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.jsonl.xz"


class Dumps:
    """Forwarded bodies, a file for each, for an operator who is debugging."""

    def __init__(self) -> None:
        self._counted: tuple[Path, int] | None = None
        self._files = self._bytes = self._last = 0

    def save(self, folder: Path, anchor: str, body: bytes) -> None:
        """The folder is counted again whenever someone else has changed it, as by emptying it."""
        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._counted = None
        if (state := _state(folder)) != self._counted:
            self._count(folder)
            self._counted = state
        if self._files >= MAX_DUMPS or self._bytes + len(body) > MAX_TOTAL_BYTES:
            raise StoreError("dump_dir is full")
        self._files, self._bytes = self._files + 1, self._bytes + len(body)
        self._last += 1
        path = folder / f"req-{self._last:03}-{anchor}.json"
        path.touch(mode=0o600)
        path.write_bytes(body)
        self._counted = _state(folder)

    def _count(self, folder: Path) -> None:
        paths = list(folder.glob("req-*.json"))
        self._files, self._bytes = len(paths), sum(path.stat().st_size for path in paths)
        numbers = (path.name.split("-")[1] for path in paths)
        self._last = max((int(number) for number in numbers if number.isdecimal()), default=0)


def _state(folder: Path) -> tuple[Path, int]:
    return folder, folder.stat().st_mtime_ns
