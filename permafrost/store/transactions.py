"""Transactions on PostgreSQL that hold no lock while they wait for this process or the network.

So a node that is paused or cut off, at whatever moment, holds up no other.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from psycopg.errors import SerializationFailure
from psycopg.pq.abc import PGresult

from permafrost.store.interface import Conflict
from permafrost.store.round_trips import Line, Statement

LOCK = 0x7065726D61  # an advisory lock's number, which only has to differ from other programs'

_DIGEST = b"SELECT coalesce(sum(hashtextextended(seen::text, 0)), 0) FROM (%s) AS seen"


class Answer:
    """A cursor whose statement may not have been sent yet. A look at it has that done."""

    def __init__(self, line: Line, send: Callable[[], None]) -> None:
        self._line = line
        self._get: PGresult | Callable[[], None] = send

    def fill(self, result: PGresult) -> None:
        self._get = result

    @property
    def description(self) -> list[tuple[str]]:
        result = self._result()
        return [((result.fname(n) or b"").decode(),) for n in range(result.nfields)]

    @property
    def rowcount(self) -> int:
        return self._result().command_tuples or 0

    def fetchall(self) -> list[Any]:
        return self._line.rows(self._result())

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def _result(self) -> PGresult:
        if callable(self._get):
            self._get()
        if callable(self._get):
            raise RuntimeError("what follows a write is answered only once the transaction ends")
        return self._get


class Batch:
    """Statements gather until an answer is needed. Each then commits by itself, in order."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._waiting: list[tuple[Statement, Answer]] = []

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Answer:
        self._waiting.append(((query, values), answer := Answer(self._line, self.send)))
        return answer

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self.execute(query, values)

    def send(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            _fill(waiting, self._line.each([statement for statement, _ in waiting]))


class Exclusive:
    """It reads with no lock. Its writes go in one message, which takes the lock and commits.

    That message first checks that each read would still give the same rows. So these transactions
    come out as if they had taken turns, and they commit in the order in which they had the lock.
    The server logs a message that fails, values and all, so no prompt text may be written this way.
    """

    def __init__(self, line: Line, synced: bool) -> None:
        self._line, self._synced = line, synced
        self._reads: list[tuple[bytes, Answer]] = []
        self._checks: list[bytes] = []
        self._writes: list[tuple[bytes, Answer | None]] = []
        self._afterwards: list[tuple[bytes, Answer]] = []

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Answer:
        entry = self._line.spelled(query, values), Answer(self._line, self._read)
        if not query.startswith("SELECT"):
            self._writes.append(entry)
        else:
            (self._afterwards if self._writes else self._reads).append(entry)
        return entry[1]

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        self._writes += [(self._line.prepared(query, values), None) for values in rows]

    def expect_none(self, query: str, values: Sequence[Any] = (), /) -> None:
        self._checks.append(b"EXISTS (%s)" % self._line.spelled(query, values))

    def send(self) -> None:
        self._read()
        if not self._writes:
            return
        opening = [b"BEGIN ISOLATION LEVEL READ COMMITTED"]
        opening += [] if self._synced else [b"SET LOCAL synchronous_commit = off"]
        opening += [b"SELECT pg_advisory_xact_lock(%d)" % LOCK]
        if self._checks:
            check = b"BEGIN IF %s THEN RAISE serialization_failure; END IF; END"
            body = (check % b" OR ".join(self._checks)).decode()
            opening += [self._line.spelled("DO ?", [body])]
        # Rows come only after the commit, since the server waits for a node to take them.
        entries = [*self._writes, (b"COMMIT", None), *self._afterwards]
        try:
            results = self._line.script([*opening, *(text for text, _ in entries)])
        except SerializationFailure:
            self._line.script([b"ROLLBACK"])  # the failure has freed the lock already
            raise Conflict("other nodes kept changing the same records") from None
        _fill(entries, results[len(opening) :])

    def _read(self) -> None:
        reads, self._reads = self._reads, []
        if not reads:
            return
        queries = [text for text, _ in reads]
        digests = [_DIGEST % query for query in queries]
        begin = b"BEGIN ISOLATION LEVEL REPEATABLE READ"
        _, *results, _ = self._line.script([begin, *queries, *digests, b"COMMIT"])
        _fill(reads, results[: len(reads)])
        for digest, result in zip(digests, results[len(reads) :], strict=True):
            self._checks.append(b"(%s) != %d" % (digest, self._line.rows(result)[0][0]))


def _fill(entries: Sequence[tuple[object, Answer | None]], results: Sequence[PGresult]) -> None:
    for (_, answer), result in zip(entries, results, strict=True):
        if answer is not None:
            answer.fill(result)
