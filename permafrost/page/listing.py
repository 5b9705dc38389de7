"""One page of a table, and the searching, sorting and paging of rows that are held in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from permafrost.dialects.refusal import Refusal

ROWS_A_PAGE = 50

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Listing:
    """What the `table` macro draws. `count` is of the rows on all pages."""

    rows: Sequence[Row]
    count: int
    sort: str = ""
    order: str = "asc"
    offset: int = 0
    limit: int = ROWS_A_PAGE


def listing(
    rows: Iterable[Row],
    place: Mapping[str, str],
    searched: Sequence[str],
    sort: str,
    order: str,
    limit: int = ROWS_A_PAGE,
) -> Listing:
    """`searched` are the fields that a search looks in. `sort` and `order` are the defaults."""
    sort, order = place.get("sort", sort), place.get("order", order)
    wanted, offset = place.get("search", "").casefold(), place.get("offset", "0")
    if not (offset.isascii() and offset.isdigit() and len(offset) < 10):
        raise Refusal(400, "The offset in this address is not a number of rows.")
    found = [r for r in rows if any(wanted in str(r[n] or "").casefold() for n in searched)]

    def rank(row: Row) -> tuple[int, Any]:
        value = row.get(sort)
        if value is None or isinstance(value, list | dict):
            return 0, 0
        return (1, value.casefold()) if isinstance(value, str) else (2, value)

    found.sort(key=rank, reverse=order == "desc")
    # Rows may have gone since the link was made.
    first = min(int(offset), max(0, len(found) - 1) // limit * limit)
    return Listing(found[first : first + limit], len(found), sort, order, first, limit)
