"""What is given to the learner of one head, and what it answers."""

from functools import cached_property

from msgspec import Struct

from permafrost.learning.values import Span


class Text(Struct, frozen=True):
    """A stretch of a head in which values may vary.

    `blanked` is as long as `text`, with `values.EXPLAINED` over each value known by its shape.
    A text that is too short to be told from others is known by its `setting` too.
    """

    text: str
    blanked: str
    setting: tuple[str, ...] = ()
    tool: str = ""  # the name of the one that it describes


class File(Struct, frozen=True):
    """An instruction file without its heading. A `personal` one is compared with nobody else's."""

    text: str
    personal: bool = False


class Entries(Struct, frozen=True):
    """A list, such as that of the skills. Lists with the same `title` are compared."""

    title: str
    entries: tuple[str, ...]


class Observed(Struct, frozen=True):
    """`place` is the working directory."""

    texts: tuple[Text, ...] = ()
    files: tuple[File, ...] = ()
    lists: tuple[Entries, ...] = ()
    place: str = ""


class Learned(Struct, frozen=True, dict=True, cache_hash=True):
    """What is known about one head. All of its text is that head's own."""

    lines: tuple[tuple[str, tuple[Span, ...]], ...] = ()
    shared: frozenset[str] = frozenset()
    personal: frozenset[str] = frozenset()

    @cached_property
    def _spans(self) -> dict[str, tuple[Span, ...]]:
        return dict(self.lines)

    def spans(self, line: str) -> tuple[Span, ...]:
        """Where a line, without its line feed, holds values that vary. They are in order."""
        return self._spans.get(line, ())

    def has_a_line_of(self, text: str) -> bool:
        return bool(self.lines) and not self._spans.keys().isdisjoint(text.split("\n"))

    def shares(self, text: str) -> bool | None:
        """Whether the group shares a file or an entry. None if there is nothing to go by yet."""
        text = text.strip()
        return True if text in self.shared else False if text in self.personal else None


NOTHING_LEARNED = Learned()
