"""Tries the limits that are too slow for the suite from both sides, under a cap on memory.

python -m benchmarks.limits takes about twelve minutes, most of it waiting. Further arguments are
pytest's. tests/system/test_limits.py has the quick ones.
"""

import json
import resource
import socket
import sqlite3
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPResponse
from random import Random

import pytest
import pytest_twisted
from pytest_twisted import ensureDeferred

from benchmarks import feature_limits, namespace
from permafrost.config.schema import MIB
from permafrost.emulator.agent import tool
from permafrost.ledger.rows import Row
from permafrost.tenants import roster
from tests.support.capped import (
    CAP,
    ISSUED,
    Upstream,
    answer,
    capped_service,
    padded,
    status,
    tries,
)
from tests.support.processes import eventually
from tests.support.prompts import of_size
from tests.support.rig import SATURDAY, STREAM, Rig, ask, message, until

LIMIT_S, SIDES_S = 4, (2, 7)
WAITS = "headers_s", "body_s", "first_byte_s", "silence_s", "stalled_client_s", "queue_s"
# Tests of the suite that fill a table, which are run here again under the cap.
ELSEWHERE = {
    "Log lines that wait to be read": (
        "tests/telemetry/test_logs.py::test_output_that_nobody_reads_drops_lines_and_says_so"
    ),
}
tries(*ELSEWHERE)


@pytest.fixture(scope="module")
def hurried(tmp_path_factory):
    timeouts = dict.fromkeys(WAITS, LIMIT_S)
    with capped_service(tmp_path_factory.mktemp("limits"), timeouts=timeouts) as capped:
        yield capped


def on_both_sides(attempt, sides=SIDES_S):
    with ThreadPoolExecutor(len(sides)) as pool:
        return list(pool.map(attempt, sides))


@tries("timeouts.headers_s", "timeouts.body_s")
@pytest.mark.parametrize("sent_at_first", [20, -1], ids=["headers", "body"])
def test_a_slow_request(hurried, sent_at_first):
    def attempt(seconds):
        connection = hurried(message()[:sent_at_first])
        time.sleep(seconds)
        with suppress(OSError):
            connection.sendall(message()[sent_at_first:])
        return status(connection)

    assert on_both_sides(attempt) == [200, 408]


@tries("timeouts.first_byte_s", "timeouts.silence_s")
def test_a_slow_provider(hurried):
    late = on_both_sides(lambda s: status(hurried(message(headers={"x-first-byte-s": s}))))
    silent = on_both_sides(lambda s: answer(hurried(message(headers={"x-silence-s": s}))))
    assert (late, silent) == ([200, 504], [(200, STREAM), (200, None)])


@tries("timeouts.stalled_client_s")
def test_a_client_that_does_not_read(hurried):
    def attempt(seconds):
        connection = hurried(message(headers={"x-size": 32 * MIB}))
        time.sleep(seconds)
        return answer(connection)[1] == padded(32 * MIB)

    assert on_both_sides(attempt, (2, 12)) == [True, False]


@tries("timeouts.queue_s")
def test_a_wait_in_the_queue(hurried):
    upstreams = {"deepseek": {"api_key": "sk-dummy", "concurrency": 1}}
    assert hurried.reload(upstreams=upstreams, timeouts={"queue_s": LIMIT_S})
    for seconds, expected in zip(SIDES_S, (200, 429), strict=True):
        hurried.upstream.last_body = None
        ahead = hurried(message(key=ISSUED, headers={"x-first-byte-s": seconds}))
        eventually(lambda: hurried.upstream.last_body)
        assert [status(hurried(message(key=ISSUED))), status(ahead)] == [expected, 200]
    assert hurried.reload()


@tries("timeouts.connect_s")
@pytest.mark.parametrize(("seconds", "expected"), [(0.5, 200), (7, 504)])
def test_a_provider_that_is_slow_to_accept(tmp_path, seconds, expected):
    upstream = Upstream(backlog=0)
    socket.create_connection(upstream.server_address).close()  # which fills its backlog
    with capped_service(tmp_path, upstream, timeouts={"connect_s": LIMIT_S}) as capped:
        connection = capped(message())
        time.sleep(seconds)
        upstream.start()
        assert status(connection) == expected
        upstream.shutdown()


@tries("timeouts.drain_s")
def test_replies_that_are_open_at_a_stop(tmp_path):
    with capped_service(tmp_path, timeouts={"drain_s": LIMIT_S, "lame_duck_s": 0}) as capped:
        streams = [capped(message(headers={"x-silence-s": seconds})) for seconds in (3, 9)]
        for stream in streams:
            stream.recv(1, socket.MSG_PEEK)
        capped.process.terminate()
        assert [answer(stream)[1] for stream in streams] == [STREAM, None]


@tries("An idle connection")
def test_an_idle_connection(tmp_path):
    def attempt(side):
        was_used, seconds = side
        with closing(capped()) as connection:
            if was_used:
                connection.sendall(message(headers={"connection": None}))
                (response := HTTPResponse(connection)).begin()
                assert response.read() == STREAM
            time.sleep(seconds)
            with suppress(ConnectionError):
                connection.sendall(message())
                return status(connection)
        return "closed"

    with capped_service(tmp_path) as capped:
        sides = (False, 115), (False, 125), (True, 295), (True, 305)
        assert on_both_sides(attempt, sides) == [200, "closed", 200, "closed"]


def test_a_body_in_deflate(hurried):
    assert hurried.reload(timeouts={})
    for size, expected in ((48 * MIB, 200), (48 * MIB + 1, 413)):
        data = message(zlib.compress(of_size(size)), headers={"content-encoding": "deflate"})
        assert status(hurried(data)) == expected


@tries("Stored keys")
def test_the_most_keys(tmp_path):
    with capped_service(tmp_path, keys={}) as capped:
        for start in range(0, 50_000, 5000):
            rows = [{"developer": f"dev{n}"} for n in range(start, start + 5000)]
            assert capped.admin("import", rows)[0] == 200
        assert capped.admin("keys", {"developer": "late"})[0] == 409
        assert len(json.loads(capped.admin("keys")[1])) == 50_000
        assert status(capped(message())) == 200


@tries("A CSV file of keys")
def test_the_longest_roster():
    def listing(count):
        return b"name\n" + b"".join(b"dev%d\n" % n for n in range(count))

    assert len(roster.read(listing(5000).ljust(MIB, b"\n")).rows) == 5000
    for data in (listing(5001), listing(5000).ljust(MIB + 1, b"\n")):
        with pytest.raises(roster.RosterError, match=r"5,000|1,048,576"):
            roster.read(data)


@tries("Ledger rows that wait for the database")
@ensureDeferred
async def test_the_most_rows_that_wait(rig):
    key = await rig.start_for_org().issue()
    writer = rig.part("LedgerWriter")
    rig.spoil("accounts", "write")
    for n in range(49_999):
        row = Row(f"r{n}", SATURDAY, "final", "k", "bo", "", "org", "deepseek", "deepseek-flash")
        writer.put(row.id, row)
    await until(lambda: not writer.healthy)
    await rig.exchange(key=key)
    assert (await (await rig.send(key=key)).reply()).status == 503
    rig.mend("accounts", "write")
    await rig.pause(2)
    await until(lambda: not writer.behind)
    assert count_rows(rig, "state = 'final'") == 50_000


@tries("Requests that wait for a forecast")
@pytest.mark.parametrize(("most", "size"), [(500, 200), (8, 8 * MIB)])
@ensureDeferred
async def test_the_most_requests_that_wait_for_a_forecast(rig, most, size):
    key, gate = await rig.start_for_org("mode: forecast").issue(), threading.Event()
    rig.part("Forecasting").worker.run(gate.wait)
    room = size - len(ask(messages=[{"role": "user", "content": ""}]))
    try:
        for n in range(most + 1):
            turn = {"role": "user", "content": str(n).ljust(room)}
            await rig.exchange(ask(messages=[turn]), key=key)
    finally:
        gate.set()
    await rig.quiet()
    await rig.stop()
    assert [count_rows(rig, "1"), count_rows(rig, "forecast_cost")] == [most + 1, most]


@tries("lineages.memory_mib", "lineages.disk_mib", "keepalive.memory_mib")
@ensureDeferred
async def test_what_is_kept_of_conversations_grows_to_its_size_and_no_further(rig):
    sizes = "lineages: {memory_mib: 1, disk_mib: 1}\nkeepalive: {enabled: true, memory_mib: 1}"
    rig.start_for_org(sizes)
    held = []
    for n in range(60):
        body = ask(system=Random(n).randbytes(30_000).hex(), tools=[tool("Read", 60)])
        await rig.exchange(body, key=await rig.issue(f"dev{n}"))
        await rig.pause(1)
        if n in (1, 3, 59):
            for seconds in (1, 600):
                await rig.pause(seconds)
            await rig.quiet()
            names = "lineage_memory_bytes", "lineage_stored_bytes", "keepalive_held_bytes"
            held.append([await rig.metric(name) for name in names])
    for two, four, sixty in zip(*held, strict=True):
        assert 1.8 * two < four < sixty <= MIB, held


@ensureDeferred
async def test_a_recording_lasts_a_day(rig):
    key = await rig.start_for_org("recording: true").issue()
    await (await rig.send(b"", "/permafrost/record", key=key)).reply()
    for rig.step_s, is_on in ((86_399, True), (86_401, False)):
        assert (await rig.view("record", key)).json()["recording"] == is_on


@pytest_twisted.async_yield_fixture()
async def rig(tmp_path):
    made = Rig(tmp_path)
    yield made
    await made.close()


def count_rows(rig, condition):
    with closing(sqlite3.connect(rig.folder / "state/accounts.db")) as db:
        return db.execute(f"SELECT count(*) FROM ledger WHERE {condition}").fetchone()[0]


if __name__ == "__main__":
    namespace.enter()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, resource.RLIM_INFINITY))
    sys.exit(pytest.main([__file__, feature_limits.__file__, *ELSEWHERE.values(), *sys.argv[1:]]))
