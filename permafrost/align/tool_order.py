"""Orders tools from the most widely shared to the least; a conversation keeps its first order."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Raw
from xxhash import xxh3_128_digest

from permafrost.align.state import Context, Draft
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import MARKER, Tool, Tools, parse_tools, unmarked

# Claude Code's main agent has these however it is launched.
_ALWAYS_THERE = frozenset(
    {
        "Agent",
        "Bash",
        "Edit",
        "ListAgents",
        "Read",
        "ReportFindings",
        "ScheduleWakeup",
        "Skill",
        "Task",
        "Workflow",
        "Write",
    }
)
_PASSING = frozenset({"WaitForMcpServers"})  # whether a session has it is a matter of timing
_COME_AND_GO = _PASSING | {"ListMcpResourcesTool", "ReadMcpResourceTool"}


def is_built_in(tool: Tool) -> bool:
    """Whether the tool is the client's own, and there from a conversation's start to its end."""
    return _tier(tool) < 2


@memoised(len)
def kit_of(array: bytes) -> tuple[bytes, bool]:
    """A digest of the tools in any order, without the passing ones, and whether there are any."""
    tools = parse_tools(array)
    lasting = sorted(tool.json for tool in tools if tool.name not in _PASSING)
    return xxh3_128_digest(b"\0".join([b"kit", *lasting])), len(lasting) < len(tools)


def order(draft: Draft, context: Context) -> Draft:
    tools = draft.prompt.tools
    earlier = parse_tools(context.parent.told.tools) if context.parent else Tools()
    if not context.sorts_tools:
        return draft.edited(tools=_as_before(tools, earlier))
    if tools.rearranges(earlier):
        return draft.edited(tools=earlier)
    if not context.parent:
        return draft.edited(tools=parse_tools(_for_a_new_head(tools.json)))
    # After a rewind, tools that had come later take the places in which the provider has them.
    return draft.edited(tools=_sorted(tools, earlier + parse_tools(context.latest_tools)))


@memoised(lambda array: 2 * len(array))
def _for_a_new_head(array: bytes) -> bytes:
    return _sorted(parse_tools(array), ()).json


def _sorted(tools: Tools, earlier: Sequence[Tool]) -> Tools:
    pinned = {tool.name: place for place, tool in reversed(list(enumerate(earlier)))}
    names = Counter(tool.name for tool in tools)

    def key(tool: Tool) -> tuple[int, int, str, str]:
        tie = tool.canonical if names[tool.name] > 1 else ""
        return pinned.get(tool.name, len(earlier)), _tier(tool), tool.name, tie

    return Tools(sorted(tools, key=key))


def _as_before(tools: Tools, earlier: Tools) -> Tools:
    """Known tools change places among themselves. New tools and cache markers keep theirs."""
    if tools.unmarked().json == earlier.json:
        return tools
    places = {tool.name: place for place, tool in enumerate(earlier)}
    known = iter(sorted((t for t in tools if t.name in places), key=lambda t: places[t.name]))
    placed = [next(known) if tool.name in places else tool for tool in tools]
    markers: list[dict[str, Raw]] = [{} for _ in tools]
    last = -1  # a deferred tool may carry no marker
    for place, tool in enumerate(tools):
        last = last if placed[place].deferred else place
        if MARKER in tool.fields:
            markers[place if last < 0 else last] = {MARKER: tool.fields[MARKER]}
    return Tools(
        [
            tool
            if tool.fields.get(MARKER) == marker.get(MARKER)
            else Tool.of({**unmarked(tool.fields), **marker})
            for tool, marker in zip(placed, markers, strict=True)
        ]
    )


def _tier(tool: Tool) -> int:
    if tool.deferred or tool.name in _COME_AND_GO:
        return 3
    if tool.name.startswith("mcp__"):
        return 2
    return 0 if tool.name in _ALWAYS_THERE else 1
