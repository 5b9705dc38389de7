"""Each limit on a request, from both sides, against the real service under a cap on its memory."""

import gzip
import json
import re
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPResponse
from urllib.request import urlopen

import pytest
import zstandard

from permafrost.config.schema import MIB
from tests.support.plain_http import upstream
from tests.support.processes import eventually, free_port, service
from tests.support.prompts import of_size
from tests.support.rig import KEY, STREAM, ask, message

CAP = 768 * MIB
BUFFERED_MIB, CONNECTIONS = 160, 40
ISSUED, TOKEN = "pf-a-key-for-the-limits", "pf-admin-for-the-limits"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory: run it on Linux")


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Yields a function that opens a connection and writes to it."""
    folder = tmp_path_factory.mktemp("limits")
    config = {
        "admin_token": TOKEN,
        "limits": {"buffered_mib": BUFFERED_MIB, "connections": CONNECTIONS},
        "upstreams": {"deepseek": {"api_key": "sk-dummy"}},
        "keys": {"k": {"developer": "ana", "key": ISSUED}},
    }
    port = str(free_port())
    (folder / "c.yaml").write_text(json.dumps(config))
    with (
        upstream(lambda handler: handler.wfile.write(STREAM)) as url,
        service(folder, url, "--config", "c.yaml", "--metrics-port", port) as (process, base),
    ):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))

        def connect(data=b""):
            connection = socket.create_connection(("127.0.0.1", int(base.split(":")[2])), 120)
            connection.sendall(data)
            return connection

        def buffered():
            with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                return float(re.search(rb"\npermafrost_buffered_bytes (\S+)", response.read())[1])

        connect.buffered = buffered
        yield connect
        assert status(connect(message())) == 200
        process.terminate()
        assert "level=error" not in process.stdout.read()


def status(connection):
    with closing(connection), closing(HTTPResponse(connection)) as response:
        response.begin()
        response.read()
        return response.status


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


LIMITS = {
    "body": (lambda size: message(of_size(size)), 48 * MIB, 48 * MIB + 1, 413),
    "gzip": (lambda size: packed(size, "gzip", gzip.compress), 48 * MIB, 48 * MIB + 1, 413),
    "zstd": (lambda size: packed(size, "zstd", zstandard.compress), 48 * MIB, 49 * MIB, 413),
    "nesting": (nested, 800, 1_000_000, 400),
    "commas": (commas, 1_000_000, 1_000_001, 400),
    "header": (lambda size: message(headers={"x-long": "x" * size}), 65_000, 65_537, 431),
    "headers": (header_lines, 500, 501, 400),
    "admin body": (admin_body, 2 * MIB, 2 * MIB + 1, 413),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_beyond_it_is_refused(capped, name):
    make, inside, outside, refusal = LIMITS[name]
    assert [status(capped(make(size))) for size in (inside, outside)] == [200, refusal]


def test_a_small_body_that_unpacks_to_gigabytes_is_refused(capped):
    data = zstandard.compress(bytes(16 * MIB)) * 500
    assert status(capped(message(data, headers={"content-encoding": "zstd"}))) == 413


def test_the_most_objects_that_are_aligned_fit_too(capped):
    turns = b'{"role":"assistant"},{"role":"user"},' * 99_990
    assert status(capped(message(b'{"messages":[%b{}]}' % turns))) == 200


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


def test_connections_up_to_the_limit_are_served(capped):
    with ExitStack() as stack:
        # One key has seven eighths, another as much of the rest, and a stranger the last.
        for count, key in enumerate([KEY] * 35 + [ISSUED] * 4 + ["sk-new"], 1):
            last = stack.enter_context(capped(message(key=key)[:-1]))
            eventually(lambda count=count: capped.buffered() == count * (len(ask()) - 1))
        assert status(capped(message(key="sk-another"))) == 503
        last.sendall(b"}")
        assert status(last) == 200
