"""When the service may probe by itself."""

from collections.abc import Sequence
from decimal import Decimal

from msgspec import Struct

from permafrost.providers.findings import FRESH_S

LONGEST_RUN_S = 1800
PAUSES_S = (3600, 86_400)  # before a model's second run in 30 days, and before its third and last
MAX_RUNS = 100  # of all models, in 30 days


class Run(Struct, frozen=True):
    """It is stored before it begins. Until it has ended, `usd` is the most that it may spend."""

    upstream: str
    model: str
    server: str
    at: float
    usd: Decimal


def recent(runs: Sequence[Run], now: float) -> list[Run]:
    return [run for run in runs if now - run.at < FRESH_S]


def obstacle(new: Run, runs: Sequence[Run], cap: Decimal) -> str | None:
    """Why it may not begin."""
    runs, subject = recent(runs, new.at), (new.upstream, new.model, new.server)
    own = [run.at for run in runs if (run.upstream, run.model, run.server) == subject]
    if len(own) > len(PAUSES_S) or len(runs) >= MAX_RUNS:
        return "it has run as often as it may in 30 days"
    if own and new.at - max(own) < PAUSES_S[len(own) - 1]:
        return "it ran a short while ago"
    if sum(run.usd for run in runs) + new.usd > cap:
        return f"it may cost ${new.usd}, which probe_monthly_usd has no room for"
    return None
