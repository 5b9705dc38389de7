"""What a request should hit, and what is known to stand in the way."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align.state import Break
from permafrost.lineage.edited import edit_of_a_turn, edit_of_the_task
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.snapshot import Promise, Snapshot, anchor_of

SLACK = 128  # tokens


class Expectation(Struct, frozen=True):
    """`suspect` is what is known to differ from the prompt that made the promise.

    `loose`: the prompt ends differently each time by the provider's own rendering, as it does when
    there are no tools, so the hit may fall back to the last fixed unit.
    """

    promise: Promise | None
    suspect: Break | None
    loose: bool = False
    tail_moved: bool = False
    anchor: str = ""  # of the prompt that made the promise


def expect(
    request: ParsedRequest,
    family: Relatives,
    snapshot: Snapshot,
    broke: Break | None,
    break_from: Callable[[Snapshot], Break | None],
) -> Expectation:
    """`broke` is how the head parts from its parent's, and `break_from` how from another's."""
    pins, effort = snapshot.pins, snapshot.effort
    line, earlier = request.ancestry, family.predecessor
    answered = line.last_reply >= 0
    if earlier and not answered and earlier.pins.told.opening != request.head.opening:
        earlier = None
    if earlier is None or not earlier.promise.tokens:
        compaction = Break("compaction", "the summary replaced the history")
        return Expectation(None, compaction if line.compacted else None)

    promise = earlier.promise
    edited = line.edited_since(earlier.turns) if answered else None
    if earlier is not family.parent or not answered:  # it is not what the pins were set against
        same = earlier.pins.sent == pins.sent
        broke = None if same else break_from(earlier) or broke
    if earlier.served_by != snapshot.served_by:
        broke = Break("upstream_changed", "upstream", earlier.served_by, snapshot.served_by)
    elif not earlier.pins.is_for(pins.model):
        broke = Break("model_changed", "model", earlier.pins.model, pins.model)
    elif earlier.effort != effort:
        broke = Break("effort_changed", "effort", earlier.effort, effort)
    elif broke and broke.cause != "rewrite_dropped" and earlier.product != request.client.product:
        broke = Break(
            "client_version_changed", broke.where, earlier.product, request.client.product
        )
    tail_moved = False
    if broke is None and earlier.root != line.root:
        broke = edit_of_the_task(request, earlier)
    elif broke is None and edited is not None:
        broke = edit_of_a_turn(request, earlier, edited)
        tail_moved = not line.replies(edited + 1, len(earlier.turns))
    repeated = (line.turns, pins.additions) == (earlier.turns, earlier.pins.additions)
    if not (broke or repeated or line.last_reply >= len(earlier.turns)):
        # The last turn grew, so the unit that ended with it is no prefix of this prompt.
        promise = replace(promise, tokens=promise.hit)
    suspect, loose = broke or promise.pending, not request.prompt.tools
    return Expectation(promise, suspect, loose, tail_moved, anchor_of(earlier) if suspect else "")
