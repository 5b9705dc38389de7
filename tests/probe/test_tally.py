"""The error rates that docs/probe.md states, from every way in which the answers can fall."""

from math import comb

import pytest
from twisted.internet.defer import Deferred

from permafrost.probe.tally import TRIALS, verdict


def decided(wrong, wrong_in_control=0):
    def answers(count):
        async def trial(number):
            return number < TRIALS - count

        return trial

    return Deferred.fromCoroutine(verdict(answers(wrong), answers(wrong_in_control))).result


@pytest.mark.parametrize(
    ("obeys", "yes", "no"),
    [
        (1, 100, 0),
        (0.99, 98.91, 0),
        (0.95, 81.08, 0.7),
        (0.9, 51.47, 6.84),
        (0.8, 14.07, 40.19),
        (0.5, 0.03, 98.94),
        (0, 0, 100),
    ],
)
def test_the_chance_of_each_verdict(obeys, yes, no):
    percent = dict.fromkeys(("yes", "no", "unclear"), 0)
    for wrong in range(TRIALS + 1):
        chance = comb(TRIALS, wrong) * (1 - obeys) ** wrong * obeys ** (TRIALS - wrong)
        percent[decided(wrong)] += 100 * chance
    assert (round(percent["yes"], 2), round(percent["no"], 2)) == (yes, no)


def test_a_model_that_fails_the_control_too_is_not_held_against_the_form():
    assert [decided(TRIALS, wrong) for wrong in (1, 2, TRIALS)] == ["no", "unclear", "unclear"]
