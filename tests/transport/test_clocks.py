"""A step of the wall clock moves dates, and no deadline or duration."""

import pytest
from pytest_twisted import ensureDeferred

from permafrost.config.schema import Limits
from tests.support.rig import DELTA, END, START, STREAM, until

steps = pytest.mark.parametrize("step_s", [4000, -4000])


@steps
@ensureDeferred
async def test_a_healthy_stream_goes_on_and_is_timed_truly(rig, step_s):
    rig.start()
    wire, call = await rig.send(), await rig.call()
    rig.step_s = step_s
    await rig.pause(2)
    call.begin()
    for data in (START, DELTA):
        call.request.write(data)
        await until(lambda data=data: data in wire.data)
        rig.step_s += step_s
        await rig.pause(200)
    call.request.write(END)
    call.request.finish()
    assert (await wire.reply()).body == STREAM
    line = await rig.settled()
    assert (line["first_byte_ms"], line["first_token_ms"], line["ms"]) == (2000, 202_000, 402_000)


@steps
@ensureDeferred
async def test_a_silent_stream_is_still_cut_on_time(rig, step_s):
    rig.start()
    wire, call = await rig.send(), await rig.call()
    call.begin(START)
    await until(lambda: START in wire.data)
    rig.step_s = step_s
    await rig.pause(300)
    await until(lambda: b"event: error" in wire.data)


@steps
@ensureDeferred
async def test_a_rate_limit_is_not_refilled_or_frozen(rig, step_s):
    rig.start(limits=Limits(count_tokens_per_minute=1))
    path = "/v1/messages/count_tokens"
    await rig.exchange(path=path)
    rig.step_s = step_s
    assert (await (await rig.send(path=path)).reply()).status == 429
    await rig.pause(60)
    await rig.exchange(path=path)
