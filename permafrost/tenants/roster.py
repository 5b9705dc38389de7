"""Reads a list of developers from CSV, as spreadsheets and HR systems save it.

An error names the line.
"""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from io import StringIO
from itertools import dropwhile
from typing import get_type_hints

from permafrost.settings.reader import convert
from permafrost.tenants import cells
from permafrost.tenants.importing import Listed

MAX_BYTES = 1024 * 1024
MAX_ROWS = 5000
SKIP = "none"

# The titles of each column. Where a file has several of them, the first of these wins.
_TITLES = {
    "developer": "developer name fullname employeename displayname legalname username worker",
    "first_name": "firstname givenname",
    "last_name": "lastname surname familyname",
    "email": "workemail workemailaddress emailwork primaryworkemail businessemail companyemail "
    "email emailaddress primaryemail useremail mail userprincipalname",
    "team": "team teamname teamalias department departmentname dept",
    "status": "employeestatus workerstatus status employmentstatus accountstatus active isactive",
    "daily_usd": "dailyusd",
    "monthly_usd": "monthlyusd",
    "daily_tokens": "dailytokens",
    "monthly_tokens": "monthlytokens",
    "expires": "expires expiry expirydate expiresat",
    "project": "project",
    "key": "key apikey token",
    "sha256": "sha256 keyhash hashedtoken",
    "kind": "kind",
    "blocked": "blocked",
}
COLUMNS = tuple(_TITLES)
_KNOWN = {t: (c, rank) for c, titles in _TITLES.items() for rank, t in enumerate(titles.split())}
_NAMING = ("developer", "email", "last_name")
# A column that is about one of these must not be passed over in silence.
_TELLING = re.compile(r"daily|monthly|budget|limit|usd|expir")
_OF_LEAVING = re.compile(r"terminat|status$|enddate|lastday|exitdate|leavingdate")
_NO_PERSON = re.compile(r"(?i)(?:grand |sub)?totals?:?|sum:?|\W+")
_HASH = re.compile(r"[0-9a-fA-F]{64}")
_KINDS = get_type_hints(Listed, include_extras=True)
_READERS: Mapping[str, Callable[[str], str]] = {
    **dict.fromkeys(("daily_usd", "monthly_usd"), cells.amount),
    **dict.fromkeys(("daily_tokens", "monthly_tokens"), cells.count),
    "expires": cells.day,
    "status": cells.standing,
    "blocked": cells.yes_or_no,
}

Row = dict[str, str]
Lines = Iterator[tuple[int, list[str]]]


class RosterError(Exception):
    pass


@dataclass(frozen=True)
class Roster:
    """`renamed` has the column that each title was read as, unless that is its own name."""

    rows: list[Row]
    ignored_columns: list[str]
    renamed: dict[str, str]


def read(data: bytes, chosen: Mapping[str, str] | None = None) -> Roster:
    """`chosen` gives the column for some titles, or SKIP."""
    if len(data) > MAX_BYTES:
        raise RosterError(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RosterError('it is not UTF-8. Save it as "CSV UTF-8"') from None
    known = _KNOWN | {cells.word(title): (column, -1) for title, column in (chosen or {}).items()}
    naming = {title for title, (column, _) in known.items() if column in _NAMING}
    # csv.Sniffer takes the comma in `Li, Zoe;web` for the separator.
    tables = (_from_header(text, delimiter, naming) for delimiter in ",;\t|")
    found = [(*first, lines) for lines in tables if (first := next(lines, None))]
    if not found:
        raise RosterError(
            "it has no header row with a column `developer`, `name` or `email`, in UTF-8. "
            "For another title, give --column TITLE=developer"
        )
    line, header, lines = max(found, key=lambda table: _likelihood(table[0], table[1], known))
    for title in chosen or ():
        if cells.word(title) not in map(cells.word, header):
            raise RosterError(f"line {line}: there is no column {title!r}")
    columns = _columns(line, header, known)
    rows = _rows(((n, some) for n, some in lines if some != header), columns)
    if not 0 < len(rows) <= MAX_ROWS:
        raise RosterError(f"it must list from 1 to {MAX_ROWS:,} developers")
    pairs = list(zip(header, columns, strict=True))
    renamed = {t: c for t, c in pairs if c and cells.word(t) not in ("name", cells.word(c))}
    return Roster(rows, [title for title, column in pairs if title and not column], renamed)


def _from_header(text: str, delimiter: str, naming: Collection[str]) -> Lines:
    """The lines from the header on. A title or a `sep=` line may stand above it."""
    reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in some] for some in reader if some)
    lines = ((reader.line_num, some) for some in stripped if any(some))
    try:
        yield from dropwhile(lambda n: not any(cells.word(c) in naming for c in n[1]), lines)
    except csv.Error as error:
        raise RosterError(f"line {reader.line_num}: {error}") from None


def _likelihood(line: int, header: list[str], known: Collection[str]) -> tuple[bool, int, int]:
    """The first clear header wins, since a later one lies in its cells. Else the widest does."""
    are_known = [cells.word(title) in known for title in header if title]
    is_clear = all(are_known) or sum(are_known) > 1
    return is_clear, -line * is_clear, len(are_known)


def _columns(line: int, header: list[str], known: Mapping[str, tuple[str, int]]) -> list[str]:
    """Empty for one that is passed over."""
    words = list(map(cells.word, header))
    found = [known.get(word, ("", 0)) for word in words]
    best = dict(sorted(found, reverse=True))
    for title, word, (column, rank) in zip(header, words, found, strict=True):
        if column not in ("", SKIP) and rank == best[column] and found.count((column, rank)) > 1:
            raise RosterError(f"line {line}: there are two columns for {column}")
        is_telling = _TELLING.search(word) or ("status" not in best and _OF_LEAVING.search(word))
        if not column and (is_telling or get_close_matches(word, ["team"], cutoff=0.7)):
            raise RosterError(
                f"line {line}: the column {title!r} is none of {', '.join(COLUMNS)}. "
                f"Say which with --column '{title}=COLUMN', or pass it over with '{title}={SKIP}'"
            )
    return [column if column != SKIP and rank == best[column] else "" for column, rank in found]


def _rows(lines: Lines, columns: list[str]) -> list[Row]:
    rows: dict[tuple[str, ...], Row] = {}
    for line, some in lines:
        row = _row(line, some, columns)
        who = row.get("email", row["developer"])
        place = who.casefold(), row.get("key", ""), row.get("sha256", "")
        first = rows.setdefault(place, row)
        # Someone who was hired again has a row for each contract. Only an address proves that.
        is_rehired = "email" in row and "left" in (first.get("status"), row.get("status"))
        if first is not row and not is_rehired:
            advice = "" if "email" in row else ". If they are two people, add a column `email`"
            raise RosterError(f"line {line}: {who} is listed twice{advice}")
        if first.get("status") == "left":
            rows[place] = row
        if len(rows) > MAX_ROWS:
            break
    return list(rows.values())


def _row(line: int, some: list[str], columns: list[str]) -> Row:
    if any(some[len(columns) :]):
        raise RosterError(f"line {line} has more cells than the header. Is a comma not quoted?")
    row = {column: cell for column, cell in zip(columns, some, strict=False) if column and cell}
    if "@" not in row.get("email", "@"):  # such as `n/a`, which tells nobody apart
        del row["email"]
    whole_name = f"{row.pop('first_name', '')} {row.pop('last_name', '')}".strip()
    if not (name := row.get("developer") or whole_name or row.get("email")):
        raise RosterError(f"line {line} names no developer")
    if _NO_PERSON.fullmatch(name):
        raise RosterError(f"line {line}: {name!r} is no developer. Delete that row")
    if "status" in columns and "status" not in row:
        raise RosterError(f"line {line}: {name!r} has no status. Write active, away or left")
    if _HASH.fullmatch(row.get("key", "")) and not {"kind", "sha256"} & row.keys():
        row["sha256"] = row.pop("key")  # as in LiteLLM's column `token`
    row["developer"] = name
    for column, cell in row.items():
        try:
            if "\n" in cell or "\r" in cell:
                raise ValueError("runs over several lines. Is a quote not closed?")
            row[column] = str(convert(_KINDS[column], _READERS.get(column, str)(cell)))
        except ValueError as error:
            raise RosterError(f"line {line}: {column} {error}") from None
    return row
