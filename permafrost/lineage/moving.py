"""Sees from hashes that a client moves a tail, for a cache that stores only up to a marker."""

from permafrost.align.state import Moving
from permafrost.dialects.parts import parse_turns
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest


def tail_moved(request: ParsedRequest, family: Relatives) -> Moving | None:
    """The tail is taken to have as many blocks as the last one had."""
    line, earlier = request.ancestry, family.predecessor
    if earlier is None or line.last_reply < 0:
        return None
    lost = earlier.pins.position - line.last_reply_at
    if earlier.root != line.root:
        was = sum(len(turn.blocks) for turn in parse_turns(earlier.pins.told.opening))
        lost += was - sum(len(turn.blocks) for turn in request.prompt.opening)
        reply = 0
    elif (edited := line.edited_since(earlier.turns)) is None:
        return None
    else:
        reply = line.roles.find(b"a", edited)
    if lost < 0 or not 0 <= reply <= line.last_reply or len(earlier.turns) < line.last_reply:
        return None
    if reply == line.last_reply:
        return Moving(max(1, lost))
    if not lost or line.roles[reply - 1 : reply] == b"a":
        return None
    return Moving(lost, len(line.places) - line.places.before(reply))
