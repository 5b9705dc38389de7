"""Folds late system text into its neighbour, so that no chat template can hoist, drop or refuse it.

The neighbour is the last tool result or the user's own text. A note that follows a tool result goes
the same way, because a user's turn there makes many templates drop the model's earlier reasoning.
What becomes of the turns between two replies depends on those turns alone, so it is the same in
every later request.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import takewhile

from msgspec import Raw
from msgspec.structs import replace

from permafrost.align.head import billing_blocks
from permafrost.align.notes import is_note
from permafrost.dialects import rawjson
from permafrost.dialects.chat import SYSTEM_ROLES, is_placeholder
from permafrost.dialects.history import History, Spelt
from permafrost.dialects.names import DialectName
from permafrost.dialects.parts import (
    MARKER,
    Block,
    Turn,
    blocks_of,
    changes_tools,
    is_text,
    text_block,
    text_of,
    with_text,
)
from permafrost.dialects.patches import patched
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.responses import RESPONSES
from permafrost.dialects.targets import DIALECTS
from permafrost.providers import Model

# A fence begins with a rare character, which no output can spell by halves in two blocks.
OPEN, CLOSE = "\u27e6system-reminder\u27e7", "\u27e6/system-reminder\u27e7"
_FENCE_HINTS = OPEN[0].encode(), rb"\u27e6", rb"\u27E6"
_SETTINGS, _SETTINGS_HINT = "output_config", b'"output_config"'
HINTS = *_FENCE_HINTS, _SETTINGS_HINT

_FENCE = re.compile(r"\u27e6(?=[^\w\u27e6]*+(?:system|\w{0,5}\Z))", re.IGNORECASE)
_FENCE_IN_JSON = re.compile(rb"(\\\\)|\\u27[eE]6|\xe2\x9f\xa6")  # it steps over escaped backslashes
_INERT = "&#x27E6;"
_BETWEEN_REPLIES = re.compile(rb"[^a]+")
_MAY_BE_SYSTEM = re.compile(rb"[s-]")  # a history's roles have no letter for `developer`
_GAP = "\n\n"

Edit = Callable[[list[Block]], list[Block]]


def fold(prompt: Prompt, model: Model) -> Prompt:
    """System turns ahead of every other turn are the rest of the system prompt, and join that."""
    system, opening, dialect = prompt.system, prompt.opening, prompt.dialect
    lead = list(takewhile(_is_folded, opening))
    if lead and len(lead) < len(opening):
        more = [block for turn in lead for block in turn.blocks if not is_placeholder(block)]
        billing = billing_blocks(prompt)
        system = billing + _joined(system[len(billing) :], _in_one(more))
        opening = opening[len(lead) :]
    if any(map(_is_folded, opening)):
        places = _folded([[turn] for turn in opening], [], dialect)
        opening = [turn for place in places for turn in place]
    history = _in_history(prompt.history, dialect)
    return replace(
        prompt, fields=_with_settings(prompt), system=system, opening=opening, history=history
    )


def _in_history(history: History, dialect: DialectName) -> History:
    def as_they_came(own: list[Turn]) -> list[list[Turn]]:
        return _folded([[turn] for turn in own], [], dialect)

    edits, known = dict(history.edits), dict[int, Spelt]()
    for run in _stretches(history):
        if run.stop <= len(history.indexed.roles) and history.edits.keys().isdisjoint(run):
            known |= patched(history, run, DIALECTS[dialect], fold, as_they_came)
            continue
        own = [history[number] for number in run]
        was = [history.edits.get(n, [turn]) for n, turn in zip(run, own, strict=True)]
        now = _folded(was, _notes_in(was, own), dialect)
        edits |= {n: new for n, old, new in zip(run, was, now, strict=True) if new != old}
    return replace(history, edits=edits, patched=known)


def _stretches(history: History) -> Iterator[range]:
    """Each run of turns between replies that may have a system turn, a note or a fence in it."""
    roles = history.roles
    found = {match.start() for match in _MAY_BE_SYSTEM.finditer(roles)} | history.edits.keys()
    wanted = sorted(found.union(*map(history.having, _FENCE_HINTS)))
    done = 0
    while (at := bisect_left(wanted, done)) < len(wanted):
        number = wanted[at]
        match = _BETWEEN_REPLIES.match(roles, number)
        done = match.end() if match else number + 1
        if match:
            yield range(roles.rfind(b"a", 0, number) + 1, done)


def _notes_in(places: list[list[Turn]], own: list[Turn]) -> list[Block]:
    """Those that this lineage has added. Text of the client's that looks like one is none."""
    theirs = [block.get("text") for turn in own for block in turn.blocks]
    blocks = [block for turns in places for turn in turns for block in turn.blocks]
    return [b for b in blocks if is_text(b) and b["text"] not in theirs and is_note(text_of(b))]


def _folded(places: list[list[Turn]], notes: list[Block], dialect: DialectName) -> list[list[Turn]]:
    """`places` has what stands for each of the client's turns between two replies."""
    done: list[list[Turn]] = [[] for _ in places]
    host: list[Turn] = []  # the place whose last turn takes what comes next
    waiting: list[Block] = []
    for turns, place in zip(places, done, strict=True):
        for turn in turns:
            is_ours = turn.blocks and all(block in notes for block in turn.blocks)
            if _is_folded(turn) or is_ours:
                waiting += _fenced(turn.blocks)
                continue
            own = _with_notes_in_results(_with_inert_outputs(turn, dialect), notes)
            if waiting and host:
                host[-1:] = _grown(host[-1], _in_one(waiting), dialect)
                waiting = []
            elif waiting and own.role == "user" and not any(map(_is_result, own.blocks)):
                own, waiting = own.with_blocks(_joined(_in_one(waiting), own.blocks)), []
            place.append(own)
            host = place
    if waiting and host:
        host[-1:] = _grown(host[-1], _in_one(waiting), dialect)
    elif waiting:
        done[-1].append(Turn.new("user", _in_one(waiting)))
    return done


def _fenced(blocks: list[Block]) -> list[Block]:
    """All the text in one fence, and then whatever else there is, such as an image."""
    others = [block for block in blocks if not (is_text(block) or is_placeholder(block))]
    text = "\n".join(filter(None, map(text_of, blocks)))
    if not text.strip():
        return others
    return [text_block(f"{OPEN}\n{_inert(text)}\n{CLOSE}") | _marker(blocks), *others]


def _with_settings(prompt: Prompt) -> rawjson.Object:
    """A system turn may change the effort from there on, which the request then has to say."""
    fields, history = prompt.fields, prompt.history
    later = [history[number] for number in history.having(_SETTINGS_HINT)]
    for turn in filter(_is_folded, [*prompt.opening, *later]):
        if changed := rawjson.object_at(turn.fields, _SETTINGS):
            settings = rawjson.object_at(fields, _SETTINGS) | changed
            fields = {**fields, _SETTINGS: rawjson.raw(settings)}
    return fields


def _joined(blocks: list[Block], more: list[Block]) -> list[Block]:
    """Text that meets text is one block, since engines differ in what they put between two."""
    if not (blocks and more and is_text(blocks[-1]) and is_text(more[0])):
        return blocks + more
    text = text_of(blocks[-1]) + _GAP + text_of(more[0])
    return [*blocks[:-1], with_text(blocks[-1] | more[0], text), *more[1:]]


def _in_one(blocks: list[Block]) -> list[Block]:
    """With the text first, so that it can join the text ahead of it."""
    texts = [block for block in blocks if is_text(block)]
    text = [text_block(_GAP.join(map(text_of, texts))) | _marker(texts)] if texts else []
    return text + [block for block in blocks if not is_text(block)]


def _grown(turn: Turn, more: list[Block], dialect: DialectName) -> list[Turn]:
    """The turn with these blocks at the end of its last result or text, if it can hold them."""
    if turn.role == "user" and turn.blocks and _is_result(turn.blocks[-1]):
        return [turn.with_blocks([*turn.blocks[:-1], _longer(turn.blocks[-1], more)])]
    grown = turn
    if turn.role == "user" or all(map(is_text, more)):
        grown = _edited(turn, dialect, lambda blocks: _joined(blocks, more))
    return [turn, Turn.new("user", more)] if grown == turn else [grown]


def _longer(result: Block, more: list[Block]) -> Block:
    """A cache marker belongs on the result, and not inside it."""
    plain = [rawjson.without(block, MARKER) for block in more]
    return _with_content(result, lambda blocks: _joined(blocks, plain)) | _marker(more)


def _with_notes_in_results(turn: Turn, notes: list[Block]) -> Turn:
    blocks: list[Block] = []
    for block in turn.blocks:
        if block in notes and blocks and _is_result(blocks[-1]):
            blocks[-1] = _longer(blocks[-1], _fenced([block]))
        else:
            blocks.append(block)
    return turn.with_blocks(blocks)


def _with_inert_outputs(turn: Turn, dialect: DialectName) -> Turn:
    """No tool's output may hold a fence, whether or not anything is folded into it."""

    def inert(blocks: list[Block]) -> list[Block]:
        return [*map(_inert_block, blocks)]

    if not any(hint in turn.json for hint in _FENCE_HINTS):
        return turn
    if turn.role != "user":
        return _edited(turn, dialect, inert)
    return turn.with_blocks([_with_content(b, inert) if _is_result(b) else b for b in turn.blocks])


def _inert_block(block: Block) -> Block:
    """An engine may render any string of a block that is not text, such as a search result."""
    if is_text(block):
        text = text_of(block)
        return with_text(block, _inert(text)) if _FENCE.search(text) else block
    spelt = rawjson.join_object(block)
    return rawjson.split_object(_FENCE_IN_JSON.sub(lambda m: m[1] or _INERT.encode(), spelt))


def _inert(text: str) -> str:
    return _FENCE.sub(_INERT, text)


def _edited(turn: Turn, dialect: DialectName, edit: Edit) -> Turn:
    """In Responses a tool's turn is one item, and the blocks are those of its output."""
    if (dialect, turn.role) != ("responses", "tool"):
        return turn.with_blocks(edit([b for b in turn.blocks if not is_placeholder(b)]))
    item = rawjson.split_object(turn.json)
    output = item.get("output", rawjson.NULL)
    if not (rawjson.is_string(output) or rawjson.is_array(output)):
        return turn
    was = [_retyped(block, "input_text", "text") for block in blocks_of(output)]
    if (now := edit(was)) == was:
        return turn
    output = _content([_retyped(block, "text", "input_text") for block in now], output)
    return RESPONSES.turn(rawjson.raw({**item, "output": output}))


def _with_content(result: Block, edit: Edit) -> Block:
    content = result["content"] if rawjson.is_given(result, "content") else rawjson.raw("")
    was = blocks_of(content)
    return result if (now := edit(was)) == was else {**result, "content": _content(now, content)}


def _content(blocks: list[Block], was: Raw) -> Raw:
    """A string stays one if it can."""
    plain = rawjson.is_string(was) and len(blocks) == 1
    return blocks[0]["text"] if plain else rawjson.array_of(blocks)


def _retyped(block: Block, was: str, now: str) -> Block:
    return {**block, "type": rawjson.raw(now)} if rawjson.string_at(block, "type") == was else block


def _marker(blocks: list[Block]) -> Block:
    """The last cache marker that these have, for the block that takes their place."""
    return next(({MARKER: block[MARKER]} for block in reversed(blocks) if MARKER in block), {})


def _is_result(block: Block) -> bool:
    return rawjson.string_at(block, "type") == "tool_result"


def _is_folded(turn: Turn) -> bool:
    """A turn that loads or withdraws a tool works only as it is."""
    return turn.role in SYSTEM_ROLES and not any(map(changes_tools, turn.blocks))
