"""Says in words that a tool was loaded, for a template that would drop or refuse a reference."""

from msgspec.structs import replace

from permafrost.dialects import rawjson
from permafrost.dialects.memo import memoised, parsed_size
from permafrost.dialects.parts import (
    MARKER,
    REFERENCE_HINT,
    Block,
    Tool,
    Tools,
    Turn,
    changes_tools,
    parse_tools,
    referenced_tool,
    results_of,
    text_block,
)
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model

_DEFERRED = "defer_loading"


def spell_out(prompt: Prompt, model: Model) -> Prompt:
    """No tool stays deferred, since a template that obeys that flag waits for the reference."""
    if model.loads_tools_in_place:
        return prompt
    history = prompt.history
    return replace(
        prompt,
        tools=_undeferred(prompt.tools.json),
        opening=[_plain(turn) if REFERENCE_HINT in turn.json else turn for turn in prompt.opening],
        history=history.edited(history.having(REFERENCE_HINT), lambda turn: [_plain(turn)]),
    )


@memoised(lambda array: len(array) + parsed_size(array))
def _undeferred(array: bytes) -> Tools:
    tools = parse_tools(array)
    return Tools(Tool.of(rawjson.without(t.fields, _DEFERRED)) if t.deferred else t for t in tools)


def _plain(turn: Turn) -> Turn:
    return turn.with_blocks([_in_words(block) for block in turn.blocks])


def _in_words(block: Block) -> Block:
    if (name := referenced_tool(block)) or changes_tools(block):
        gone = rawjson.string_at(rawjson.object_at(block, "tool"), "name")
        words = f"{name} is now available." if name else f"{gone} is no longer available."
        marker = {MARKER: block[MARKER]} if MARKER in block else {}
        return text_block(f"The tool {words}\n") | marker
    results = results_of(block)
    if any(map(referenced_tool, results)):
        return {**block, "content": rawjson.array_of(map(_in_words, results))}
    return block
