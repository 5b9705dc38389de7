"""What a reload or a restart changed in the config, in a form that the audit may keep.

Text is hidden unless its declared type is known to be harmless, so a new setting leaks nothing.
"""

import hmac
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import msgspec

from permafrost.config.schema import Config
from permafrost.providers.settings import Upstream
from permafrost.settings import values
from permafrost.settings.reader import KEY_LIKE, Verbatim, settings_of
from permafrost.tenants.addresses import Network

Snapshot = dict[str, Any]  # each setting that has a value, by its path

HIDDEN = "(hidden)"
MAX_NODES = 16

_HARMLESS = (
    *(values.Name, values.MemberName, values.Id, values.Endpoint, values.Regex, Network),
    *(values.Header, values.AddedHeader, Verbatim),
)
_SECRET_NAME = re.compile(r"secret|password|webhook|(token|key)$")
_OF_ONE_NODE = ("listen", "metrics_listen", "state_dir", "database")


class History(msgspec.Struct, frozen=True):
    """What the audit has last said of each setting, and what each node last ran with."""

    said: Snapshot = {}
    nodes: dict[str, Snapshot] = {}


class Changed(msgspec.Struct, frozen=True):
    """`is_echo`: the node did change, but only as another had before it."""

    new: Snapshot
    was: Snapshot
    is_echo: bool


def snapshot(config: Config, pepper: bytes) -> Snapshot:
    """Hidden values are hashed with `pepper`, which must not be in the store that keeps them."""
    found: Snapshot = {"upstreams": list(config.upstreams)}  # their order decides the routing
    mark = hmac.digest(pepper, b"", "sha256")[:4].hex()
    for path, value, shown in _leaves(config, type(config), "", False):
        if shown is None or str(shown).endswith("/..."):
            digest = hmac.digest(pepper, repr(value).encode(), "sha256")[:8].hex()
            shown = {"shown": shown or HIDDEN, "pepper": mark, "digest": digest}
        found[path] = shown
    return found


def after(history: History, node: str, now: Snapshot) -> tuple[History, Changed]:
    """The very first snapshot changes nothing. A new node is compared with what was last said."""
    said = history.said or now
    own = {path: now.get(path) for path in _OF_ONE_NODE}
    before = history.nodes.get(node) or said | own
    moved = [path for path in {**before, **now} if _differs(path, before, now)]
    news = [path for path in moved if _differs(path, said, now)]
    changed = Changed(
        {path: _shown(now.get(path)) for path in news},
        {path: _shown(before.get(path)) for path in news},
        is_echo=bool(moved) and not news,
    )
    # A value that is the same but for its pepper is taken over, so that it can be compared again.
    taken = [*news, *(path for path in now if not _differs(path, said, now))]
    said = said | {path: now.get(path) for path in taken}
    others = [(name, last) for name, last in history.nodes.items() if name != node]
    nodes = dict([*others, (node, now)][-MAX_NODES:])
    return History({p: v for p, v in said.items() if v is not None}, nodes), changed


def _differs(path: str, one: Snapshot, other: Snapshot) -> bool:
    a, b = one.get(path), other.get(path)
    if isinstance(a, dict) and isinstance(b, dict) and a["pepper"] != b["pepper"]:
        return path == "admin_token" or a["shown"] != b["shown"]  # the token is the pepper
    return bool(a != b)


def _shown(value: Any) -> Any:
    return value["shown"] if isinstance(value, dict) else value


def _leaves(value: Any, kind: Any, path: str, secret: bool) -> Iterator[tuple[str, Any, Any]]:
    """Each path with its value and how that is shown, which is None if it is not."""
    kind = _kind_of(value, kind)
    if value is None or value in ((), {}):
        return
    if is_dataclass(value):
        section: type = type(value)
        kinds = settings_of(section)
        for field in (field for field in fields(value) if field.name in kinds):
            inner, place = getattr(value, field.name), f"{path}.{field.name}".lstrip(".")
            hides = secret or not field.repr or _SECRET_NAME.search(field.name) is not None
            if isinstance(value, Upstream) and field.name in ("url", "messages_url") and inner:
                yield place, inner, _origin(inner)
            else:
                yield from _leaves(inner, kinds[field.name], place, hides)
    elif isinstance(value, dict) and all(_plain(name, _part(kind, 0), False) for name in value):
        for name, inner in value.items():
            if is_dataclass(inner):
                yield f"{path}.{name}", inner, "declared"
            yield from _leaves(inner, _part(kind, 1), f"{path}.{name}", secret)
    elif isinstance(value, tuple) and is_dataclass(value[0]):
        for number, inner in enumerate(value):
            yield from _leaves(inner, type(inner), f"{path}.{number}", secret)
    elif isinstance(value, tuple):
        shown = [_plain(inner, _part(kind, 0), secret) for inner in value]
        yield path, value, None if None in shown else shown
    else:
        yield path, value, _plain(value, kind, secret)


def _origin(text: str) -> str:
    """An upstream's host is no secret, but its path may hold a token."""
    url = urlsplit(text)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{'/...' * bool(url.path)}"


def _plain(value: Any, kind: Any, secret: bool) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        is_harmless = kind in _HARMLESS or get_origin(kind) is Literal
        secret = secret or not is_harmless or "://" in value or KEY_LIKE.search(value) is not None
    if secret:
        return None
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    return str(value) if isinstance(value, date | Fraction | Path | ZoneInfo) else None


def _kind_of(value: Any, kind: Any) -> Any:
    """The member of a union that the value was read as."""
    if get_origin(kind) not in (Union, UnionType):
        return kind
    kinds = [each for each in get_args(kind) if each is not NoneType]
    words = (each for each in kinds if get_origin(each) is Literal and value in get_args(each))
    return next(words, kinds[0])


def _part(kind: Any, index: int) -> Any:
    return get_args(kind)[index] if len(get_args(kind)) > index else Any
