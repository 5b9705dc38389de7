"""Makes the start of a prompt the same for every developer and repository.

Instructions and tools stay where they are, less what varies in them. The first user message then
has what is shared, from the most widely to the least, and after that the personal part.
"""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import gathering, ordering, wording
from permafrost.align.head import billing_blocks, is_context, run_on
from permafrost.align.lifting import Lifter
from permafrost.align.pieces import Piece, Place, Text, cut_texts, joined
from permafrost.align.state import Context, Draft
from permafrost.align.values import NAME, Finder, finder_for
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import Block, Turn, parse_tools, text_block, text_of, with_text
from permafrost.dialects.prompt import Prompt

_MAX_BLOCKS = 256  # a head of more is left as it is
_WRAPPED = re.compile(r"(<([\w-]+)>\n).*(\n</\2>\s*)", re.DOTALL)


class Rank(IntEnum):
    """The order of the first user message. The personal part begins at `OWN_FILES`."""

    LISTS = auto()
    INSTRUCTIONS = auto()
    NAMES = auto()
    FILES = auto()
    SERVERS = auto()
    OWN_FILES = auto()
    OWN_ENTRIES = auto()
    FULL_FORMS = auto()
    OTHER = auto()


class Part(Struct, frozen=True):
    """A block to be, and the client's block whose other fields it keeps."""

    rank: Rank
    pieces: Sequence[Piece]
    block: Block | None = None


def share(draft: Draft, context: Context) -> Draft:
    prompt = draft.prompt
    first = next((n for n, turn in enumerate(prompt.opening) if turn.role == "user"), None)
    blocks = len(prompt.system) + sum(len(turn.blocks) for turn in prompt.opening)
    if first is None or blocks > _MAX_BLOCKS:
        return draft
    prompt, cuts = gathering.gathered(prompt, context.places, context.rules)
    draft = replace(draft, prompt=prompt, added=replace(draft.added, cuts=cuts))
    return _shared(draft, first, finder_for(prompt, context))


def _shared(draft: Draft, first: int, finder: Finder) -> Draft:
    prompt, opening = draft.prompt, list(draft.prompt.opening)
    billing, asking = billing_blocks(prompt), opening[first]
    head = _Head(prompt, finder)

    system = billing + head.instructions(prompt.system[len(billing) :])
    tools = head.lifter.tools(prompt.tools, head.size)
    ahead = [turn.with_blocks(head.instructions(turn.blocks)) for turn in opening[:first]]
    context = list(takewhile(lambda block: is_context(asking, block), asking.blocks))
    head.add_context(context)
    later = [left for turn in opening[first + 1 :] if (left := head.without_lists(turn))]
    blocks, shared = head.first_message()
    blocks = run_on(blocks, asking.blocks[len(context) :], prompt.dialect)

    moved = [text for _, text in head.lifter.full_forms] + head.lists
    counts = {"blocks_relocated": len(moved), "relocated_chars": sum(map(len, moved))}
    done = draft.edited(
        system=system,
        tools=tools,
        opening=[*ahead, asking.with_blocks(blocks), *later],
    )
    return replace(done, counts={**draft.counts, **counts}, shared_blocks=shared)


class _Head:
    """Is given a head's parts in the order of the prompt, and gathers the first user message."""

    def __init__(self, prompt: Prompt, finder: Finder) -> None:
        turns = [b for turn in prompt.opening for b in turn.blocks if is_context(turn, b)]
        texts = [text_of(block) for block in prompt.system + turns]
        self.finder, self.rules = finder, finder.rules
        self.doubted = self.rules.in_doubt(texts)
        self.size = len(prompt.tools.json) + sum(map(len, texts))
        self.lifter = Lifter(finder, self._names_in(texts) | _names_in_tools(prompt.tools.json))
        self.parts: list[Part] = []
        self.lists: list[str] = []
        self.files_given: list[str] = []
        self.files_sent: list[str] = []

    def instructions(self, blocks: list[Block]) -> list[Block]:
        done = []
        for block, given in zip(blocks, self._cut(blocks, "system"), strict=True):
            pieces = ordering.files_in_order(given.pieces, self.finder.learned.shares)
            self.files_given += ordering.headings(given.pieces)
            self.files_sent += ordering.headings(pieces)
            pieces = [self._common_entries(piece) for piece in pieces]
            ahead = takewhile(lambda piece: not (piece.kind == "file" and piece.personal), pieces)
            shared = self._can_share(list(ahead), "system")
            text = self.lifter.lifted(pieces, shared)
            done.append(block if text == given.text else with_text(block, text))
        return done

    def add_context(self, blocks: list[Block]) -> None:
        for block, given in zip(blocks, self._cut(blocks), strict=True):
            self.files_given += ordering.headings(given.pieces)
            self.parts += self._parts(block, given)

    def without_lists(self, turn: Turn) -> Turn | None:
        """A system turn that follows the task. None if nothing is left of it."""
        if turn.role != "system":
            return turn
        blocks, before = [], len(self.lists)
        for block, given in zip(turn.blocks, self._cut(turn.blocks), strict=True):
            left = self._take_lists(given.pieces)
            if len(left) == len(given.pieces):
                blocks.append(block)
            elif text := joined(left).lstrip("\n"):
                blocks.append(with_text(block, text))
        return (
            turn.with_blocks(blocks) if blocks or turn.extras or before == len(self.lists) else None
        )

    def first_message(self) -> tuple[list[Block], int]:
        """Its blocks ahead of the task, and how many of them are shared."""
        parts = _in_one_wrapper(sorted(self.parts, key=lambda part: part.rank))
        sent = self.files_sent + [name for part in parts for name in ordering.headings(part.pieces)]
        shared = [
            _with(p.block, self.lifter.lifted(p.pieces)) for p in parts if p.rank < Rank.OWN_FILES
        ]
        said = self.lifter.paragraphs() + ordering.about_precedence(self.files_given, sent)
        own = parts[len(shared) :] + [_reminder(Rank.FULL_FORMS, "\n".join(said))] * bool(said)
        own.sort(key=lambda part: part.rank)
        return shared + [_with(part.block, joined(part.pieces)) for part in own], len(shared)

    def _names_in(self, texts: list[str]) -> set[str]:
        """What one developer alone has must not change the names that all get."""
        if not any(map(NAME.search, texts)):
            return set()
        cut = cut_texts(texts, "opening", self.rules, self.doubted)
        shared = [piece.text for text in cut for piece in text.pieces if not piece.personal]
        return {name for text in shared for name in NAME.findall(text)}

    def _parts(self, block: Block, given: Text) -> Iterator[Part]:
        pieces, wrapped = given.pieces, _WRAPPED.fullmatch(given.text)
        inside = _inside(pieces, len(wrapped[1]), len(wrapped[3])) if wrapped else []
        if not (wrapped and inside):
            yield Part(Rank.OTHER, pieces, block)
            return
        opens, closes = Piece("prose", wrapped[1]), Piece("prose", wrapped[3])
        left = self._take_lists(inside)
        files, rest = ordering.files_apart(left, self.finder.learned.shares, self._can_share)
        if files:
            yield Part(Rank.FILES, [opens, *files, closes], block)
        if joined(rest).strip():
            rank = Rank.OWN_FILES if ordering.headings(rest) else self._rank(rest)
            whole = rest == inside
            yield Part(rank, pieces if whole else [opens, *_stripped(rest), closes], block)

    def _rank(self, pieces: Sequence[Piece]) -> Rank:
        """Text is shared only if all of it is known, and some is more than a passing fact."""
        said = [piece for piece in pieces if piece.text.strip()]
        if any(p.personal or p.kind not in ("section", "list") for p in said):
            return Rank.OTHER
        changes = {"data" if p.kind == "list" else p.rule and p.rule.change for p in said}
        for change, rank in _BY_CHANGE.items():
            if change in changes and self._can_share(pieces):
                return rank
        return Rank.OTHER

    def _take_lists(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The pieces that are left. The lists become parts of their own."""
        left: list[Piece] = []
        for piece in pieces:
            moves = piece.kind == "list" and (not piece.rule or piece.rule.moves_from == "opening")
            if not moves or wording.REMINDER_TAG.search(piece.text):
                left.append(piece)
                continue
            if left:
                left[-1] = left[-1].saying(left[-1].text.rstrip("\n"))
            self.lists.append(piece.text)
            common = self._common_entries(piece)
            rank = Rank.LISTS if "\n- " in piece.text else Rank.NAMES
            self.parts.append(
                _reminder(rank if self._can_share([common]) else Rank.OWN_ENTRIES, common)
            )
        return left

    def _common_entries(self, piece: Piece) -> Piece:
        if piece.kind != "list" or wording.REMINDER_TAG.search(piece.text):
            return piece
        common, own = ordering.entries_apart(
            piece, self.finder.learned.shares, self.finder.names_a_home
        )
        if own:
            self.parts.append(_reminder(Rank.OWN_ENTRIES, f"{ordering.MORE_ENTRIES}\n{own}"))
        return common

    def _can_share(self, pieces: Sequence[Piece], place: Place = "opening") -> bool:
        text = Lifter(self.finder).lifted(pieces)
        return self.finder.personal_from(text, place) == len(text)

    def _cut(self, blocks: list[Block], place: Place = "opening") -> Sequence[Text]:
        return cut_texts([text_of(block) for block in blocks], place, self.rules, self.doubted)


_BY_CHANGE = {"rules": Rank.SERVERS, "data": Rank.NAMES, "instruction": Rank.INSTRUCTIONS}


@memoised(len)
def _names_in_tools(tools: bytes) -> frozenset[str]:
    return frozenset(n for tool in parse_tools(tools) for n in NAME.findall(tool.description))


def _with(block: Block | None, text: str) -> Block:
    if block is None:
        return text_block(text)
    return block if text == text_of(block) else with_text(block, text)


def _reminder(rank: Rank, said: Piece | str) -> Part:
    piece = Piece("prose", said) if isinstance(said, str) else said
    ends = Piece("prose", f"{wording.OPEN}\n"), Piece("prose", f"\n{wording.CLOSE}")
    return Part(rank, [ends[0], piece, ends[1]])


def _in_one_wrapper(parts: Sequence[Part]) -> list[Part]:
    """Shared neighbours that have no block of the client's need only one pair of tags."""
    done: list[Part] = []
    for part in parts:
        if done and done[-1].block is part.block is None and part.rank < Rank.OWN_FILES:
            pieces = [*done.pop().pieces[:-1], Piece("prose", "\n\n"), *part.pieces[1:]]
            part = replace(part, pieces=pieces)
        done.append(part)
    return done


def _inside(pieces: Sequence[Piece], opens: int, closes: int) -> list[Piece]:
    """Without so many characters of prose at each end. Empty if those are not prose."""
    inside = list(pieces)
    if inside[0].kind != "prose" or inside[-1].kind != "prose":
        return []
    if len(inside[0].text) < opens or len(inside[-1].text) < closes:
        return []
    inside[0] = Piece("prose", inside[0].text[opens:])
    inside[-1] = Piece("prose", inside[-1].text[:-closes])
    return [piece for piece in inside if piece.text]


def _stripped(pieces: Sequence[Piece]) -> list[Piece]:
    said = [n for n, piece in enumerate(pieces) if piece.text.strip()]
    kept = list(pieces[said[0] : said[-1] + 1])
    kept[0] = kept[0].saying(kept[0].text.lstrip("\n"))
    kept[-1] = kept[-1].saying(kept[-1].text.rstrip("\n"))
    return kept
