"""Checks the forecast and the holdout on seeded months: python -m benchmarks.proof

The truth is always the difference between a direct and an aligned run of the same traffic.
"""

import math
from statistics import mean

from benchmarks.proof import redraws
from benchmarks.proof.runs import run
from benchmarks.proof.traffic import HOUR, month
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider

DEVELOPERS, DAYS, RUNS = 8, 20, 20
CACHES = {
    "shared, 2 hours": (2 * HOUR, ()),
    "split by user id, 24 hours": (24 * HOUR, ("user_id",)),
    "shared, never lapses": (math.inf, ()),
}
HOLDOUTS = {
    "0.1": ([0.1] * DAYS, True),
    "0.1, with no saving": ([0.1] * DAYS, False),
    "0.3 for a week, then 0.05": ([0.3] * 5 + [0.05] * (DAYS - 5), True),
    "0.1 for one week": ([0.1] * 5, True),
}


def cost(rows):
    return sum(row.cost for row in rows)


def play(seed, name):
    lifetime, split_by = CACHES[name]

    def rows(mode, fraction=0):
        provider = Provider(CacheRule(lifetime_s=lifetime), split_by=split_by)
        return run(month(seed, DEVELOPERS, DAYS), mode, fraction, b"%d" % seed, provider)

    direct, aligned, mixed = rows("forecast"), rows("aggressive", 1e-12), rows("aggressive", 0.1)
    true, forecast = cost(direct) - cost(aligned), sum(row.forecast_saved for row in direct)
    controls = [n for n, row in enumerate(mixed) if '"control"' in row.labels]
    due, paid = (cost(rows[n] for n in controls) for rows in (direct, mixed))
    counted = paid + sum(mixed[n].proxy_saved for n in controls)
    print(
        f"{name}: {len(direct):,} requests, true saving {true / cost(direct):.1%}, "
        f"forecast {forecast / cost(direct):.1%} ({forecast / true - 1:+.1%}), "
        f"controls against direct {paid / due - 1:+.1%}, and {counted / due - 1:+.1%} as counted",
        flush=True,
    )
    return redraws.developers_in(direct, aligned, paid / due, counted / due)


def hold_out(played, name):
    fractions, has_effect = HOLDOUTS[name]
    found = [redraws.trial(played, n, fractions, has_effect=has_effect) for n in range(RUNS)]
    ends = [(true, report["saving"]) for true, report in found if report["enough_data"]]
    covers = [end["low"] <= true <= end["high"] for true, end in ends]
    margins = [max(end["high"] - end["value"], end["value"] - end["low"]) for _, end in ends]
    print(
        f"  holdout {name}: true saving {mean(true for true, _ in ends):.1%}, "
        f"bias {mean(end['value'] - true for true, end in ends):+.1%}, "
        f"covered in {sum(covers)} of {RUNS}, "
        f"margin {mean(margins):.1%} on average and {max(margins):.1%} at most"
    )


def main():
    everyone = []
    for seed, cache in enumerate(CACHES):
        everyone += (played := play(seed, cache))
        for name in HOLDOUTS:
            hold_out(played, name)
    print("each developer on one of the three")
    for name in HOLDOUTS:
        hold_out(everyone, name)


if __name__ == "__main__":
    main()
