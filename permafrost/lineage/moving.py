"""Sees from hashes that a client moves a tail, for a cache that stores only up to a marker."""

from collections import Counter

from permafrost.align.state import Moving
from permafrost.dialects.parts import parse_turns, text_of
from permafrost.lineage.newest import Copy, digests, own_blocks, passages, span
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest
from permafrost.lineage.resent import WORTH_TELLING


def tail_moved(request: ParsedRequest, family: Relatives) -> Moving | None:
    """The tail is taken to have as many blocks as the last one had, or more if its lines say so."""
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
        return Moving(max(1, lost, _reach(request, earlier.newest.copy)))
    if not lost or line.roles[reply - 1 : reply] == b"a":
        return None
    return Moving(lost, len(line.places) - line.places.before(reply))


def _reach(request: ParsedRequest, last: Copy | None) -> int:
    """How many blocks from the end the lines begin that were taken off the last copy."""
    prompt, roles = request.prompt, request.ancestry.roles
    if last is None:
        return 0
    left = passages(map(text_of, own_blocks(prompt, span(prompt, roles, last.start))))
    taken = set(last.pieces).difference(digests(left))
    blocks = [b for turn in span(prompt, roles, roles.rfind(b"a") + 1) for b in turn.blocks]
    again = Counter[int]()
    for passage in passages(map(text_of, blocks)):
        again[passage.block] += sum(p.size for p in passage.pieces if p.digest in taken)
    return max((len(blocks) - n for n, size in again.items() if size >= WORTH_TELLING), default=0)
