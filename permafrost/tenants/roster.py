"""Reads a list of developers from CSV, as spreadsheets save it. An error names the line."""

import csv
import re
from dataclasses import dataclass
from difflib import get_close_matches
from io import StringIO
from itertools import dropwhile
from typing import get_type_hints

from permafrost.settings.reader import convert
from permafrost.tenants.admin import NewKey

MAX_BYTES = 1024 * 1024
MAX_ROWS = 5000

_COLUMNS = {
    "developer": "developer",
    "name": "developer",
    "team": "team",
    "dailyusd": "daily_usd",
    "monthlyusd": "monthly_usd",
    "dailytokens": "daily_tokens",
    "monthlytokens": "monthly_tokens",
    "expires": "expires",
    "key": "key",
}
_NAMES = {"developer", "name"}
# A column that is about one of these must not be passed over in silence.
_TELLING = re.compile(r"daily|monthly|budget|limit|usd|expir")
_NO_PERSON = re.compile(r"(?i)(?:grand |sub)?totals?:?|sum:?|\W+")
_KINDS = get_type_hints(NewKey, include_extras=True)
_AMOUNT = re.compile(r"(\d{1,3}(?:([., '])\d{3})+|\d*)(?:([.,])(\d+))?")
_ISO_DAY = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T]00:00(?::00)?Z?)?")


class RosterError(Exception):
    pass


@dataclass(frozen=True)
class Roster:
    rows: list[dict[str, str]]
    ignored_columns: list[str]


def read(data: bytes) -> Roster:
    if len(data) > MAX_BYTES:
        raise RosterError(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RosterError('it is not UTF-8. Save it as "CSV UTF-8"') from None
    # csv.Sniffer takes the comma in `Li, Zoe;web` for the separator.
    found = [table for delimiter in ",;\t|" if (table := _from_header(text, delimiter))]
    if not found:
        raise RosterError("it has no header row with a column `developer` or `name`, in UTF-8")
    (line, header), *lines = max(found, key=lambda table: len(list(filter(None, table[0][1]))))
    columns = _columns(line, header)
    rows: dict[str, dict[str, str]] = {}
    for line, cells in lines:
        if any(cells) and cells != header:
            row = _row(line, cells, columns)
            if rows.setdefault(f"{row['developer'].casefold()} {row.get('key')}", row) is not row:
                raise RosterError(f"line {line}: {row['developer']} is listed twice")
    if not 0 < len(rows) <= MAX_ROWS:
        raise RosterError(f"it must list from 1 to {MAX_ROWS:,} developers")
    ignored = [title for title, column in zip(header, columns, strict=True) if title and not column]
    return Roster(list(rows.values()), ignored)


def _from_header(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The lines from the header on. A title or a `sep=` line may stand above it."""
    reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    try:
        return list(dropwhile(lambda line: _NAMES.isdisjoint(map(str.lower, line[1])), lines))
    except csv.Error as error:
        raise RosterError(f"line {reader.line_num}: {error}") from None


def _columns(line: int, header: list[str]) -> list[str | None]:
    words = [re.sub(r"[^a-z]", "", title.lower()) for title in header]
    if "developer" in words:  # then a name beside it is only for people
        words = ["" if word == "name" else word for word in words]
    columns = [_COLUMNS.get(word) for word in words]
    for title, word, column in zip(header, words, columns, strict=True):
        if column and columns.count(column) > 1:
            raise RosterError(f"line {line}: there are two columns for {column}")
        if not column and (_TELLING.search(word) or get_close_matches(word, ["team"], cutoff=0.7)):
            known = ", ".join(dict.fromkeys(_COLUMNS.values()))
            raise RosterError(f"line {line}: the column {title!r} is none of {known}")
    return columns


def _row(line: int, cells: list[str], columns: list[str | None]) -> dict[str, str]:
    if any(cells[len(columns) :]):
        raise RosterError(f"line {line} has more cells than the header. Is a comma not quoted?")
    row = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    if "developer" not in row:
        raise RosterError(f"line {line} names no developer")
    if _NO_PERSON.fullmatch(row["developer"]):
        raise RosterError(f"line {line}: {row['developer']!r} is no developer. Delete that row")
    for column, cell in row.items():
        try:
            if "\n" in cell or "\r" in cell:
                raise ValueError("runs over several lines. Is a quote not closed?")
            plain = _amount(cell) if column.endswith("_usd") else cell
            plain = _day(cell) if column == "expires" else plain
            row[column] = str(convert(_KINDS[column], plain))
        except ValueError as error:
            raise RosterError(f"line {line}: {column} {error}") from None
    return row


def _amount(cell: str) -> str:
    number = " ".join(re.sub(r"(?i)^(?:US)?\$|\$$|USD", "", cell).split())
    match = _AMOUNT.fullmatch(number)
    if not match or (match[2] and match[2] == match[3]):
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        raise ValueError(f"{cell!r} could be thousands or a fraction. Write 1500 or 1.50")
    whole, fraction = (match[1], match[4]) if number[:2] not in ("0.", "0,") else ("0", number[2:])
    return re.sub(r"\D", "", whole) + (f".{fraction}" if fraction else "")


def _day(cell: str) -> str:
    match = _ISO_DAY.fullmatch(cell)
    return f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}" if match else cell
