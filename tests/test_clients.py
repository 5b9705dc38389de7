"""Real clients finish a task with tool calls through the service and the emulator."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT, run

CLAUDE = ROOT / ".clients/node_modules/.bin/claude"


def isolated(client, folder, *arguments):
    tools = [shutil.which(name, path=os.environ["PATH"] + ":/sbin") for name in ("unshare", "ip")]
    if not all(tools):
        pytest.skip("needs Linux network namespaces: install util-linux and iproute2")
    unshare = [tools[0], "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, tools[1], "link"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace: run as root, or allow user namespaces")
    inside = [sys.executable, "-m", "tests.isolated", client, folder, *arguments]
    command = [*unshare, "/bin/sh", "-c", '"$0" link set lo up && exec "$@"', tools[1], *inside]
    result = run(command, ROOT, timeout=300, HOME=str(folder))
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert all("outcome=ok" in line and "retried" not in line for line in found["log"])
    assert [cause["cause"] for cause in found["doctor"]["causes"]] == ["cold_start"]
    return found


def test_claude_code_finishes_a_task_and_a_second_developer_starts_warm(tmp_path):
    if not CLAUDE.exists():
        pytest.skip("needs Claude Code: run `make clients`")
    found = isolated("claude", tmp_path, CLAUDE, os.environ["PATH"])
    assert found["results"] == [["Rounded.", "total = round(cents)\n"]] * 2
    first, second = [miss for miss in found["doctor"]["misses"] if miss["missed_tokens"] > 300][-2:]
    assert first["session"] != second["session"]
    assert second["missed_tokens"] < first["missed_tokens"] / 4


def test_the_anthropic_sdk_runs_a_tool_conversation_streamed_and_not(tmp_path):
    whole, streamed, tokens, models = isolated("sdk", tmp_path)["results"]
    assert whole == streamed == ["Rounded.", 8]
    assert tokens > 1200
    assert models == ["deepseek-flash", "deepseek-v4-pro"]
