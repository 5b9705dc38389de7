"""Turns what was observed of a head into the salted hashes by which it is compared."""

from collections import Counter
from hashlib import blake2b

from msgspec import Struct

from permafrost.dialects import memo
from permafrost.learning import values
from permafrost.learning.learned import File, Observed, Text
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


class Sighting(Struct, frozen=True):
    key: str
    group: str
    holder: bytes
    place: bytes
    texts: list[SeenText]
    files: list[SeenFile]
    lists: list[SeenList]

    @property
    def names(self) -> list[bytes]:
        things: list[SeenText | SeenFile | SeenList] = [*self.texts, *self.files, *self.lists]
        return sorted({thing.name for thing in things})


def sight(observed: Observed, teacher: Teacher) -> Sighting:
    secret = blake2b(teacher.secret, person=b"learning").digest()
    salt = blake2b(teacher.group.encode(), key=secret).digest()

    def digest(*parts: str) -> bytes:
        data = "".join(f"{len(part)} {part}" for part in parts).encode(errors="replace")
        return blake2b(data, key=salt, digest_size=16).digest()

    def number(name: bytes, text: str) -> int:
        data = text.encode(errors="replace")
        return int.from_bytes(blake2b(data, key=salt, salt=name, digest_size=7).digest())

    def framed(text: str) -> tuple[int, str]:
        def work_out() -> tuple[int, str]:
            frame, spans = values.cut(text)
            return len(frame), digest(frame, str(len(spans))).hex()

        return memo.recall((sight, salt, text), lambda: len(text), work_out)

    twins = Counter[tuple[str, ...]]()

    def of_text(text: Text) -> SeenText:
        frames = [framed(text.blanked)]
        frames += map(framed, text.setting if frames[0][0] < MIN_FRAME else ())
        owner = teacher.developer if sum(size for size, _ in frames) < MIN_FRAME else ""
        kind = owner, text.tool, *(frame for _, frame in frames)
        twins[kind] += 1  # two texts of one head differ without anything having varied
        name = digest("text", teacher.model, str(twins[kind]), *kind)
        # The name is salted, so what is remembered under it is the group's alone.
        size = 8 * len(text.text)
        remembered = SeenText, name, text.text, text.blanked
        return memo.recall(remembered, lambda: size, lambda: hashed(name, text))

    def hashed(name: bytes, text: Text) -> SeenText:
        spans = values.cut(text.blanked)[1][:MAX_VALUES]
        hashes = (number(name, f"{n} {text.text[a:b]}") for n, (a, b) in enumerate(spans))
        return SeenText(name, text.text, spans, tuple(hashes))

    def of_file(file: File) -> SeenFile:
        frame = values.cut(text := file.text.strip())[0]
        comparable = not file.personal and len(frame) >= MIN_FRAME
        return SeenFile(
            digest("file", "" if comparable else teacher.developer, frame), text, comparable
        )

    lists = []
    for found in observed.lists[:MAX_LISTS]:
        name, entries = digest("list", found.title), map(str.strip, found.entries[:MAX_ENTRIES])
        lists.append(SeenList(name, {number(name, entry): entry for entry in entries}))
    return Sighting(
        teacher.key,
        teacher.group,
        digest("holder", teacher.developer),
        digest("place", teacher.developer, observed.place),
        [of_text(text) for text in observed.texts[:MAX_TEXTS] if values.cut(text.blanked)[1]],
        [of_file(file) for file in observed.files[:MAX_FILES]],
        lists,
    )
