"""A developer's commands, hook and status line, as they are run."""

import json
import subprocess

import psutil
import pytest

from tests.support.commands import PLUGIN
from tests.support.plain_http import post
from tests.support.processes import BIN, NOWHERE, run, service


def test_wrap_starts_a_service_and_becomes_claude_with_what_the_user_has_set_winning(machine):
    got = machine.wrap("-p", "--help", DEEPSEEK_API_KEY="sk-d", ANTHROPIC_BASE_URL=NOWHERE)
    assert (got["arguments"], got["warnings"]) == (["-p", "--help"], "")
    assert (got["ANTHROPIC_BASE_URL"], got["ANTHROPIC_AUTH_TOKEN"]) == (
        f"http://127.0.0.1:{machine.port}",
        "sk-d",
    )
    models = {value.removesuffix("[1m]") for name, value in got.items() if name.endswith("_MODEL")}
    assert (models, got["ENABLE_TOOL_SEARCH"], got["CLAUDE_CODE_GATEWAY_HINT_HEADERS"]) == (
        {"deepseek-flash"},
        "true",
        "1",
    )

    got = machine.wrap(
        "--", "--model=deepseek-v4-pro", ANTHROPIC_API_KEY="sk-mine", DEEPSEEK_API_KEY="sk-d"
    )
    assert (got["ENABLE_TOOL_SEARCH"], got["CLAUDE_CODE_SUBAGENT_MODEL"]) == (
        "false",
        "deepseek-v4-pro",
    )
    assert (got["ANTHROPIC_API_KEY"], "ANTHROPIC_AUTH_TOKEN" in got) == ("sk-mine", False)
    got = machine.wrap(
        ANTHROPIC_MODEL="opus",
        ENABLE_TOOL_SEARCH="auto",
        ANTHROPIC_API_KEY="sk-ant-x",
        DEEPSEEK_API_KEY="sk-d",
    )
    assert (got["ANTHROPIC_MODEL"], got["ENABLE_TOOL_SEARCH"], "ANTHROPIC_API_KEY" in got) == (
        "opus",
        "auto",
        False,
    )

    assert "PERMAFROST_MODE is not in force" in machine.wrap(PERMAFROST_MODE="off")["warnings"]

    theirs = {
        "ANTHROPIC_BASE_URL": NOWHERE,
        "ANTHROPIC_API_KEY": "another",
        "PERMAFROST_URL": NOWHERE,
    }
    machine.settings(env=theirs, model="sonnet")
    got = machine.wrap()
    flag = {name: value for name, value in got["flag"]["env"].items() if value}
    assert (flag["ANTHROPIC_BASE_URL"], flag.items() <= got.items()) == (machine.url, True)
    assert got["flag"]["env"]["ANTHROPIC_API_KEY"] == got["flag"]["env"]["PERMAFROST_URL"] == ""
    assert ("no key" in got["warnings"], got["ANTHROPIC_AUTH_TOKEN"][:3]) == (True, "pf-")
    assert got.keys().isdisjoint({"ANTHROPIC_MODEL", "ANTHROPIC_API_KEY", "PERMAFROST_URL"})
    assert "settings.json" in machine("doctor", DEEPSEEK_API_KEY="k").stdout


def test_wrap_says_what_is_missing(machine):
    assert machine("wrap", PATH="/nowhere").returncode == 127
    away = machine("wrap", PERMAFROST_URL=NOWHERE)
    assert (away.returncode, "No Permafrost answers" in away.stderr) == (1, True)


def test_env_gives_a_shell_and_a_settings_file_the_same_values(machine):
    key = "sk-'$(touch x) \\"
    values = json.loads(machine("env", "--format", "json", DEEPSEEK_API_KEY=key).stdout)
    script = machine("env", DEEPSEEK_API_KEY=key).stdout + "claude"
    assert json.loads(machine("/bin/sh", "-c", script).stdout).items() >= values.items()
    settings = json.loads(machine("env", "--format", "settings", DEEPSEEK_API_KEY=key).stdout)
    assert (values.pop("PERMAFROST_BASE"), values.pop("PERMAFROST_KEY")) == (machine.url, key)
    assert (settings["env"], values["ANTHROPIC_AUTH_TOKEN"]) == (values, key)
    off = machine(settings["statusLine"]["command"], given="not JSON", **values)
    assert (off.returncode, off.stdout, off.stderr) == (0, "\u2744 permafrost: off\n", "")


def test_a_session_whose_base_url_ends_in_anthropic_is_known_to_be_routed(machine):
    machine.environ["DEEPSEEK_API_KEY"] = "sk-dummy"
    base, status_line = f"{machine.url}/anthropic", BIN / "permafrost-statusline"
    assert machine("up", "--if-routed", ANTHROPIC_BASE_URL=base).returncode == 0
    line = machine(status_line, given="{}", ANTHROPIC_BASE_URL=base).stdout
    assert line == machine(status_line, given="{}").stdout
    assert "permafrost: off" not in line
    assert "bypasses" not in machine("doctor", ANTHROPIC_BASE_URL=base).stdout


def test_up_status_and_down_with_a_port_of_its_own(machine):
    del machine.environ["PERMAFROST_PORT"]
    started = machine(
        "up",
        "--port",
        machine.port,
        "--mode",
        "safe",
        PERMAFROST_DUMP_DIR="dumps",
        PERMAFROST_PRICES="0,1000,0",
    )
    assert (started.returncode, "mode safe" in started.stdout) == (0, True)
    assert "Already running" in machine("up").stdout
    base = f"http://127.0.0.1:{machine.port}"
    headers = {"authorization": "k", "x-session-id": "s", "user-agent": "claude-cli/2.1.358"}
    post(base, headers=headers).getresponse().read()
    stats = json.loads(machine("status", "--format", "json", ANTHROPIC_API_KEY="k").stdout)
    assert stats["cost_usd"] == stats["cache_miss_tokens"] / 1000 > 0
    assert "cache hit rate  0.0%" in machine("status", ANTHROPIC_API_KEY="k").stdout
    line = machine(
        PLUGIN / "scripts/statusline.sh",
        given='{"session_id": "s"}',
        ANTHROPIC_API_KEY="k",
        PERMAFROST_BIN=str(BIN),
    )
    assert line.stdout == f"\u2744 0% cache hit \u00b7 ${stats['cost_usd']:.4f} spent\n"
    for url, serious in (
        (base.replace("127.0.0.1", "localhost") + "/", False),
        (NOWHERE, True),
        ("", True),
    ):
        setup = json.loads(
            machine(
                "doctor", "--format", "json", DEEPSEEK_API_KEY="k", ANTHROPIC_BASE_URL=url
            ).stdout
        )["setup"]
        assert (
            any(found["serious"] and "bypasses" in found["message"] for found in setup) == serious
        )
    assert "Stopped" in machine("down").stdout
    (dump,) = (machine.folder / "dumps").iterdir()
    assert (dump.name[:8], dump.stat().st_mode & 0o777) == ("req-001-", 0o600)
    assert machine("status", PERMAFROST_PORT=machine.port).returncode == 1


def test_down_never_signals_a_process_that_has_only_the_same_id(machine):
    home = machine.folder / ".permafrost"
    home.mkdir()
    with subprocess.Popen(["sleep", "60"]) as stranger:
        began = psutil.Process(stranger.pid).create_time() - psutil.boot_time()
        (home / "proxy.json").write_text(json.dumps({"pid": stranger.pid, "began": began}))
        assert (machine("down").returncode, stranger.poll()) == (0, None)
        stranger.kill()


def test_login_tests_a_key_and_stores_it_for_that_service_alone(
    machine, upstream, tmp_path_factory
):
    box = tmp_path_factory.mktemp("box")
    (box / "c.yaml").write_text("upstreams: {main: {api_key: sk-org}}")
    del machine.environ["PERMAFROST_PORT"]
    with service(box, upstream, "--config", "c.yaml") as (_, base):
        added = run(
            [BIN / "permafrost", "keys", "add", "ana", "--format", "json"], box, PERMAFROST_URL=base
        )
        key, stored = json.loads(added.stdout)["key"], machine.folder / ".permafrost/login.json"
        wrong = machine("login", base, given="pf-wrong\n")
        assert (wrong.returncode, "did not issue" in wrong.stderr, stored.exists()) == (
            1,
            True,
            False,
        )
        assert "as ana" in machine("login", f"{base}/", given=f"\ufeff{key}\r\n").stdout
        assert stored.stat().st_mode & 0o777 == 0o600
        got = machine.wrap()
        assert (got["ANTHROPIC_BASE_URL"], got["ANTHROPIC_AUTH_TOKEN"]) == (base, key)
        assert key not in machine("env", PERMAFROST_URL=NOWHERE).stdout
    machine("logout")
    assert not stored.exists()


def test_the_hook_starts_a_service_only_for_a_session_that_is_routed_to_it(machine):
    for url, status in ((NOWHERE, 1), (f"http://localhost:{machine.port}", 0)):
        hook = machine(
            PLUGIN / "scripts/session-start.sh", ANTHROPIC_BASE_URL=url, PERMAFROST_BIN=str(BIN)
        )
        assert (hook.returncode, hook.stdout, machine("status").returncode) == (0, "", status)


def test_bench_tells_busters_from_harmless_changes_and_keeps_the_savings_apart(machine):
    result = machine(
        "bench",
        "--turns",
        "6",
        "--write",
        "b.md",
        "--real",
        "--format",
        "json",
        DEEPSEEK_API_KEY="k",
    )
    report = json.loads(result.stdout)
    cases = {case["buster"]: case for case in report["busters"]}
    harmless = {name for name, case in cases.items() if not case["makes_a_difference"]}
    assert harmless == {
        "none",
        "sliding cache_control",
        "billing nonce",
        "beta flags",
        "todo reminder",
    }
    resets = {
        name: [m["head_resets"] for m in case["modes"].values()] for name, case in cases.items()
    }
    assert (resets["tool order"], resets["git status"], resets["effort switch"]) == (
        [5, 0, 0],
        [2, 2, 0],
        [1, 1, 1],
    )
    usd = report["prices"]
    saved = sum(amount for name, amount in usd.items() if name.startswith("saved_by"))
    assert saved == pytest.approx(usd["claude_uncached_usd"] - usd["deepseek_proxied_usd"])
    assert report["real"]["first"]["hit"] == 0 < report["real"]["second"]["hit"]
    assert "| (no difference) | safe |" in " ".join((machine.folder / "b.md").read_text().split())


def test_help_and_completion_know_every_command(machine):
    assert all(word in machine("--help").stdout for word in ("Get started", "wrap", "reconcile"))
    assert "_PERMAFROST_COMPLETE" in machine("completion", "zsh").stdout
    words = {
        "_PERMAFROST_COMPLETE": "bash_complete",
        "COMP_WORDS": "permafrost wr",
        "COMP_CWORD": "1",
    }
    assert machine(BIN / "permafrost", **words).stdout == "plain,wrap\n"
