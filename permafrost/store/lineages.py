"""The store of lineages. Losing it costs each conversation that had notes one miss.

A snapshot is a row of `visits`, and holds digests in place of its texts. Each distinct text is one
row per key, stored redacted under the digest of the whole. Saving a snapshot renews its texts, so
no text is older than a snapshot that needs it, and both expire by age.

On a shared database a snapshot arrives just before its new texts, and is passed over until then.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from permafrost.align import rules
from permafrost.align.changes import UNKNOWN_SOURCES
from permafrost.lineage.ancestry import digest
from permafrost.lineage.redaction import redacted, restored
from permafrost.lineage.snapshot import Snapshot
from permafrost.lineage.table import PER_HANDLE
from permafrost.store.database import Connection, Database, batches, expiry, marks, upsert
from permafrost.store.lessons import LessonStore

_ROW_BYTES = 512  # a row's other columns, and its entries in the indexes
_HANDLES_LOADED = 6
_HANDLES_ASKED = 200  # in one query
_REDACTED_AT_ONCE = 50
_RENEWED_AHEAD_S = 60  # so that most turns rewrite no text's row

_encode = msgspec.msgpack.Encoder(enc_hook=array.tolist).encode
_decode = msgspec.msgpack.Decoder(Snapshot, dec_hook=lambda _, numbers: array("I", numbers)).decode

_COLUMNS = ("lineage", "root", "handle", "session_handle", "used_at", "size", "record")
_SAVE = upsert("visits", ("key", "id"), _COLUMNS)


class LineageStore:
    """One thread makes all the calls."""

    def __init__(self, database: Database, max_bytes: int, retention_s: float) -> None:
        self._database = database
        self._max_bytes = max_bytes
        self._retention_s = retention_s
        self.lessons = LessonStore(database, retention_s)
        self._size = 0  # never less than the truth; counted afresh by each sweep

    def open(self) -> None:
        with self._database.transaction():
            pass

    def save(self, *snapshots: Snapshot) -> None:
        """One round trip, and a second if a text is new or has to be renewed."""
        salted, needed = cache(digest), dict[str, dict[bytes, tuple[bytes, Snapshot]]]()
        with self._database.transaction() as db:
            for snapshot in sorted(snapshots, key=lambda snapshot: (snapshot.key, -snapshot.at)):
                # What is stored of a text depends on the rules and on a tail, so its name does too.
                name_of = partial(salted, snapshot.pins.rules + b"tail" * snapshot.pins.has_tail)
                texts = needed.setdefault(snapshot.key, {})
                for text in snapshot.pins.texts():
                    texts.setdefault(name_of(text), (text, snapshot))
                record = _encode(
                    replace(_without_excerpts(snapshot), pins=snapshot.pins.map_texts(name_of))
                )
                handle, session_handle, *_ = (*snapshot.handles, None)
                size = len(record) + _ROW_BYTES
                names = snapshot.key, snapshot.id, snapshot.lineage, snapshot.root
                db.execute(_SAVE, (*names, handle, session_handle, snapshot.at, size, record))
                self._size += size
            asked = {key: _ask_for_texts(db, "used_at", key, needed[key]) for key in needed}
            for key, texts in needed.items():
                renewed = dict(row for rows in asked[key] for row in rows)
                for name, (text, snapshot) in texts.items():
                    self._keep(db, snapshot, name, text, renewed.get(name))
        if snapshots and self._size > self._max_bytes:
            self.sweep(max(snapshot.at for snapshot in snapshots))

    def find(
        self, key: str, handles: Sequence[bytes], root: bytes, opening: bytes
    ) -> list[Snapshot]:
        """The snapshots under the first few handles that have any, and the root's newest.

        `handles` run from the longest link to the shortest. `opening` is that of the request at
        hand, which has the text that was not stored. One round trip finds the snapshots, and a
        second their texts.
        """
        with self._database.transaction() as db:
            query = "SELECT used_at, record FROM visits WHERE key = ? AND root = ?"
            of_root = db.execute(f"{query} ORDER BY used_at DESC LIMIT ?", (key, root, PER_HANDLE))
            # With no round trip to save, a new conversation is spared the long query.
            newest = [] if self._database.shared else of_root.fetchall()
            if not (newest or self._database.shared):
                return []
            rows, wanted = set[tuple[float, bytes]](), _HANDLES_LOADED
            for some in batches(handles, _HANDLES_ASKED):
                found = _under(db, key, root, some, wanted)
                newest += [] if newest else of_root.fetchall()
                rows |= {(used_at, record) for _, used_at, record in found}
                wanted -= len({handle for handle, _, _ in found})
                if not (wanted and newest):  # every ancestor has the same root
                    break
            rows.update(newest or of_root)
            return self._load(db, key, [record for _, record in sorted(rows)], opening)

    def latest(self, key: str, limit: int) -> list[Snapshot]:
        with self._database.transaction() as db:
            rows = db.execute(
                "SELECT record FROM (SELECT record, used_at, row_number() OVER"
                " (PARTITION BY lineage ORDER BY used_at DESC) AS place FROM visits WHERE key = ?)"
                " AS ranked WHERE place = 1 ORDER BY used_at DESC LIMIT ?",
                (key, limit),
            )
            return self._load(db, key, [record for (record,) in rows], b"[]")

    def forget(self, key: str) -> int:
        """Erases all of a key's snapshots and text. Returns how many snapshots there were."""
        self.lessons.forget(key)
        with self._database.transaction() as db:
            erased = db.execute("DELETE FROM visits WHERE key = ?", (key,))
            db.execute("DELETE FROM texts WHERE key = ?", (key,))
        self._database.scrub()
        return int(erased.rowcount)

    def sweep(self, now: float) -> int:
        self.lessons.sweep(now)
        sizes = "SELECT used_at, size FROM visits UNION ALL SELECT used_at, size FROM texts"
        total = f"SELECT coalesce(sum(size), 0) FROM ({sizes}) AS sizes"
        with self._database.transaction() as db:
            cutoff = now - self._retention_s
            (size,) = db.execute(total).fetchone()
            if size > self._max_bytes:  # go well under, or the next save would sweep again
                for used_at, freed in db.execute(f"{sizes} ORDER BY used_at"):
                    cutoff, size = max(cutoff, used_at), size - freed
                    if size <= 0.9 * self._max_bytes:
                        break
            for table in ("visits", "texts"):
                db.execute(expiry(self._database, table, "used_at <= ?"), (cutoff,))
            (self._size,) = db.execute(total).fetchone()
        return self._size

    def redact_some(self) -> bool:
        """Of the texts that schema 1 stored whole. False once there are none left."""
        with self._database.transaction() as db:
            queue = "SELECT key, digest FROM unredacted ORDER BY key, digest LIMIT ?"
            names = db.execute(queue, (_REDACTED_AT_ONCE,)).fetchall()
            for key, name in names:
                row = " WHERE key = ? AND digest = ?"
                for (body,) in db.execute(f"SELECT body FROM texts{row}", (key, name)).fetchall():
                    if (text := redacted(bytes(body), key)) != body:
                        values = text, len(text) + _ROW_BYTES, key, name
                        db.execute(f"UPDATE texts SET body = ?, size = ?{row}", values)
                db.execute(f"DELETE FROM unredacted{row}", (key, name))
            more = bool(db.execute(queue, (1,)).fetchall())
        if names and not more:
            self._database.scrub()
        return more

    def close(self) -> None:
        self._database.close()

    def _keep(
        self, db: Connection, snapshot: Snapshot, name: bytes, text: bytes, used_at: float | None
    ) -> None:
        key, pins, until = snapshot.key, snapshot.pins, snapshot.at + _RENEWED_AHEAD_S
        if used_at is None:
            body = redacted(text, key, pins.told.opening, rules.restored(pins.rules))
            size = len(body) + _ROW_BYTES
            insert = "INSERT INTO texts VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            db.execute(insert, (key, name, until, size, body))
            self._size += size
        elif used_at < snapshot.at:
            renew = "UPDATE texts SET used_at = ? WHERE key = ? AND digest = ? AND used_at < ?"
            db.execute(renew, (until, key, name, until))

    def _load(
        self, db: Connection, key: str, records: list[bytes], opening: bytes
    ) -> list[Snapshot]:
        snapshots = [*map(_decode, records)]
        names = {name for snapshot in snapshots for name in snapshot.pins.texts()}
        bodies = dict(row for rows in _ask_for_texts(db, "body", key, names) for row in rows)

        @cache
        def text(born_with: rules.Rules, name: bytes) -> bytes:
            return restored(bytes(bodies[name]), key, opening, born_with)

        def whole(snapshot: Snapshot) -> Snapshot:
            name = snapshot.pins.rules
            born_with = rules.restored(name and text(rules.SHIPPED, name))
            return replace(snapshot, pins=snapshot.pins.map_texts(partial(text, born_with)))

        return [whole(one) for one in snapshots if bodies.keys() >= set(one.pins.texts())]


def _without_excerpts(snapshot: Snapshot) -> Snapshot:
    """Those of an instruction or of unknown text may be of an attachment or a hook's output.

    A turn's text is left out too, and so are the hashes of its lines, which could be guessed.
    """
    snapshot = replace(snapshot, newest=replace(snapshot.newest, copy=None), loose=None)
    pending = snapshot.promise.pending
    if not (
        pending and (pending.cause == "instruction_changed" or pending.where in UNKNOWN_SOURCES)
    ):
        return snapshot
    return replace(
        snapshot, promise=replace(snapshot.promise, pending=replace(pending, was="", now=""))
    )


def _ask_for_texts(db: Connection, column: str, key: str, names: Iterable[bytes]) -> list[Any]:
    """Cursors, which give each digest with that column."""
    query = f"SELECT digest, {column} FROM texts WHERE key = ? AND digest IN ({{}})"
    return [db.execute(query.format(marks(len(b))), (key, *b)) for b in batches(list(names))]


def _under(
    db: Connection, key: str, root: bytes, handles: Sequence[bytes], limit: int
) -> list[tuple[bytes, float, bytes]]:
    """The newest visits under the first `limit` handles that have any, each with its handle."""
    columns = "handle", "session_handle"
    visit = "SELECT {} FROM visits WHERE key = (SELECT key FROM whose) AND {}".format
    is_known = " OR ".join(
        f"({visit(1, f'{column} = asked.handle')} LIMIT 1) IS NOT NULL" for column in columns
    )
    ranked = " UNION ALL ".join(
        visit(
            f"{column} AS name, id,"
            f" row_number() OVER (PARTITION BY {column} ORDER BY used_at DESC) AS place",
            f"{column} IN (SELECT handle FROM known)",
        )
        for column in columns
    )
    query = (
        "WITH whose (key) AS (SELECT key FROM visits WHERE key = ? AND root = ? LIMIT 1),"
        f" asked (place, handle) AS (VALUES {', '.join(f'({n}, ?)' for n in range(len(handles)))}),"
        f" known AS (SELECT handle FROM asked WHERE {is_known} ORDER BY place LIMIT ?)"
        f" SELECT name, used_at, record FROM ({ranked}) AS ranked"
        " CROSS JOIN visits WHERE key = ? AND visits.id = ranked.id AND place <= ?"
    )
    return list(db.execute(query, (key, root, *handles, limit, key, PER_HANDLE)))
