"""What the service asks of a database. Calls block, so one worker thread makes them all."""

from collections.abc import Sequence
from typing import Protocol

from permafrost.lineage.visit import Visit


class StoreError(Exception):
    """The database could not do it. The message holds no stored text."""


class NewerSchema(StoreError):
    """A later release wrote this database."""


class Store(Protocol):
    def salt(self) -> bytes:
        """The installation's secret for fingerprints of keys. Opens the store if need be."""

    def save(self, visit: Visit) -> None:
        """Durable on return, as far as the death of the process goes."""

    def find(self, key: str, handles: Sequence[bytes], root: bytes) -> list[Visit]:
        """The visits under the first few handles that have any, and the root's newest.

        `handles` run from the longest link to the shortest.
        """

    def latest(self, key: str, limit: int) -> list[Visit]:
        """The newest visit of each of the key's most recent lineages."""

    def forget(self, key: str) -> int:
        """Erase all of a key's visits and text. Returns how many visits there were."""

    def sweep(self, now: float) -> int:
        """Drop what is past the retention or the size limit. Returns the bytes that are left."""

    def close(self) -> None: ...
