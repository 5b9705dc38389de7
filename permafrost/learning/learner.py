"""Compares a head with the group's lessons, and adds what it teaches."""

from collections import defaultdict
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from permafrost.learning import lessons as limits
from permafrost.learning import sharing, varying
from permafrost.learning.learned import Learned
from permafrost.learning.lessons import Kind, Lesson, Lessons
from permafrost.learning.sighting import Sighting
from permafrost.learning.values import Span

# "try" gives what teaching would give, and stores nothing. "read" compares nothing new.
Role = Literal["teach", "try", "read"]
RENEW_S = 3600


def learn(kept: Lessons, head: Sighting, now: float, role: Role = "teach") -> Learned:
    """A head gets the benefit of a new comparison only if there is room to record it."""
    before = sorted(kept.about(head.names), key=attrgetter("first_at", "key"))
    study = _Study(head, before, now, role != "read")
    if study.changed:
        spare = _room_for(kept, head, study.growth)
        if spare is None:
            study = _Study(head, before, now, False)
        elif role == "teach":
            kept.drop(spare)
            kept.put(study.changed.values())
    if role == "teach":
        stale = [lesson for lesson in study.lessons() if lesson.used_at < now - RENEW_S]
        kept.renew([one for one in stale if one.key == head.key or one.kind == "text"], now)
    return study.learned


def _room_for(kept: Lessons, head: Sighting, growth: int) -> list[Lesson] | None:
    """What has to go: the key's own oldest lessons, of those that taught nothing. None if full."""
    if growth <= 0:
        return []
    bounds = limits.KEY_BYTES, limits.GROUP_BYTES, limits.ALL_BYTES
    sizes = kept.sizes(head.key, head.group)
    excess = growth + max(size - bound for size, bound in zip(sizes, bounds, strict=True))
    spare, in_use = [], set(head.names)
    for lesson in sorted(kept.of_key(head.key), key=lambda one: one.used_at) if excess > 0 else ():
        if excess > 0 and not lesson.tries and lesson.name not in in_use:
            spare.append(lesson)
            excess -= lesson.size
    return None if excess > 0 else spare


class _Study:
    def __init__(self, head: Sighting, before: list[Lesson], now: float, teaches: bool) -> None:
        self._head, self._now, self._teaches = head, now, teaches
        self._about: dict[bytes, dict[str, Lesson]] = defaultdict(dict)
        for lesson in before:
            self._about[lesson.name][lesson.key] = lesson
        self.changed: dict[bytes, Lesson] = {}
        self.growth = 0  # in bytes
        verdicts = self._files() | self._entries()
        self.learned = Learned(
            tuple((line, tuple(sorted(spans))) for line, spans in sorted(self._lines().items())),
            frozenset(text for text, shared in verdicts.items() if shared),
            frozenset(text for text, shared in verdicts.items() if not shared),
        )

    def lessons(self) -> list[Lesson]:
        return [lesson for by_key in self._about.values() for lesson in by_key.values()]

    def _of(self, name: bytes) -> list[Lesson]:
        return list(self._about[name].values())

    def _own(self, name: bytes, kind: Kind) -> Lesson:
        head, now = self._head, self._now
        blank = Lesson(name, head.key, head.group, head.holder, kind, now, now)
        return self._about[name].get(head.key, blank)

    def _may_write(self, name: bytes) -> bool:
        by_key = self._about[name]
        return self._teaches and (self._head.key in by_key or len(by_key) < limits.PER_NAME)

    def _write(self, lesson: Lesson | None) -> None:
        if lesson and self._may_write(lesson.name) and lesson not in self._of(lesson.name):
            was = self._about[lesson.name].get(lesson.key)
            self.growth += lesson.size - (was.size if was else 0)
            lesson = replace(lesson, used_at=self._now)
            self._about[lesson.name][lesson.key] = self.changed[lesson.name] = lesson

    def _lines(self) -> dict[str, set[Span]]:
        lines: dict[str, set[Span]] = {}
        for text in self._head.texts:
            if varying.has_never_varied(text, self._about[text.name].values()):
                continue
            self._write(varying.study(text, self._own(text.name, "text"), self._of(text.name)))
            lines |= varying.by_line(text, varying.known(text, self._of(text.name)))
        return lines

    def _files(self) -> dict[str, bool]:
        files = self._head.files
        for file in files:
            self._write(sharing.study_file(file, self._head, self._own(file.name, "file")))
        about = [self._of(file.name) for file in files]
        return sharing.shared_files(files, about, self._head.holder)

    def _entries(self) -> dict[str, bool]:
        verdicts: dict[str, bool] = {}
        for found in self._head.lists:
            name, own = found.name, self._own(found.name, "list")
            self._write(
                own := sharing.study_list(found, own, self._of(name), self._may_write(name))
            )
            if shared := sharing.shared_entries(found, own):
                verdicts |= {entry: number in shared for number, entry in found.entries.items()}
        return verdicts
