"""What alignment carries from one request of a lineage to the next, and from step to step."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Literal, get_args

import msgspec
from msgspec.structs import asdict, astuple, replace

from permafrost.align.credit import Source
from permafrost.align.head import Head
from permafrost.align.plan import Plan
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.scope import CacheScope
from permafrost.dialects import rawjson
from permafrost.dialects.calls import Order
from permafrost.dialects.client import Client
from permafrost.dialects.fault import Fault
from permafrost.dialects.history import Numbers
from permafrost.dialects.prompt import Prompt
from permafrost.learning.learned import NOTHING_LEARNED, Learned
from permafrost.providers import Model
from permafrost.providers.profile import EVERY_MODEL, OTHER, ToolForm
from permafrost.providers.steps import StepName

Cause = Literal[
    "cold_start",
    "compaction",
    "changing_tail",
    "unshared_line",
    "unshared_tools",
    "unshared_context",
    "unshared_release",
    "tool_added",
    "tool_removed",
    "tool_changed",
    "instruction_changed",
    "fact_changed",
    "history_edited",
    "resent_text",
    "moving_tail",
    "model_changed",
    "effort_changed",
    "client_version_changed",
    "upstream_changed",
    "rewrite_dropped",
    "no_marker",
    "lapsed_while_idle",
    "provider_miss",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)


class Break(msgspec.Struct, frozen=True):
    """Why a prompt does not extend its parent's, and where the two part."""

    cause: Cause
    where: str
    was: str = ""
    now: str = ""
    at_byte: int | None = None  # within the text that `where` names


class Note(msgspec.Struct, frozen=True):
    """Something put into the history for good, after `position` of the client's blocks.

    It is either text for a user turn or, as `tools`, names to introduce in a system turn.
    `message` is the number of the client's message at that position, for people to read.
    """

    position: int
    message: int
    text: str = ""
    tools: tuple[str, ...] = ()


class Cut(msgspec.Struct, frozen=True):
    """Spans of the text at `position` that the head has in its place."""

    position: int
    spans: tuple[tuple[int, int], ...]


class Load(msgspec.Struct, frozen=True):
    """A result that refers to `tools`, or the client's fixed `text` that follows one."""

    position: int
    tools: tuple[str, ...]
    text: str


class Reordered(msgspec.Struct, frozen=True):
    """A tool call whose arguments are sent in the order in which the model wrote them."""

    position: int
    order: Order


# How text is attached at a position: within that block's text, as a block ahead of it or behind
# it, or as a turn of its own.
How = Literal["before", "after", "first", "block", "turn"]


class Attached(msgspec.Struct, frozen=True):
    """Text that stands for good where the client had its tail: the first copy, or a note."""

    position: int
    how: How
    role: str
    text: str
    message: int = 0  # as in `Note`. A first copy has none.

    @property
    def is_copy(self) -> bool:
        return not self.message


class TailPart(msgspec.Struct, frozen=True):
    """One text of a tail, as the client last had it in the turns from `start`.

    `side` is where it stands in a longer text, if it ever has, and `gap` what parts the two.
    """

    text: str
    system: bool
    start: int
    side: Literal["", "before", "after"] = ""
    gap: str = ""
    gone: bool = False


class Sighted(msgspec.Struct, frozen=True):
    """A part of a tail in the request at hand."""

    part: TailPart
    position: int
    how: How
    role: str
    message: int


class Additions(msgspec.Struct, frozen=True):
    """`inlined` names the tools given as text; `withdrawn` defines those that have gone.

    `tail` is the client's latest, which the model knows from its first copy and the notes.
    """

    notes: tuple[Note, ...] = ()
    inlined: frozenset[str] = frozenset()
    withdrawn: tuple[str, ...] = ()
    cuts: tuple[Cut, ...] = ()
    attached: tuple[Attached, ...] = ()
    tail: tuple[TailPart, ...] = ()

    def encode(self) -> bytes:
        """Stored pins are compared by their bytes, and most have no cuts and no tail."""
        fields = {
            k: v for k, v in asdict(self).items() if v or k not in ("cuts", "attached", "tail")
        }
        return msgspec.json.encode(fields, order="deterministic")


NO_ADDITIONS = Additions().encode()

_decode_additions = msgspec.json.Decoder(Additions).decode


class Pins(msgspec.Struct, frozen=True):
    """`told` is the client's latest head, which the model knows from `sent` and the notes."""

    plan: Plan
    told: Head
    sent: Head
    model: str
    position: int
    references: frozenset[str]
    tools_hidden: bool
    betas: tuple[str, ...]
    additions: bytes = NO_ADDITIONS  # encoded, to be stored once like the parts of a head
    marked: bool = False  # `sent` has the developer's marker
    rules: bytes = b""  # as `Rules.stored`: those that the lineage was born with
    loads: tuple[Load, ...] | None = None  # as they were sent; None if they were not looked for
    reordered: tuple[Reordered, ...] = ()
    wrote: tuple[Order, ...] = ()  # the calls in the reply, once that has come

    @property
    def has_tail(self) -> bool:
        """Without decoding the additions. A quote inside one of their texts is escaped."""
        return b'"tail":[{' in self.additions

    def is_for(self, model: str) -> bool:
        """A stored conversation may have only the name that all unknown models once had."""
        return self.model in (model, OTHER.name, EVERY_MODEL)

    def added(self) -> Additions:
        return _decode_additions(self.additions)

    def texts(self) -> tuple[bytes, ...]:
        return *astuple(self.told), *astuple(self.sent), self.additions, *filter(None, [self.rules])

    def map_texts(self, change: Callable[[bytes], bytes]) -> "Pins":
        texts = [*map(change, self.texts())]
        told, sent, rules = Head(*texts[:3]), Head(*texts[3:6]), texts[7] if self.rules else b""
        return replace(self, told=told, sent=sent, additions=texts[6], rules=rules)


class Moving(msgspec.Struct, frozen=True):
    """The request is expected to lose its last `blocks`.

    A tail that stays for some turns was taken from a place that now has `behind` blocks after it.
    """

    blocks: int
    behind: int = 0


class OwnMarks(msgspec.Struct, frozen=True):
    """A client's markers keep `head` bytes cached, or the history too if that is None.

    It `writes_all` if one is on its tail, where nothing that is written is ever read.
    """

    head: int | None
    writes_all: bool


class Marking(msgspec.Struct, frozen=True):
    """Where a write is likely to be read: after the tools, some system blocks, the last turn.

    `system` counts blocks, without the billing block.
    """

    tools: bool = False
    system: tuple[int, ...] = ()
    last_turn: bool = False
    tail: Moving | None = None


class Places:
    """The turn and the block of each position in the client's history. The first is position 1."""

    def __init__(self, earlier: "Places | None" = None) -> None:
        self._places: Numbers = earlier._places[:] if earlier else array("Q")

    def __len__(self) -> int:
        return len(self._places)

    def add(self, turn: int, block: int) -> None:
        self._places.append(turn << 32 | block)

    def with_one_after(self, position: int) -> "Places":
        """As they are once a block has been put into the same turn, behind that one."""
        (turn, _), longer = self.at(position), Places(self)
        longer._places.insert(position, self._places[position - 1])
        for index in range(position, longer.before(turn + 1)):
            longer._places[index] += 1
        return longer

    def at(self, position: int) -> tuple[int, int]:
        return divmod(self._places[position - 1], 1 << 32)

    def before(self, turn: int) -> int:
        """The last position ahead of that turn."""
        return bisect_left(self._places, turn << 32)


class Context(msgspec.Struct, frozen=True):
    """Everything beside the request that a step may depend on.

    `cache_key` is empty where the provider has no use for one.
    """

    plan: Plan
    model: Model
    client: Client
    scope: CacheScope
    places: Places
    parent: Pins | None = None
    earlier_betas: tuple[str, ...] = ()
    latest_tools: bytes = b"[]"
    cache_key: str = ""
    marking: Marking = Marking()
    now: float = 0.0
    rules: Rules = SHIPPED
    learned: Learned = NOTHING_LEARNED
    sorts_tools: bool = True
    confines_calls: bool = False
    tool_form: ToolForm = "auto"  # what `late_tools: auto` stands for at present
    recent_tools: bytes = b"[]"  # this key's lately, if they had only a passing tool more
    tail: tuple[Sighted | None, ...] = ()  # what was taken off the request, by the parent's parts


class Draft(msgspec.Struct, frozen=True):
    """A request on its way through the steps, with the report of what they did.

    The first user message begins with `shared_blocks` blocks that hold nothing personal.
    """

    prompt: Prompt
    betas: tuple[str, ...]
    applied: frozenset[StepName] = frozenset()
    failed: dict[StepName, Fault] = {}
    counts: dict[str, int] = {}
    shared_blocks: int = 0
    acted: frozenset[Source] = frozenset()  # on its history
    added: Additions = Additions()  # by a new head

    def edited(self, **parts: object) -> "Draft":
        """With these parts of the prompt replaced."""
        return replace(self, prompt=replace(self.prompt, **parts))


def tools_hidden(prompt: Prompt) -> bool:
    """`tool_choice: none` takes the whole tool section out of the rendered prompt."""
    choice = rawjson.string_at(rawjson.object_at(prompt.fields, "tool_choice"), "type")
    return (choice or rawjson.string_at(prompt.fields, "tool_choice")) == "none"
