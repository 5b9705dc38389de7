"""Takes what varies out of shared text. A constant name stays, and the full form follows later."""

from collections.abc import Collection, Sequence

from permafrost.align import notes, wording
from permafrost.align.pieces import Piece
from permafrost.align.values import Finder, Value
from permafrost.dialects.parts import Tool, Tools

LEAD = "In full, as if written where these names stand above:"

# A lifted line is sent twice. Past this many characters, that may add a quarter to its text.
_ALWAYS_AFFORDABLE = 2000


class Lifter:
    """Names are numbered by kind, in the order of the prompt, so that like heads get like names."""

    def __init__(self, finder: Finder, taken: Collection[str] = ()) -> None:
        """`taken` are the names that the head already holds."""
        self.finder = finder
        self._taken = taken
        self._counts: dict[str, int] = {}
        self.full_forms: list[tuple[str, str]] = []

    def paragraphs(self) -> list[str]:
        forms = [f"{names}:\n{text}" for names, text in self.full_forms]
        return [LEAD, *forms] if forms else []

    def lifted(self, pieces: Sequence[Piece], shared: bool = True) -> str:
        """A personal section goes whole. One that ends the text leaves it as others have it.

        Text that will not be `shared` keeps what is personal by its shape alone.
        """
        done: list[str] = []
        for number, piece in enumerate(pieces):
            if not _goes_whole(piece, shared):
                done.append(piece.text if _is_left_alone(piece) else self._lines(piece, shared))
            elif number and number + 1 == len(pieces) and _stands_alone(done[-1]):
                self.full_forms.append(("At the end of the instructions", piece.text))
                done[-1] = done[-1].rstrip("\n")
            else:
                done.append(self._name("text"))
                self.full_forms.append((done[-1], piece.text))
        return "".join(done)

    def tools(self, tools: Tools, head_size: int) -> Tools:
        """A model reads a definition as one line, so that is the full form."""
        numbers = self.finder.tools_to_read(tools)
        found = {n: lines for n in numbers if (lines := self._in_tool(tools[n]))}
        copied = sum([len(tools[n].json) for n in found]) // 2
        if not (found and _is_affordable(copied, head_size)):
            return tools
        done = list(tools)
        for number, lines in found.items():
            named = [self._named(line, values) for line, values in lines]
            names = ", ".join(name for _, names in named for name in names)
            self.full_forms.append((names, notes.definition(tools[number])))
            done[number] = tools[number].described("\n".join(line for line, _ in named))
        return Tools(done)

    def _in_tool(self, tool: Tool) -> list[tuple[str, list[Value]]]:
        if tool.deferred or tool.runs_at_the_provider:
            return []
        piece = Piece("prose", tool.description)
        found = self.finder.in_piece(piece).values()
        # A date alone costs a group one miss a day, which is less than a copy for everyone.
        worth_it = any(v.kind not in ("date", "name") for values in found for v in values)
        return list(self.finder.in_lines(piece)) if worth_it else []

    def _lines(self, piece: Piece, shared: bool) -> str:
        if not (found := self.finder.in_piece(piece)):
            return piece.text
        lines = piece.text.split("\n")
        lifted = {
            number: values
            for number in sorted(found)
            if (values := [v for v in found[number] if shared or not v.personal])
            if _is_inert(lines[number])
        }
        if not _is_affordable(sum(len(lines[number]) for number in lifted), len(piece.text)):
            return piece.text
        for number, values in lifted.items():
            line = lines[number]
            lines[number], names = self._named(line, values)
            self.full_forms.append((", ".join(names), line))
        return "\n".join(lines)

    def _named(self, line: str, values: list[Value]) -> tuple[str, list[str]]:
        names, text, done = [], "", 0
        for start, end, kind in values:
            names.append(self._name(kind))
            text += line[done:start] + names[-1] + "/" * (kind == "folder")
            done = end
        return text + line[done:], names

    def _name(self, kind: str) -> str:
        while True:
            self._counts[kind] = self._counts.get(kind, 0) + 1
            if (name := f"<{kind} {self._counts[kind]}>") not in self._taken:
                return name


def _goes_whole(piece: Piece, shared: bool) -> bool:
    moves = (piece.personal and shared) or bool(piece.rule and piece.rule.moves_from == "system")
    return piece.kind == "section" and moves and _is_inert(piece.text)


def _is_inert(text: str) -> bool:
    """Text that could close its wrapper stays where it is."""
    return not wording.REMINDER_TAG.search(text)


def _is_left_alone(piece: Piece) -> bool:
    """The marker goes ahead of a personal piece that stays, so no value in it matters."""
    return piece.personal or piece.kind == "quoted"


def _stands_alone(before: str) -> bool:
    return before.endswith("\n\n") and bool(before.strip()) and not before.rstrip().endswith(":")


def _is_affordable(copied: int, size: int) -> bool:
    return copied <= max(_ALWAYS_AFFORDABLE, size // 4)
