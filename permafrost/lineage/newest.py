"""The text that a client adds after the model's latest reply, and what is remembered of it."""

import re
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh32_intdigest

from permafrost.dialects import rawjson
from permafrost.dialects.history import Numbers
from permafrost.dialects.parts import Block, Turn, is_text, results_of, text_of
from permafrost.dialects.prompt import Prompt

OPENING = -1  # in place of a turn's number
MAX_PIECES = 4096
MAX_SECTIONS = 64
QUOTED = 120  # characters

_LONG_LINE = 600
_CLAUSE = re.compile(r".{24,400}?[.,;]|.{1,400}", re.DOTALL)
_TITLE = re.compile(
    r"#{1,6} \S.*|<[A-Za-z][\w -]*(?: [^<>]*)?>|\[[^\]]+\]|\*\*[^*]+\*\*:?|[=-]{2,} ?\w.*[=-]{2}"
    r"|[A-Z][\w ]{2,40}:"
)
_CLOSING_TAG = re.compile(r"</[\w-]+>")


class Copy(Struct, frozen=True):
    """Hashes of the pieces and sections of the text in the turns from `start` to the next reply.

    It follows the reply `reply`. `in_a_row` counts it and the like copies that came just before.
    """

    start: int
    reply: int
    pieces: Numbers
    sections: Numbers
    in_a_row: int = 1


class Newest(Struct, frozen=True):
    """The turns from `start` have `size` bytes, of which `own` are no tool's result.

    `history` is the size of all turns. `copy` is of the latest long text, in whatever turn, and
    is never stored.
    """

    start: int = OPENING
    reply: int = 0
    size: int = 0
    own: int = 0
    history: int = 0
    copy: Copy | None = None

    @property
    def held_bytes(self) -> int:
        return 4 * (len(self.copy.pieces) + len(self.copy.sections)) if self.copy else 0


class Piece(NamedTuple):
    """A line, or a clause of a long one."""

    digest: int
    size: int
    text: str


class Passage(NamedTuple):
    """From one heading or tag to the next, within the `block`th text."""

    block: int
    title: str
    pieces: list[Piece]

    @property
    def digest(self) -> int:
        return xxh32_intdigest(array("I", [piece.digest for piece in self.pieces]).tobytes())


def span(prompt: Prompt, roles: bytes, start: int) -> list[Turn]:
    """The turns from `start` up to the next reply, as they now stand."""
    if start == OPENING:
        return prompt.opening
    end = roles.find(b"a", start)
    return [t for n in range(start, len(roles) if end < 0 else end) for t in prompt.history.at(n)]


def own_blocks(prompt: Prompt, turns: list[Turn]) -> list[Block]:
    """The text that is no tool's result. Only Chat spells a result as a block of text."""
    spoken = (turn for turn in turns if turn.role != "tool" or prompt.dialect != "chat")
    return [block for turn in spoken for block in turn.blocks if is_text(block)]


def texts_in(block: Block) -> list[str]:
    """Its text, or that of the result which it holds."""
    response = rawjson.object_at(rawjson.object_at(block, "functionResponse"), "response")
    output = block.get("output", rawjson.NULL)
    parts = rawjson.split_objects(output) if rawjson.is_array(output) else results_of(block)
    texts = [text_of(block), *(rawjson.string_at(part, "text") for part in parts)]
    texts += [rawjson.string_at(block, name) for name in ("content", "output")]
    return [*filter(None, texts + [rawjson.string_at(response, name) for name in response])]


def passages(texts: Iterable[str]) -> list[Passage]:
    """What lies past MAX_PIECES is left out, and past MAX_SECTIONS no heading counts."""
    found: list[Passage] = []
    room = MAX_PIECES
    for number, text in enumerate(texts):
        is_open = False
        for line in _pieces(text, room):
            if not room:
                return found
            room -= 1
            short = line.strip() if len(line) <= QUOTED else ""
            title = short if _TITLE.fullmatch(short) else ""
            if not found or ((title or not is_open) and len(found) < MAX_SECTIONS):
                found.append(Passage(number, title, []))
            data = line.encode(errors="replace")
            found[-1].pieces.append(Piece(xxh32_intdigest(data), len(data) + 1, line))
            is_open = not _CLOSING_TAG.fullmatch(short)
    return found


def _pieces(text: str, most: int) -> Iterator[str]:
    for line in text.split("\n", 2 * most)[: 2 * most]:
        if len(line) > _LONG_LINE:
            yield from (clause[0] for clause in _CLAUSE.finditer(line))
        elif line.strip():
            yield line.rstrip()


def digests(found: list[Passage]) -> Numbers:
    return array("I", [piece.digest for passage in found for piece in passage.pieces])
