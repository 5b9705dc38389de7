"""Models that no profile knows have a cache each."""

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.emulator.prose import sentences
from tests.support.rig import ask
from tests.support.scripted import Run, reply, user
from tests.support.tails import Attacher


@pytest.mark.parametrize("prices", ["", "prices: [{model: '*', hit: 1, miss: 2, output: 3}]"])
@ensureDeferred
async def test_a_switch_between_two_of_them_is_not_blamed_on_the_provider(rig, prices):
    rig.write_config(upstream=f"provider: vllm, {prices}")
    rig.start_from_file()
    turns = user("messages", sentences("task", 6000))
    for model in ("big", "small"):
        await rig.exchange(ask(model=model, messages=turns))
        turns += reply("messages", "Done.") + user("messages", "Go on.")
    report = await (await rig.send(b"", "/permafrost/doctor", "GET")).reply()
    found = report.json()["misses"][-1]
    assert (found["cause"], found["was"], found["now"]) == ("model_changed", "big", "small")


@pytest.mark.parametrize("name", ["other", "*"])
def test_a_conversation_that_was_stored_without_its_models_name_keeps_its_pins(name):
    *earlier, last = Attacher().records(3)
    run = Run(earlier, "chat", mode="aggressive")
    stored = run.verdicts[-1].snapshot
    run.replay.table.add(replace(stored, pins=replace(stored.pins, model=name)))
    answer, verdict = run.replay.play(last)
    assert (verdict.miss, answer.usage.hit_rate > 0.8) == (None, True)
