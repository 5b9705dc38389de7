"""Makes the start of a prompt the same for every developer and repository.

Personal lines leave `system`, where they stand ahead of the tools, for the first user message. The
client's static lists leave their place behind the task for one ahead of it.
"""

from msgspec.structs import replace

from permafrost.align import wording
from permafrost.align.examples import own_sections
from permafrost.align.head import billing_blocks, is_context
from permafrost.align.rules import Rule, Rules
from permafrost.align.state import Context, Draft
from permafrost.dialects import rawjson
from permafrost.dialects.memo import memoised, parsed_size
from permafrost.dialects.parts import Block, Turn, text_block, text_of, with_text

Moved = list[tuple[Rule, str]]


def share(draft: Draft, context: Context) -> Draft:
    prompt = draft.prompt
    if not prompt.opening or prompt.opening[0].role != "user":
        return draft
    billing = billing_blocks(prompt)
    texts = rawjson.encode(prompt.system[len(billing) :]), *[turn.json for turn in prompt.opening]
    system, opening, counts = _shared(context.rules, *texts)
    shared = draft.edited(system=billing + system, opening=opening)
    return replace(shared, counts={**draft.counts, **counts})


@memoised(lambda _, *texts: 2 * parsed_size(*texts))
def _shared(
    rules: Rules, blocks_json: bytes, *turns: bytes
) -> tuple[list[Block], list[Turn], dict[str, int]]:
    opening = [Turn.parse(turn) for turn in turns]
    own = rawjson.split_objects(blocks_json)
    context = [block for turn in opening for block in turn.blocks if is_context(turn, block)]
    doubted = rules.in_doubt(map(text_of, own + context))
    system, moved = _take(rules, own, "system", doubted)
    later: list[Turn] = []
    for turn in opening[1:]:
        blocks, lists = (
            _take(rules, turn.blocks, "opening", doubted)
            if turn.role == "system"
            else (turn.blocks, [])
        )
        moved += lists
        if blocks or not lists or turn.extras:
            later.append(turn.with_blocks(blocks))

    first = opening[0]
    lead = next((n for n, b in enumerate(first.blocks) if not is_context(first, b)), None)
    ranked = [(_rank(rules, text_of(block)), block) for block in first.blocks[:lead]]
    task = first.blocks[len(ranked) :]
    ranked += [(rules.rank(rule), text_block(_wrapped(rule, text))) for rule, text in moved]
    ranked.sort(key=lambda pair: pair[0])
    first = first.with_blocks([block for _, block in ranked] + task)

    counts = {"blocks_relocated": len(moved), "relocated_chars": sum(len(t) for _, t in moved)}
    return system, [first, *later], counts


def _take(
    rules: Rules, blocks: list[Block], place: str, doubted: set[Rule]
) -> tuple[list[Block], Moved]:
    """The blocks that are left, and the sections that were taken out of them."""
    left: list[Block] = []
    moved: Moved = []
    found = own_sections(rules, map(text_of, blocks), place == "system", doubted)
    for block, sections in zip(blocks, found, strict=True):
        before, parts = len(moved), [""]
        for rule, text in sections:
            # Text that could close its wrapper stays where it is.
            if rule is None or rule.moves_from != place or wording.REMINDER_TAG.search(text):
                parts.append(text)
                continue
            moved.append((rule, text))
            if rule.pointer:
                parts.append(f"(The {rule.source} is given in the first user message.)")
            else:  # leave the text as a client with no such section would have sent it
                parts[-1] = parts[-1].rstrip("\n")
        rest = "".join(parts)
        if len(moved) == before:
            left.append(block)
        elif rest.strip():
            left.append(with_text(block, rest.lstrip("\n") if place == "opening" else rest))
    return left, moved


def _wrapped(rule: Rule, text: str) -> str:
    return wording.reminder(f"{rule.label}\n{text}" if rule.pointer else text)


def _rank(rules: Rules, text: str) -> int:
    """A reminder is as widely shared as its most personal part; unknown text is the most so."""
    ranks = [
        rules.rank(rule)
        for rule, part in rules.sections(text)
        if not (rule and rule.framing) and not wording.is_only_wrapping(part)
    ]
    return max(ranks, default=rules.rank(None))
