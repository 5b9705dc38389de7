"""A client that loads tools by reference, as Claude Code does."""

from permafrost.align.loads import REMOVED
from permafrost.emulator.agent import text


def load_tools(agent, tools, sibling):
    call = {"type": "tool_use", "id": f"load_{agent.requests}", "name": "Skill", "input": {}}
    references = [{"type": "tool_reference", "tool_name": one["name"]} for one in tools]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": references}
    agent.tools += [one | {"defer_loading": True} for one in tools]
    agent.history += [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, *[text("Tool loaded.")] * sibling]},
    ]


def as_tools_allow(body):
    """The client takes out the references to tools that it lacks."""
    names = {one["name"] for one in body["tools"]}
    for turn in body["messages"]:
        result = turn["content"][0]
        if isinstance(result.get("content"), list):
            result["content"] = [one for one in result["content"] if one["tool_name"] in names]
            if not result["content"]:
                turn["content"] = [result | {"content": [text(REMOVED)]}]
