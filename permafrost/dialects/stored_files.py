"""Finds the files, and collections of them, that a request or a reply names at the provider.

They can stand at any depth, and providers keep adding places. So they are found by the field's
name, in every dialect, anywhere but in the parts that are the user's own data.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from urllib.parse import unquote

from msgspec import Raw

from permafrost.dialects import scanning
from permafrost.dialects.rawjson import Object

Pairs = tuple[tuple[str, object], ...]

# Names are compared in lower case and without underscores, which covers each provider's spellings.
_NAMING = (
    "file_id",
    "file_ids",
    "file_uri",
    "vector_store_ids",
    "skill_id",
    "file_search_store_names",
    "rag_corpus",
    "rag_corpora",
    "datastore",
)
_NAMES = frozenset(name.replace("_", "") for name in _NAMING)
# Tools' arguments and results, schemas and labels, in which a name means nothing to the provider.
_DATA = frozenset(
    {"input", "args", "response", "inputexamples", "metadata", "attributes", "filters"}
    | {"parameters", "properties", "schema", "inputschema", "outputschema", "jsonschema"}
    | {"parametersjsonschema", "responseschema", "responsejsonschema"}
)
# A reply's word on the files that it cited or made. Clients send it back, and it opens nothing.
_REPORTS = frozenset({"annotations", "results", "citations"})
_REPORT_TYPES = ("code_execution_output", "bash_code_execution_output")
# A name may also be spelt with escapes.
_HINT = re.compile(
    rb'"(?:%b)"|"\w*+\\u00[4-7]' % "|".join(_NAMING).replace("_", "_?").encode(), re.IGNORECASE
)
# Each match has one of these, and one of its longer forms. They are far quicker to look for.
_CLUES = {
    f'"{first}'.encode(): {
        f'"{first}{gap}{rest[:2]}'.encode()
        for word, _, rest in (name.partition("_") for name in _NAMING)
        for gap in ("", "_" * bool(rest))
        if word == first
    }
    for first in {name.partition("_")[0] for name in _NAMING}
} | {rb"\u00": {rb"\u00"}}
_STEP, _LONGEST_HINT = 32 * 1024, 64
_PUBLIC_URL = re.compile(r"https?://(?!.*(?:googleapis|cloud\.google|/v1\w*/files/))", re.I | re.S)


def in_request(fields: Object) -> list[str]:
    """A value that is no string gives an empty id. A field that is given twice counts twice."""
    found: list[str] = []
    for name, value in fields.items():
        if _plain(name) in _NAMES or _may_name_any(value):
            read = json.loads(str(value, "utf-8"), object_pairs_hook=tuple, parse_int=float)
            # At the top, `input` is the conversation.
            found += _walk(read if name == "input" else ((name, read),), asked=True)
    return found


def in_reply(output: object) -> Iterator[str]:
    """Those that the provider gave. What the model wrote as a tool's arguments is not."""
    return _walk(output, asked=False)


def _may_name_any(value: Raw) -> bool:
    """A step at a time, since other threads wait while a pattern is searched for."""
    if len(value) <= _LONGEST_HINT:
        return bool(_HINT.search(value))
    for at in range(0, len(value), _STEP):
        part = scanning.lower(memoryview(value)[at : at + _STEP + _LONGEST_HINT])
        has = partial(scanning.contains, part)
        longer = chain.from_iterable(map(_CLUES.__getitem__, filter(has, _CLUES)))
        if any(map(has, longer)) and _HINT.search(part):
            return True
    return False


def _walk(root: object, asked: bool) -> Iterator[str]:
    ahead = [root]
    while ahead:
        value = ahead.pop()
        if isinstance(value, list):
            ahead += value
            continue
        pairs = _pairs(value)
        kinds = [inner for name, inner in pairs if name == "type"]
        if asked and kinds and all(kind in _REPORT_TYPES for kind in kinds):
            continue
        for name, inner in pairs:
            plain = _plain(name)
            if plain in _NAMES:
                yield from _ids(plain, inner if isinstance(inner, list) else [inner])
            elif plain == "variables":  # of a stored prompt; their names are the user's
                ahead += [variable for _, variable in _pairs(inner)]
            elif plain not in _DATA and not (asked and plain in _REPORTS):
                ahead.append(inner)


def _ids(name: str, values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            is_public = name == "fileuri" and _PUBLIC_URL.match(unquote(value))
            is_built_in = name == "skillid" and not value.startswith("skill")
            if not (is_public or is_built_in):
                yield value
        elif value is not None:
            yield ""


def _pairs(value: object) -> Pairs:
    if isinstance(value, dict):
        return tuple(value.items())
    return value if isinstance(value, tuple) else ()


def _plain(name: str) -> str:
    return name.replace("_", "").casefold()
