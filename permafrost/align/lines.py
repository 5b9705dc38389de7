"""Finds runs of lines by their patterns, in time that is linear in the text.

RE2 never backtracks, and here no pattern can match past the end of its line. A text is searched as
bytes, in a few calls for each section, because every call lets go of the interpreter's lock.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import re2  # type: ignore[import-untyped]

from permafrost.settings.reader import Verbatim

MAX_STARTS = 8  # lines, which is as far as a pattern can look ahead and find nothing
MAX_STEPS = 4096

Pattern = Any  # RE2 comes with no types
PatternError: type[Exception] = re2.error

_NEWLINE = r"$\C"  # any byte, where a line ends
_END_OF_REMINDER = "</system-reminder>.*"
_NEAR_LINES, _GAP_LINES, _GAP_BYTES = 9, 62, 64 * 1024
_UNSET = Verbatim("")


@dataclass(frozen=True, kw_only=True)
class Part:
    """The lines of `starts` stand one after another. Those of any other field are alternatives."""

    starts: Verbatim
    continues: Verbatim = _UNSET


@dataclass(frozen=True, kw_only=True)
class Form(Part):
    """One way in which a section is written."""

    then: tuple[Part, ...] = ()
    entries: Verbatim = _UNSET
    other_text: Verbatim = _UNSET
    ends_before: Verbatim = _UNSET
    ends_with: Verbatim = _UNSET
    needs: Verbatim = _UNSET
    file: bool = False


def options(across_lines: bool = False) -> Any:
    chosen = re2.Options()
    chosen.never_nl, chosen.never_capture, chosen.longest_match = not across_lines, True, True
    chosen.log_errors = False
    return chosen


@lru_cache(256)
def compiled(pattern: str, across_lines: bool = False) -> Pattern:
    return re2.compile(encoded(pattern), options(across_lines))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def each_line(patterns: str) -> list[str]:
    return patterns.rstrip("\n").split("\n")


def any_line(patterns: Iterable[str]) -> Pattern:
    """Matches a line that fits one of them."""
    return compiled(f"(?m)^{_any(patterns)}$")


def any_start(forms: Iterable[Part]) -> Pattern:
    """Matches the lines with which one of them starts."""
    return any_line(_in_turn(form.starts) for form in forms)


def _any(patterns: Iterable[str]) -> str:
    choices = "|".join(f"(?:{pattern})" for pattern in patterns if pattern)
    return f"(?:{choices})" if choices else r"[^\x00-\x{10ffff}]"


def _in_turn(starts: str) -> str:
    return _NEWLINE.join(f"(?:{line})" for line in each_line(starts))


def _run(continues: str) -> str:
    return f"(?:{_NEWLINE}{_any(each_line(continues))}$)*"


class Sieve:
    """Tests single lines. Most are ruled out by their first bytes, with no call to RE2."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [(*_range(each), each) for each in map(compiled, filter(None, patterns))]

    def __call__(self, line: str) -> bool:
        data = encoded(line)
        for low, high, pattern in self._patterns:
            if low <= data <= high and pattern.fullmatch(data):
                return True
        return False


def _range(pattern: Pattern) -> tuple[bytes, bytes]:
    try:
        low, high = pattern.possiblematchrange(16)
    except re2.error:
        return b"", b"\xff"
    return low, high


class _Compiled:
    """A form's patterns. Nothing but a quotation goes on past the end of a reminder."""

    def __init__(self, form: Form, quotes: bool) -> None:
        def optional(patterns: str) -> Pattern:
            return any_line(each_line(patterns)) if patterns else None

        stops = [*each_line(form.ends_before), "" if quotes else _END_OF_REMINDER]
        parts = _any(f"{_in_turn(part.starts)}${_run(part.continues)}" for part in form.then)
        self.starts = any_start([form])
        self.run: Pattern = form.continues and compiled(f"(?m){_run(form.continues)}")
        self.then = compiled(f"(?m)(?:(?:{_NEWLINE}){{1,2}}{parts})*") if form.then else None
        self.stop = any_line(stops) if any(stops) else None
        self.entries, self.other_text = optional(form.entries), optional(form.other_text)
        self.last, self.needs = optional(form.ends_with), optional(form.needs)


class Matcher:
    """Of two forms that fit, the earlier wins. `quotes` are tried last, and hide what they hold."""

    def __init__(self, forms: Sequence[Form], quotes: Sequence[Form] = ()) -> None:
        self.count = len(forms)
        firsts = [each_line(form.starts)[0] for form in (*forms, *quotes)]
        self.forms = [_Compiled(form, False) for form in forms]
        self.forms += [_Compiled(form, True) for form in quotes]
        self.first_line = any_line(firsts)
        self.by_first_line = re2.Set.FullMatchSet(options())
        for pattern in firsts:
            self.by_first_line.Add(encoded(pattern))
        self.by_first_line.Compile()


class Scan:
    """One pass over a text. It gives up at more sections than a real text of that length has."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.steps = min(MAX_STEPS, 8 + len(data) // 64)
        self._ahead: dict[tuple[_Compiled, str], int] = {}
        self._failed_until: dict[_Compiled, int] = {}

    def find(self, matcher: Matcher, at: int, limit: int) -> Iterator[tuple[int, int, int]]:
        """The number of the form, and the start and end, of each section between the two."""
        while at < limit and self.steps > 0:
            if not (line := matcher.first_line.search(self._data, at, limit)):
                return
            self.steps -= 1
            start, end = line.span()
            for number in sorted(matcher.by_first_line.Match(line[0]) or ()):
                if found := self._end_of(matcher.forms[number], start, limit):
                    end = found
                    if number < matcher.count:
                        yield number, start, end
                    break
            at = end + 1

    def _end_of(self, form: _Compiled, start: int, limit: int) -> int | None:
        data = self._data
        if start < self._failed_until.get(form, 0):  # so that it reads no line twice
            return None
        if not (starts := form.starts.match(data, start, limit)):
            return None
        end: int = starts.end()
        if form.needs and not self._is_near(end, self._next(form, "needs", end + 1)):
            return None
        if not (form.run or form.then or form.last):
            return end
        limit = min(limit, self._next(form, "stop", end + 1) - 1)
        last = self._next(form, "last", end + 1)
        if form.last and last > limit:
            return None
        limit = min(limit, last - 1)
        if form.run:
            end = self._after_the_run(form, end, limit)
        if form.then:
            end = form.then.match(data, end, limit).end()
        if form.last and (form.run or form.then) and end < limit:
            self._failed_until[form] = end
            return None
        return self._line_end(last) if form.last else end

    def _is_near(self, end: int, line: int) -> bool:
        in_reach = line < min(len(self._data), end + _GAP_BYTES)
        return in_reach and self._data.count(b"\n", end, line) <= _NEAR_LINES

    def _after_the_run(self, form: _Compiled, start: int, limit: int) -> int:
        end: int = form.run.match(self._data, start, limit).end()
        while form.entries and self.steps > 0:
            if not (resumed := self._resumed(form, end, end == start, limit)):
                break
            self.steps -= 1
            end = form.run.match(self._data, self._line_end(resumed), limit).end()
        return end

    def _resumed(self, form: _Compiled, end: int, is_empty: bool, limit: int) -> int | None:
        """The line with which a list goes on after a blank one.

        A description may hold blank lines, so a list goes on if another entry follows on from its
        text. A list that has a heading or a lead-in of its own is another list.
        """
        data, first = self._data, end + 2
        if not data.startswith(b"\n\n", end):
            return None
        limit = min(limit, self._next(form, "other_text", first))
        if is_empty:
            return first if first < limit and self._line_end(first) > first else None
        entry = self._next(form, "entries", first)
        if not first < entry < min(limit, first + _GAP_BYTES):
            return None
        gap = data[first : entry - 1].split(b"\n")
        follows_on = gap[-1] and not gap[-1].startswith(b"#") and not gap[-1].endswith(b":")
        return entry if follows_on and len(gap) < _GAP_LINES else None

    def _next(self, form: _Compiled, kind: str, at: int) -> int:
        """Where the next such line starts, or else past the end. No stretch is searched twice."""
        found, pattern = self._ahead.get((form, kind), -1), getattr(form, kind)
        if found < at:
            line = pattern.search(self._data, at) if pattern and at <= len(self._data) else None
            found = self._ahead[form, kind] = line.start() if line else len(self._data) + 1
        return found

    def _line_end(self, at: int) -> int:
        end = self._data.find(b"\n", at)
        return len(self._data) if end < 0 else end
