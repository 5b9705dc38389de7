"""The store of what is learned. Losing it costs each group its first two cold starts again."""

from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from permafrost.dialects.memo import memoised
from permafrost.learning.learned import Learned
from permafrost.learning.learner import Role, learn
from permafrost.learning.lessons import Lesson
from permafrost.learning.sighting import Sighting
from permafrost.learning.summary import Summary, summarise
from permafrost.store.database import Connection, Database, batches, expiry, marks, upsert

_decode = msgspec.msgpack.Decoder(Lesson).decode
_GET = "SELECT used_at, record FROM lessons WHERE"
_PUT = upsert("lessons", ("name", "key"), ("shared_by", "used_at", "size", "record"))


class LessonStore:
    """It shares the database of the lineages, and so their thread."""

    def __init__(self, database: Database, retention_s: float) -> None:
        self._database = database
        self._retention_s = retention_s

    def learn(self, head: Sighting, now: float, role: Role) -> Learned:
        with self._database.transaction() as db:
            return learn(_Table(db), head, now, role)

    def summary(self, group: str | None) -> Summary:
        """Of one group, or of all."""
        with self._database.transaction() as db:
            table = _Table(db)
            return summarise(table.where("shared_by = ?", group) if group else table.where("true"))

    def forget(self, key: str) -> None:
        with self._database.transaction() as db:
            lessons = (table := _Table(db)).of_key(key)
            table.drop([lesson for lesson in lessons if not lesson.forgotten()])
            table.put([left for lesson in lessons if (left := lesson.forgotten())])

    def sweep(self, now: float) -> None:
        with self._database.transaction() as db:
            old = expiry(self._database, "lessons", "used_at <= ?")
            db.execute(old, (now - self._retention_s,))


def _lesson(used_at: float, record: bytes) -> Lesson:
    return replace(_decode(record), used_at=used_at)


# Each new head of a group is compared with much the same rows.
_remembered = memoised(lambda _, record: 400 + 6 * len(record))(_lesson)


class _Table:
    """Each statement writes one row, so two nodes cannot deadlock."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def where(self, condition: str, *values: object) -> list[Lesson]:
        return [_lesson(*row) for row in self._db.execute(f"{_GET} {condition}", values)]

    def about(self, names: Sequence[bytes]) -> list[Lesson]:
        asked = [self._db.execute(f"{_GET} name IN ({marks(len(b))})", b) for b in batches(names)]
        return [_remembered(*row) for rows in asked for row in rows]

    def of_key(self, key: str) -> list[Lesson]:
        return self.where("key = ?", key)

    def sizes(self, key: str, group: str) -> tuple[int, int, int]:
        total = "(SELECT coalesce(sum(size), 0) FROM lessons{})".format
        query = f"SELECT {total(' WHERE key = ?')}, {total(' WHERE shared_by = ?')}, {total('')}"
        of_key, of_group, of_all = self._db.execute(query, (key, group)).fetchone()
        return of_key, of_group, of_all

    def put(self, lessons: Collection[Lesson]) -> None:
        rows = [
            (one.name, one.key, one.group, one.used_at, one.size, msgspec.msgpack.encode(one))
            for one in lessons
        ]
        self._db.executemany(_PUT, sorted(rows))

    def renew(self, lessons: Collection[Lesson], now: float) -> None:
        rows = sorted((now, lesson.name, lesson.key) for lesson in lessons)
        self._db.executemany("UPDATE lessons SET used_at = ? WHERE name = ? AND key = ?", rows)

    def drop(self, lessons: Collection[Lesson]) -> None:
        rows = sorted((lesson.name, lesson.key) for lesson in lessons)
        self._db.executemany("DELETE FROM lessons WHERE name = ? AND key = ?", rows)
