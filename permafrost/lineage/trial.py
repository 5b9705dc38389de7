"""What a holdout records of a request, in either arm. It holds no text."""

from msgspec import Struct

from permafrost.align.head import TASK_SLOT
from permafrost.align.plan import Draw
from permafrost.dialects import tool_results
from permafrost.lineage.prefixes import Marks, marks
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest


class Trial(Struct, frozen=True):
    """`repeated` is how many of the client's own tokens the request before it had."""

    draw: Draw
    repeated: int
    opens: bool  # a conversation
    tool_calls: int
    tool_errors: int
    head: Marks  # as the client wrote it, up to the task


def draw_for(request: ParsedRequest, family: Relatives, today: Draw | None) -> Draw | None:
    """A conversation keeps its arm for life, and one that began with none never gets one."""
    earlier = (family.parent or family.predecessor) if request.prompt.history else None
    earlier = earlier or family.summed_up
    return earlier.pins.plan.draw if earlier else today


def trial_of(request: ParsedRequest, family: Relatives, draw: Draw, scope: str) -> Trial:
    """`scope` is the developer, and all that would split the cache going direct."""
    is_later, earlier = bool(request.prompt.history), family.parent or family.predecessor
    repeated = earlier.promise.tokens - earlier.promise.added if earlier and is_later else 0
    opens = not (is_later or request.ancestry.compacted or request.client.side_request)
    ahead = request.head.opening.partition(bytes(TASK_SLOT["type"]))[0]
    head = marks(scope, request.head.system, request.head.tools, ahead)
    return Trial(draw, max(0, repeated), opens, *tool_results.newest(request.prompt), head)
