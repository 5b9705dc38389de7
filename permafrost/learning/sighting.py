"""Turns what was observed of a head into the salted hashes by which it is compared."""

from functools import cached_property
from hashlib import blake2b

from msgspec import Struct

from permafrost.dialects.memo import memoised
from permafrost.learning import values
from permafrost.learning.learned import Entries, File, Observed, Text
from permafrost.learning.values import Span

# A frame with less than this could be guessed, so it is compared only with its developer's own.
MIN_FRAME = 200
MAX_TEXTS, MAX_FILES, MAX_LISTS = 400, 32, 16
MAX_VALUES, MAX_ENTRIES = 4000, 1000


class Teacher(Struct, frozen=True):
    """Who sent a head. `group` and `developer` are opaque ids.

    Each `model` has a cache of its own, so what differs only between models does not vary.
    """

    secret: bytes
    group: str
    developer: str
    key: str
    model: str


class SeenText(Struct, frozen=True):
    name: bytes
    text: str
    spans: tuple[Span, ...]
    hashes: tuple[int, ...]


class SeenFile(Struct, frozen=True):
    """One that is not `comparable` has a name that no other developer's file can have."""

    name: bytes
    text: str
    comparable: bool


class SeenList(Struct, frozen=True):
    name: bytes
    entries: dict[int, str]


class Sighting(Struct, frozen=True, dict=True):
    key: str
    group: str
    holder: bytes
    place: bytes
    texts: list[SeenText]
    files: list[SeenFile]
    lists: list[SeenList]

    @cached_property
    def names(self) -> list[bytes]:
        things: list[SeenText | SeenFile | SeenList] = [*self.texts, *self.files, *self.lists]
        return sorted({thing.name for thing in things})


class _Frame(Struct, frozen=True):
    size: int
    digest: str
    has_values: bool


def sight(observed: Observed, teacher: Teacher) -> Sighting:
    """Every hash is under the group's salt, so what is remembered is the group's alone."""
    secret = blake2b(teacher.secret, person=b"learning").digest()
    salt = blake2b(teacher.group.encode(), key=secret).digest()
    return Sighting(
        teacher.key,
        teacher.group,
        _digest(salt, "holder", teacher.developer),
        _digest(salt, "place", teacher.developer, observed.place),
        _of_texts(salt, observed.texts[:MAX_TEXTS], teacher),
        [_of_file(salt, file, teacher) for file in observed.files[:MAX_FILES]],
        [_of_list(salt, found) for found in observed.lists[:MAX_LISTS]],
    )


def _of_texts(salt: bytes, texts: tuple[Text, ...], teacher: Teacher) -> list[SeenText]:
    seen = []
    twins: dict[tuple[str, ...], int] = {}  # two texts of one head differ, though nothing varied
    for text in texts:
        if not (frame := _frame(salt, text.blanked)).has_values:
            continue
        kind: tuple[str, ...] = "", text.tool, frame.digest
        if frame.size < MIN_FRAME:
            frames = [frame, *[_frame(salt, part) for part in text.setting]]
            owner = teacher.developer if sum([each.size for each in frames]) < MIN_FRAME else ""
            kind = owner, text.tool, *[each.digest for each in frames]
        twins[kind] = twins.get(kind, 0) + 1
        known_by = teacher.model, str(twins[kind]), *kind
        seen.append(_of_text(salt, known_by, text.text, text.blanked))
    return seen


@memoised(lambda _, text: len(text))
def _frame(salt: bytes, text: str) -> _Frame:
    frame, spans = values.cut(text)
    return _Frame(len(frame), _digest(salt, frame, str(len(spans))).hex(), bool(spans))


@memoised(lambda _, known_by, text, blanked: 8 * len(text))
def _of_text(salt: bytes, known_by: tuple[str, ...], text: str, blanked: str) -> SeenText:
    name, spans = _digest(salt, "text", *known_by), values.cut(blanked)[1][:MAX_VALUES]
    hashes = [_number(salt, name, f"{n} {text[a:b]}") for n, (a, b) in enumerate(spans)]
    return SeenText(name, text, spans, tuple(hashes))


def _of_file(salt: bytes, file: File, teacher: Teacher) -> SeenFile:
    frame = values.cut(text := file.text.strip())[0]
    comparable = not file.personal and len(frame) >= MIN_FRAME
    owner = "" if comparable else teacher.developer
    return SeenFile(_digest(salt, "file", owner, frame), text, comparable)


@memoised(lambda _, found: len(found.title) + sum([150 + len(one) for one in found.entries]))
def _of_list(salt: bytes, found: Entries) -> SeenList:
    name, entries = _digest(salt, "list", found.title), map(str.strip, found.entries[:MAX_ENTRIES])
    return SeenList(name, {_number(salt, name, entry): entry for entry in entries})


def _digest(salt: bytes, *parts: str) -> bytes:
    data = "".join([f"{len(part)} {part}" for part in parts]).encode(errors="replace")
    return blake2b(data, key=salt, digest_size=16).digest()


def _number(salt: bytes, name: bytes, text: str) -> int:
    data = text.encode(errors="replace")
    return int.from_bytes(blake2b(data, key=salt, salt=name, digest_size=7).digest())
