"""The ledger's rows and their totals, within a transaction.

A row is added to `totals` in the transaction that closes it, so reports never read the rows, and
old rows can be deleted without changing any total.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import add, attrgetter, sub
from typing import Any

from msgspec.structs import astuple

from permafrost.ledger.report import WITHOUT_REPLAYS
from permafrost.ledger.rows import BUCKET_S, DIMENSIONS, MEASURES, MONEY, Row
from permafrost.store import money
from permafrost.store.database import Connection, Optimistic, batches, marks, named, upsert

Changes = list[tuple[Row, Row]]  # each row as it was, and as it is to be

BILLED = "state IN ('estimate', 'final')"
COUNTS = [name for name in MEASURES if name not in MONEY]

_COUNTED = ("requests", "estimated", *COUNTS, *money.columns(*MONEY))
_NOTHING = [0] * len(_COUNTED)
_TOKENS = ("hit", "miss", "write", "unknown", "output")
_ALL_TOKENS = " + ".join(_TOKENS)
_EXACT = ("payer", "key", "session", "cause", "kind", "model")  # in which case counts
_BOOKED = money.columns("tokens", "other")
_dimensions, _counts, _money = attrgetter(*DIMENSIONS), attrgetter(*COUNTS), attrgetter(*MONEY)
_FIELDS = Row.__struct_fields__
_COLUMNS = ", ".join(_FIELDS)
_PUT = upsert("ledger", ["id"], _FIELDS[1:])
# A lone row that is new, or still open, is written without a look at its earlier form.
_OPEN = f"INSERT INTO ledger ({_COLUMNS}) VALUES ({marks(len(_FIELDS))}) ON CONFLICT DO NOTHING"
_INDEXED = ("id", "at", "key")
_REST = [name for name in _FIELDS if name not in _INDEXED]
_CLOSE = (
    f"UPDATE ledger SET {', '.join(f'{name} = ?' for name in _REST)}"
    " WHERE id = ? AND at = ? AND key = ? AND state = 'open'"
)
_for_closing = attrgetter(*_REST, *_INDEXED)
_ADD_TO_TOTALS = upsert("totals", ("bucket", *DIMENSIONS), _COUNTED, adding=True)
_ADD_TO_BOOKED = upsert("booked", ("upstream", "model"), _BOOKED, adding=True)


def select(db: Connection, where: str, *values: object, table: str = "ledger") -> list[Row]:
    found = db.execute(f"SELECT {_COLUMNS} FROM {table} {where}", values)
    return [Row(*row) for row in found]


def by_id(db: Connection, ids: Sequence[str]) -> dict[str, Row]:
    query = f"SELECT {_COLUMNS} FROM ledger WHERE id IN ({{}})"
    asked = [db.execute(query.format(marks(len(some))), some) for some in batches(ids)]
    return {row[0]: Row(*row) for found in asked for row in found}


def expect_unbooked(db: Optimistic, ids: Sequence[str]) -> None:
    """That none of them is in the totals yet, so that `put` need not know their earlier forms."""
    db.expect_none(f"SELECT 1 FROM ledger WHERE id IN ({marks(len(ids))}) AND state != 'open'", ids)


def put_alone(db: Connection, row: Row) -> bool:
    """The quick way, on a database of one's own. False if the row needs `put`."""
    if row.state == "open":
        return bool(db.execute(_OPEN, astuple(row)).rowcount)
    if is_closed := bool(db.execute(_CLOSE, _for_closing(row)).rowcount):
        _add_up(db, [(1, row)])
    return is_closed


def put(
    db: Connection, changes: Mapping[str, Row | None], earlier: Mapping[str, Row]
) -> tuple[list[Row], list[Row]]:
    """Replaces the `earlier` form of each row, so writing it twice books it once.

    Returns the rows that have left the totals, and those that have joined them.
    """
    changed = {name: row for name, row in changes.items() if not row or row != earlier.get(name)}
    left = [row for name, row in earlier.items() if name in changed and row.state != "open"]
    joined = [row for row in changed.values() if row and row.state != "open"]
    if gone := [(name,) for name, row in changed.items() if not row]:
        db.executemany("DELETE FROM ledger WHERE id = ?", gone)
    db.executemany(_PUT, [astuple(row) for row in changed.values() if row])
    _add_up(db, [*((-1, row) for row in left), *((1, row) for row in joined)])
    return left, joined


def adjust(db: Connection, changes: Changes, now: float) -> Changes:
    """Puts the second of each pair in place of the first, if that still stands. Returns those.

    `booked` is left alone, since it is read beside a balance and the money left that long ago.
    """
    stored = by_id(db, [was.id for was, _ in changes])
    made = [(was, row) for was, row in changes if stored.get(was.id) == was]
    db.executemany(_PUT, [astuple(row) for _, row in made])
    db.executemany(_ADD_TO_TOTALS, _in_totals(s for w, r in made for s in ((-1, w), (1, r))))
    entries = []
    for was, row in made:
        other = row.other_cost - was.other_cost
        amounts = was.cost, row.cost - was.cost - other, other
        entries.append((row.id, row.at, now, row.upstream, row.payer, row.model, *amounts))
    db.executemany(f"INSERT INTO adjustments VALUES ({marks(9)})", entries)
    return made


def booked(db: Connection, upstream: str) -> dict[str, tuple[int, int]]:
    """For each model, all that the organisation has paid for tokens, and for other things."""
    query = f"SELECT model, {', '.join(_BOOKED)} FROM booked WHERE upstream = ?"
    found = map(money.joined, named(db.execute(query, (upstream,))))
    return {row["model"]: (row["tokens"], row["other"]) for row in found}


def sums(
    db: Connection,
    columns: Sequence[str],
    span: tuple[float, float],
    filters: Mapping[str, str],
    dearest: int | None = None,
    only: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """A column or a filter is a dimension, or the name of a label.

    `tokens` is that of all calls, as a budget counts them. Asking for `only` some sums is quicker.
    """
    where, names = matching(db, span, filters)
    query = (
        f"SELECT {', '.join(f'{value_of(name)} AS {name}' for name in columns)},"
        f" {sums_of(only or _SUMS)}"
        f" FROM totals WHERE bucket >= ? AND bucket < ?{where}"
        f" GROUP BY {', '.join(map(value_of, columns))} HAVING {IS_USED}"
    )
    query += f" ORDER BY {near('cost')} DESC, {TOKENS} DESC LIMIT {dearest:d}" if dearest else ""
    return [*map(money.joined, named(db.execute(query, (*buckets(span), *names))))]


def near(amount: str) -> str:
    """A sum of money that is near enough to sort by."""
    return f"sum({amount}_micro) + sum({amount}_pico) / 1e6"


def sum_where(column: str, value: str, amount: str) -> str:
    return f"sum(CASE {column} WHEN '{value}' THEN {amount} ELSE 0 END)"


def measure(name: str) -> str:
    amount = f"CASE kind WHEN 'keepalive' THEN 0 ELSE {name} END"
    is_without = name.removesuffix("_micro").removesuffix("_pico") in WITHOUT_REPLAYS
    return f"sum({amount if is_without else name}) AS {name}"


TOKENS = f"sum({_ALL_TOKENS})"
IS_USED = f"(sum(requests) > 0 OR sum(failed) > 0 OR {near('cost')} > 0)"
# The ledger's rows with the columns of the totals, so that they can be summed alike.
AS_TOTALS = ", ".join(
    [
        *("at", "lineage", *DIMENSIONS, *COUNTS, *map(money.split, MONEY)),
        "CASE WHEN kind = 'cache' OR state = 'failed' THEN 0 ELSE 1 END AS requests",
        "CASE state WHEN 'estimate' THEN 1 ELSE 0 END AS estimated",
    ]
)
_SUMS = {
    **{name: measure(name) for name in ("requests", "estimated", *COUNTS)},
    **{name: ", ".join(map(measure, money.columns(name))) for name in MONEY},
    **{
        f"{value}_cost": ", ".join(
            f"{sum_where(column, value, part)} AS {value}_{part}" for part in money.columns("cost")
        )
        for column, value in (("payer", "own"), ("kind", "keepalive"), ("kind", "probe"))
    },
    "tokens": f"{TOKENS} AS tokens",
    "keepalive_replays": f"{sum_where('kind', 'keepalive', 'requests')} AS keepalive_replays",
    "keepalive_tokens": f"{sum_where('kind', 'keepalive', _ALL_TOKENS)} AS keepalive_tokens",
}


def sums_of(names: Iterable[str]) -> str:
    return ", ".join(_SUMS[name] for name in names)


SUMS = sums_of(_SUMS)


def matching(
    db: Connection, span: tuple[float, float], filters: Mapping[str, str]
) -> tuple[str, list[str]]:
    """Conditions, and their values, that disregard case. Databases fold only some letters."""
    where, values = "", list[str]()
    for name, wanted in filters.items():
        column = value_of(name)
        known = [] if name in _EXACT or not wanted else spellings_of(db, name, span)
        spellings = [wanted, *(s for s in known if s.casefold() == wanted.casefold())]
        where, values = f"{where} AND {column} IN ({marks(len(spellings))})", values + spellings
    return where, values


def spellings_of(db: Connection, name: str, span: tuple[float, float]) -> list[str]:
    """Every value that it has in the span, and perhaps more."""
    if name == "developer":  # its index is stepped through, from each name to the next
        found = db.execute(
            "WITH RECURSIVE known (name) AS (SELECT min(developer) FROM totals UNION ALL"
            " SELECT (SELECT min(developer) FROM totals WHERE developer > name) FROM known"
            " WHERE name IS NOT NULL) SELECT name FROM known WHERE name IS NOT NULL"
        )
    else:
        query = f"SELECT DISTINCT {value_of(name)} FROM totals WHERE bucket >= ? AND bucket < ?"
        found = db.execute(query, buckets(span))
    return [spelling for (spelling,) in found]


def buckets(span: tuple[float, float]) -> list[int]:
    return [int(at // BUCKET_S) for at in span]


def value_of(name: str) -> str:
    is_column = name == "bucket" or name in DIMENSIONS
    return name if is_column else f"coalesce(json_extract(labels, '$.{name}'), '')"


def _add_up(db: Connection, signed: Sequence[tuple[int, Row]]) -> None:
    db.executemany(_ADD_TO_TOTALS, _in_totals(signed))
    db.executemany(_ADD_TO_BOOKED, [_in_booked(sign, r) for sign, r in signed if r.payer == "org"])


def _in_totals(signed: Iterable[tuple[int, Row]]) -> list[tuple[object, ...]]:
    """What to add to each total that the rows belong to."""
    totals: dict[tuple[object, ...], list[int]] = {}
    for sign, row in signed:
        is_request = row.kind != "cache" and row.state != "failed"
        amounts = is_request, row.state == "estimate", *_counts(row), *money.parts(*_money(row))
        group = int(row.at // BUCKET_S), *_dimensions(row)
        so_far = totals.get(group, _NOTHING)
        totals[group] = [*map(add if sign > 0 else sub, so_far, amounts)]
    return [(*group, *amounts) for group, amounts in totals.items()]


def _in_booked(sign: int, row: Row) -> tuple[object, ...]:
    parts = money.parts(row.cost - row.other_cost, row.other_cost)
    return row.upstream, row.model, *[sign * part for part in parts]
