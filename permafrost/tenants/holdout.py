"""Who is in the control group on which day."""

from datetime import tzinfo

from permafrost.align.plan import Draw
from permafrost.align.scope import CacheScope
from permafrost.tenants import periods


def draw(scope: CacheScope, fraction: float, now: float, zone: tzinfo | None) -> Draw | None:
    """For the conversations that the developer begins now. None if there is no holdout.

    Every node gives the same answer. A larger fraction only adds to the day's controls.
    """
    if not fraction:
        return None
    day = periods.day_of(now, zone).isoformat()
    return Draw("control" if scope.lot(day) < fraction else "aligned", day, fraction)
