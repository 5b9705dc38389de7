"""Forwarded bodies as files, for an operator who is debugging. Calls block."""

from pathlib import Path

from permafrost.store.interface import StoreError

MAX_BYTES = 1024 * 1024 * 1024
MAX_FILES = 10_000


class Dumps:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._files = self._bytes = 0

    def save(self, folder: Path, anchor: str, body: bytes) -> None:
        if folder != self._folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sizes = [path.stat().st_size for path in folder.glob("req-*.json")]
            self._folder, self._files, self._bytes = folder, len(sizes), sum(sizes)
        if self._files >= MAX_FILES or self._bytes + len(body) > MAX_BYTES:
            raise StoreError("dump_dir is full")
        self._files, self._bytes = self._files + 1, self._bytes + len(body)
        path = folder / f"req-{self._files:03}-{anchor}.json"
        path.touch(mode=0o600)
        path.write_bytes(body)
