"""Coalescing as it learns, against the emulator's cache."""

from dataclasses import replace
from statistics import mean

import pytest

from permafrost.memory import room
from permafrost.warmth.pace import REST, Pace, Result
from permafrost.warmth.paces import MAX_PER_KEY, Paces
from permafrost.warmth.settings import Coalesce
from tests.support.fan_outs import TWICE, Bench, Case, best_fixed, direct

SHAPES = [{}, {"size": 2}, {"size": 7}, {"apart_s": 1}, {"apart_s": 3}, {"counts": "last"}]


def settled(bench):
    return bench.pace.leaders, bench.pace.wait_s


@pytest.mark.parametrize("shape", [*SHAPES, {"jitter": 0.3}], ids=str)
@pytest.mark.parametrize("delay_s", [1, 5, 10])
def test_after_ten_fan_outs_it_is_near_the_best_fixed_wait_and_waits_little_more(delay_s, shape):
    bench, case = Bench(), Case(delay_s, **shape)
    bench.run(case, 10)
    later = bench.run(case, REST)
    assert later.rate >= best_fixed(case, 3).rate - 5
    assert mean(later.waits) < 1.5 * delay_s + 0.5


@pytest.mark.parametrize("shape", [*SHAPES, {"apart_s": 1, "counts": "none"}], ids=str)
@pytest.mark.parametrize("delay_s", [1, 2, 5])
def test_if_a_prefix_must_be_seen_twice_no_fan_out_is_worse_than_direct(delay_s, shape):
    bench, case = Bench(), Case(delay_s, TWICE, **shape)
    assert min(bench.run(case).hit for _ in range(14)) >= direct(case).hit
    assert bench.pace.leaders == ("one" if case.counts == "none" else "two")


@pytest.mark.parametrize(
    ("before", "after", "leaders"),
    [
        (Case(1), Case(10), "one"),
        (Case(10), Case(1), "one"),
        (Case(0.1, apart_s=1), Case(5, apart_s=1), "one"),
        (Case(2), Case(2, TWICE), "two"),
        (Case(2, TWICE), Case(2), "one"),
        (Case(2, TWICE, size=2), Case(2, size=2), "one"),
        (Case(10_000), Case(2), "one"),
        (Case(10_000), Case(2, TWICE), "two"),
    ],
)
def test_it_follows_a_provider_that_changes(before, after, leaders):
    bench = Bench()
    bench.run(before, 15)
    bench.run(after, 3 * REST)
    assert bench.pace.leaders == leaders
    assert after.delay_s - after.first_byte_s <= bench.pace.wait_s <= 2 * after.delay_s


def test_where_no_wait_helps_it_stops_holding():
    bench, case = Bench(), Case(10_000)
    bench.run(case, 8)
    assert max(bench.run(case, 10).waits) == 0


@pytest.mark.parametrize("change", [{"counts": "none"}, {"warm": True}, {"fails": True}], ids=str)
@pytest.mark.parametrize("delay_s", [0.1, 10])
def test_unknown_counts_warm_heads_and_failures_teach_nothing(delay_s, change):
    bench = Bench()
    bench.run(Case(delay_s, **change), 8)
    assert settled(bench) == ("one", 2.5)


def test_one_count_decides_nothing():
    bench = Bench()
    for delay_s in (10, 2.7, 2.7, 0, 2.7, 2.7):  # the fourth is a trial
        bench.run(Case(delay_s))
        assert settled(bench) == ("one", 2.5)


def test_misses_under_a_plan_that_has_been_left_do_not_count_again():
    pace = Pace(2.5, 20)
    for plan in [pace.plan() for _ in range(6)]:
        pace.learn(plan, Result(False, 2.5, any_hit=False))
    assert (pace.leaders, pace.wait_s) == ("one", 5)


def test_a_scout_that_is_slow_to_answer_holds_the_rest_for_a_bounded_time():
    assert max(Bench().run(Case(first_byte_s=12)).waits) == pytest.approx(12 + 2.5 + 5)


def test_a_wait_in_the_config_is_kept_whatever_the_counts_say():
    waits = Bench(settle_ms=1000).run(Case(5, first_byte_s=0), 5).waits
    assert waits == [0, 1, 1, 1] * 5


def test_the_table_is_bounded_and_a_new_stated_delay_starts_afresh(monkeypatch):
    monkeypatch.setattr(room, "PACES", 45_000)
    paces, rules = Paces(), Coalesce(settle_ms=2500)
    kept = paces.of("ana", "u", "m", "other", rules)
    for n in range(40):
        paces.of("bo", "u", str(n), "other", rules)
    assert paces.of("ana", "u", "m", "other", rules) is kept
    assert list(paces.counts()) == [(("u", "other", "one"), MAX_PER_KEY + 1)]
    assert paces.of("ana", "u", "m", "other", replace(rules, settle_ms=6000)).wait_s == 6
    paces.of("cy", "u", "m", "other", rules)
    assert paces.report("bo") == []
