"""One key cannot take all of a common limit, and idle clients give way."""

import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.defer import gatherResults
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from permafrost.config.schema import Limits
from permafrost.dialects import rawjson
from permafrost.state.executors import MAX_REST_S, GivingWay
from permafrost.state.worker import OverShare, Worker
from permafrost.tenants.shares import STRANGERS, Asker, Shares
from permafrost.tenants.turns import Turns
from permafrost.transport.descriptors import SPARE
from permafrost.transport.uploads import Uploads
from permafrost.warmth.settings import Coalesce
from tests.support.prompts import of_size
from tests.support.rig import KEY, ask, until

OTHER = "sk-test-other"
AT_ONCE = Coalesce(enabled=False)


async def admitted(rig, keys, body=None):
    """Sends one for each key, to an upstream that never answers. Gives how many reached it."""
    before = rig.upstream.count
    for key in keys:
        count, wire = rig.upstream.count, await rig.send(body, key=key)
        await until(lambda count=count, wire=wire: wire.data or rig.upstream.count > count)
        assert wire.data[:12] in (b"", b"HTTP/1.1 503")
    return rig.upstream.count - before


def csv(rows):
    return ask(messages=[{"role": "user", "content": '1,2,"a,b",4,5,6,7\n' * rows}])


@ensureDeferred
async def test_commas_in_strings_take_no_room(rig):
    rig.start(limits=Limits(body_mib=1, buffered_mib=4), coalesce=AT_ONCE)
    body = csv(33_000)
    assert await admitted(rig, [KEY] * 4 + [OTHER], body) == 5
    assert rig.service.site.buffered == 5 * len(body)


@ensureDeferred
async def test_a_million_commas_in_a_string_do_not_keep_a_model_from_being_checked(rig):
    rig.start_for_org()
    assert b"a,b" in (await rig.exchange(csv(150_000), key=await rig.issue())).body


@ensureDeferred
async def test_commas_between_values_do_take_room(rig):
    rig.start(mode="off")
    assert await admitted(rig, [KEY], ask(numbers=[1] * 10_000)) == 1
    assert rig.service.site.buffered > 150 * 10_000


@settings(max_examples=50)
@given(st.lists(st.text('",\\a', max_size=6), min_size=1, max_size=5), st.integers(0, 24))
def test_only_commas_between_values_are_counted_wherever_a_window_ends(texts, shift):
    data = json.dumps(["x" * (65_536 - shift), *texts]).encode()
    assert rawjson.separators(data) == len(texts)


@pytest.mark.parametrize(
    ("limits", "body"),
    [(Limits(connections=16), ask()), (Limits(body_mib=1, buffered_mib=1), of_size(65_536))],
    ids=["connections", "buffer"],
)
@pytest.mark.parametrize(
    ("keys", "share"),
    [([KEY] * 17, 14), (["sk-new"] * 17, 14), ([f"sk-made-up-{n}" for n in range(17)], 15)],
    ids=["accepted", "new", "made up"],
)
@ensureDeferred
async def test_a_key_or_a_crowd_of_strangers_leaves_room(rig, limits, body, keys, share):
    rig.start(limits=limits, coalesce=AT_ONCE)
    for key in (KEY, OTHER):
        await rig.exchange(key=key)
    assert await admitted(rig, keys, body) == share
    assert await admitted(rig, [OTHER], body) == 1


@ensureDeferred
async def test_a_full_service_refuses_but_answers_health_checks_and_its_operator(rig):
    rig.start(limits=Limits(connections=1))
    first, call = await rig.send(), await rig.call()
    reply = await (await rig.send(key=OTHER)).reply()
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert (await rig.view("health", key=None)).status == 200
    await rig.admin("keys")
    call.answer()
    await first.reply()
    await rig.exchange(key=OTHER)


@pytest.mark.parametrize("said", [b"", b"POST /v1/mess"], ids=["silent", "slow"])
@ensureDeferred
async def test_the_longest_idle_client_gives_way_and_a_stream_does_not(rig, said):
    rig.start(limits=Limits(connections=3))
    stream, call = await rig.send(), await rig.call()
    idle = [await rig.connect(said) for _ in range(SPARE + 2)]
    await until(lambda: len(rig.service.site.channels) == SPARE + 3)
    await rig.pause(1)
    await rig.exchange(key=OTHER)
    assert [wire.closed for wire in idle] == [True] + [False] * (SPARE + 1)
    call.answer()
    assert (await stream.reply()).status == 200


def test_a_keys_uploads_go_on_one_in_each_turn_and_hold_up_no_other_key():
    due, connections = [], [StringTransport() for _ in range(4)]
    uploads = Uploads(due.append)
    for connection, key, arrival in zip(connections, "aaab", (2, 1, 3, 4), strict=True):
        uploads.wait(connection, Asker(key, key, arrival))
    uploads.left(connections[2])
    going = []
    while due:
        due.pop()()
        going.append([n for n, one in enumerate(connections) if one.producerState == "producing"])
    assert going == [[1, 3], [0, 1, 3]]


@ensureDeferred
async def test_an_upload_that_stalls_holds_up_no_other_of_its_key(rig):
    rig.start(mode="off")
    await rig.send(b"x" * 200_000, headers={"content-length": "900000"})
    await until(lambda: rig.service.site.buffered == 200_000)
    assert (await rig.exchange(of_size(900_000))).body == of_size(900_000)


def order_of(*jobs):
    turns, order = Turns(), []
    for name, asker in jobs:
        turns.put(name, asker)
    while turn := turns.take():
        order.append(turn[0])
        turns.done(turn[1])
    return " ".join(order)


def test_keys_take_turns_and_each_serves_its_oldest_request_first():
    jobs = [(f"{key}{n}", Asker(key, key, n)) for key in "ab" for n in (3, 1, 2)]
    assert order_of(*jobs) == "a1 b1 a2 b2 a3 b3"


def test_strangers_have_one_turn_between_them():
    crowd = [(key, Asker(STRANGERS, key)) for key in "xxyz"]
    assert order_of(*crowd, *[("a", Asker("a", "a"))] * 2) == "x a y a z x"


def test_a_job_that_is_nobodys_waits_for_all_before_it():
    a, b = Asker("a", "a"), Asker("b", "b")
    assert order_of(("a", a), ("a", a), ("erase", None), ("b", b)) == "a b a erase"


@ensureDeferred
async def test_a_key_has_one_thread_and_a_share_of_the_queue():
    worker, go = Worker("test", reactor.callFromThread, 8, threads=3), threading.Event()
    worker.start()
    try:
        waiting = [worker.run(go.wait, Asker("a", "a")) for _ in range(7)]
        with pytest.raises(OverShare):
            await worker.run(go.wait, Asker("a", "a"))
        assert await worker.run(lambda: "done", Asker("b", "b")).addTimeout(20, reactor) == "done"
    finally:
        go.set()
        worker.stop()
    await gatherResults(waiting)


@ensureDeferred
async def test_a_long_request_does_not_wait_for_those_of_another_key(rig, monkeypatch):
    go, separators = threading.Event(), rawjson.separators
    monkeypatch.setattr(rawjson, "separators", lambda data: go.wait() and separators(data))
    rig.start(coalesce=AT_ONCE)
    try:
        for _ in range(4):
            await rig.send(csv(15_000))
        await until(lambda: sum(worker.pending for worker in rig.service.workers) >= 4)
        await rig.exchange(of_size(300_000), key=OTHER)
    finally:
        go.set()
    await until(lambda: rig.upstream.count == 5)


@ensureDeferred
async def test_a_keys_reports_take_turns_with_those_of_others(rig):
    rig.start()
    for key in (KEY, OTHER):
        await rig.exchange(key=key)
    reports, go = rig.service.accounts.reader, threading.Event()
    await rig.quiet()
    reports.run(go.wait)
    try:
        wires = [await rig.send(b"", "/permafrost/usage", "GET") for _ in range(60)]
        await until(lambda: sum(b" 429 " in wire.data for wire in wires) == 5)
        other = await rig.send(b"", "/permafrost/usage", "GET", OTHER)
        await until(lambda: reports.pending == 57)
    finally:
        go.set()
    assert (await other.reply()).status == 200
    await until(lambda: all(wire.closed for wire in wires))
    served = [line["key"] for line in rig.logged() if line["route"] == "usage"][5:]
    assert served.count(served[1]) == 1


@pytest.mark.parametrize(("others_bytes", "rests"), [(0, 0), (1, 1)])
@ensureDeferred
async def test_a_key_with_a_backlog_rests_between_jobs_only_while_others_wait(others_bytes, rests):
    a, b, bodies, clock, done = Asker("a", "a"), Asker("b", "b"), Shares(), Clock(), []
    bodies.add(a, 1000)
    bodies.add(b, others_bytes)
    worker = Worker("test", reactor.callFromThread, 8, 3, GivingWay(bodies, clock.callLater))
    jobs = [worker.run(lambda n=n: done.append(n), a) for n in (1, 2)]
    worker.start()
    try:
        await until(lambda: clock.getDelayedCalls() or len(done) == 2)
        await worker.run(lambda: done.append("b"), b).addTimeout(20, reactor)
        assert len(clock.getDelayedCalls()) == rests
        clock.advance(MAX_REST_S)
        await gatherResults(jobs).addTimeout(20, reactor)
    finally:
        worker.stop()
    assert done == ([1, "b", 2] if rests else [1, 2, "b"])
