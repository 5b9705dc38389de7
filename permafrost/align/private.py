"""Keeps the cache from answering guesses about what a developer typed, or their personal context.

A marker goes ahead of the first thing that is personal. What stands before it is sealed.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from permafrost.align import wording
from permafrost.align.head import billing_blocks, run_on
from permafrost.align.pieces import Place, cut_texts
from permafrost.align.rules import Rules
from permafrost.align.scope import CacheScope
from permafrost.align.state import Context, Draft
from permafrost.align.values import NAME, Finder, finder_for
from permafrost.dialects import front, rawjson
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import (
    Block,
    Tool,
    Tools,
    is_text,
    parse_tools,
    text_block,
    text_of,
    with_text,
)
from permafrost.dialects.targets import DIALECTS

# The fewest characters that a seal covers before another begins: at the edge of a file or a list,
# and at a paragraph of the instructions. Much less could be guessed a stretch at a time.
_AT_AN_EDGE, _IN_PROSE = 1024, 8192
_PARAGRAPH = re.compile(r"\n\n+(?=[^\n])")

# For each text, the lines to put in, by their places.
Lines = list[dict[int, str]]


def mark(draft: Draft, context: Context) -> Draft:
    prompt, scope = draft.prompt, context.scope
    finder, billing = finder_for(prompt, context), billing_blocks(prompt)
    # Going direct, the client's own id or salt would have kept all of its instructions apart.
    has_an_id = bool(DIALECTS[prompt.dialect].user_ids(prompt.fields))
    apart = has_an_id or rawjson.is_given(prompt.fields, "cache_salt")
    system, done = _in_instructions(prompt.system[len(billing) :], scope, finder, apart)
    opening = list(prompt.opening)
    for number, turn in enumerate(opening):
        if done:
            break
        if turn.role in ("system", "developer"):
            blocks, done = _in_instructions(turn.blocks, scope, finder, apart)
        else:
            shared, rest = turn.blocks[: draft.shared_blocks], turn.blocks[draft.shared_blocks :]
            ahead = [*_sealed_blocks(shared, scope, finder), text_block(scope.marker())]
            blocks, done = run_on(ahead, rest, prompt.dialect), True
        opening[number] = turn.with_blocks(blocks)
    tools, own = prompt.tools, _not_stock(prompt.tools.json)
    # A provider's own tool has no description to hold a marker.
    if not done or any(tools[number].runs_at_the_provider for number in own):
        system.append(text_block(scope.marker()))
    if own:
        tools = Tools([_guarded(t, scope) if n in own else t for n, t in enumerate(tools)])
    return draft.edited(system=billing + system, tools=tools, opening=opening)


def marked_tool(tool: Tool, scope: CacheScope) -> Tool:
    """A tool has a marker of its own, since a server may render it ahead of the system prompt."""
    if _has_a_home(tool) and not tool.runs_at_the_provider:
        return Tool.of(front.in_description(tool, scope.marker()))
    return tool


@memoised(len)
def _not_stock(tools: bytes) -> frozenset[int]:
    """The numbers of those that name a home, or had a value lifted out of them."""
    return frozenset(
        number
        for number, tool in enumerate(parse_tools(tools))
        if _has_a_home(tool) or (not tool.runs_at_the_provider and NAME.search(tool.description))
    )


def _guarded(tool: Tool, scope: CacheScope) -> Tool:
    if _has_a_home(tool):
        return marked_tool(tool, scope)
    return Tool.of(front.in_description(tool, scope.seal(tool.json.decode())))


def _has_a_home(tool: Tool) -> bool:
    return _names_a_home(tool.json)


@memoised(len)
def _names_a_home(json: bytes) -> bool:
    if not any(part in json for part in (b"home", b"Users", b"root", b"\\u00")):
        return False
    return wording.has_a_home(rawjson.unescaped(json))


def _in_instructions(
    blocks: list[Block], scope: CacheScope, finder: Finder, apart: bool
) -> tuple[list[Block], bool]:
    """The blocks with their seals, and whether they have the marker too."""
    shared: list[str] = []
    personal = ""
    for block in blocks:
        if personal or not is_text(block):
            break
        text = text_of(block)
        end = finder.personal_from(text, "system")
        shared.append(text[:end])
        personal = text[end:]
    texts = shared
    if apart or not _is_plain(shared, finder):
        texts = [
            *map(_with_lines, shared, _seals(tuple(shared), "system", scope.secret, finder.rules))
        ]
    rest = blocks[len(texts) :]
    if personal:
        texts[-1] += f"{scope.marker()}\n{personal}"
    elif rest:
        rest = [text_block(scope.marker()), *rest]
    done = [b if t == text_of(b) else with_text(b, t) for b, t in zip(blocks, texts, strict=False)]
    return done + rest, bool(personal or rest)


def _is_plain(texts: list[str], finder: Finder) -> bool:
    """Such instructions are no more widely shared than going direct, and a seal would only cost."""
    cut = cut_texts(texts, "system", finder.rules, set())
    kinds = {piece.kind for text in cut for piece in text.pieces}
    return kinds.isdisjoint({"file", "list"}) and not any(map(NAME.search, texts))


def _sealed_blocks(blocks: list[Block], scope: CacheScope, finder: Finder) -> Iterator[Block]:
    """A seal at the start of a reminder is a block of its own, so that it stays a reminder."""
    texts = tuple([text_of(block) for block in blocks])
    lines = _seals(texts, "opening", scope.secret, finder.rules)
    for block, text, seals in zip(blocks, texts, map(dict, lines), strict=True):
        if first := seals.pop(0, ""):
            yield text_block(first)
        yield with_text(block, _with_lines(text, seals)) if seals else block


@memoised(lambda texts, *_: sum([300 + 2 * len(text) for text in texts]))
def _seals(texts: tuple[str, ...], place: Place, secret: bytes, rules: Rules) -> Lines:
    """Each covers all up to the next. Where one begins depends only on what is before it."""
    stretches: list[tuple[int, int, list[str]]] = []
    size = 0
    for number, text in enumerate(texts):
        starts = _starts(text, place, rules)
        for start, end in pairwise([*sorted(starts), len(text)]):
            if wording.is_only_wrapping(said := text[start:end]):
                continue
            if not stretches or size >= starts[start]:
                stretches.append((number, start, []))
                size = 0
            stretches[-1][2].append(said.strip("\n"))
            size += len(said)
    lines: Lines = [{} for _ in texts]
    anybody = CacheScope(secret, "")
    for number, start, covered in stretches:
        lines[number][start] = anybody.seal(rawjson.encode(covered).decode())
    return lines


def _starts(text: str, place: Place, rules: Rules) -> dict[int, int]:
    """The lines at which a seal may stand, each with how much the one before must cover."""
    starts, at, after_an_edge = {0: _AT_AN_EDGE}, 0, False
    (cut,) = cut_texts([text], place, rules, set())
    for piece in cut.pieces:
        is_edge = piece.kind in ("file", "list")
        begins = at + len(piece.text) - len(piece.text.lstrip("\n"))
        # A reminder's opening tag and lead-in are sealed with what they introduce.
        introduced = place == "opening" and len(starts) == 1 and not after_an_edge
        if (is_edge or after_an_edge) and text[begins - 1 : begins] == "\n" and not introduced:
            starts[begins] = _AT_AN_EDGE
        if piece.kind == "prose" and place == "system":
            ends = (at + match.end() for match in _PARAGRAPH.finditer(piece.text))
            starts |= {end: _IN_PROSE for end in ends if end not in starts}
        at, after_an_edge = at + len(piece.text), is_edge
    return starts


def _with_lines(text: str, lines: dict[int, str]) -> str:
    edges = pairwise([0, *sorted(lines), len(text)])
    first, *parts = [(start, text[start:end]) for start, end in edges]
    return first[1] + "".join(f"{lines[start]}\n{part}" for start, part in parts)
