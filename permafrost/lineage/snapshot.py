"""What is remembered of one request: hashes of its turns, its pins, and the hit it promises."""

import msgspec
from msgspec.structs import replace

from permafrost.align.state import Break, Pins
from permafrost.dialects.calls import Calls
from permafrost.dialects.history import Numbers
from permafrost.dialects.memo import memoised
from permafrost.lineage.ancestry import digest
from permafrost.lineage.loose import Loose
from permafrost.lineage.newest import Newest
from permafrost.lineage.shapes import Shape


class Promise(msgspec.Struct, frozen=True):
    """What the provider was last seen to hold of a conversation.

    `added` of the `tokens` are Permafrost's. `pending` is a break in a request that was never
    answered, which the next request will pay for.
    """

    tokens: int = 0
    hit: int = 0
    added: int = 0
    at: float = 0.0
    pending: Break | None = None


class Snapshot(msgspec.Struct, frozen=True):
    """Never changed by its descendants, so a fork or a side request cannot harm the main line."""

    id: bytes
    key: str
    lineage: str
    root: bytes
    thread: bytes
    handles: tuple[bytes, ...]
    at: float
    session: str
    agent: str
    product: str
    effort: str
    served_by: str
    turns: Numbers
    pins: Pins
    promise: Promise = Promise()
    shape: Shape = Shape()
    tokens_per_byte: float = 0.0  # of the head, measured on the lineage's first answer
    foreign_thinking: tuple[int, ...] | None = None  # positions; None if it was not looked for
    answered_elsewhere: bool = False  # by a fallback at another provider
    newest: Newest = Newest()
    loose: Loose | None = None  # never stored


def with_reply(snapshot: Snapshot, calls: Calls) -> Snapshot:
    if not (calls.orders and "pins" in snapshot.pins.plan.steps):
        return snapshot
    return replace(snapshot, pins=replace(snapshot.pins, wrote=tuple(calls.orders)))


def anchor_of(snapshot: Snapshot) -> str:
    """A fingerprint of the system prompt and the tools as they were sent."""
    return _anchor(snapshot.pins.sent.system, snapshot.pins.sent.tools)


@memoised(lambda system, tools: len(system) + len(tools))
def _anchor(system: bytes, tools: bytes) -> str:
    return digest(system, tools)[:6].hex()
