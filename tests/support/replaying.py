"""Turns and their replays, on the rig."""

from tests.support.rig import KEY, event, until

ON = "keepalive: {enabled: true, interval_s: 100, idle_stop_s: 86400}"
MAIN = {"x-claude-code-session-id": "main"}


def start(hit, miss=50):
    usage = {"input_tokens": miss, "cache_read_input_tokens": hit, "output_tokens": 0}
    return event("message_start", message={"usage": usage})


def replays(rig):
    return [line for line in rig.logged() if line["route"] == "keepalive"]


def scheduled(rig):
    return [call for call in rig.clock.getDelayedCalls() if "Keepalive._fire" in repr(call.func)]


async def turn(rig, key=KEY, body=None, headers=MAIN, path="/v1/messages"):
    wire = await rig.send(body, path, key=key, headers=headers)
    call = await rig.call()
    call.answer(
        start(0, 20_018)
        + event("message_delta", usage={"output_tokens": 9})
        + event("message_stop")
    )
    await wire.reply()
    return call


async def replayed(rig, data=None):
    rig.clock.advance(100)
    done, call = len(replays(rig)) + 1, await rig.call()
    call.begin(data or start(19_968))
    await until(lambda: call.closed and len(replays(rig)) == done)
    return call


async def stopped(rig, reason):
    assert scheduled(rig) == []
    assert await rig.metric("keepalive_stops_total", reason=reason) == 1
