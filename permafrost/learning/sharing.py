"""Learns which instruction files and list entries a group shares. It counts developers."""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from permafrost.learning.lessons import TRIES, Lesson
from permafrost.learning.sighting import SeenFile, SeenList, Sighting

QUORUM = 3  # so that a guess and one other developer's entry make no majority
_WORTH_LEADING = 1000  # characters


def study_list(found: SeenList, own: Lesson, lessons: Sequence[Lesson], may_try: bool) -> Lesson:
    """Until enough developers have been seen, a list is compared with one other that is like it."""
    entries = found.entries.keys()
    others = [lesson for lesson in lessons if lesson.holder != own.holder and lesson.seen]
    holders: dict[bytes, tuple[int, ...]] = {}
    for other in others:
        earlier = holders.get(other.holder)
        holders[other.holder] = tuple({*earlier, *other.seen}) if earlier else other.seen
    votes = dict.fromkeys(entries, 1)
    for seen, developers in Counter(holders.values()).items():  # most have the same list
        for entry in entries & seen:
            votes[entry] += developers
    needed = max(QUORUM, (len(holders) + 1) // 2 + 1)
    settled = {entry for entry in entries if votes[entry] >= needed}
    # What was settled stays so, though the majority may go. Entries that have gone make room.
    kept = [entry for entry in own.settled if entry not in entries][: len(entries)]
    settled |= {*kept, *(entry for entry in own.settled if entry in entries)}

    common, tries = set(own.common), own.tries
    for earlier in (own.common or own.seen, *_of_other_keys(own, lessons)):
        if earlier and entries != set(earlier):
            common = entries & earlier if _alike(entries, earlier) else common
            break
    if others and may_try and tries < TRIES and not settled:
        alike = next((other.seen for other in others if _alike(entries, other.seen)), None)
        if alike and entries - alike:
            common, tries = (common or set(entries)) & set(alike), TRIES
        elif entries != set(own.seen):
            tries += 1
    return replace(
        own,
        seen=tuple(sorted(entries)),
        tries=tries,
        common=tuple(sorted(common)),
        settled=tuple(sorted(settled)),
    )


def shared_entries(found: SeenList, own: Lesson) -> set[int]:
    """Empty if there is nothing to go by."""
    entries = found.entries.keys()
    return entries & own.settled or (entries & own.common if _alike(entries, own.common) else set())


def _of_other_keys(own: Lesson, lessons: Sequence[Lesson]) -> list[tuple[int, ...]]:
    return [one.seen for one in lessons if one.holder == own.holder and one.key != own.key]


def _alike(one: Collection[int], other: Collection[int]) -> bool:
    return 2 * len(set(one).intersection(other)) >= max(len(one), len(other), 1)


def study_file(file: SeenFile, head: Sighting, own: Lesson) -> Lesson:
    """A file recurs if it is met in a second folder, and beside none of the same files."""
    names = [other.name for other in head.files if other.comparable]
    if file.comparable or not names:
        return own
    beside = {int.from_bytes(name[:7]) for name in (head.place, *names)}
    recurs = own.recurs or bool(own.seen and beside.isdisjoint(own.seen))
    return replace(own, seen=own.seen or tuple(sorted(beside)), recurs=recurs)


def shared_files(
    files: Sequence[SeenFile], lessons: Sequence[Sequence[Lesson]], holder: bytes
) -> dict[str, bool]:
    """A file is shared once a second developer has it. Files that are left out are not known.

    If a developer shares none, but has their own first file in each repository, that one is the
    most widely used, and none may go ahead of it.
    """
    held = [any(lesson.holder != holder for lesson in about) for about in lessons]
    if any(held):
        return {
            file.text: is_held for file, is_held in zip(files, held, strict=True) if file.comparable
        }
    if files and len(files[0].text) >= _WORTH_LEADING and any(one.recurs for one in lessons[0]):
        return {file.text: False for file in files}
    return {}
