"""Writes the ledger and the admin's changes, and hears those of other nodes. It has no prompt text.

Nodes that share the database learn of each other's spend from `feed`. It is written only in
exclusive transactions, so its order is the order of the commits, and a reader misses nothing.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast

import msgspec
from cachetools import FIFOCache
from msgspec.structs import replace

from permafrost.config.history import Snapshot
from permafrost.ledger.reconcile import Balance, Reading
from permafrost.ledger.rows import BUCKET_S, Row
from permafrost.store import audit, money, registry, rows
from permafrost.store.database import (
    Connection,
    Database,
    Optimistic,
    batches,
    expiry,
    named,
    retried,
    upsert,
)
from permafrost.store.interface import (
    BadValue,
    Conflict,
    News,
    Notice,
    Spend,
    Standing,
    StoreError,
)
from permafrost.store.leases import end_lease
from permafrost.store.revocations import Revocations
from permafrost.tenants.records import Change, Event, Registry
from permafrost.tenants.revocations import stops_undone, undone
from permafrost.warmth.endings import End

DEAD_S = 30  # a node that has not been seen for this long is taken for dead
FEED_S = 2 * 86_400

_DELETED_AT_ONCE = 5000
_CLOSED_REMEMBERED = 2000
_PUT_NODE = upsert("nodes", ["id"], ["seen_at"])
_REPLAYS = {"kind": "keepalive"}

_encode = msgspec.json.encode


class AccountStore:
    """One thread makes all the calls, and each is durable when it returns.

    The exception is a row that is only opened, which a power cut can lose.
    """

    def __init__(self, database: Database, revocations: Revocations) -> None:
        self.revocations = revocations
        self.shared = database.shared
        self.node = secrets.token_hex(8)  # this process, for as long as it runs
        self._database = database
        self._heard = 0
        self._version = b""
        self._seen_at = 0.0
        self._closed: FIFOCache[str, None] = FIFOCache(_CLOSED_REMEMBERED)

    def open(self, now: float, spans: Sequence[tuple[float, float]] = ()) -> Standing:
        """Rows that a dead node left open become estimates. The last span is today."""
        with self._database.transaction() as db:
            db.executemany(
                "INSERT INTO settings VALUES (?, ?) ON CONFLICT (name) DO NOTHING",
                [("salt", secrets.token_bytes(32)), ("registry", b"")],
            )
            if not self.shared:
                db.execute("DELETE FROM nodes")
        self._beat(now)
        with self._database.snapshot() as db:
            (heard,) = db.execute("SELECT coalesce(max(id), 0) FROM feed").fetchone()
            salt, stored = registry.salt(db), registry.read(db)
            spent = {s[0]: rows.sums(db, ("developer", "team"), s, {"payer": "org"}) for s in spans}
            replayed = {s[0]: rows.sums(db, ["developer"], s, _REPLAYS) for s in spans[-1:]}
        self.revocations.open(salt)
        stored = self._upheld(stored)
        self._heard, self._version = heard, stored.version
        return Standing(salt, stored, spent, replayed=replayed)

    def news(self) -> News:
        with self._database.transaction() as db:
            news = self._ask_for_news(db)
        return news()

    def beat(self, now: float) -> None:
        self._beat(now)

    @retried
    def apply(self, change: Change, based_on: bytes) -> bytes:
        """Returns the registry's new version. Raises Outdated if it is no longer `based_on`."""
        version = secrets.token_bytes(8) if change.keys or change.members else based_on
        with self._database.transaction(exclusive=True) as db:
            if version != based_on:
                registry.put(db, change, based_on, version)
            audit.append(db, change.events)
        self.revocations.note(change.keys, change.members)
        return version

    @retried
    def note_config(self, node: str, now: Snapshot, event: Event, always: bool) -> None:
        with self._database.transaction(exclusive=True) as db:
            audit.note_config(db, node, now, event, always)

    def write(
        self, changes: Mapping[str, Row | None], hear: Callable[[News], object] | None = None
    ) -> int:
        """Puts each row in place of the one with its id. Returns how many could not be stored.

        `hear` gets the news as it stands after the commit, at no cost of a round trip.
        """
        parts = [{name: changes[name] for name in ids} for ids in batches(list(changes))]
        refused, news = 0, None
        for part in parts:
            try:
                news = self._write(part, asks=hear is not None and part is parts[-1])
            except BadValue:
                alone = (self.write({name: row}) for name, row in part.items())
                refused += 1 if len(part) == 1 else sum(alone)
        if hear:
            hear(news() if news else self.news())
        return refused

    @retried
    def adjust(self, changes: rows.Changes, now: float) -> tuple[rows.Changes, Notice]:
        """Reprices rows. Returns those that had not changed meanwhile, and what budgets gain."""
        with self._database.transaction(exclusive=True) as db:
            made, added = rows.adjust(db, changes, now), Counter[Spend]()
            for was, row in made:
                added[replace(_spend(row, 0), at=row.at - row.at % BUCKET_S)] += row.cost - was.cost
            notice = Notice(self.node, tuple(replace(s, cost=n) for s, n in added.items() if n))
            if self.shared and notice.spend:
                _announce(db, now, notice)
        return made, notice

    def recover(self, spooled: Mapping[str, Row | None]) -> None:
        """Books what an earlier process could not. What the ledger has closed since then stands."""
        for ids in batches(list(spooled)):
            with self._database.transaction() as db:
                stored = rows.by_id(db, ids).values()
            final = {row.id for row in stored if row.state in ("final", "failed")}
            self.write({name: _closed(spooled[name]) for name in ids if name not in final})

    def has_moved_on(self, key: str, session: str, lineage: str, since: float) -> bool:
        """Whether another node has had a later request of the conversation."""
        query = (
            "SELECT 1 FROM ledger WHERE key = ? AND at > ? AND kind = 'request' AND node != ?"
            " AND state != 'failed' AND (lineage = ? OR session = nullif(?, '')) LIMIT 1"
        )
        with self._database.transaction() as db:
            return bool(db.execute(query, (key, since, self.node, lineage, session)).fetchall())

    def announce_forgetting(self, key: str, now: float) -> None:
        with self._database.transaction(exclusive=True) as db:
            _announce(db, now, Notice(self.node, forgotten=(key,)))

    @retried
    def announce_end(self, end: End) -> None:
        """Only for a key that has had a request, so that strangers add nothing."""
        with self._database.transaction(exclusive=True) as db:
            if db.execute("SELECT 1 FROM ledger WHERE key = ? LIMIT 1", (end.key,)).fetchall():
                _announce(db, end.at, Notice(self.node, ended=(end,)))

    def roll_up(self, before: float, now: float) -> bool:
        """Deletes some of the rows before then, which stay in the sums. True if more are left."""
        old = "SELECT id FROM ledger WHERE at < ? AND state != 'open' LIMIT ?"
        with self._database.transaction() as db:  # it is slow, and no total changes
            db.execute(expiry(self._database, "feed", "at < ?"), (now - FEED_S,))
            some = expiry(self._database, "ledger", f"id IN ({old}) AND state != 'open'")
            done = db.execute(some, (before, _DELETED_AT_ONCE))
        return bool(done.rowcount == _DELETED_AT_ONCE)

    def note_balance(self, upstream: str, at: float, balances: tuple[Balance, ...]) -> None:
        with self._database.transaction() as db:
            reading = Reading(at, balances, rows.booked(db, upstream))
            db.execute("INSERT INTO balances VALUES (?, ?, ?)", (upstream, at, _encode(reading)))

    def leave(self) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM nodes WHERE id = ?", (self.node,))
            end_lease(db, self.node)

    def close(self) -> None:
        self._database.close()
        self.revocations.close()

    def _upheld(self, stored: Registry) -> Registry:
        """With the revocations, rotations and stops that a restore has undone, stored again."""
        for change in (
            undone(stored, self.revocations.kept, self._seen_at),
            stops_undone(stored, self.revocations.stops, self._seen_at),
        ):
            if change.keys or change.members:
                stored = stored.after(change, self.apply(change, stored.version))
        self.revocations.note(stored.keys.values(), stored.members.values())
        return stored

    def _ask_for_news(self, db: Connection) -> Callable[[], News]:
        """The function looks at the answers, and from then on they count as heard."""
        # In this order, a row that closes meanwhile is counted twice rather than not at all.
        held = db.execute(
            f"SELECT developer, team, {money.summed('reserved')},"
            " sum(hit + miss + write + unknown + output) AS tokens FROM ledger"
            " WHERE state = 'open' AND payer = 'org' AND node != ? GROUP BY developer, team",
            (self.node,),
        )
        since = "SELECT id, record FROM feed WHERE id > ? ORDER BY id LIMIT 2000"
        feed = db.execute(since, (self._heard,))
        versions = db.execute("SELECT value FROM settings WHERE name = 'registry'")

        def news() -> News:
            reserved = [
                (r["developer"], r["team"], money.joined(r)["reserved"], int(r["tokens"]))
                for r in named(held)
            ]
            entries, changed = feed.fetchall(), None
            try:
                notices = [msgspec.json.decode(record, type=Notice) for _, record in entries]
            except msgspec.DecodeError as error:
                raise StoreError(str(error)) from error
            (version,) = versions.fetchone() or (b"",)
            if version != self._version:
                with self._database.snapshot() as latest:
                    changed = registry.read(latest)
                changed = self._upheld(changed)
                version = changed.version
            self._heard, self._version = entries[-1][0] if entries else self._heard, version
            return News([n for n in notices if n.known_to != self.node], reserved, changed)

        return news

    @retried
    def _beat(self, now: float) -> None:
        """Notes that this node lives, and turns the open rows of dead ones into estimates.

        A node that was only cut off does no harm: its rows replace these estimates.
        """
        of_the_dead = (
            "WHERE state = 'open' AND node != ?"
            " AND node NOT IN (SELECT id FROM nodes WHERE seen_at >= ?)"
        )
        with self._database.transaction(exclusive=True) as db:
            left_open = rows.select(db, of_the_dead, self.node, now - DEAD_S)
            db.execute(_PUT_NODE, (self.node, now))
            db.execute("DELETE FROM nodes WHERE seen_at < ?", (now - DEAD_S,))
            self._put(db, {row.id: _closed(row) for row in left_open}, {}, known_to="")
        self._seen_at = now

    @retried
    def _write(self, changes: Mapping[str, Row | None], asks: bool) -> Callable[[], News] | None:
        """Nearly always no row has been booked before, so a shared database is not asked first."""
        ids = list(changes)
        closing = [name for name, row in changes.items() if row is None or row.state != "open"]
        if self.shared:
            is_known_booked = any(name in self._closed for name in ids)
            self._closed.update(dict.fromkeys(closing))
            if not is_known_booked:
                with (
                    suppress(Conflict),
                    self._database.transaction(exclusive=True, synced=bool(closing)) as db,
                ):
                    rows.expect_unbooked(cast(Optimistic, db), ids)
                    self._put(db, changes, {}, self.node)
                    return self._ask_for_news(db) if asks else None
        with self._database.transaction(exclusive=True, synced=self.shared or bool(closing)) as db:
            only = changes[ids[0]] if len(ids) == 1 and not self.shared else None
            if not (only and rows.put_alone(db, only)):
                self._put(db, changes, rows.by_id(db, ids), self.node)
        return None

    def _put(
        self,
        db: Connection,
        changes: Mapping[str, Row | None],
        earlier: Mapping[str, Row],
        known_to: str,
    ) -> None:
        left, joined = rows.put(db, changes, earlier)
        for whom, sign, moved in (("", -1, left), (known_to, 1, joined)):
            counted = (row for row in moved if self.shared and (row.cost or row.tokens))
            if spend := tuple(_spend(row, sign * row.cost, sign * row.tokens) for row in counted):
                _announce(db, max(row.at for row in moved), Notice(whom, spend))


def _spend(row: Row, cost: int, tokens: int = 0) -> Spend:
    session = row.session or row.lineage
    who = row.key, row.developer, row.team, row.payer
    return Spend(row.at, *who, session, cost, tokens, row.kind)


def _closed(row: Row | None) -> Row | None:
    return replace(row, state="estimate", reserved=0) if row and row.state == "open" else row


def _announce(db: Connection, at: float, notice: Notice) -> None:
    db.executemany("INSERT INTO feed (at, record) VALUES (?, ?)", [(at, _encode(notice))])
