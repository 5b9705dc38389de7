"""Revoked and rotated keys, and stopped developers, on this node's own disk.

A restore of the store does not reach them there.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from permafrost.store.database import Sqlite, records
from permafrost.store.interface import Replaced, StoreError
from permafrost.store.migrations import REVOCATIONS
from permafrost.tenants.records import Key, Member
from permafrost.tenants.revocations import stops_to_keep, to_keep


class Revocations:
    """The file is made only when it is first needed. Calls block."""

    def __init__(self, path: Path) -> None:
        self.kept: dict[str, Key] = {}
        self.stops: dict[str, Member] = {}
        self._new_keys: dict[str, Key] = {}
        self._new_stops: dict[str, Member] = {}
        self._database = Sqlite(path, REVOCATIONS)
        self._installation = ""

    @property
    def unsaved(self) -> bool:
        return bool(self._new_keys or self._new_stops)

    def open(self, salt: bytes) -> None:
        """The salt tells installations apart, so an empty store takes in none of another's keys."""
        self._installation, found, stops = hashlib.sha256(salt).hexdigest(), [], []
        query = "SELECT record FROM {} WHERE installation = ?"
        self.close()  # a damaged file may have been deleted or put right since the last try
        try:
            if self._database.path.exists():
                with self._database.transaction() as db:
                    found = records(db, Key, query.format("revocations"), self._installation)
                    stops = records(db, Member, query.format("stops"), self._installation)
        except StoreError as error:
            raise type(error)(f"{self._database.path}: {error}") from None
        self.kept = {key.id: key for key in found} | self._new_keys
        self.stops = {m.name.casefold(): m for m in stops} | self._new_stops

    def note(self, keys: Iterable[Key], members: Iterable[Member]) -> None:
        """A disk that fails must not stop a revocation, so what it refuses stays in `unsaved`."""
        new = to_keep(keys, self.kept)
        self.kept |= new
        self._new_keys |= new
        stops = stops_to_keep(members, self.stops)
        self.stops |= stops
        self._new_stops |= stops
        with suppress(StoreError):
            self.save()

    def save(self) -> None:
        try:
            self._save()
        except Replaced:  # what the file held has gone with it
            self.close()
            self._new_keys, self._new_stops = dict(self.kept), dict(self.stops)
            self._save()

    def _save(self) -> None:
        if self.unsaved:
            with self._database.transaction() as db:
                for table, new in (("revocations", self._new_keys), ("stops", self._new_stops)):
                    rows = [(self._installation, n, msgspec.json.encode(r)) for n, r in new.items()]
                    db.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)
        self._new_keys, self._new_stops = {}, {}

    def close(self) -> None:
        self._database.close()
