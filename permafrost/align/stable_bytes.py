"""Keeps the spelling of a schema, and the id that the provider splits its cache by, constant."""

from msgspec.structs import replace

from permafrost.align.state import Context, Draft
from permafrost.dialects.parts import Tool, Tools, parse_tools
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.targets import DIALECTS


def stabilise(draft: Draft, context: Context) -> Draft:
    prompt = with_user_id(draft.prompt, context.user_id)
    if context.parent:
        earlier = parse_tools(context.parent.told.tools)
        if not prompt.tools.rearranges(earlier):
            known = {tool.name: tool for tool in earlier}
            tools = [_as_first_seen(tool, known.get(tool.name)) for tool in prompt.tools]
            prompt = replace(prompt, tools=Tools(tools))
    return replace(draft, prompt=prompt)


def with_user_id(prompt: Prompt, user_id: str) -> Prompt:
    if not user_id:
        return prompt
    return replace(prompt, fields=DIALECTS[prompt.dialect].with_user(prompt.fields, user_id))


def _as_first_seen(tool: Tool, earlier: Tool | None) -> Tool:
    if earlier and earlier.json != tool.json and earlier.canonical == tool.canonical:
        return earlier
    return tool
