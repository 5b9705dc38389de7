"""The head of a prompt: system, tools and opening context, in a form to compare, store and resend.

The task, which is whatever the user wrote in the opening, is a turn like any other. A head holds
only a slot for each of its blocks, so that it is never stored.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from permafrost.align import wording
from permafrost.dialects import rawjson
from permafrost.dialects.memo import memoised, shared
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

TASK_SLOT: Block = {"type": rawjson.raw("permafrost_task")}


class Head(msgspec.Struct, frozen=True):
    """Three JSON arrays, with no cache markers and no billing block."""

    system: bytes
    tools: bytes
    opening: bytes

    @property
    def size(self) -> int:
        return len(self.system) + len(self.tools) + len(self.opening)

    def system_texts(self) -> list[str]:
        return [text_of(block) for block in rawjson.split_objects(self.system)]

    def opening_texts(self) -> list[str]:
        return [text_of(block) for turn in parse_turns(self.opening) for block in turn.blocks]


def billing_blocks(prompt: Prompt) -> list[Block]:
    """Claude Code's billing block, if it stands where the provider drops it unread."""
    first = prompt.system[:1] if prompt.dialect == "messages" else []
    listed = bool(first) and rawjson.is_array(prompt.fields["system"])
    return first if listed and text_of(first[0]).startswith("x-anthropic-billing-header:") else []


def is_context(turn: Turn, block: Block) -> bool:
    """Whether a block of the opening was put there by the client, not written by the user."""
    if not is_text(block):
        return False
    return turn.role in ("system", "developer") or _is_worded_as_context(bytes(block["text"]))


@memoised(len)
def _is_worded_as_context(text: bytes) -> bool:
    return wording.is_context(rawjson.read_string(text))


def task_of(prompt: Prompt) -> Iterator[Block]:
    return (b for turn in prompt.opening for b in turn.blocks if not is_context(turn, b))


def head_of(prompt: Prompt) -> Head:
    system = prompt.system[len(billing_blocks(prompt)) :]
    opening = [
        {
            "role": turn.role,
            "content": [unmarked(b) if is_context(turn, b) else TASK_SLOT for b in turn.blocks],
            **turn.extras,
        }
        for turn in prompt.opening
    ]
    return Head(
        shared(rawjson.encode([unmarked(block) for block in system])),
        prompt.tools.unmarked().json,
        shared(rawjson.encode(opening)),
    )


def with_head(prompt: Prompt, head: Head) -> Prompt:
    """The prompt under another head. Parts that are already the same keep their bytes."""
    own = head_of(prompt)
    if head.system != own.system:
        prompt = replace(prompt, system=billing_blocks(prompt) + rawjson.split_objects(head.system))
    if head.tools != own.tools:
        prompt = replace(prompt, tools=parse_tools(head.tools))
    if head.opening != own.opening:
        task = task_of(prompt)
        opening = [
            turn.with_blocks([next(task) if b == TASK_SLOT else b for b in turn.blocks])
            for turn in parse_turns(head.opening)
        ]
        prompt = replace(prompt, opening=opening)
    return prompt
