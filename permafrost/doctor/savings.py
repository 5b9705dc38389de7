"""Estimates what a request would have cost had it gone to the provider as the client sent it.

While the client's head stays the same, going direct would hit just what the proxied request hit.
When the head is new or has changed, a shadow of the provider's cache, which holds hashes of the
heads seen so far, says how far a direct request would have matched. Sizes are in bytes, and become
tokens by the ratio that the provider reported for the lineage.
"""

from msgspec.structs import replace

from permafrost.align.state import OwnMarks
from permafrost.dialects.usage import Usage
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.shapes import Outline
from permafrost.lineage.snapshot import Snapshot
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.memory.prefixes import PrefixTable
from permafrost.providers import Profile

_SURELY_UNDER = 0.8  # of the least that is cached. Tokens are only estimated from bytes.


class Shadow:
    def __init__(self) -> None:
        # Whether each prefix has been seen where two prompts part, which makes it a stored unit.
        self._direct: PrefixTable[bool] = PrefixTable(room.HEADS_AS_ASKED, 0)
        self._proxied: PrefixTable[bool] = PrefixTable(room.HEADS_AS_SENT, 0)
        # How long each lineage was when its client left a head, in case it returns to it.
        self._left_at: FairCache[tuple[str, int], int] = FairCache(room.HEADS_LEFT)

    def direct_usage(
        self, planned: PlannedRequest, snapshot: Snapshot, usage: Usage, profile: Profile
    ) -> Usage:
        """`snapshot` has been answered."""
        shapes, promise = planned.shapes, planned.expectation.promise
        suspect = planned.expectation.suspect
        kept = not planned.head_is_new and (suspect is None or suspect.cause == "history_edited")
        prompt = max(0, usage.prompt - snapshot.promise.added)
        added_before = promise.added if promise else 0
        hit = (
            usage.hit - added_before if promise and usage.hit >= promise.tokens // 2 else usage.hit
        )
        if shapes.asked and shapes.sent:
            direct = _reach(self._direct, shapes.asked, snapshot, profile)
            proxied = _reach(self._proxied, shapes.sent, snapshot, profile)
            if promise and shapes.before.rendered:
                place = snapshot.lineage, shapes.before.rendered
                self._left_at.put(snapshot.key, place, promise.tokens - added_before)
            if promise and kept:
                hit = min(
                    hit,
                    max(direct, self._left_at.get((snapshot.lineage, shapes.now.rendered)) or 0),
                )
            elif proxied < direct:
                hit = usage.hit + direct - proxied
            elif proxied > direct:
                # A hit beyond the shadow's comes from before it began, and is not claimed.
                unexplained = usage.hit - proxied > profile.unit_interval
                hit = usage.hit - (proxied - direct) if unexplained else min(usage.hit, direct)
        if promise and planned.rewritten and not suspect and (taken := planned.turnover.taken):
            # Going direct, nothing could have hit past the text that the client took off.
            left = promise.tokens - added_before - round(taken * snapshot.tokens_per_byte)
            hit = min(hit, left)
        hit = max(0, min(hit, prompt))
        write = max(0, prompt - hit - usage.miss) if usage.write else 0
        return replace(usage, hit=hit, miss=prompt - hit - write, write=write)


def by_own_markers(planned: PlannedRequest, usage: Usage, profile: Profile) -> Usage:
    """For a request whose markers were added or moved. A doubt goes in favour of going direct."""
    own, hit = planned.own_marks or OwnMarks(0, False), usage.hit
    least = profile.minimum(profile.model(planned.snapshot.pins.model))
    if own.head is not None:
        head = round(own.head * usage.prompt / max(1, planned.shapes.sent_bytes))
        hit = min(hit, head) if head >= least * _SURELY_UNDER else 0
    write = usage.prompt - hit if own.writes_all and usage.prompt >= least else 0
    long_write = write if usage.long_write else 0
    return replace(
        usage, hit=hit, miss=usage.prompt - hit - write, write=write, long_write=long_write
    )


def _reach(seen: PrefixTable[bool], head: Outline, snapshot: Snapshot, profile: Profile) -> int:
    """The tokens of this head that the provider's rule would hit. The head is then remembered."""
    known, density = seen.known(head.prefixes), snapshot.tokens_per_byte
    shared = head.sizes[len(known) - 1] if known else 0
    unit = head.sizes[len(known) - 1 - known[::-1].index(True)] if True in known else 0
    is_unit = known + [False] * (len(head.prefixes) - len(known))
    is_unit[-1] = is_unit[len(known) - 1] = True
    seen.put(snapshot.key, head.prefixes, is_unit)
    at_intervals = int(shared * density) // profile.unit_interval * profile.unit_interval
    tokens = max(int(unit * density), at_intervals)
    return tokens - tokens % profile.grain
