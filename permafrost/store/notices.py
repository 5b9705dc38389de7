"""Where the outbox of notices is kept: in rows of `settings`, and for one kind in a file."""

from contextlib import suppress
from pathlib import Path

import msgspec

from permafrost.notices.outbox import Entries, Entry, Message, Round
from permafrost.store.database import Connection, Database, records, retried, upsert

SPEAKER_S = 180  # for which a node that has gone quiet stays the speaker

_PREFIX, _SPEAKER = "notice:", "speaker"
_PUT = upsert("settings", ["name"], ["value"])


class NoticeStore:
    """`read` is for the thread of the reports, and `play` for that of the accounts."""

    def __init__(self, writer: Database, reader: Database) -> None:
        self._writer, self._reader = writer, reader

    def read(self) -> Entries:
        with self._reader.transaction() as db:
            return _entries(db)

    @retried
    def play(self, turn: Round, node: str) -> tuple[list[Message], bool]:
        """Also gives whether this node is the one to speak, should the database fail."""
        with self._writer.transaction(exclusive=True) as db:
            after, messages = turn.play(before := _entries(db))
            speaks = not self._writer.shared or _speaks(db, node, turn.now)
            for name in before.keys() - after.keys():
                db.execute("DELETE FROM settings WHERE name = ?", (_PREFIX + name,))
            for name, entry in after.items():
                if entry != before.get(name):
                    db.execute(_PUT, (_PREFIX + name, msgspec.json.encode(entry)))
            return messages, speaks


class NoticeFile:
    """For the notice that the database is failing. If the disk fails too, memory has to do."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: Entries | None = None
        self._saved: Entries = {}

    def read(self) -> Entries:
        if self._entries is None:
            with suppress(OSError, msgspec.DecodeError):
                self._saved = msgspec.json.decode(self._path.read_bytes(), type=Entries)
            self._entries = self._saved
        return self._entries

    def play(self, turn: Round) -> list[Message]:
        self._entries, messages = turn.play(self.read())
        if self._entries != self._saved:
            with suppress(OSError):
                new = self._path.with_suffix(".new")
                new.touch(mode=0o600)
                new.write_bytes(msgspec.json.encode(self._entries))
                new.replace(self._path)
                self._saved = self._entries
        return messages


def _entries(db: Connection) -> Entries:
    rows = db.execute("SELECT name, value FROM settings WHERE name LIKE ?", (f"{_PREFIX}%",))
    return {n.removeprefix(_PREFIX): msgspec.json.decode(value, type=Entry) for n, value in rows}


def _speaks(db: Connection, node: str, now: float) -> bool:
    query = "SELECT value FROM settings WHERE name = ?"
    for speaker, at in records(db, tuple[str, float], query, _SPEAKER):
        if speaker != node and now - at < SPEAKER_S:
            return False
    db.execute(_PUT, (_SPEAKER, msgspec.json.encode((node, now))))
    return True
