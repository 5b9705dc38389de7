"""Each limit from both sides, under a cap on memory. benchmarks/limits.py runs the slow ones."""

import gzip
import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from select import select

import pytest
import zstandard

from benchmarks import limits as slow
from permafrost.config.schema import MIB
from permafrost.emulator.agent import tool
from tests.support import fuzz
from tests.support.capped import ISSUED, TOKEN, TRIED, answer, capped_service, padded, status, tries
from tests.support.processes import ROOT, eventually
from tests.support.prompts import of_size
from tests.support.rig import KEY, STREAM, ask, message
from tests.support.talks import Talk

BUFFERED_MIB, CONNECTIONS = 160, 40

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory: run it on Linux")


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    limits = {"buffered_mib": BUFFERED_MIB, "connections": CONNECTIONS}
    with capped_service(tmp_path_factory.mktemp("limits"), limits=limits) as service:
        assert status(service(message())) == 200  # a key that was never accepted has less room
        yield service
        assert status(service(message())) == 200
    errors = [line for line in service.log if "level=error" in line and "reload" not in line]
    # On a busy machine, saving a lineage can outlast the second that a request waits for it.
    assert all('operation=save reason="the store did not answer in time"' in e for e in errors)


def nested(depth):
    return message(b'{"a":%b%b}' % (b"[" * depth, b"]" * depth))


def commas(count):
    return message(b'{"messages":[%b{}]}' % (b"{}," * count), key=ISSUED)


def packed(size, name, pack):
    return message(pack(of_size(size)), headers={"content-encoding": name})


def header_lines(count):
    """Four are the usual ones, and the rest are not sent on."""
    return message().replace(b"\r\n", b"\r\n" + b"te: x\r\n" * (count - 4), 1)


def admin_body(size):
    return message(b"[]".ljust(size), "/permafrost/admin/import", key=TOKEN)


def naming(count):
    """None of them is the key's, so a request that is looked into gets 404."""
    tool = {"type": "file_search", "vector_store_ids": [f"vs_{n}" for n in range(count)]}
    return message(ask(tools=[tool]), key=ISSUED)


def asking(route):
    return lambda number: message(b"", f"/permafrost/{route}={number}", "GET", TOKEN)


def named(length):
    return message(b'{"developer":"%b"}' % (b"n" * length), "/permafrost/admin/keys", key=TOKEN)


LIMITS = {
    "body": (lambda size: message(of_size(size)), 48 * MIB, 48 * MIB + 1, 413),
    "gzip": (lambda size: packed(size, "gzip", gzip.compress), 48 * MIB, 48 * MIB + 1, 413),
    "zstd": (lambda size: packed(size, "zstd", zstandard.compress), 48 * MIB, 49 * MIB, 413),
    "nesting": (nested, 800, 1_000_000, 400),
    "commas": (commas, 1_000_000, 1_000_001, 400),
    "header": (lambda size: message(headers={"x-long": "x" * size}), 65_000, 65_537, 431),
    "headers": (header_lines, 500, 501, 400),
    "admin body": (admin_body, 2 * MIB, 2 * MIB + 1, 413),
    "name": (named, 100, 101, 400),
    "page of usage": (asking("usage?by=developer&limit"), 1000, 1001, 400),
    "page of the export": (asking("admin/export?limit"), 10_000, 10_001, 400),
    "days of the timeline": (asking("admin/timeline?days"), 92, 93, 400),
}


@tries("limits.body_mib", "Headers", "Nesting of JSON", "An admin request's body")
@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_beyond_it_is_refused(capped, name):
    make, inside, outside, refusal = LIMITS[name]
    assert [status(capped(make(size))) for size in (inside, outside)] == [200, refusal]


def test_a_small_body_that_unpacks_to_gigabytes_is_refused(capped):
    data = zstandard.compress(bytes(16 * MIB)) * 500
    assert status(capped(message(data, headers={"content-encoding": "zstd"}))) == 413


def with_objects(count):
    """The body and its last turn are two of them."""
    turns = [{"role": "assistant"}, {"role": "user"}] * (count // 2 - 1) + [{}] * (count % 2)
    return ask(messages=[*turns, {"role": "user", "content": "hi"}])


def with_commas(count):
    return ask(more=[0] * (count - ask(more=[0]).count(b",") + 1))


def with_head(size):
    return ask(system="x" * size)


@tries("JSON objects in a body", "JSON values in a body", "A prompt's head")
@pytest.mark.parametrize(
    ("make", "inside", "outside"),
    [
        (with_objects, 200_000, 200_001),
        (with_commas, 1_000_000, 1_000_001),
        (with_head, 4 * MIB - 100, 4 * MIB + 1),
    ],
)
def test_a_request_beyond_what_is_aligned_goes_as_it_came(capped, make, inside, outside):
    for size in (inside, outside):
        assert status(capped(message(body := make(size)))) == 200
        assert (capped.upstream.last_body == body) == (size == outside)


@tries("Ids of stored data that a request names")
def test_only_so_many_stored_ids_are_looked_up(capped):
    assert [status(capped(naming(count))) for count in (10_000, 10_001)] == [404, 400]


@tries("One read of a compressed reply, once unpacked")
def test_a_reply_may_unpack_to_so_much_at_once(capped):
    for size, expected in ((16 * MIB, padded(16 * MIB)), (16 * MIB + 1, None)):
        _, body = answer(capped(message(headers={"x-size": size, "x-packed": 1})))
        assert (body == expected) is True  # so that a failure does not print them


@tries("A config file")
def test_a_config_has_a_largest_size_and_most_rules(capped):
    assert [capped.reload(size) for size in (MIB, MIB + 1)] == [True, False]
    for count in (64, 65):
        rules = {f"own-{n}": {"starts": f"Line {n}"} for n in range(count)}
        assert capped.reload(rules=rules) == (count == 64)
    for count in (8, 9):
        assert capped.reload(rules={"own": {"starts": "Line\n" * count}}) == (count == 8)
    assert capped.reload()


@tries("limits.count_tokens_per_minute")
def test_tokens_are_counted_only_so_often(capped):
    assert capped.reload(limits={"count_tokens_per_minute": 2})
    counting = message(path="/v1/messages/count_tokens", key=ISSUED)
    assert [status(capped(counting)) for _ in range(3)] == [200, 200, 429]
    assert capped.reload()


@tries("One developer's requests in the queue")
def test_a_developer_has_only_so_many_requests_waiting(capped):
    upstreams = {"deepseek": {"api_key": "sk-dummy", "concurrency": 1}}
    assert capped.reload(upstreams=upstreams, limits={})
    capped.upstream.gate.clear()
    with ExitStack() as stack:
        stack.callback(capped.upstream.gate.set)
        sent = [stack.enter_context(capped(message(key=ISSUED))) for _ in range(1 + 256 + 1)]
        assert select(sent, [], [], 120)[0]
        capped.upstream.gate.set()
        answers = Counter(map(answer, sent))
    assert answers.pop((200, STREAM)) == 257, answers
    assert [code for code, _ in answers.elements()] == [429]
    assert capped.reload()


def test_a_key_names_only_so_many_projects_in_a_day(capped):
    key = json.loads(capped.admin("keys", {"developer": "bo"})[1])["key"]
    for n in range(101):
        assert status(capped(message(key=key, headers={"x-permafrost-project": f"p{n}"}))) == 200
    rows = json.loads(capped.admin("report?by=project&developer=bo&since=2000-01-01")[1])
    assert {row["project"] for row in rows} == {"(too many)", *(f"p{n}" for n in range(100))}


def test_only_so_many_old_secrets_of_a_key_work(capped):
    first = json.loads(capped.admin("keys", {"developer": "cy"})[1])
    for expected in (200, 200, 200, 200, 401):
        assert capped.admin(f"keys/{first['id']}/rotate", {})[0] == 200
        assert status(capped(message(key=first["key"]))) == expected


@tries("Saved positions in bodies that were already parsed")
def test_a_key_has_only_so_many_saved_positions():
    proxy = fuzz.memory()
    for count in range(1, 34):
        talk = Talk("messages", "deepseek-flash", "Be good.", f"Task {count}.", [tool("a", 9)])
        for _ in range(3):
            talk.advance(1)
        fuzz.align(proxy, talk, talk.body())
        assert len(proxy.parse_cache.of("k")) == min(count, 32)


@tries("limits.buffered_mib")
def test_bodies_fill_the_buffer_and_no_more(capped):
    data, other = (message(of_size(BUFFERED_MIB // 4 * MIB), key=key) for key in (KEY, ISSUED))
    with ExitStack() as stack:
        waiting = [stack.enter_context(capped(data[:-1])) for _ in range(3)]
        eventually(lambda: capped.buffered() == BUFFERED_MIB // 4 * 3 * MIB - 3)
        waiting.append(stack.enter_context(capped(other[:-1])))
        eventually(lambda: capped.buffered() == BUFFERED_MIB * MIB - 4)
        assert status(capped(message())) == 503
        for connection in reversed(waiting):  # the first key is over its share until one has gone
            connection.sendall(data[-1:])
            assert status(connection) == 200


def test_a_crowd_of_small_bodies_with_many_values_is_served_or_asked_to_wait(capped):
    body = ask(messages=[{"role": "user", "content": [{}] * 150_000}])
    crowd = [message(body, key=f"sk-crowd-{n}") for n in range(CONNECTIONS // 2)]
    with ThreadPoolExecutor(CONNECTIONS // 2) as pool:
        assert set(pool.map(lambda data: status(capped(data)), crowd)) == {200, 503}


@tries("limits.connections")
def test_connections_up_to_the_limit_are_served(capped):
    with ExitStack() as stack:
        # One key has seven eighths, another as much of the rest, and a stranger the last.
        for count, key in enumerate([KEY] * 35 + [ISSUED] * 4 + ["sk-new"], 1):
            last = stack.enter_context(capped(message(key=key)[:-1]))
            eventually(lambda count=count: capped.buffered() == count * (len(ask()) - 1))
        assert status(capped(message(key="sk-another"))) == 503
        last.sendall(b"}")
        assert status(last) == 200


def test_every_limit_in_the_manual_is_tried():
    """tests/memory/test_tables.py checks the rows under Memory."""
    page = re.sub(r"(?ms)^## Memory$.*?(?=^## |\Z)", "", (ROOT / "docs/limits.md").read_text())
    rows = re.findall(r"(?m)^\| (.+?) \|.*\n(?!\|-)", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", page))
    assert {name for row in rows for name in re.findall("`(.+?)`", row) or [row]} == TRIED
    for test in slow.ELSEWHERE.values():
        path, name = test.split("::")
        assert f"def {name}(" in (ROOT / path).read_text()
