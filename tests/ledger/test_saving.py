"""The forecast and the measured saving, against a direct and an aligned run of the same traffic."""

from collections import Counter
from datetime import UTC
from functools import cache
from random import Random

import pytest

from benchmarks.proof import redraws
from benchmarks.proof.runs import run
from benchmarks.proof.traffic import month
from permafrost.cli.saving import print_saving
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.ledger import inference, saving
from tests.support.offline import session
from tests.support.rig import SATURDAY

DAY = 86_400
YARDSTICKS = ["likely_cost", "brief_cost", "unshared_cost"]


@cache
def both_ways():
    records = list(month(3, developers=4, days=2))
    return run(records, "forecast"), run(records, "aggressive", 1e-12)


def test_the_forecast_is_near_the_true_difference():
    direct, aligned = both_ways()
    true = sum(row.cost for row in direct) - sum(row.cost for row in aligned)
    assert sum(row.forecast_saved for row in direct) == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize("yardstick", YARDSTICKS)
def test_the_arm_does_not_move_a_yardstick(yardstick):
    direct, aligned = (sum(getattr(row, yardstick) for row in rows) for rows in both_ways())
    assert aligned == pytest.approx(direct, rel=0.01)


def test_what_only_controls_can_show_moves_no_yardstick():
    """Here that is a cache which sessions do not share."""
    records = [session(name=f"s{n}", task=f"Task {n}.").step(SATURDAY + n, 0) for n in range(4)]

    def likely(*how):
        rows = run(records, *how, provider=Provider(CacheRule(), split_by=("user_id",)))
        return [sum(getattr(row, name) for row in rows) for name in YARDSTICKS]

    assert likely("aggressive", 1e-12) == pytest.approx(likely("aggressive", 1), rel=0.1)


@pytest.mark.parametrize("has_effect", [True, False])
def test_the_interval_covers_the_true_saving(has_effect):
    played, fractions = redraws.developers_in(*both_ways()), [0.3] * 2 + [0.1] * 2
    found = [redraws.trial(played, seed, fractions, has_effect=has_effect) for seed in range(20)]
    ends = [(true, report["saving"]) for true, report in found]
    assert sum(end["low"] <= true <= end["high"] for true, end in ends) >= 17
    assert sum(end["high"] - end["low"] for _, end in ends) / len(ends) < 0.2


@pytest.mark.parametrize("split_by", [(), ("user_id",)])
def test_a_control_is_not_charged_with_the_aligned_day_before_it(split_by):
    records = [
        session(name=f"s{day}-{n}", task=f"Task {day} {n}.").step(SATURDAY + day * DAY + n, 0)
        for day in range(10)
        for n in range(3)
    ]

    def rows(*how):
        return run(records, *how, provider=Provider(CacheRule(), split_by=split_by))

    controls = [
        (direct, row)
        for direct, row in zip(rows("off"), rows("aggressive", 0.5), strict=True)
        if '"control"' in row.labels
    ][3:]  # the first day shows whether sessions share a cache
    due = sum(direct.cost for direct, _ in controls)
    assert sum(row.cost + row.proxy_saved for _, row in controls) == pytest.approx(due, rel=0.05)


def test_the_interval_allows_for_an_error_in_the_modelled_loss():
    played = redraws.developers_in(*both_ways(), paid=1.2, counted=1.05)
    for seed in range(3):
        true, report = redraws.trial(played, seed, [0.5] * 4)
        assert report["saving"]["low"] < true < report["saving"]["value"]


def sums(number, fraction=0.1, **more):
    names = {"developer": f"dev{number}", "drawn": "2027-01-04", "holdout": str(fraction)}
    costs = dict.fromkeys(("cost", "brief_cost", "likely_cost"), 10**12)
    return Counter({"requests": 100, "conversations": 10, **costs, **names, "counts": "", **more})


def measured(aligned, control, probes=()):
    given = {"aligned": aligned, "control": control, "probe": list(probes), "cache": []}
    return saving.measured(lambda _, only: given[next(iter(only.values()))], UTC)


@pytest.mark.parametrize(
    ("aligned", "control", "words"),
    [
        ([], [], "Set `holdout: 0.1`"),
        ([sums(n) for n in range(45)], [sums(-n) for n in range(1, 6)], "3 more working days"),
        ([sums(1, unpriced=1)], [sums(2, counts="none")], "both a price and a count"),
        ([], [sums(1, fraction=1.0)], "Every request was a control"),
    ],
)
def test_too_little_data_is_said_with_what_is_missing(aligned, control, words, capsys):
    found = measured(aligned, control)
    assert not found["enough_data"]
    assert found["saving"] is None
    print_saving(found)
    assert words in " ".join(capsys.readouterr().out.split())


def test_probes_count_against_the_saving_and_harm_is_shown(capsys):
    aligned = [sums(n, cost=7 * 10**11, tool_calls=50, tool_errors=10) for n in range(100)]
    aligned.append(sums(0, cost=10**15, counts="none"))
    control = [sums(n, tool_calls=50, tool_errors=n % 3) for n in range(100, 130)]
    on_the_day = {"bucket": 1799064000 // 900, "cost": 5 * 10**12}
    found = measured(aligned, control, [on_the_day, {"bucket": 0, "cost": 10**15}])
    assert found["saving"]["value"] == pytest.approx(0.25)
    assert found["arms"]["aligned"]["requests_left_out"] == 100
    refused = found["harm"]["refused_requests"]["difference"]
    assert refused["low"] < 0 < refused["high"]  # none seen is no proof of none
    print_saving(found)
    said = capsys.readouterr().out
    assert "Measured saving: 25.0%" in said
    assert "Failed tool calls: the arms differ" in said
    assert "Refused requests: the arms differ" not in said


def test_a_rate_is_covered_when_its_events_come_in_clumps():
    def covers(random):
        sizes = [1 + int(random.lognormvariate(4, 1)) for _ in range(60)]
        units = [
            inference.Unit(n, 1, [size], size * random.betavariate(1, 9))
            for n, size in enumerate(sizes)
        ]
        found = inference.rate(units)
        return abs(found.value - 0.1) <= found.margin

    assert 186 <= sum(covers(Random(seed)) for seed in range(200)) < 200
