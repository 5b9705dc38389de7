"""Says where a cache write is likely to be read, from what a key has sent of late.

A write costs a quarter more than a miss, and a read saves nine tenths. So a new head, and the
start of what looks like a conversation, are marked on trust until that has been in vain twice in a
row. What has been seen within a lifetime is always marked.
"""

from itertools import accumulate

from xxhash import xxh3_64_intdigest

from permafrost.align.head import Head
from permafrost.align.state import Marking
from permafrost.dialects import rawjson
from permafrost.lineage.moving import tail_moved
from permafrost.lineage.relatives import Relatives
from permafrost.lineage.request import ParsedRequest
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.memory.prefixes import PrefixTable
from permafrost.providers.facts import LIFETIME_S

IN_VAIN = 2
MAX_SYSTEM_BLOCKS = 64


class MarkerHistory:
    def __init__(self) -> None:
        self._seen_at: PrefixTable[float] = PrefixTable(room.MARKED_HEADS, 32)
        # For each key and set of tools: the requests in a row with a new head; with no parent.
        self._streaks: FairCache[int, tuple[int, int]] = FairCache(room.MARKER_STREAKS)

    def advise(self, scope: str, request: ParsedRequest, family: Relatives, now: float) -> Marking:
        """`scope` is the key and, after a space, whatever splits the provider's cache."""
        prompt, prefixes = request.prompt, _prefixes(scope, request.head)
        recent = [now - at < LIFETIME_S for at in self._seen_at.known(prefixes)]
        seen = [*recent, False].index(False)
        key = scope.partition(" ")[0]
        self._seen_at.put(key, prefixes, [now] * len(prefixes))

        parent, blocks = family.parent, len(prefixes) - 1
        tail = tail_moved(request, family)
        parent = family.predecessor if tail else parent
        continues = (
            parent is not None
            and parent is family.predecessor
            and (parent.pins.told == request.head or tail is not None)
            and now - parent.at < LIFETIME_S
        )
        new_heads, orphans = self._streaks.get(prefixes[0]) or (0, 0)
        known = continues or seen > blocks
        streaks = 0 if known else new_heads + 1, 0 if continues else orphans + 1
        self._streaks.put(key, prefixes[0], streaks)

        converses = bool(prompt.tools or prompt.history)
        whole_head = known or new_heads < IN_VAIN
        counts = {max(seen - 1, 0), blocks if whole_head else 0} - {0}
        return Marking(
            tools=whole_head or seen > 0,
            system=tuple(sorted(counts)),
            last_turn=continues or (whole_head and converses and orphans < IN_VAIN),
            tail=tail,
        )


def _prefixes(scope: str, head: Head) -> list[int]:
    """A hash of the head up to the end of the tools, and then of each block of the system."""
    blocks = rawjson.split_array(head.system)[:MAX_SYSTEM_BLOCKS]
    first = xxh3_64_intdigest(head.tools, xxh3_64_intdigest(scope.encode()))
    return list(accumulate(blocks, lambda h, b: xxh3_64_intdigest(bytes(b), h), initial=first))
