"""Holds an agent's misses to limits, or to those of an earlier run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec

from permafrost.settings.spelling import counted

# Under half of the smallest block that the doctor tells of, were it sent on every request.
USUAL_AVOIDABLE = 100

Tokens = Annotated[int, msgspec.Meta(ge=0)]


class Figures(msgspec.Struct, frozen=True):
    """What a run came to. A baseline file holds one of these."""

    mode: str
    provider: str
    requests: Tokens
    missed_per_request: Tokens
    avoidable_per_request: Tokens


@dataclass(frozen=True)
class Limits:
    """All are in tokens a request. `tolerance` is a percentage of the baseline."""

    missed: int | None = None
    avoidable: int | None = None
    baseline: Figures | None = None
    tolerance: float = 0

    def failures(self, run: Figures) -> Iterator[str]:
        missed = f"{counted(run.missed_per_request, 'token')} a request missed"
        avoidable = f"{counted(run.avoidable_per_request, 'avoidable token')} a request missed"
        if self.missed is not None and run.missed_per_request > self.missed:
            yield f"{missed}; the limit is {self.missed:,}."
        if self.avoidable is not None and run.avoidable_per_request > self.avoidable:
            yield f"{avoidable}; the limit is {self.avoidable:,}."
        if (base := self.baseline) is None:
            return
        room, allowed = 1 + self.tolerance / 100, f"with a tolerance of {self.tolerance:g}%"
        if base.requests != run.requests:
            allowed += (
                f". It had {counted(base.requests, 'request')}, and this run {run.requests:,}"
            )
        if run.missed_per_request > base.missed_per_request * room:
            yield f"{missed}; the baseline is {base.missed_per_request:,}, {allowed}."
        # Or a longer run, over which the first request is spread thinner, could hide a new fault.
        elif run.avoidable_per_request > base.avoidable_per_request * room + USUAL_AVOIDABLE:
            yield f"{avoidable}; the baseline is {base.avoidable_per_request:,}, {allowed}."
