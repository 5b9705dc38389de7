"""`wrap` and the plugin tell the service of an exit, and never wait for it."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.support.commands import PLUGIN
from tests.support.processes import BIN, eventually, run, started
from tests.support.rig import KEY

WAITING_CLAUDE = f"""#!{sys.executable}
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
print(os.environ["ANTHROPIC_CUSTOM_HEADERS"].splitlines(), flush=True)
signal.pause()
"""


@pytest.fixture
def silent():
    """A service that takes connections, and answers only when the test does."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


def heard(server):
    with (connection := server.accept()[0]):
        return connection.recv(4096).decode()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_wrap_tells_of_an_exit_by_signal_without_holding_it_up(tmp_path, silent, how):
    server, url = silent
    (tmp_path / "claude").write_text(WAITING_CLAUDE)
    (tmp_path / "claude").chmod(0o755)
    answered = "from permafrost.cli import claude_launch, claude_prices, launch, network; "
    answered += "network.health = claude_launch._stats = claude_prices._rows = lambda *_: {}; "
    answered += "import os; os.setsid(); launch.wrap(['-p'])"
    environ = {"PATH": str(tmp_path), "PERMAFROST_URL": url, "DEEPSEEK_API_KEY": KEY}
    environ |= {"ANTHROPIC_CUSTOM_HEADERS": "x-mine: 1\nx-permafrost-run: outer"}
    with started([sys.executable, "-c", answered], tmp_path, **environ) as (process, line):
        mine, ours = json.loads(line.replace("'", '"'))
        os.killpg(process.pid, how)  # as a terminal does
        assert (process.wait(), process.stdout.read(), mine) == (-how, "", "x-mine: 1")
    request = heard(server)
    assert request.startswith(f"DELETE /permafrost/replays?run={ours.split()[1]} ")
    assert KEY in request


def test_a_one_shot_run_leaves_no_file_behind(machine):
    assert (
        "x-permafrost-run" in machine.wrap("-p", DEEPSEEK_API_KEY="k")["ANTHROPIC_CUSTOM_HEADERS"]
    )
    eventually(lambda: not list(machine.folder.glob(".permafrost/claude-*.json")))


def test_the_plugin_tells_of_a_sessions_end_without_waiting_for_an_answer(tmp_path, silent):
    server, url = silent
    environ = {"PATH": f"{BIN}:/usr/bin:/bin", "PERMAFROST_URL": url, "ANTHROPIC_BASE_URL": url}
    event = json.dumps({"session_id": "a b"})
    hook = [PLUGIN / "scripts/session-end.sh"]
    result = run(hook, tmp_path, given=event, ANTHROPIC_AUTH_TOKEN=KEY, **environ)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    with (connection := server.accept()[0]):
        assert connection.recv(4096).startswith(b"DELETE /permafrost/replays?session=a%20b ")
        connection.setblocking(False)
        with pytest.raises(BlockingIOError):  # it is still waiting, though the hook has returned
            connection.recv(1)
