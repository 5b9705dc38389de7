"""The store of lineages. Losing it costs each conversation that had notes one miss.

A snapshot is a row of `visits`, and holds digests in place of its texts. Each distinct text is one
row per key, stored redacted under the digest of the whole. Saving a snapshot renews its texts, so
no text is older than a snapshot that needs it, and both expire by age.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice

import msgspec
from msgspec.structs import replace

from permafrost.align import rules
from permafrost.align.changes import UNKNOWN_SOURCES
from permafrost.lineage.ancestry import digest
from permafrost.lineage.redaction import redacted, restored
from permafrost.lineage.snapshot import Snapshot
from permafrost.lineage.table import PER_HANDLE
from permafrost.store.database import Connection, Database, batches, marks, upsert
from permafrost.store.interface import StoreError
from permafrost.store.lessons import LessonStore

_ROW_BYTES = 512  # a row's other columns, and its entries in the indexes
_HANDLES_LOADED = 6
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
        salted, kept = cache(digest), set[tuple[str, bytes]]()
        with self._database.transaction() as db:
            for snapshot in sorted(snapshots, key=lambda snapshot: (snapshot.key, -snapshot.at)):
                # What is stored of a text depends on the rules and on a tail, so its name does too.
                name_of = partial(salted, snapshot.pins.rules + b"tail" * snapshot.pins.has_tail)
                texts = {name_of(text): text for text in snapshot.pins.texts()}
                if new := {n: text for n, text in texts.items() if (snapshot.key, n) not in kept}:
                    self._keep(db, snapshot, new)
                    kept |= {(snapshot.key, name) for name in new}
                record = _encode(
                    replace(_without_excerpts(snapshot), pins=snapshot.pins.map_texts(name_of))
                )
                handle, session_handle, *_ = (*snapshot.handles, None)
                size = len(record) + _ROW_BYTES
                names = snapshot.key, snapshot.id, snapshot.lineage, snapshot.root
                db.execute(_SAVE, (*names, handle, session_handle, snapshot.at, size, record))
                self._size += size
        if snapshots and self._size > self._max_bytes:
            self.sweep(max(snapshot.at for snapshot in snapshots))

    def find(
        self, key: str, handles: Sequence[bytes], root: bytes, opening: bytes
    ) -> list[Snapshot]:
        """The snapshots under the first few handles that have any, and the root's newest.

        `handles` run from the longest link to the shortest. `opening` is that of the request at
        hand, which has the text that was not stored.
        """
        with self._database.transaction() as db:

            def newest(column: str, value: bytes) -> list[tuple[float, bytes]]:
                query = f"SELECT used_at, record FROM visits WHERE key = ? AND {column} = ?"
                order = " ORDER BY used_at DESC LIMIT ?"
                return list(db.execute(query + order, (key, value, PER_HANDLE)))

            def under(handle: bytes) -> list[tuple[float, bytes]]:
                return newest("handle", handle) + newest("session_handle", handle)

            rows = newest("root", root)
            if rows:  # every ancestor has the same root
                known = islice(_known(db, key, handles), _HANDLES_LOADED)
                rows += [row for handle in known for row in under(handle)]
            return self._load(db, key, [record for _, record in sorted(set(rows))], opening)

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
            count = db.execute("DELETE FROM visits WHERE key = ?", (key,)).rowcount
            db.execute("DELETE FROM texts WHERE key = ?", (key,))
        self._database.scrub()
        return int(count)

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
            db.execute("DELETE FROM visits WHERE used_at <= ?", (cutoff,))
            db.execute("DELETE FROM texts WHERE used_at <= ?", (cutoff,))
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

    def _keep(self, db: Connection, snapshot: Snapshot, texts: dict[bytes, bytes]) -> None:
        query = (
            f"SELECT digest, used_at FROM texts WHERE key = ? AND digest IN ({marks(len(texts))})"
        )
        renewed = dict(db.execute(query, (snapshot.key, *texts)).fetchall())
        until = snapshot.at + _RENEWED_AHEAD_S
        for name, text in sorted(texts.items()):
            if renewed.get(name, 0) >= snapshot.at:
                continue
            latest = "CASE WHEN used_at < ? THEN ? ELSE used_at END"
            renew = f"UPDATE texts SET used_at = {latest} WHERE key = ? AND digest = ?"
            if not db.execute(renew, (until, until, snapshot.key, name)).rowcount:
                pins = snapshot.pins
                body = redacted(text, snapshot.key, pins.told.opening, rules.restored(pins.rules))
                size = len(body) + _ROW_BYTES
                insert = "INSERT INTO texts VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
                db.execute(insert, (snapshot.key, name, until, size, body))
                self._size += size

    def _load(
        self, db: Connection, key: str, records: list[bytes], opening: bytes
    ) -> list[Snapshot]:
        @cache
        def text(born_with: rules.Rules, name: bytes) -> bytes:
            query = "SELECT body FROM texts WHERE key = ? AND digest = ?"
            row = db.execute(query, (key, name)).fetchone()
            if row is None:
                raise StoreError("a stored head is missing")
            return restored(bytes(row[0]), key, opening, born_with)

        def whole(snapshot: Snapshot) -> Snapshot:
            name = snapshot.pins.rules
            born_with = rules.restored(name and text(rules.SHIPPED, name))
            return replace(snapshot, pins=snapshot.pins.map_texts(partial(text, born_with)))

        return [whole(_decode(record)) for record in records]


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


def _known(db: Connection, key: str, handles: Sequence[bytes]) -> Iterator[bytes]:
    for some in batches(handles, 100):
        found = set()
        for column in ("handle", "session_handle"):
            query = (
                f"SELECT {column} FROM visits WHERE key = ? AND {column} IN ({marks(len(some))})"
            )
            found |= {handle for (handle,) in db.execute(query, (key, *some))}
        yield from (handle for handle in some if handle in found)
