"""What it costs to send text again as new, and the file on the blocks that a key resends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from sys import getsizeof
from typing import Any

from cachetools import LRUCache
from msgspec import Struct

from permafrost.dialects.usage import Usage
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.resent import WORTH_TELLING, Resent
from permafrost.providers.prices import Rates, usd
from permafrost.settings.spelling import counted

MAX_BLOCKS = 4

_MAX_DENSITY = 0.5  # tokens to a byte. Pictures make the measured figure too high.
_BLOCK_BYTES, _SECTION_BYTES = 1500, 250
_NAMED = 5  # sections, in a sentence


class Priced(Struct, frozen=True):
    """`lost` of the repeated tokens were billed as new, which `cost` more than a hit.

    It `is_repaired` if Permafrost left most of them out.
    """

    resent: Resent
    density: float
    lost: int
    cost: Decimal
    is_repaired: bool


def density_of(planned: PlannedRequest, usage: Usage) -> float:
    return min(usage.prompt / max(1, planned.shapes.sent_bytes), _MAX_DENSITY)


def priced(planned: PlannedRequest, usage: Usage, rates: Rates) -> Priced | None:
    resent, density = planned.turnover.resent, density_of(planned, usage)
    if resent is None:
        return None
    passed_on = resent.passed_on if planned.rewritten else resent.repeated
    is_repaired = passed_on < max(WORTH_TELLING, resent.repeated // 2)
    lost = round(passed_on * density) if passed_on >= WORTH_TELLING else 0
    lost = min(lost, usage.prompt - usage.hit)
    return Priced(resent, density, lost, rates.overpaid(usage, lost), is_repaired)


@dataclass
class _Block:
    latest: Priced
    requests: int = 0
    repaired: int = 0
    tokens: int = 0
    cost: Decimal = Decimal(0)
    changed: set[str] = field(default_factory=set)  # of the latest's titles

    def report(self) -> dict[str, Any]:
        resent, density = self.latest.resent, self.latest.density
        cost = self.cost / self.requests
        return {
            "bytes": resent.size,
            "tokens": round(resent.size * density),
            "repeated_tokens": round(resent.repeated * density),
            "excerpt": resent.excerpt,
            "earlier_copies": "taken off" if resent.taken_off else "left in the history",
            "requests": self.requests,
            "repaired_requests": self.repaired,
            "missed_tokens_per_request": round(self.tokens / self.requests),
            "missed_usd_per_request": usd(cost),
            "sections": [
                {
                    "title": section.title,
                    "bytes": section.size,
                    "never_changed": section.title not in self.changed,
                    "repeated_tokens": round(section.repeated * density),
                    "missed_usd_per_request": usd(cost * section.repeated / resent.repeated),
                }
                for section in resent.sections
            ],
        }

    def described(self) -> str:
        resent, cost = self.latest.resent, self.cost / self.requests
        how = "is taken off one turn and put on the next" if resent.taken_off else "is added again"
        said = (
            f"A block of {counted(resent.size, 'byte')} {how}, and "
            f"{100 * resent.repeated // resent.size}% of it is as it was."
        )
        steady = [s for s in resent.sections if s.repeated and s.title not in self.changed]
        if steady:
            largest = sorted(steady, key=lambda section: -section.size)[:_NAMED]
            more = f", and {len(steady) - _NAMED} more" * (len(steady) > _NAMED)
            said += f" Never changed: {', '.join(repr(s.title) for s in largest)}{more}."
        if self.repaired:
            requests = counted(self.repaired, "request")
            said += f" In {requests}, Permafrost kept the first copy and sent only the changes."
        if not self.tokens:
            return f"{said} Nothing is left to save."
        tokens = counted(round(self.tokens / self.requests), "token")
        price = f" (${cost:.6f})" * bool(cost)
        still = "still " * bool(self.repaired)
        return f"{said} It {still}costs {tokens}{price} a request."


class Blocks:
    def __init__(self) -> None:
        self._blocks: LRUCache[tuple[str, str], _Block] = LRUCache(MAX_BLOCKS)
        self._sizes: dict[tuple[str, str], int] = {}

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def saw(self, client: str, found: Priced) -> None:
        """A block is known by its client, and by the title under which most is repeated."""
        sections = found.resent.sections
        name = client, max(sections, key=lambda section: section.repeated).title
        block = self._blocks.setdefault(name, _Block(found))
        block.latest = found
        block.requests += 1
        block.repaired += found.is_repaired
        block.tokens += found.lost
        block.cost += found.cost
        block.changed = {s.title for s in sections if not s.is_same or s.title in block.changed}
        texts = found.resent.excerpt, *(section.title for section in sections)
        self._sizes[name] = _BLOCK_BYTES + _SECTION_BYTES * len(texts) + sum(map(getsizeof, texts))
        self._sizes = {kept: self._sizes[kept] for kept in self._blocks}

    def report(self) -> list[dict[str, Any]]:
        return [block.report() for block in self._blocks.values()]

    def described(self, costly: bool) -> Iterator[str]:
        return (b.described() for b in self._blocks.values() if bool(b.tokens) == costly)
