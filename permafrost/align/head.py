"""The head of a prompt: system, tools and opening context, in a form to compare, store and resend.

The task, which is whatever the user wrote in the opening, is a turn like any other. A head holds
only a slot for each of its blocks, so that it is never stored.
"""

from collections.abc import Hashable, Iterator

import msgspec
from msgspec.structs import replace

from permafrost.align import wording
from permafrost.dialects import memo, rawjson, texts
from permafrost.dialects.messages import BILLING
from permafrost.dialects.names import DialectName
from permafrost.dialects.parts import (
    Block,
    Turn,
    is_text,
    parse_tools,
    parse_turns,
    text_of,
    unmarked,
)
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.scanning import count

TASK_SLOT: Block = {"type": rawjson.raw("permafrost_task")}
JOINS = "permafrost_joins"  # marks the first copy of a tail that shares the block ahead of it
_LINE_END = rawjson.raw("\n")


class Head(msgspec.Struct, frozen=True):
    """Three JSON arrays, with no cache markers and no billing block."""

    system: bytes
    tools: bytes
    opening: bytes

    @property
    def size(self) -> int:
        return len(self.system) + len(self.tools) + len(self.opening)

    @property
    def lines(self) -> int:
        """Outside the tools."""
        return count(self.system, b"\\n") + count(self.opening, b"\\n")

    def system_texts(self) -> list[str]:
        return list(_system_texts(self.system))

    def opening_texts(self) -> list[str]:
        return [text or "" for text in _opening_texts(self.opening)]

    def opening_with_slots(self) -> tuple[str | None, ...]:
        """The text of each block, and None for each of the task's."""
        return _opening_texts(self.opening)


@memo.memoised(lambda system: 3 * len(system))
def _system_texts(system: bytes) -> tuple[str, ...]:
    return tuple(map(text_of, rawjson.split_objects(system)))


@memo.memoised(lambda opening: 3 * len(opening))
def _opening_texts(opening: bytes) -> tuple[str | None, ...]:
    blocks = [block for turn in parse_turns(opening) for block in turn.blocks]
    return tuple([None if block == TASK_SLOT else text_of(block) for block in blocks])


def billing_blocks(prompt: Prompt) -> list[Block]:
    """Claude Code's billing block, if it stands where the provider drops it unread."""
    first = prompt.system[:1] if prompt.dialect == "messages" else []
    listed = bool(first) and rawjson.is_array(prompt.fields.get("system", rawjson.NULL))
    return first if listed and text_of(first[0]).startswith(BILLING) else []


def is_context(turn: Turn, block: Block) -> bool:
    """Whether a block of the opening was put there by the client, not written by the user."""
    if not is_text(block):
        return False
    return turn.role in ("system", "developer") or wording.is_context(text_of(block))


def run_on(added: list[Block], rest: list[Block], dialect: DialectName) -> list[Block]:
    """The blocks of one turn. A Chat message that was one string stays one, as any server takes."""
    if dialect != "chat" or not (rest and is_text(rest[0])):
        return added + rest
    return [{**block, "then": block.get("then", _LINE_END)} for block in added] + rest


def task_of(prompt: Prompt) -> Iterator[Block]:
    return (prompt.opening[turn].blocks[block] for turn, block in _opening_of(prompt)[1])


def head_of(prompt: Prompt) -> Head:
    system = [unmarked(block) for block in prompt.system[len(billing_blocks(prompt)) :]]
    tools = prompt.tools.unmarked().json
    return Head(memo.shared(rawjson.encode(system)), tools, _opening_of(prompt)[0])


def _opening_of(prompt: Prompt) -> tuple[bytes, list[tuple[int, int]]]:
    """The opening as a head holds it, and the turn and block of each slot."""
    turns = prompt.opening

    def work_out() -> tuple[bytes, list[tuple[int, int]]]:
        opening, slots = [], []
        for number, turn in enumerate(turns):
            blocks = [unmarked(b) if is_context(turn, b) else TASK_SLOT for b in turn.blocks]
            slots += [(number, n) for n, block in enumerate(blocks) if block is TASK_SLOT]
            opening.append({"role": turn.role, "content": blocks, **turn.extras})
        return memo.shared(rawjson.encode(opening)), slots

    name = _opening_of, *_name_of_the_opening(prompt)
    return memo.recall(name, lambda: memo.parsed_size(*(turn.json for turn in turns)), work_out)


def with_head(prompt: Prompt, own: Head, head: Head) -> Prompt:
    """The prompt under another head than its `own`. Parts that are the same keep their bytes."""
    if head.system != own.system:
        prompt = replace(prompt, system=billing_blocks(prompt) + rawjson.split_objects(head.system))
    if head.tools != own.tools:
        prompt = replace(prompt, tools=parse_tools(head.tools))
    if head.opening != own.opening:
        prompt = replace(prompt, opening=[*_with_the_task(head.opening, prompt)])
    return prompt


def _with_the_task(opening: bytes, prompt: Prompt) -> list[Turn]:
    def work_out() -> list[Turn]:
        task = (rawjson.split_object(rawjson.encode(block)) for block in task_of(prompt))  # copies
        return [turn.with_blocks(_filled(turn, task)) for turn in parse_turns(opening)]

    def size() -> int:
        return 2 * memo.parsed_size(opening, *(turn.json for turn in prompt.opening))

    return memo.recall((_with_the_task, opening, *_name_of_the_opening(prompt)), size, work_out)


def _name_of_the_opening(prompt: Prompt) -> list[Hashable]:
    return [prompt.dialect, *[(turn.json, turn.foreign) for turn in prompt.opening]]


def _filled(turn: Turn, task: Iterator[Block]) -> list[Block]:
    blocks: list[Block] = []
    for block in turn.blocks:
        if JOINS in block and blocks:
            is_after = rawjson.string_at(block, JOINS) == "after"
            blocks[-1] = texts.joined(blocks[-1], text_of(block), "after" if is_after else "before")
        else:
            blocks.append(next(task) if block == TASK_SLOT else block)
    return blocks
