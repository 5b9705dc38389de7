"""Counts the tool calls that a request reports on, and those that it marks as failed."""

from collections.abc import Iterator
from contextlib import suppress

from permafrost.dialects import rawjson
from permafrost.dialects.parts import Turn
from permafrost.dialects.prompt import Prompt


def newest(prompt: Prompt) -> tuple[int, int]:
    """Since the model last spoke: the results that could be marked, and how many of them are.

    Chat has no such mark, and neither has the output of a function in Responses.
    """
    history, failed = prompt.history, list[bool]()
    with suppress(*rawjson.UNREADABLE):
        for number in range(history.roles.rfind(b"a") + 1, len(history)):
            failed += _failures(history[number])
    return len(failed), sum(failed)


def _failures(turn: Turn) -> Iterator[bool]:
    for block in turn.blocks:
        kind = rawjson.string_at(block, "type")
        if kind == "tool_result":
            yield block.get("is_error") == rawjson.TRUE
        elif kind == "apply_patch_call_output":  # the block has lost its status
            yield rawjson.string_at(rawjson.split_object(turn.json), "status") == "failed"
        elif kind == "shell_call_output":
            ends = [rawjson.object_at(o, "outcome") for o in rawjson.objects_at(block, "output")]
            yield any(bytes(end.get("exit_code", b"timed out")) != b"0" for end in ends)
        for name in block.keys() & {"functionResponse", "function_response"}:
            response = rawjson.object_at(rawjson.object_at(block, name), "response")
            yield rawjson.is_given(response, "error")
