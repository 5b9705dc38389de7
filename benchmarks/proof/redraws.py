"""Many holdouts over large months, put together from developer-days that were played both ways."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, timedelta
from random import Random

import msgspec

from permafrost.align.scope import CacheScope
from permafrost.ledger import saving
from permafrost.ledger.rows import MEASURES, Row
from permafrost.tenants import holdout, periods

Pair = tuple[Counter, Counter]  # a developer-day's sums: direct, and aligned


def developers_in(
    direct: Sequence[Row], aligned: Sequence[Row], error: float = 1
) -> list[list[Pair]]:
    """`error` is what real controls were counted at, over their cost in the direct run."""
    found = defaultdict(lambda: defaultdict(lambda: (Counter(), Counter())))
    for rows in zip(direct, aligned, strict=True):
        pair = found[rows[1].developer][msgspec.json.decode(rows[1].labels)["drawn"]]
        for sums, row in zip(pair, rows, strict=True):
            sums.update({name: getattr(row, name) for name in MEASURES}, requests=1)
        pair[0]["proxy_saved"] += round(rows[0].cost * (error - 1))
    return [list(days.values()) for days in found.values()]


def trial(
    played: Sequence[list[Pair]],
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
            draw, pair = holdout.draw(scope, fraction, at, UTC), random.choice(days)
            volume = max(1, round(4 * appetite * random.lognormvariate(0, 0.7)))
            sums = pair[has_effect and draw.arm == "aligned"]
            names = {"developer": scope.developer, "drawn": draw.day, "holdout": fraction}
            scaled = {name: amount * volume for name, amount in sums.items()}
            scaled["proxy_saved"] *= has_effect  # or no day was aligned
            arms[draw.arm].append(names | {"counts": ""} | scaled)
            if draw.arm == "aligned":
                direct, spent = direct + pair[0]["cost"] * volume, spent + scaled["cost"]
    return 1 - spent / direct, saving.measured(lambda _, only: arms[only.get("arm")], UTC)
