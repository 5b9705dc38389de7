"""What the service asks of a database. Calls block, so worker threads make them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from permafrost.ledger.reconcile import Balance, Reading
from permafrost.ledger.rows import Row
from permafrost.lineage.visit import Visit
from permafrost.tenants.records import Change, Event, Registry
from permafrost.warmth.cache_objects import CacheObject


class StoreError(Exception):
    """The database could not do it. The message holds no stored text."""


class NewerSchema(StoreError):
    """A later release wrote this database."""


class LineageStore(Protocol):
    """Losing this costs each open conversation one miss. One thread makes all the calls."""

    def open(self) -> None: ...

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


class AccountStore(Protocol):
    """One thread writes, durably. Another reads, so that a report holds up no request."""

    def open(self) -> tuple[bytes, Registry]:
        """The salt for own keys, and the admin's records. Rows left open become estimates."""

    def apply(self, change: Change) -> None: ...

    def write(self, rows: Sequence[Row], dropped: Collection[str]) -> int:
        """Put rows in place of those with their ids. Returns how many could not be stored."""

    def roll_up(self, before: float) -> bool:
        """Delete some of the rows before then, which stay in the sums. True if more are left."""

    def note_balance(self, upstream: str, at: float, balances: tuple[Balance, ...]) -> None: ...

    def claim(self, key: str, ids: Collection[str], served_by: str, at: float) -> None:
        """Note that the provider keeps these for the key."""

    def claimed(self, key: str, ids: Collection[str]) -> dict[str, str]:
        """Those of the ids that are the key's, with the upstream and credential of each."""

    def expire_claims(self, before: float) -> None: ...

    def cache_objects(self) -> list[CacheObject]: ...

    def keep_object(self, held: CacheObject) -> None: ...

    def drop_object(self, name: str) -> None: ...

    def close(self) -> None: ...

    def sums(
        self,
        columns: Sequence[str],
        span: tuple[float, float],
        filters: Mapping[str, str],
        dearest: int | None = None,
    ) -> list[dict[str, Any]]:
        """This and the calls below are the reader's. Column names must never be a user's text.

        With `dearest`, only that many groups are given, the dearest first.
        """

    def rows(self, span: tuple[float, float], filters: Mapping[str, str], limit: int) -> list[Row]:
        """The newest, in order."""

    def sessions(self, key: str, limit: int) -> list[dict[str, Any]]:
        """Sums over the key's newest requests. One with no session goes by its lineage."""

    def turns(self, key: str, session: str, limit: int) -> list[Row]:
        """The newest requests of one of those, in order."""

    def audit(self, limit: int) -> list[Event]: ...

    def readings(self, upstream: str, span: tuple[float, float]) -> list[Reading]:
        """Those in the span, after the last one before it."""

    def close_reader(self) -> None: ...
