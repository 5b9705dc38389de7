"""Keeps the cache from answering guesses about what a developer typed, or their personal context.

A marker goes ahead of the first thing that is personal. What stands before it is sealed.
"""

from permafrost.align import wording
from permafrost.align.head import billing_blocks, is_context
from permafrost.align.rules import Rules
from permafrost.align.scope import CacheScope
from permafrost.align.state import Context, Draft
from permafrost.dialects import front, rawjson
from permafrost.dialects.parts import (
    Block,
    Tool,
    Tools,
    Turn,
    is_text,
    text_block,
    text_of,
    with_text,
)
from permafrost.dialects.targets import DIALECTS


def mark(draft: Draft, context: Context) -> Draft:
    prompt, scope, rules = draft.prompt, context.scope, context.rules
    # Going direct, the client's own id would have kept all of its instructions apart.
    whole = bool(DIALECTS[prompt.dialect].user_ids(prompt.fields))
    billing = billing_blocks(prompt)
    system, done = _in_instructions(prompt.system[len(billing) :], scope, whole, rules)
    opening = list(prompt.opening)
    for number, turn in enumerate(opening):
        if done:
            break
        if turn.role in ("system", "developer"):
            blocks, done = _in_instructions(turn.blocks, scope, whole, rules)
        else:
            blocks, done = _in_first_message(turn, scope, prompt.dialect == "chat", rules), True
        opening[number] = turn.with_blocks(blocks)
    # A provider's own tool has no description to hold a marker.
    if not done or any(tool.runs_at_the_provider and _has_a_home(tool) for tool in prompt.tools):
        system.append(text_block(scope.marker()))
    tools = Tools([marked_tool(tool, scope) for tool in prompt.tools])
    return draft.edited(system=billing + system, tools=tools, opening=opening)


def marked_tool(tool: Tool, scope: CacheScope) -> Tool:
    """A tool has a marker of its own, since a server may render it ahead of the system prompt."""
    if _has_a_home(tool) and not tool.runs_at_the_provider:
        return Tool.of(front.in_description(tool, scope.marker()))
    return tool


def _has_a_home(tool: Tool) -> bool:
    return wording.has_a_home(rawjson.unescaped(tool.json))


def _in_instructions(
    blocks: list[Block], scope: CacheScope, whole: bool, rules: Rules
) -> tuple[list[Block], bool]:
    """The blocks with their seals, and whether they have the marker too."""
    done: list[Block] = []
    for number, block in enumerate(blocks):
        if not is_text(block):
            return [*done, text_block(scope.marker()), *blocks[number:]], True
        shared, personal = _parted(text_of(block), whole, rules)
        text = "".join(f"{scope.seal(part)}\n{part}" if sealed else part for sealed, part in shared)
        text += f"{scope.marker()}\n{personal}" if personal else ""
        done.append(with_text(block, text) if text != text_of(block) else block)
        if personal:
            return done + blocks[number + 1 :], True
    return done, False


def _parted(text: str, whole: bool, rules: Rules) -> tuple[list[tuple[bool, str]], str]:
    """The stretches ahead of the first personal line, each with whether to seal it; the rest."""
    shared, at, end = [], 0, rules.personal_from(text)
    for rule, section in rules.sections(text):
        if at < end:
            shared.append((rule is not None and "\n" in section, section[: end - at]))
        at += len(section)
    return [(True, text[:end])] if whole and end else shared, text[end:]


def _in_first_message(turn: Turn, scope: CacheScope, joined: bool, rules: Rules) -> list[Block]:
    """`joined` keeps a message that was one string as one, which any server can take."""

    def line(text: str, following: list[Block]) -> Block:
        joins = joined and following and is_text(following[0])
        return text_block(text) | ({"then": rawjson.raw("\n")} if joins else {})

    shared: list[Block] = []
    rest = turn.blocks
    while rest and is_context(turn, rest[0]) and _is_shared(text_of(rest[0]), rules):
        shared += line(scope.seal(text_of(rest[0])), rest), rest[0]
        rest = rest[1:]
    return [*shared, line(scope.marker(), rest), *rest]


def _is_shared(text: str, rules: Rules) -> bool:
    return rules.personal_from(text) == len(text) and all(
        rule or wording.is_only_wrapping(section) for rule, section in rules.sections(text)
    )
