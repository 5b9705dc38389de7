"""Room for ledger rows that is taken while the disk has some, and written in place when it has not.

Freeing the room would not do, since whatever filled the disk would take that too.
"""

import os
import threading
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from permafrost.ledger.rows import Row
from permafrost.store.interface import Full, StoreError

RESERVE_BYTES = 4 << 20
FOR_A_STOP = 1 << 20  # of those. A stop writes many rows at once, which pack well.

_decode_rows = msgspec.json.Decoder(dict[str, Row | None]).decode


class _Line(msgspec.Struct, omit_defaults=True):
    put: dict[str, Row | None] = {}
    removed: list[str] = []
    packed: bytes = b""  # like `put`


class Reserve:
    """The file is lines of JSON and then zeros. Calls block, and any thread may make them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._rows: dict[str, Row | None] | None = None
        self._end = 0

    def prepare(self) -> None:
        """If there is no room for it now, a later call makes it."""
        with self._lock, suppress(OSError):
            if not self._path.exists():
                new = self._path.with_suffix(".new")
                try:
                    new.touch(mode=0o600)
                    new.write_bytes(bytes(RESERVE_BYTES))
                    new.replace(self._path)
                finally:
                    new.unlink(missing_ok=True)

    def read(self) -> dict[str, Row | None]:
        with self._held() as rows:
            return dict(rows)

    def is_in_use(self) -> bool:
        with self._held() as rows:
            return bool(rows)

    def put(self, changes: Mapping[str, Row | None], at_a_stop: bool = False) -> None:
        with self._held() as rows:
            if at_a_stop:
                self._append(_Line(packed=zlib.compress(msgspec.json.encode(changes))), spare=0)
            else:
                self._append(_Line(put=dict(changes)), spare=FOR_A_STOP)
            rows.update(changes)

    def remove(self, ids: Collection[str]) -> None:
        with self._held() as rows:
            if gone := [name for name in ids if name in rows]:
                for name in gone:
                    del rows[name]
                if rows:
                    self._append(_Line(removed=gone), spare=0)
                else:
                    self._write(0, bytes(self._end))
                    self._end = 0

    @contextmanager
    def _held(self) -> Iterator[dict[str, Row | None]]:
        try:
            with self._lock:
                if self._rows is None:
                    self._rows = self._load()
                yield self._rows
        except OSError as error:
            raise StoreError(f"cannot use {self._path}: {error.strerror}") from None

    def _load(self) -> dict[str, Row | None]:
        rows: dict[str, Row | None] = {}
        used = self._path.read_bytes() if self._path.exists() else b""
        self._end = used.rfind(b"\n") + 1
        for text in used[: self._end].splitlines():
            with suppress(
                msgspec.DecodeError, UnicodeError, zlib.error
            ):  # a write that was cut short
                line = msgspec.json.decode(text, type=_Line)
                rows |= _decode_rows(zlib.decompress(line.packed)) if line.packed else line.put
                for name in line.removed:
                    rows.pop(name, None)
        return rows

    def _append(self, line: _Line, spare: int) -> None:
        data = msgspec.json.encode(line) + b"\n"
        if self._end + len(data) > RESERVE_BYTES - spare:
            raise Full("the disk is full, and so is the room that was set aside")
        self._write(self._end, data)
        self._end += len(data)

    def _write(self, at: int, data: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(at)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
