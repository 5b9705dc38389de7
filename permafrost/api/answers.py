"""Answers from the store. They are read and spelt off the reactor, and long ones are streamed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from permafrost.ledger.spreadsheet import as_csv
from permafrost.state.accounts import Accounts
from permafrost.transport.listener import Request, as_json
from permafrost.transport.pieces import answer_in_pieces

_AT_ONCE = 100  # rows that are spelt


async def answer_read(request: Request, accounts: Accounts, job: Callable[[], object]) -> None:
    """The job may give an iterator for a list, which is then drawn on as the client reads."""

    def parts() -> Iterator[bytes]:
        found = job()
        if isinstance(found, list | Iterator):
            yield from json_list(found)
            yield b"\n"
        else:
            yield as_json(found)

    await answer_json(request, accounts, parts())


async def answer_json(request: Request, accounts: Accounts, parts: Iterator[bytes]) -> None:
    await answer_in_pieces(request, parts, accounts.readers.read, "application/json")


async def answer_csv(
    request: Request,
    accounts: Accounts,
    rows: Sequence[Mapping[str, Any]],
    columns: Sequence[str],
) -> None:
    def parts() -> Iterator[bytes]:
        is_plain = all(str(row.get(name)).isascii() for row in rows for name in columns)
        for at in range(0, len(rows) or 1, _AT_ONCE):
            some = [{name: row.get(name) for name in columns} for row in rows[at : at + _AT_ONCE]]
            yield as_csv(some, columns, first=not at, more=not is_plain)

    await answer_in_pieces(request, parts(), accounts.readers.read, "text/csv; charset=utf-8")


def json_list(items: Iterable[object]) -> Iterator[bytes]:
    """Spelt as `as_json` would spell the whole list."""
    rest, before = iter(items), b"["
    while some := list(islice(rest, _AT_ONCE)):
        yield before + as_json(some).removeprefix(b"[").removesuffix(b"\n]\n")
        before = b","
    yield b"[]" if before == b"[" else b"\n]"
