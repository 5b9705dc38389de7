"""A row of the ledger. Money is in whole picodollars, so sums are exact in any database."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

import msgspec

from permafrost.dialects.usage import Usage

Kind = Literal["request", "keepalive", "probe", "cache"]
State = Literal["open", "estimate", "final", "failed"]

BUCKET_S = 900  # every time zone's midnight falls on a quarter of an hour

MONEY = (
    "cost",
    "other_cost",
    "peak_cost",
    "avoidable_cost",
    "proxy_saved",
    "keepalive_saved",
    "hit_saved",
    "adjustment",
    "forecast_cost",
    "forecast_saved",
    "likely_cost",
    "brief_cost",
    "unshared_cost",
    "expected_cost",
)

_NOTHING = Decimal(0)
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class Row(msgspec.Struct, frozen=True):
    """An `open` row holds a guess, which stands as an estimate if the process dies.

    `peak_cost` is the part of `cost` that the same call would not have had off-peak. While a row is
    open, `node` is the process that is serving it, and `reserved` what it holds of the budgets.

    A `failed` row is of a call that cost nothing. It is counted as a failure, and not as a request.
    With no hit, a call would have cost `hit_saved` more. `adjustment` is the part of `cost` that
    repricing added. `labels` comes from `labelled`, and `basis` is an encoded `Basis`, which rows
    from before schema 5 lack. `expected_tokens` and `expected_cost` are of a miss that could not be
    avoided, such as a cold start.

    `forecast_cost` is the cost again, if the row has a forecast. The fields from `likely_cost` to
    `refused` are filled only in a holdout. Its three costs are of the client's own tokens, so that
    the arm does not change them: they have the three `Hits` of doctor/carry_over.py.
    """

    id: str
    at: float
    state: State
    key: str
    developer: str
    team: str
    payer: str
    upstream: str
    model: str
    kind: Kind = "request"
    cause: str = ""
    client: str = ""
    session: str = ""
    labels: str = "{}"
    lineage: str = ""
    hit: int = 0
    miss: int = 0
    write: int = 0
    unknown: int = 0
    output: int = 0
    searches: int = 0
    cost: int = 0
    other_cost: int = 0
    peak_cost: int = 0
    avoidable_tokens: int = 0
    avoidable_cost: int = 0
    proxy_saved: int = 0
    keepalive_saved: int = 0
    hit_saved: int = 0
    adjustment: int = 0
    forecast_cost: int = 0
    forecast_saved: int = 0
    likely_cost: int = 0
    brief_cost: int = 0
    unshared_cost: int = 0
    conversations: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    refused: int = 0
    expected_tokens: int = 0
    expected_cost: int = 0
    failed: int = 0
    unpriced: int = 0
    basis: str = ""
    node: str = ""
    reserved: int = 0

    @property
    def tokens(self) -> int:
        """What a budget in tokens counts."""
        return self.hit + self.miss + self.write + self.unknown + self.output


def tokens_in(sums: Mapping[str, int]) -> Usage:
    counts = sums["hit"], sums["miss"], sums["write"], sums["output"]
    return Usage(*counts, unknown=sums["unknown"])


def _fields(first: str, last: str) -> tuple[str, ...]:
    names = Row.__struct_fields__
    return names[names.index(first) : names.index(last) + 1]


DIMENSIONS = _fields("key", "labels")  # what the totals are grouped by
MEASURES = _fields("hit", "unpriced")  # and what they sum


def pico(dollars: Decimal) -> int:
    return round(dollars.scaleb(12))


def dollars(picodollars: int) -> Decimal:
    """With no exponent and no trailing zeros."""
    if not picodollars:
        return _NOTHING
    whole, part = divmod(abs(picodollars), 10**12)
    return Decimal(f"{'-' * (picodollars < 0)}{whole}.{part:012}".rstrip("0"))


def labelled(labels: str = "{}", /, **values: str) -> str:
    """Adds to what else a row can be grouped by. Equal labels always give the same text."""
    given = {name: label(value) for name, value in values.items() if value}
    return msgspec.json.encode(msgspec.json.decode(labels) | given, order="sorted").decode()


def label(text: str) -> str:
    """A client's text, in a form that any database takes."""
    return _CONTROL.sub("\ufffd", text[:128])
