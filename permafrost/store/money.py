"""Sums of money that stay exact however large they grow.

A database's integer holds $9.2 million in picodollars. So a sum is kept in two columns, whole
microdollars and the picodollars left over, and the two are put together only once they are read.
"""

from typing import Any

_MICRO = 1_000_000


def columns(*names: str) -> list[str]:
    return [f"{name}_{unit}" for name in names for unit in ("micro", "pico")]


def parts(*picodollars: int) -> list[int]:
    """In the order of `columns`. They are rounded towards zero, as SQL's division is."""
    found: list[int] = []
    for amount in picodollars:
        micro = amount // _MICRO if amount >= 0 else -(-amount // _MICRO)
        found += micro, amount - micro * _MICRO
    return found


def split(name: str) -> str:
    """SQL for a column of picodollars, in its two parts."""
    whole = f"{name} / {_MICRO}"
    return f"{whole} AS {name}_micro, {name} - {whole} * {_MICRO} AS {name}_pico"


def summed(name: str) -> str:
    """SQL for the sum of a column of picodollars, in its two parts."""
    whole = f"{name} / {_MICRO}"
    return f"sum({whole}) AS {name}_micro, sum({name} - {whole} * {_MICRO}) AS {name}_pico"


def joined(found: dict[str, Any]) -> dict[str, Any]:
    """Puts picodollars in place of each pair of parts."""
    for name in [column[:-6] for column in found if column.endswith("_micro")]:
        found[name] = found.pop(f"{name}_micro") * _MICRO + found.pop(f"{name}_pico")
    return found
