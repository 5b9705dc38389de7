"""Reads YAML into typed settings. An error gives the name, the line and the nearest spelling.

Scalars are read as text and converted by the type that they are for, so `mode: off` is no boolean.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from functools import cache, reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NewType,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)
from zoneinfo import ZoneInfo

import yaml

T = TypeVar("T")
Verbatim = NewType("Verbatim", str)  # text whose spaces count, and which may be empty

MAX_BYTES = 1024 * 1024

# The metadata of a field that is no setting. `File.read` is given its value.
FROM_OUTSIDE = {"outside": True}

KEY_LIKE = re.compile(r"\b(pf-|sk-)[\w-]{12,}")
_START = yaml.Mark("", 0, 0, 0, None, 0)
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError
    return moment


def _ratio(text: str) -> Fraction:
    if not re.fullmatch(r"[\d.]{1,12}(/\d{1,12})?", text) or not Fraction(text):
        raise ValueError
    return Fraction(text)


_PARSERS: dict[type, tuple[Any, str]] = {
    Path: (lambda text: Path(text).expanduser(), "a path whose home folder exists"),
    int: (int, "a whole number"),
    float: (float, "a number"),
    date: (date.fromisoformat, "a date, such as 2027-01-01"),
    datetime: (_moment, "a time with its zone, such as 2027-01-01T00:00Z"),
    Decimal: (Decimal, "a number, such as 12.50"),
    Fraction: (_ratio, "a number or a ratio above zero, such as 7.1 or 20/3"),
    ZoneInfo: (ZoneInfo, "the name of a time zone, such as Asia/Tokyo"),
}


class ConfigError(Exception):
    """A typo can put a key where a name belongs, and the message is logged."""

    def __init__(self, message: str) -> None:
        super().__init__(KEY_LIKE.sub(r"\1...", message))


class Invalid(ValueError):
    """A setting that is wrong only in the light of others. `path` leads to it."""

    def __init__(self, path: list[str], problem: str) -> None:
        super().__init__(f"{'.'.join(path)} {problem}")
        self.path = path


def read_file(kind: type[T], path: Path, environ: Mapping[str, str]) -> T:
    return open_file(path, environ).read(kind)


def open_file(path: Path, environ: Mapping[str, str]) -> "File":
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes")
        node = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may be secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {_cause(error)}") from None
    except (yaml.YAMLError, RecursionError) as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(f"{path}: not valid YAML in UTF-8: {problem}") from None
    if node is None and b"#" not in data:  # as a failed write leaves it, with every limit gone
        raise ConfigError(f"{path} is empty. To take every default, write {{}} in it.")
    return File(path, environ, node)


def open_shipped(path: Path) -> "File":
    """A file of the package's own, for which the quick parser's terse errors will do."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return File(path, {}, yaml.compose(path.read_bytes(), loader))


@cache
def settings_of(kind: type) -> dict[str, Any]:
    """The type of each field that a file may set."""
    types = get_type_hints(kind, include_extras=True)
    return {f.name: types[f.name] for f in dataclasses.fields(kind) if f.metadata != FROM_OUTSIDE}


def _cause(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or ""
    if "alias" in (error.context or ""):
        return "text that starts with * needs quotes"
    if "'\\t'" in problem:
        return "a tab stands where only spaces may"
    if problem.startswith("mapping values"):
        return "check the indent, and that a plain space follows the colon, here and a line above"
    return problem


def convert(kind: Any, text: str) -> Any:
    """One value from its text. The message of a ValueError continues the setting's name."""
    if kind is Verbatim:
        return text
    origin, text = get_origin(kind), text.strip()
    if origin in (Union, UnionType):
        return convert(_without_none(kind), text)
    if origin is Annotated:
        inner, *checks = get_args(kind)
        return reduce(lambda value, check: check(value), checks, convert(inner, text))
    if origin is Literal:
        return _choose(text.lower(), get_args(kind))
    if kind is bool:
        return _BOOLEANS[
            text.lower() if text.lower() in _BOOLEANS else _choose(text, ("true", "false"))
        ]
    if not text:
        raise ValueError("is empty")
    if kind is float:
        refuse_thousands(text)
    if kind not in _PARSERS:
        return kind(text)
    parse, description = _PARSERS[kind]
    try:
        return parse(text)
    except (ValueError, ArithmeticError, KeyError, OSError, RuntimeError):
        raise ValueError(f"must be {description}, not {text!r}") from None


def refuse_thousands(number: str) -> None:
    """Much of the world writes twenty thousand as 20.000."""
    if re.fullmatch(r"\+?[1-9]\d{0,2}\.\d{3}", number):
        whole, small = number.replace(".", ""), number.rstrip("0").rstrip(".")
        plain = f"{number}0" if small == number else small
        raise ValueError(f"is {number}, which can be read in two ways. Write {whole} or {plain}.")


def _without_none(kind: Any) -> Any:
    return next(argument for argument in get_args(kind) if argument is not NoneType)


def _meant(kind: Any, node: yaml.Node) -> Any:
    """Of a setting that is either a section or a word, the one that is written."""
    words = [each for each in get_args(kind) if get_origin(each) is Literal]
    is_word = isinstance(node, yaml.ScalarNode) and not _is_null(node)
    return words[0] if words and is_word else _without_none(kind)


def _choose(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ValueError(f"cannot be {text!r}. {suggestion(text, choices)}")
    return text


def suggestion(text: str, choices: Collection[str]) -> str:
    nearest = get_close_matches(text.lower(), choices, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _trail(node: yaml.Node, path: list[str]) -> Iterator[yaml.Node]:
    """Where each step of the path stands, as far as the file has them. A row goes by its index."""
    for step in path:
        if isinstance(node, yaml.SequenceNode):
            steps = {str(index): (row, row) for index, row in enumerate(node.value)}
        else:
            entries = node.value if isinstance(node, yaml.MappingNode) else []
            steps = {str(key.value): (key, value) for key, value in entries}
        if step not in steps:
            return
        place, node = steps[step]
        yield place


def _place(node: yaml.Node, path: list[str]) -> yaml.Node:
    return [node, *_trail(node, path)][-1]


class File:
    """A record in a table may have `implied(name, values)`, which adds the values that follow."""

    def __init__(self, path: Path, environ: Mapping[str, str], root: yaml.Node | None) -> None:
        self._path = path
        self._environ = environ
        self._root = root or yaml.MappingNode("", [], _START, _START)
        self._outside: Mapping[str, Any] = {}

    def read(self, kind: type[T], **outside: Any) -> T:
        self._outside = outside
        result: T = self._read(kind, self._root, "")
        return result

    def read_part(self, kind: type[T], **outside: Any) -> T:
        """Passes over the settings that `kind` does not have."""
        root, self._outside = self._root, outside
        if isinstance(root, yaml.MappingNode):
            names = {field.name for field in dataclasses.fields(cast(Any, kind))}
            own = [entry for entry in root.value if str(entry[0].value) in names]
            root = yaml.MappingNode(root.tag, own, root.start_mark, root.end_mark)
        result: T = self._read(kind, root, "")
        return result

    def has(self, path: list[str]) -> bool:
        return len(list(_trail(self._root, path))) == len(path)

    def locate(self, mistake: Invalid) -> ConfigError:
        return self._error(_place(self._root, mistake.path), str(mistake))

    def _read(self, kind: Any, node: yaml.Node, name: str, key: str = "") -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if node.tag.startswith("!"):
            problem = "has a YAML tag, and none is known. For a variable, write ${NAME}."
            raise self._error(node, f"{name or 'the file'} {problem}")
        if origin in (Union, UnionType):
            if NoneType in arguments and (_is_null(node) or self._is_unset(node)):
                return None
            return self._read(_meant(kind, node), node, name, key)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self._record(kind, node, name, key)
        if origin is dict:
            return self._table(arguments[0], arguments[1], node, name)
        if origin is tuple:
            if not (isinstance(node, yaml.SequenceNode) or _is_null(node)):
                raise self._error(node, f"{name} must be a list, such as [a, b]")
            items = [] if _is_null(node) else node.value
            return tuple(self._read(arguments[0], item, name) for item in items)
        return self._scalar(kind, node, name)

    def _table(self, key_kind: Any, kind: Any, node: yaml.Node, name: str) -> dict[str, Any]:
        choices = get_args(key_kind) if get_origin(key_kind) is Literal else None
        table = {}
        for key, value in self._entries(node, name, choices).items():
            try:
                key = convert(key_kind, key)
            except ValueError as error:
                raise self._error(_place(node, [key]), f"a name under {name} {error}") from None
            table[key] = self._read(kind, value, f"{name}.{key}", key)
        return table

    def _record(self, kind: type, node: yaml.Node, name: str, own_key: str) -> Any:
        types = settings_of(kind)
        values = {
            key: self._read(types[key], value, f"{name}.{key}".lstrip("."))
            for key, value in self._entries(node, name, types).items()
        }
        for field in dataclasses.fields(kind):
            if field.name not in types and field.name in self._outside:
                values[field.name] = self._outside[field.name]
        try:
            values |= kind.implied(own_key, values) if hasattr(kind, "implied") else {}
            for field in dataclasses.fields(kind):
                defaults = field.default, field.default_factory
                if field.name not in values and all(d is dataclasses.MISSING for d in defaults):
                    raise self._error(node, f"{name} lacks {field.name}")
            return kind(**values)
        except Invalid as error:
            raise self._error(_place(node, error.path), f"{name}.{error}".lstrip(".")) from None
        except ValueError as error:
            raise self._error(node, f"{name}: {error}" if name else str(error)) from None

    def _entries(
        self, node: yaml.Node, name: str, choices: Collection[str] | None
    ) -> dict[str, yaml.Node]:
        if _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{name or 'the file'} must hold lines of `name: value`")
        entries: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a setting's name must be plain text")
            full = f"{name}.{key.value}".lstrip(".")
            if choices is not None and key.value[:1].isdigit() and _is_null(value):
                raise self._error(key, f"{name} has a number with a comma, such as 1,000 for 1000")
            if choices is not None and key.value not in choices:
                raise self._error(key, f"unknown setting {full}. {suggestion(key.value, choices)}")
            if key.value in entries:
                raise self._error(key, f"{full} is set twice")
            entries[key.value] = value
        return entries

    def _scalar(self, kind: Any, node: yaml.Node, name: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{name} must be a single value")
        try:
            text = "" if _is_null(node) else _VARIABLE.sub(self._variable, node.value)
            value = convert(kind, text)
        except ValueError as error:
            raise self._error(node, f"{name} {error}") from None
        return self._path.parent / value if kind is Path else value

    def _is_unset(self, node: yaml.Node) -> bool:
        match = _VARIABLE.fullmatch(node.value) if isinstance(node, yaml.ScalarNode) else None
        return match is not None and match[2] == "" and not self._environ.get(match[1])

    def _variable(self, match: re.Match[str]) -> str:
        if match[2] is not None:
            return self._environ.get(match[1]) or match[2]
        if match[1] not in self._environ:
            raise ValueError(f"needs the variable {match[1]}, which is not set")
        return self._environ[match[1]]

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
