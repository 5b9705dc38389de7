"""Decides whether a lineage's pinned head can be sent again, with a note, or must be rebased."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align import changes, credit, late_tools, loads, notes, own_calls, tail, wording
from permafrost.align.head import TASK_SLOT, Head, task_of, with_head
from permafrost.align.state import (
    Additions,
    Break,
    Context,
    Load,
    Note,
    Pins,
    Places,
    Reordered,
    tools_hidden,
)
from permafrost.dialects import rawjson
from permafrost.dialects.parts import Tools, is_text, parse_tools, parse_turns, results_of, text_of
from permafrost.dialects.prompt import Prompt
from permafrost.providers.steps import StepName

MAX_NOTES = 128  # a clock adds one on every turn

_MAX_NOTES_OF_A_TAIL = 8 * MAX_NOTES
# Beyond half of the prompt, its notes may come to so many copies of it, or so many bytes.
_COPIES_OF_A_TAIL, _ROOM_FOR_A_TAIL = 4, 32 * 1024
_NOT_STORED = wording.NOT_STORED.encode()
_HITS_PER_MISS = 10  # by price
_LATER_TURNS = 0.5  # twenty more turns, at a fortieth of the price
_PART_OF_A_UNIT = 4000  # bytes ahead of the change, which a rebase would lose too
_SMALL_NOTES = 1000  # bytes, which are not worth a break in the prompt


class Carried(Struct, frozen=True):
    """`prompt` extends the parent's. `by` names the steps that had something new to do for that."""

    prompt: Prompt
    sent: Head
    additions: Additions
    places: Places
    loads: tuple[Load, ...]
    reordered: tuple[Reordered, ...]
    by: frozenset[StepName] = frozenset()
    lines_noted: int = 0
    noted: frozenset[credit.Source] = frozenset()


def carry(prompt: Prompt, told: Head, parent: Pins, context: Context) -> Carried | Break:
    """`told` is the head of `prompt` as the client worded it."""
    if not parent.is_for(context.model.name):
        return Break("model_changed", "model", parent.model, context.model.name)
    if parent.tools_hidden != tools_hidden(prompt):
        return Break("tool_changed", "tool_choice")
    changed = _text_changes(parent.told, told, context)
    if isinstance(changed, Break):
        return changed

    restored = loads.Restoring(prompt.history, context.places)
    for load in parent.loads or () if "late_tools" in context.plan.steps else ():
        restored.put_back(load)
    sent_loads = loads.found_in(restored.history, restored.places)
    if _loads_differ(parent, sent_loads, restored.lost, prompt.tools):
        return Break("history_edited", "a result that loaded tools")

    if parent.sent.opening.count(_NOT_STORED) > told.opening.count(_NOT_STORED):
        return Break("instruction_changed", changes.UNKNOWN_OPENING.source)
    if any(change.gone and not change.revalued for change in changed):
        turns = range(len(prompt.history))
        seen = sum(context.places.before(turn + 1) <= parent.position for turn in turns)
        earlier = [*map(text_of, task_of(prompt)), *_said(prompt, turns[:seen])]
        changed = changes.to_be_noted(
            changed, told, earlier, _said(prompt, turns[seen:]), context.rules
        )
        if isinstance(changed, Break):
            return changed
    prompt = replace(prompt, history=restored.history)
    own_places, context = len(context.places), replace(context, places=restored.places)
    sent, added = parent.sent, parent.added()
    paragraphs = [notes.about_text(change) for change in changed]
    by: set[StepName] = {"pins"} if changed else set()
    introduced: tuple[str, ...] = ()
    if told.tools != parent.told.tools or added.inlined:
        found = late_tools.compare(parent, added, prompt.tools.unmarked(), context.model)
        repair = late_tools.repair(found, parent, added, prompt, context)
        if isinstance(repair, Break):
            return repair
        sent = replace(sent, tools=Tools(repair.declared).json)
        added = repair.additions
        paragraphs += repair.paragraphs
        if restored.emptied & parent.references:
            paragraphs.append(f"The result that loaded them now reads: {loads.REMOVED}")
        introduced = repair.introduced
        if repair.paragraphs or introduced:
            by.add("pins" if found.changed else "late_tools")

    before, lines = added, sum(len(change.gone) + len(change.new) for change in changed)
    if context.tail:
        if len(context.places) != own_places:
            return Break("history_edited", "a result that loaded tools")
        added, gone, tail_lines = tail.noted(added, context.tail)
        paragraphs, lines = paragraphs + gone, lines + tail_lines
        by |= {"pins"} if gone or added.attached != before.attached else set()

    if by:
        if prompt.history.roles.endswith(b"a") or not context.places:
            return Break(
                "rewrite_dropped", "a prompt that ends with the model's turn takes no note"
            )
        new = [*_notes(prompt, told, paragraphs, introduced, parent, context)]
        added = replace(added, notes=(*added.notes, *new))
        if too_many := _too_many(before, added, parent, told, changed, prompt):
            return Break("rewrite_dropped", too_many)

    calls = own_calls.reordered(prompt.history, context.places, parent)
    calls = calls if "pins" in context.plan.steps else ()
    by |= {"pins"} if calls != parent.reordered else set()
    history = own_calls.as_written(prompt.history, context.places, calls)
    history = late_tools.without_references(history, added.inlined)
    history = notes.inserted(history, context.places, added)
    noted = credit.of_rules(change.rule for change in changed if not change.revalued)
    noted |= {credit.CHANGED_VALUE for change in changed if change.revalued}
    prompt = replace(with_head(prompt, told, sent), history=history)
    return Carried(
        prompt, sent, added, context.places, sent_loads, calls, frozenset(by), lines, noted
    )


def _loads_differ(parent: Pins, now: Sequence[Load], lost: set[str], tools: Tools) -> bool:
    """A reference is put back only for a tool that the model knows, and will be told has gone."""
    if lost:
        known = parent.added().inlined.union(tool.name for tool in parse_tools(parent.sent.tools))
        if not lost <= known.difference(tool.name for tool in tools):
            return True
    earlier = tuple(load for load in now if load.position <= parent.position)
    return parent.loads is not None and earlier != parent.loads


def _too_many(
    before: Additions,
    added: Additions,
    parent: Pins,
    now: Head,
    changed: Sequence[changes.Change],
    prompt: Prompt,
) -> str | None:
    """Why the miss is the better buy. Old notes are paid for again, as hits, on every turn."""
    kept, history = _texts(added), prompt.history.size()
    size, attached = sum(map(len, kept)), sum(len(part.text) for part in added.tail)
    room = max(_COPIES_OF_A_TAIL * attached, _ROOM_FOR_A_TAIL) if added.tail else 0
    if size > now.size + history + room:
        return "notes would have been over half of the prompt"
    # A tail's notes go on until what they have saved pays for the miss.
    has_paid = not attached or len(kept) * attached > 2 * history
    if len(kept) > (most := MAX_NOTES if has_paid else _MAX_NOTES_OF_A_TAIL):
        return f"there would have been over {most} notes"
    # A rebase would send the tail whole.
    said = max(0, size - sum(map(len, _texts(before))) - attached)
    # By this much, every later prompt is longer than it would be under the client's own head.
    surplus = max(0, said - (now.size - parent.told.size) - _PART_OF_A_UNIT)
    cost = said + size // _HITS_PER_MISS + int(surplus * _LATER_TURNS)
    if cost > max(_SMALL_NOTES, history) and cost > history + _missed(parent, now, changed):
        return "notes would have cost more than the miss"
    return None


def _texts(added: Additions) -> list[str]:
    return [note.text for note in added.notes] + [a.text for a in added.attached if not a.is_copy]


def _missed(parent: Pins, now: Head, changed: Sequence[changes.Change]) -> int:
    """The bytes of the head that a rebase would miss."""
    was = parent.told
    old, new = (b"".join([head.system, head.tools, head.opening]) for head in (was, now))
    hit = len(commonprefix([old, new]))  # noqa: RUF071 (these are not paths)
    # Text that a shared head takes out of the system prompt costs neither that nor the tools.
    lifted = all(change.rule.moves_from == "system" for change in changed)
    if lifted and was.tools == now.tools and parent.sent.system != was.system:
        hit = max(hit, len(parent.sent.system) + len(parent.sent.tools))
    return len(new) - hit


def _text_changes(was: Head, now: Head, context: Context) -> list[changes.Change] | Break:
    if (was.system, was.opening) == (now.system, now.opening):
        return []
    changed = changes.between(was, now, context.rules)
    instructions = [change for change in changed if change.is_instruction]
    # The store has only hashes of such text, so it cannot be sent once the client has dropped it.
    for change in changed:
        reworded = change.is_instruction and change.rule is changes.UNKNOWN_OPENING
        if reworded or changes.is_passed_on(change, was, now):
            return replace(change.as_break(), cause="instruction_changed")
    if instructions and not ("pins" in context.plan.steps and context.plan.pin_instructions):
        return instructions[0].as_break()
    if changed and "pins" not in context.plan.steps:
        return changed[0].as_break()
    if "pins" not in context.plan.steps or _beside_text(was) != _beside_text(now):
        texts = (b"\n".join([head.system, head.opening]).decode() for head in (was, now))
        return changes.divergence("instruction_changed", "the layout of the head", *texts)
    return changed


def _said(prompt: Prompt, turns: range) -> list[str]:
    history = (prompt.history[number] for number in turns)
    blocks = [block for turn in history if turn.role != "assistant" for block in turn.blocks]
    blocks += [inner for block in blocks for inner in results_of(block)]
    return [text_of(b) or rawjson.string_at(b, "content") for b in blocks]


def _beside_text(head: Head) -> list[object]:
    """The parts of a head that no note could restate."""
    turns = parse_turns(head.opening)
    system = rawjson.split_objects(head.system)
    blocks = [*system, *(block for turn in turns for block in turn.blocks)]
    return [
        [block for block in system if not is_text(block)],
        [turn.extras for turn in turns if turn.extras],
        [more for block in blocks if (more := rawjson.without(block, "type", "text", "then"))],
        [turn.role for turn in turns for block in turn.blocks if block == TASK_SLOT],
    ]


def _notes(
    prompt: Prompt,
    told: Head,
    paragraphs: list[str],
    tools: tuple[str, ...],
    parent: Pins,
    context: Context,
) -> Iterator[Note]:
    def message(position: int) -> int:
        return len(parse_turns(told.opening)) + context.places.at(position)[0] + 1

    if paragraphs:
        position = notes.newest_place(prompt.history, context.places, parent.position)
        yield Note(position, message(position), notes.note_text(paragraphs))
    if tools:
        yield Note(len(context.places), message(len(context.places)), tools=tools)
