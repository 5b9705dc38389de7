"""`twistd permafrost` as an operator runs it."""

import json
import signal
import socket
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path
from queue import Queue

import pytest

from tests.support.offline import session
from tests.support.plain_http import post, upstream
from tests.support.processes import BIN, NOWHERE, emulator, run, service
from tests.support.rig import DELTA, END, KEY, START, STREAM, ask

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc: run it on Linux")


def memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


def start(folder, *flags):
    command = [BIN / "twistd", "permafrost", "--upstream", NOWHERE, "--metrics-port", "0", *flags]
    return run(command, folder)


def test_with_no_config_it_runs_in_the_foreground_and_leaves_only_its_private_state(tmp_path):
    with (
        upstream(lambda h: h.wfile.write(STREAM)) as url,
        service(tmp_path, url) as (process, base),
    ):
        assert post(base).getresponse().read() == STREAM
        line = next(line for line in process.stdout if "few_descriptors" not in line)
    assert " event=request route=messages status=200 outcome=ok key=own-" in line
    assert [path.name for path in tmp_path.iterdir()] == [".permafrost"]
    assert (tmp_path / ".permafrost").stat().st_mode & 0o777 == 0o700


def test_json_logs_are_one_object_a_line(tmp_path):
    (tmp_path / "c.yaml").write_text("log_format: json")
    headers = {"x-api-key": KEY, "x-claude-code-session-id": 'a" b=\x1b[0m'}
    with (
        upstream(lambda h: h.wfile.write(STREAM)) as url,
        service(tmp_path, url, "--config", "c.yaml") as (process, base),
    ):
        post(base, headers=headers).getresponse().read()
        process.terminate()
        lines = [json.loads(line) for line in process.stdout if "few_descriptors" not in line]
    assert [line["event"] for line in lines] == ["request", "draining", "stopped"]
    assert (lines[0]["session"], lines[0]["hit"]) == ('a" b=\x1b[0m', 1280)


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_busy_port_exits_non_zero(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = start(tmp_path, "--port", "0", flag, str(taken.getsockname()[1]))
    assert result.returncode == 1
    assert "Address already in use" in result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr


def test_a_wrong_setting_stops_the_start_with_one_line(tmp_path):
    (tmp_path / "c.yaml").write_text("share: org\nmdoe: safe\n")
    result = start(tmp_path, "--config", "c.yaml")
    message = "permafrost: c.yaml, line 2: unknown setting mdoe. Did you mean 'mode'?\n"
    assert (result.returncode, result.stderr) == (1, message)


def test_a_database_from_a_later_release_stops_the_start(tmp_path):
    with closing(sqlite3.connect(tmp_path / "lineages.db")) as db:
        db.execute("PRAGMA user_version = 99")
    result = start(tmp_path, "--port", "0", "--state-dir", str(tmp_path))
    assert (result.returncode, "version 99" in result.stdout + result.stderr) == (1, True)


def test_sigterm_lets_an_open_stream_finish(tmp_path):
    go_on = threading.Event()

    def reply(handler):
        handler.wfile.write(START)
        go_on.wait(60)
        handler.wfile.write(END)

    with upstream(reply) as url, service(tmp_path, url) as (process, base):
        response = post(base).getresponse()
        process.terminate()
        assert "event=draining open_streams=1" in process.stdout.readline()
        go_on.set()
        assert response.read() == START + END
        assert process.wait(30) in (0, -signal.SIGTERM)


def test_a_conversation_keeps_its_notes_through_kill_9(tmp_path):
    agent = session(layout="legacy")

    def turn(base, lines):
        record = agent.step(0, lines)
        stream = post(base, record.body.encode(), dict(record.headers)).getresponse().read()
        return json.loads(stream.split(b"\n")[1][5:])["message"]["usage"]

    with emulator(tmp_path) as url:
        with service(tmp_path, url) as (_, base):
            turn(base, 0)
            agent.workspace.status = ["?? new.py"]
            agent.resume("Go on.")
            before = turn(base, 100)
        with service(tmp_path, url) as (_, base):
            after = turn(base, 100)
    sent = before["input_tokens"] + before["cache_read_input_tokens"]
    assert after["cache_read_input_tokens"] == sent // 128 * 128


def test_500_streams_at_once_all_finish_whole(tmp_path):
    all_open = threading.Barrier(500, timeout=60)

    def reply(handler):
        handler.wfile.write(START)
        all_open.wait()
        handler.wfile.write(DELTA * 20 + END)

    with upstream(reply) as url, service(tmp_path, url) as (_, base):
        connections = [post(base, ask(system=f"Stream {n}")) for n in range(500)]
        bodies = [connection.getresponse().read() for connection in connections]
    assert bodies == [START + DELTA * 20 + END] * 500


@needs_proc
def test_a_stalled_reader_holds_under_1_mb_of_a_60_mb_reply(tmp_path):
    piece, stalls = DELTA * 500, Queue()
    pieces = iter([20, 60_000_000 // len(piece)])

    def reply(handler):
        data = memoryview(START + piece * next(pieces) + END)
        handler.connection.settimeout(1)
        while data:
            try:
                data = data[handler.connection.send(data) :]
            except TimeoutError:
                stalls.put(len(data))

    with upstream(reply) as url, service(tmp_path, url) as (process, base):
        post(base).getresponse().read()
        before = memory(process)
        response = post(base).getresponse()
        assert stalls.get(timeout=60) > 30_000_000
        assert memory(process) - before < 1_000_000
        body = response.read()
    assert (len(body) > 59_900_000, body.endswith(END)) == (True, True)


@needs_proc
def test_open_streams_do_not_keep_their_bodies(tmp_path):
    done = threading.Event()

    def reply(handler):
        handler.wfile.write(START)
        done.wait(60)

    def body(number):
        turns = [("user", f"Task {number}"), ("assistant", "x" * 1_000_000), ("user", "More.")]
        return ask(messages=[{"role": role, "content": words} for role, words in turns])

    with upstream(reply) as url, service(tmp_path, url) as (process, base):
        streams = [post(base, body(n)).getresponse() for n in range(10)]
        before = memory(process)
        streams += [post(base, body(n)).getresponse() for n in range(10, 110)]
        grown = memory(process) - before
        done.set()
    assert grown < 20_000_000
