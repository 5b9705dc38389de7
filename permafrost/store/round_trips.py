"""Two ways to give PostgreSQL many statements in one round trip. Neither leaves a lock behind.

psycopg's own pipeline would not do: its statements share a transaction, which holds its locks for
as long as this process takes to send the rest.
"""

import re
import select
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, PipelineStatus, TransactionStatus
from psycopg.pq.abc import PGresult

Statement = tuple[str, Sequence[Any]]  # with `?` for each value


class Line:
    """A connection that is in no transaction between calls. They raise psycopg's errors."""

    def __init__(self, db: psycopg.Connection[Any]) -> None:
        self.db = db
        self._pq = db.pgconn
        self._adapt = Transformer(db)
        self._prepared: dict[str, bytes] = {}

    @property
    def is_idle(self) -> bool:
        pq = self._pq
        is_piping = pq.pipeline_status != PipelineStatus.OFF
        return pq.transaction_status == TransactionStatus.IDLE and not is_piping

    @property
    def is_lost(self) -> bool:
        """The server says nothing to an idle connection, unless it is ending it."""
        return self.db.closed or self._wait(select.POLLIN, 0)

    def each(self, statements: Sequence[Statement]) -> list[PGresult]:
        """Each statement commits by itself. Its values stay out of the server's log."""
        pq, adapt = self._pq, self._adapt
        pq.enter_pipeline_mode()
        for query, values in statements:
            dumped = adapt.dump_sequence(values, [PyFormat.AUTO] * len(values))
            pq.send_query_params(_numbered(query), dumped, adapt.types, adapt.formats)
            pq.pipeline_sync()
        self._flush()
        results: list[PGresult] = []
        for _ in statements:
            results += self._results()
            self._next()  # the answer to its sync
        pq.exit_pipeline_mode()
        return _checked(results)

    def script(self, statements: Sequence[bytes]) -> list[PGresult]:
        """One message, which the server begins only once it has all of it, and then ends alone."""
        self._pq.send_query(b";\n".join(statements))
        self._flush()
        return _checked([*self._results()])

    def spelled(self, query: str, values: Sequence[Any] = ()) -> bytes:
        """For a script, with the values in their places."""
        first, *rest = query.encode().split(b"?")
        pairs = zip(map(self._literal, values), rest, strict=True)
        return first + b"".join(value + text for value, text in pairs)

    def prepared(self, query: str, values: Sequence[Any]) -> bytes:
        """Like `spelled`, for one of a fixed few queries, which the server then plans only once."""
        if query not in self._prepared:
            name = b"often_%d" % len(self._prepared)
            self.script([b"PREPARE %s AS %s" % (name, _numbered(query))])
            self._prepared[query] = name
        return b"EXECUTE %s(%s)" % (self._prepared[query], b",".join(map(self._literal, values)))

    def rows(self, result: PGresult) -> list[Any]:
        self._adapt.set_pgresult(result)
        rows = self._adapt.load_rows(0, result.ntuples, tuple)
        self._adapt.set_pgresult(None)
        return rows

    def _literal(self, value: object) -> bytes:
        if type(value) is int:
            return b" %d" % value
        return b"NULL" if value is None else self._adapt.as_literal(value)

    def _flush(self) -> None:
        while self._pq.flush():
            self._wait(select.POLLIN | select.POLLOUT)
            self._pq.consume_input()

    def _results(self) -> Iterator[PGresult]:
        while (result := self._next()) is not None:
            yield result

    def _next(self) -> PGresult | None:
        while self._pq.is_busy():
            self._wait(select.POLLIN)
            self._pq.consume_input()
        return self._pq.get_result()

    def _wait(self, events: int, ms: int | None = None) -> bool:
        poll = select.poll()
        poll.register(self._pq.socket, events)
        return bool(poll.poll(ms))


def _numbered(query: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query).encode()


def _checked(results: list[PGresult]) -> list[PGresult]:
    for result in results:
        if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
            raise error_from_result(result)
    return results
