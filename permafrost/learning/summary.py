"""How much is learned, in counts and sizes. It holds no text and no hash."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from permafrost.learning.lessons import Lesson, size_of


class Summary(Struct, frozen=True):
    texts_seen: int = 0
    texts_that_vary: int = 0
    varying_values: int = 0
    files_seen: int = 0
    shared_files: int = 0
    lists_seen: int = 0
    shared_entries: int = 0
    stored_bytes: int = 0


def summarise(lessons: Iterable[Lesson]) -> Summary:
    by_name: dict[bytes, list[Lesson]] = defaultdict(list)
    for lesson in lessons:
        by_name[lesson.name].append(lesson)
    texts, files, lists = (
        [about for about in by_name.values() if about[0].kind == kind]
        for kind in ("text", "file", "list")
    )
    varying = [{number for lesson in about for number in lesson.varying} for about in texts]
    return Summary(
        len(texts),
        sum(map(bool, varying)),
        sum(map(len, varying)),
        len(files),
        sum(len({lesson.holder for lesson in about}) > 1 for about in files),
        len(lists),
        sum(len({n for one in about for n in one.settled or one.common}) for about in lists),
        sum(map(size_of, by_name.values())),
    )
