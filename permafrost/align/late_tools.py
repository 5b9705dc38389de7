"""Lets tools come and go in mid-conversation while the tool section of the head stays the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from permafrost.align import changes, notes, private
from permafrost.align.state import Additions, Break, Context, Draft, Pins
from permafrost.align.tool_order import is_built_in
from permafrost.dialects import rawjson
from permafrost.dialects.history import History
from permafrost.dialects.parts import (
    REFERENCE_HINT,
    Block,
    Tool,
    parse_tools,
    referenced_tool,
    results_of,
    text_block,
)
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model

_GONE = "These tools are no longer available; do not call them"


@dataclass
class Difference:
    """How the client's tools differ from those that the model knows.

    Where the model loads tools in place, a deferred one is no part of the head. It may come and go
    `unseen`, and the client's own reference introduces it.
    """

    added: list[Tool] = field(default_factory=list)
    returned: list[Tool] = field(default_factory=list)
    removed: list[Tool] = field(default_factory=list)
    changed: list[tuple[Tool, Tool]] = field(default_factory=list)
    unseen: dict[str, Tool | None] = field(default_factory=dict)
    reordered: bool = False
    mostly_gone: bool = False

    def as_break(self) -> Break | None:
        if self.changed:
            return _changed(*self.changed[0])
        if self.added or self.returned:
            return _added(self.added + self.returned)
        if self.removed:
            return _removed(self.removed)
        return Break("tool_changed", "the order of the tools") if self.reordered else None


@dataclass(frozen=True)
class Repair:
    declared: list[Tool]
    paragraphs: list[str]
    introduced: tuple[str, ...]
    additions: Additions


def compare(parent: Pins, added: Additions, tools: Sequence[Tool], model: Model) -> Difference:
    offered = _by_name(parse_tools(parent.told.tools))
    known = {
        n: t for n, t in offered.items() if model.in_head(t.deferred) or n in parent.references
    }
    withdrawn = _withdrawn(added)
    now = _by_name(tools)
    found = Difference()
    for name, tool in now.items():
        if earlier := known.get(name) or withdrawn.get(name):
            if earlier.json != tool.json:
                found.changed.append((earlier, tool))
            if name in withdrawn:
                found.returned.append(tool)
        elif not model.in_head(tool.deferred):
            found.unseen[name] = tool
        else:
            found.added.append(tool)
    found.removed = [tool for name, tool in known.items() if name not in now]
    found.unseen |= {name: None for name in offered if name not in now and name not in known}
    staying = {
        name: None for name, tool in known.items() if model.in_head(tool.deferred) and name in now
    }
    found.reordered = len(now) != len(tools) or list(staying) != [n for n in now if n in staying]
    lost = sum(map(is_built_in, found.removed))
    found.mostly_gone = not now or 2 * lost > sum(map(is_built_in, known.values()))
    return found


def repair(
    found: Difference, parent: Pins, added: Additions, prompt: Prompt, context: Context
) -> Repair | Break:
    """What to declare and say so that the head can stay, or why it cannot."""
    if obstacle := _obstacle(found, context):
        return obstacle
    declared = _by_name(parse_tools(parent.sent.tools))
    way = _way_to_add(context) if declared else None
    forced = rawjson.string_at(rawjson.object_at(prompt.fields, "tool_choice"), "name")
    # A server tool, which has a type, works only if it is declared in the ordinary way.
    if any(way is None or "type" in tool.fields or tool.name == forced for tool in found.added):
        return _added(found.added)
    if forced in added.inlined:
        return Break("tool_added", "tool_choice", now=forced)

    def declare(tool: Tool) -> None:
        declared[tool.name] = private.marked_tool(tool, context.scope) if parent.marked else tool

    for name, tool in found.unseen.items():
        if tool is None:
            declared.pop(name, None)
        else:
            declare(tool)
    inline = found.added if way == "inline" else []
    introduced = found.added if way == "system_turn" else []
    for tool in introduced:
        declare(Tool.of({**tool.fields, "defer_loading": rawjson.raw(True)}))
    withdrawn = _withdrawn(added) | _by_name(found.removed)
    for tool in found.returned:
        del withdrawn[tool.name]
    paragraphs = [
        *notes.about_names(_GONE, found.removed),
        *notes.about_names("These tools are available again", found.returned),
        *notes.about_schemas(
            "The earlier descriptions of these tools no longer hold. They now read",
            [tool for _, tool in found.changed],
        ),
        *notes.about_schemas("These tools are now available; call them like any other", inline),
    ]
    inlined = added.inlined.union(tool.name for tool in inline)
    gone = tuple(tool.json.decode() for tool in withdrawn.values())
    names = tuple(tool.name for tool in introduced)
    added = replace(added, inlined=inlined, withdrawn=gone)
    return Repair(list(declared.values()), paragraphs, names, added)


def keep_passing(draft: Draft, context: Context) -> Draft:
    """A new head declares a passing tool that this key lately had, so that both heads end alike."""
    prompt, recent = draft.prompt, parse_tools(context.recent_tools)
    missing = [tool for tool in recent if tool.json not in prompt.tools.spellings]
    asking = next((n for n, turn in enumerate(prompt.opening) if turn.role == "user"), None)
    if asking is None or not missing or not prompt.tools.spellings < recent.spellings:
        return draft
    if not _refuses_unknown_calls(context) or "shared_head" not in context.plan.steps:
        return draft
    note = text_block(notes.note_text(notes.about_names(_GONE, missing)))
    opening = list(prompt.opening)
    opening[asking] = opening[asking].with_blocks([*opening[asking].blocks, note])
    added = replace(draft.added, withdrawn=tuple(tool.json.decode() for tool in missing))
    return replace(draft.edited(tools=recent, opening=opening), added=added)


def _refuses_unknown_calls(context: Context) -> bool:
    """Only Claude Code is known to. A side request that has fewer tools must not get them back."""
    return context.client.is_claude_code and not context.client.side_request


def _obstacle(found: Difference, context: Context) -> Break | None:
    plan = context.plan
    for was, now in found.changed:
        if not ("pins" in plan.steps and _can_be_noted(was, now, context)):
            return _changed(was, now)
    if found.reordered:
        return found.as_break()
    if "late_tools" not in plan.steps and (found.added or found.returned or found.removed):
        return found.as_break()
    if found.removed and (found.mostly_gone or not _refuses_unknown_calls(context)):
        return _removed(found.removed)
    return None


def _can_be_noted(was: Tool, now: Tool, context: Context) -> bool:
    """Only a description may change, and only in its facts unless instructions are pinned too."""
    same_rest = was.undescribed().canonical == now.undescribed().canonical
    if was.description == now.description or not same_rest:
        return False
    return context.plan.pin_instructions or changes.only_facts_differ(
        was.description, now.description, context.rules
    )


def _way_to_add(context: Context) -> str | None:
    """A model may take a late system turn to replace the first, so follow the client's lead."""
    wanted = context.tool_form if context.plan.late_tools == "auto" else context.plan.late_tools
    if wanted == "rebase":
        return None
    as_text = None if context.confines_calls else "inline"
    if wanted == "text":
        return as_text
    sends_system_turns = context.client.sends_system_turns
    in_place = context.model.loads_tools_in_place and "fold_system" not in context.plan.steps
    if in_place and (sends_system_turns or wanted == "system_turn"):
        return "system_turn"
    return as_text if wanted == "inline" else None


def without_references(history: History, inlined: frozenset[str]) -> History:
    """A reference to an undeclared tool would be refused, so it becomes the tool's name."""

    def plain(block: Block) -> Block:
        if (name := referenced_tool(block)) in inlined:
            return text_block(name)
        results = results_of(block)
        if any(referenced_tool(result) in inlined for result in results):
            return {**block, "content": rawjson.raw([plain(result) for result in results])}
        return block

    referring = history.having(REFERENCE_HINT) if inlined else []
    return history.edited(referring, lambda turn: [turn.with_blocks([*map(plain, turn.blocks)])])


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    return {tool.name: tool for tool in tools}


def _withdrawn(added: Additions) -> dict[str, Tool]:
    return _by_name([Tool.parse(json.encode()) for json in added.withdrawn])


def _names(tools: Sequence[Tool]) -> str:
    return ", ".join(tool.name for tool in tools)[: 2 * changes.EXCERPT]


def _added(tools: Sequence[Tool]) -> Break:
    return Break("tool_added", "tools", now=_names(tools))


def _removed(tools: Sequence[Tool]) -> Break:
    return Break("tool_removed", "tools", was=_names(tools))


def _changed(was: Tool, now: Tool) -> Break:
    texts = was.json.decode(errors="replace"), now.json.decode(errors="replace")
    return changes.divergence("tool_changed", f"tool {_names([now])}", *texts)
