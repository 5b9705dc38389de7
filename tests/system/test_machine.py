"""The real process on a machine with few descriptors, a clock that steps, or no epoll."""

import resource
import socket
import sqlite3
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPResponse

import pytest

from tests.support.plain_http import post, upstream
from tests.support.processes import BIN, eventually, service
from tests.support.rig import DELTA, END, START, STREAM, message

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="run it on Linux")

STEPPING = """
import os, time
real = time.time
time.time = lambda: real() + int(os.readlink("step"))
"""
FEW = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
LIKE_MACOS = """
import select
from twisted.python.runtime import Platform
del select.epoll
Platform.isLinux, Platform.isMacOSX = lambda _: False, lambda _: True
"""


@contextmanager
def on_machine(folder, machine, go, config=""):
    """`machine` is run ahead of twistd. The upstream begins each reply, and ends it on `go`."""

    def reply(handler):
        handler.wfile.write(START + DELTA)
        go.wait(60)
        handler.wfile.write(END)

    (folder / "twistd").write_text(
        f"#!{BIN / 'python'}\n{machine}\nfrom twisted.scripts.twistd import run\nrun()"
    )
    (folder / "twistd").chmod(0o700)
    (folder / "c.yaml").write_text("coalesce: {enabled: false}\n" + config)
    with (
        upstream(reply) as url,
        service(folder, url, "--config", "c.yaml", bin=folder) as (process, base),
    ):
        try:
            yield process, base
        finally:
            go.set()


def connect(stack, base, data=b""):
    address = "127.0.0.1", int(base.split(":")[2])
    connection = stack.enter_context(socket.create_connection(address, 60))
    connection.sendall(data)
    return connection


def test_with_256_descriptors_as_many_streams_as_fit_are_served_and_the_rest_refused(tmp_path):
    go, data = threading.Event(), message(headers={"connection": None})
    with on_machine(tmp_path, FEW, go) as (process, base), ExitStack() as stack:
        warning = process.stdout.readline()
        assert "few_descriptors" in warning and "room for 100 connections" in warning
        threading.Thread(target=process.stdout.read, daemon=True).start()
        replies = [HTTPResponse(connect(stack, base, data)) for _ in range(300)]
        for reply in replies:
            stack.enter_context(closing(reply)).begin()
        assert Counter(reply.status for reply in replies) == {200: 87, 503: 213}
        go.set()
        assert {reply.read() for reply in replies if reply.status == 200} == {STREAM}
        for _ in range(200):
            connect(stack, base)
        assert post(base).getresponse().read() == STREAM


def test_a_step_of_the_wall_clock_cuts_no_stream_and_the_ledger_follows_it(tmp_path):
    def step(seconds):
        (tmp_path / "next").symlink_to(str(seconds))
        (tmp_path / "next").replace(tmp_path / "step")

    def dates():
        with closing(sqlite3.connect(tmp_path / ".permafrost/accounts.db")) as db:
            return [at for (at,) in db.execute("SELECT at FROM ledger ORDER BY at")]

    step(0)
    go, config = threading.Event(), "timeouts: {headers_s: 0.5}"
    with on_machine(tmp_path, STEPPING, go, config) as (_, base), ExitStack() as stack:
        first = post(base).getresponse()
        step(4000)
        second = post(base).getresponse()
        slow = connect(stack, base, b"POST /v1/mess")
        third = post(base).getresponse()
        step(-4000)
        assert slow.recv(12) == b"HTTP/1.1 408"
        go.set()
        assert [reply.read() for reply in (first, second, third)] == [STREAM] * 3
        eventually(lambda: len(dates()) == 3)
        assert [round((at - time.time()) / 1000) for at in dates()] == [0, 4, 4]


def test_where_twisted_would_use_select_over_1024_descriptors_are_held(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2048:
        pytest.skip("needs 2,048 descriptors: raise `ulimit -Hn`")
    go = threading.Event()
    go.set()
    with on_machine(tmp_path, LIKE_MACOS, go) as (_, base), ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        first, *_, last = (connect(stack, base) for _ in range(1100))
        for connection in (last, first):
            connection.sendall(message())
            assert connection.recv(12) == b"HTTP/1.1 200"
