"""Many holdouts over large months, put together from developer-days that were played both ways."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, timedelta
from random import Random

import msgspec
from msgspec.structs import replace

from permafrost.align.scope import CacheScope
from permafrost.ledger import saving
from permafrost.ledger.rows import MEASURES, Row
from permafrost.tenants import holdout, periods

Day = tuple[Counter, Counter, Counter]  # a developer-day's sums: direct, aligned, and as a control


def developers_in(
    direct: Sequence[Row], aligned: Sequence[Row], paid: float = 1, counted: float = 1
) -> list[list[Day]]:
    """Real controls `paid` and were `counted` at these multiples of their direct cost."""
    found = defaultdict(lambda: defaultdict(lambda: (Counter(), Counter(), Counter())))
    for one, other in zip(direct, aligned, strict=True):
        day = found[other.developer][msgspec.json.decode(other.labels)["drawn"]]
        correction = round(one.cost * (counted - paid))
        control = replace(one, cost=round(one.cost * paid), proxy_saved=correction)
        for sums, row in zip(day, (one, other, control), strict=True):
            sums.update({name: getattr(row, name) for name in MEASURES}, requests=1)
    return [list(days.values()) for days in found.values()]


def trial(
    played: Sequence[list[Day]],
    seed: int,
    fractions: Sequence[float],
    developers: int = 100,
    has_effect: bool = True,
) -> tuple[float, dict]:
    """The true saving and the report, for a month that has a fraction for each working day.

    Each day is scaled by a log-normal volume, so that a few carry much of the spend.
    """
    random, arms, direct, spent = Random(seed), defaultdict(list), 0, 0
    for number in range(developers):
        scope, days = CacheScope(b"%d" % seed, f"dev{number}"), random.choice(played)
        appetite = random.lognormvariate(0, 0.7)
        for later, fraction in enumerate(fractions):
            at = periods.start_of(date(2027, 1, 1) + timedelta(later), UTC)
            draw, day = holdout.draw(scope, fraction, at, UTC), random.choice(days)
            volume = max(1, round(4 * appetite * random.lognormvariate(0, 0.7)))
            sums = day[0 if not has_effect else 1 if draw.arm == "aligned" else 2]
            names = {"developer": scope.developer, "drawn": draw.day, "holdout": fraction}
            scaled = {name: amount * volume for name, amount in sums.items()}
            arms[draw.arm].append(names | {"counts": ""} | scaled)
            if draw.arm == "aligned":
                direct, spent = direct + day[0]["cost"] * volume, spent + scaled["cost"]
    return 1 - spent / direct, saving.measured(lambda _, only: arms[only.get("arm")], UTC)
