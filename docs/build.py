"""Brings the tables of settings.md up to date. Run it with: python -m docs.build

Names, types and defaults come from the settings' dataclasses. A setting's description is written
in the page itself, and is kept as it stands. A new setting gets a row with an empty description.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from datetime import date, datetime
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from zoneinfo import ZoneInfo

from permafrost.config.schema import NEED_A_RESTART, Config
from permafrost.notices.settings import Address
from permafrost.settings import values
from permafrost.settings.reader import Verbatim, settings_of
from permafrost.tenants.addresses import Network
from permafrost.tenants.settings import Tenancy

PAGE = Path(__file__).with_name("settings.md")

# A table follows a comment that names its dataclass.
_TABLE = re.compile(r"^<!-- settings: (\w+) -->\n((?:\|.*\n)*)", re.MULTILINE)
_ROW = re.compile(r"^\| `(\w+)` \|[^|]*\|[^|]*\|(.*)\|$", re.MULTILINE)
_HEADER = "| Setting | Type | Default | Description |\n|---|---|---|---|\n"
_RESTART = " (needs a restart)"

_TYPE_NAMES = {
    bool: "true or false",
    int: "whole number",
    float: "number",
    date: "date",
    datetime: "time with its zone",
    Path: "path",
    Verbatim: "text",
    ZoneInfo: "time zone",
    values.DatabaseUrl: "URL",
    values.Dollars: "dollars",
    values.Endpoint: "endpoint",
    values.Fee: "number",
    values.AddedHeader: "header",
    values.Header: "header",
    values.Host: "host",
    values.Regex: "regular expression",
    values.UrlPath: "path",
    Fraction: "number or ratio",
    values.Id: "name",
    Annotated[values.Id, str.lower]: "name",
    values.MemberName: "name",
    values.Name: "name",
    Address: "address",
    values.Rate: "dollars",
    values.Secret: "key",
    values.Sha256: "64 hex digits",
    values.StoredId: "id",
    values.Token: "token",
    values.Url: "URL",
    Network: "address or network",
}


def sections(kind: Any = Config) -> Iterator[type]:
    """Every dataclass that a config file can reach, and those from which they inherit."""
    if isinstance(kind, type) and is_dataclass(kind):
        yield from (base for base in kind.__mro__ if _has_a_table(base))
        inner = list(settings_of(kind).values())
    else:
        inner = list(get_args(kind))
    for each in inner:
        yield from sections(each)


def descriptions(page: str) -> dict[str, dict[str, str]]:
    """By the name of the dataclass, and then of the setting."""
    return {
        section: {name: text.strip() for name, text in _ROW.findall(rows)}
        for section, rows in _TABLE.findall(page)
    }


def updated(page: str) -> str:
    kinds, described = {kind.__name__: kind for kind in sections()}, descriptions(page)
    if differing := kinds.keys() ^ described.keys():
        marks = ", ".join(f"<!-- settings: {name} -->" for name in sorted(differing))
        raise ValueError(f"{PAGE.name} must gain or lose these lines: {marks}")
    return _TABLE.sub(lambda found: _table(kinds[found[1]], described[found[1]]), page)


def _has_a_table(kind: type) -> bool:
    return is_dataclass(kind) and kind is not Tenancy  # its settings stand in Config's table


def _table(kind: type, described: dict[str, str]) -> str:
    types = settings_of(kind)
    inherited = {f.name for base in kind.__bases__ if _has_a_table(base) for f in fields(base)}
    rows = [
        f"| `{field.name}` | {_type(types[field.name])}"
        f"{_RESTART if kind is Config and field.name in NEED_A_RESTART else ''} "
        f"| {_default(field)} | {described.get(field.name, '')} |\n"
        for field in fields(kind)
        if field.name in types and field.name not in inherited
    ]
    return f"<!-- settings: {kind.__name__} -->\n{_HEADER}{''.join(rows)}"


def _type(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _TYPE_NAMES:
        return _TYPE_NAMES[kind]
    if origin in (Union, UnionType):
        return " or ".join(_type(each) for each in arguments if each is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"list: {_type(arguments[0])}"
    if origin is dict:
        return f"map of name to {_type(arguments[1])}"
    if origin is Annotated:
        bounds = inspect.getclosurevars(arguments[1]).nonlocals  # those of `values.between`
        return f"{_type(arguments[0])}, {bounds['low']:,} to {bounds['high']:,}"
    if is_dataclass(kind):
        return "section"
    raise ValueError(f"{kind} needs a name in _TYPE_NAMES")


def _default(field: "Field[Any]") -> str:
    value = field.default if field.default_factory is MISSING else field.default_factory()
    if value is MISSING:
        return "required"
    if is_dataclass(value):
        return ""
    if value in (None, (), {}, ""):
        return "not set"
    if isinstance(value, dict | tuple):
        return ", ".join(f"`{name}`" for name in value)
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
