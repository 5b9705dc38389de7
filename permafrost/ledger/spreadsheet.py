"""CSV in which a spreadsheet keeps every name as text."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from io import StringIO
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
# What a spreadsheet would turn into a number, a date or a boolean.
_FIGURE = r"(?:[\d\s.,:/%$e-]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_NOT_KEPT_AS_TEXT = re.compile(rf"(?i)(?=.*\d){_FIGURE}+|true|false")
_as_json = json.JSONEncoder(ensure_ascii=False, default=float).encode
_TYPED_COLUMNS = (
    *("day", "at", "first", "last", "created", "expires", "resets"),
    *("period_start", "period_end"),
)


def as_csv(
    rows: Sequence[Mapping[str, Any]],
    columns: Sequence[str],
    first: bool = True,
    more: bool = False,
    for_excel: bool = True,
) -> bytes:
    """A whole file, or one page of it. `columns` are the headings if there is no row."""
    text, names = StringIO(), list(rows[0]) if rows else columns
    writer = csv.writer(text)
    writer.writerows([names] if first else [])
    writer.writerows([_cell(name, row.get(name)) for name in names] for row in rows)
    # Without the mark, Excel reads UTF-8 as the machine's own code page.
    marked = for_excel and first and (more or not text.getvalue().isascii())
    return text.getvalue().encode("utf-8-sig" if marked else "utf-8")


def _cell(column: str, value: object) -> str:
    """A leading apostrophe keeps a name as text in a spreadsheet."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str) and column not in _TYPED_COLUMNS:
        return _as_text(value)
    return plain(value)


@lru_cache(maxsize=4096)
def _as_text(value: str) -> str:
    return "'" * bool(_FORMULA.match(value) or _NOT_KEPT_AS_TEXT.fullmatch(value)) + value


def plain(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict):
        return _as_json(value)
    return "" if value is None else str(value)
