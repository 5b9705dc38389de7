"""Sends a tool call's arguments back in the order in which the model wrote them.

The provider has cached its own output, and a client that reorders them misses the whole reply.
A call whose values the client changed stays as the client has it, since that is what was run.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from permafrost.align.state import Pins, Places, Reordered
from permafrost.dialects import rawjson
from permafrost.dialects.calls import Order, order_of
from permafrost.dialects.history import History
from permafrost.dialects.parts import Block, Turn

MAX_REORDERED = 256  # in a lineage, since each is edited again in every request


def reordered(history: History, places: Places, parent: Pins) -> tuple[Reordered, ...]:
    """The parent's, and those in the reply that the parent drew."""
    return (*parent.reordered, *_in_the_reply(history, places, parent))[:MAX_REORDERED]


def as_written(history: History, places: Places, calls: Sequence[Reordered]) -> History:
    for call in calls:
        number, place = places.at(call.position)
        history = history.edited([number], partial(_in_order, place, call.order))
    return history


def _in_the_reply(history: History, places: Places, parent: Pins) -> Iterator[Reordered]:
    waiting = list(parent.wrote)
    for position in range(parent.position + 1, len(places) + 1):
        number, place = places.at(position)
        if not waiting or (turn := history[number]).role != "assistant":
            return
        given = order_of(_arguments(turn.blocks[place]))
        if wrote := next((order for order in waiting if sorted(order) == sorted(given)), None):
            waiting.remove(wrote)
            if wrote != given:
                yield Reordered(position, wrote)


def _in_order(place: int, order: Order, turn: Turn) -> list[Turn]:
    blocks = list(turn.blocks)
    given = _arguments(blocks[place])
    names = sorted(given, key=lambda name: order.index(*order_of([name])))
    blocks[place] = {**blocks[place], "input": rawjson.raw({name: given[name] for name in names})}
    return [turn.with_blocks(blocks)]


def _arguments(block: Block) -> rawjson.Object:
    is_call = rawjson.string_at(block, "type") == "tool_use"
    return rawjson.object_at(block, "input") if is_call else {}
