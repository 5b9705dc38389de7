"""A developer's key and prompts go only where the developer meant them to."""

import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.request import urlopen

import pytest
from click.testing import CliRunner

from permafrost.cli import claude_settings, discovery, launch, network
from permafrost.cli.main import main
from tests.support.commands import PLUGIN, Machine
from tests.support.plain_http import post
from tests.support.processes import BIN, NOWHERE, free_port, service

BASE, TOKEN, API_KEY = "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"
OURS, GATEWAY = "http://127.0.0.1:2", "http://127.0.0.1:3"
ADMIN = "an-admin-token-of-some-length"


@contextmanager
def forwarder(port, target):
    """Passes every connection on to a real service, and yields what was sent to it."""
    heard = bytearray()

    def copy(source, sink, kept):
        with suppress(OSError):
            while data := source.recv(65536):
                kept += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as far:
                threading.Thread(target=copy, args=[far, self.request, bytearray()]).start()
                copy(self.request, far, heard)

    with ThreadingTCPServer(("127.0.0.1", int(port)), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield heard
        finally:
            server.shutdown()


def hook(machine, name, **environ):
    return machine(PLUGIN / f"scripts/{name}.sh", PERMAFROST_BIN=str(BIN), **environ)


def test_a_second_user_gets_a_service_of_their_own(machine, upstream, tmp_path_factory):
    second = Machine(tmp_path_factory.mktemp("second"), upstream)
    config = machine.folder / "c.yaml"
    config.write_text(
        f"metrics_listen: tcp:{free_port()}:interface=127.0.0.1\nadmin_token: {ADMIN}"
    )
    machine.environ |= {"PERMAFROST_CONFIG": str(config), "DEEPSEEK_API_KEY": "sk-d"}
    second.environ = machine.environ
    try:
        assert machine.wrap()[BASE] == machine.url
        got = second.wrap()
        assert (got[BASE] != machine.url, "metrics is taken" in got["warnings"]) == (True, True)
        again = second.wrap()
        assert (again[BASE], again["warnings"]) == (got[BASE], "")
        assert second("status").stdout.startswith(f"{got[BASE]}:")
        assert second("up", "--print-url").stdout == f"{got[BASE]}\n"
        session = {name: got[name] for name in (BASE, "PERMAFROST_PORT")}
        assert hook(second, "before-prompt", **session).returncode == 0
        assert hook(second, "before-prompt", **{BASE: machine.url}).returncode == 2
        assert machine("keys", "list", PERMAFROST_ADMIN_TOKEN=ADMIN).returncode == 0
        assert second.wrap(PERMAFROST_URL=machine.url)[BASE] == machine.url
    finally:
        assert "Stopped" in second("down").stdout


def test_nothing_is_sent_to_a_port_that_only_passes_the_challenge_on(machine, upstream):
    machine.environ |= {"DEEPSEEK_API_KEY": "sk-secret", BASE: machine.url}
    with service(machine.folder, upstream) as (_, own), forwarder(machine.port, own) as heard:
        for words in (["status"], ["doctor"], ["forget"], ["env"], ["keys", "list"], ["reload"]):
            result = machine(*words)
            assert (result.returncode, "has not proved" in result.stderr) == (1, True), words
        assert machine("keys", "list", PERMAFROST_ADMIN_TOKEN=ADMIN).returncode == 1
        assert "off" in hook(machine, "statusline").stdout
        assert "has not proved" in hook(machine, "session-start").stderr
        assert hook(machine, "before-prompt").returncode == 2
        printed = machine("up", "--print-url")
        assert (printed.returncode, printed.stdout) == (1, "")
        wrapped = machine("wrap")  # and a service that was started by hand gets no twin
        assert (wrapped.returncode, "SIGTERM" in wrapped.stderr) == (1, True)
        asked = {line.split(b"?")[0] for line in bytes(heard).splitlines()}
        assert asked == {b"GET /permafrost/proof", b"Host: localhost", b""}

        assert machine("status", PERMAFROST_URL=machine.url).returncode == 0
        assert b"sk-secret" in heard


def test_a_running_service_that_cannot_prove_itself_is_to_be_stopped_first(machine):
    machine("up")
    (machine.folder / ".permafrost/service.secret").unlink()
    refused = machine("wrap")
    assert (refused.returncode, "`permafrost down`" in refused.stderr) == (1, True)
    machine("down")
    assert machine.wrap()[BASE] == machine.url


def test_sessions_that_start_at_once_beside_a_silent_port_share_one_service(machine):
    with socket.create_server(("127.0.0.1", int(machine.port))), ThreadPoolExecutor() as pool:
        (url,) = {got[BASE] for got in pool.map(machine.wrap, "ab")}
    assert (url != machine.url, network.health(url)["ok"]) == (True, True)


@pytest.mark.parametrize(
    ("shell", "file", "logged_in", "key"),
    [
        ({BASE: GATEWAY, TOKEN: "theirs"}, {}, True, "login"),
        ({BASE: GATEWAY, API_KEY: "theirs"}, {}, False, "deepseek"),
        ({TOKEN: "theirs"}, {}, True, "login"),
        ({TOKEN: "theirs"}, {BASE: GATEWAY}, False, "deepseek"),
        ({BASE: GATEWAY}, {TOKEN: "theirs"}, False, "deepseek"),
        ({BASE: GATEWAY, TOKEN: "theirs"}, {BASE: OURS}, False, "deepseek"),
        ({BASE: GATEWAY, TOKEN: "theirs"}, {BASE: OURS, TOKEN: "mine"}, False, "mine"),
        ({BASE: OURS, TOKEN: "mine"}, {}, True, "mine"),
        ({TOKEN: "mine"}, {}, False, "mine"),
        ({TOKEN: "pf-mine"}, {BASE: GATEWAY}, False, "pf-mine"),
        ({BASE: GATEWAY, "PERMAFROST_UPSTREAM": GATEWAY, TOKEN: "mine"}, {}, False, "mine"),
        ({BASE: "https://api.deepseek.com/anthropic/", TOKEN: "mine"}, {}, False, "mine"),
    ],
)
def test_a_key_belongs_to_the_base_url_beside_it(tmp_path, shell, file, logged_in, key):
    if logged_in:
        (tmp_path / "login.json").write_text(json.dumps({"url": OURS, "key": "login"}))
    environ = {"PERMAFROST_HOME": str(tmp_path), "DEEPSEEK_API_KEY": "deepseek", **shell}
    assert discovery.key_for(OURS, environ, [file]) == key


def test_a_login_beats_another_gateways_token_and_logout_leaves_no_key(
    machine, upstream, tmp_path_factory
):
    del machine.environ["PERMAFROST_PORT"]
    machine.environ |= {BASE: GATEWAY, TOKEN: "theirs-1", API_KEY: "theirs-2"}
    machine.environ |= {"ANTHROPIC_CUSTOM_HEADERS": "x-key: theirs-3"}
    machine.settings(env={TOKEN: "theirs-4"}, apiKeyHelper="echo theirs-5")

    def holders():
        files = (path for path in machine.folder.rglob("*") if path.is_file())
        return [path for path in files if b"sk-login" in path.read_bytes()]

    with (
        service(tmp_path_factory.mktemp("box"), upstream) as (_, base),
        forwarder(machine.port, base) as heard,
    ):
        assert machine("login", machine.url, given="sk-login\n").returncode == 0
        got = machine.wrap()
        assert got[TOKEN] == got["flag"]["env"][TOKEN] == "sk-login"
        assert ("theirs-" in json.dumps(got), got["flag"]["apiKeyHelper"]) == (False, "")
        script = machine("env").stdout + "claude"
        assert "theirs-" not in machine("/bin/sh", "-c", script).stdout
        assert json.loads(machine("env", "--format", "settings").stdout)["env"][API_KEY] == ""
        assert machine("status").returncode == 0
        assert (b"sk-login" in heard, b"theirs-" in heard) == (True, False)
    assert len(holders()) == 2
    machine("logout")
    assert holders() == []


def test_login_refuses_plain_http_over_a_network_unless_asked(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(network, "health", asked.append)
    monkeypatch.setenv("PERMAFROST_HOME", str(tmp_path))
    for url in ("http://box.invalid:8787", "HTTP://127.0.0.1.invalid"):
        result = CliRunner().invoke(main, ["login", url], input="k\n")
        assert (result.exit_code, "--allow-http" in result.stderr, asked) == (1, True, [])
    allowed = ["http://box.invalid", "--allow-http"], ["https://box.invalid"], ["http://127.0.0.2"]
    for words in allowed:
        CliRunner().invoke(main, ["login", *words], input="k\n")
    assert asked == [words[0] for words in allowed]


def test_the_users_own_settings_flag_is_merged_and_no_key_is_written_without_need(machine):
    own = {"model": "opus", "env": {BASE: GATEWAY, "A": "b", "NO_PROXY": ".corp"}}
    (machine.folder / "own.json").write_text(json.dumps(own), "utf-8-sig")
    for words in (["--settings", "own.json"], [f"--settings={json.dumps(own)}"]):
        got = machine.wrap("-p", *words, "hi", DEEPSEEK_API_KEY="sk-d", no_proxy="lan")
        env = got["flag"]["env"]
        assert (got["arguments"], got["flag"]["model"]) == (["-p", "hi"], "opus")
        assert (env[BASE], env["A"], "sk-d" in env.values()) == (machine.url, "b", False)
        assert env["NO_PROXY"] == env["no_proxy"] == ".corp,lan,localhost,127.0.0.1,::1"
    assert "Cannot read what --settings" in machine("wrap", "--settings", "none.json").stderr


def test_a_linked_worktree_has_the_main_checkouts_local_settings(tmp_path):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", tmp_path / "main"]
    (tmp_path / "main/.claude").mkdir(parents=True)
    for words in ("init", "commit --allow-empty -m a", "worktree add ../linked"):
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    (tmp_path / "main/.claude/settings.local.json").write_text('{"env": {"A": "b"}}')
    found = claude_settings.read_settings({"CLAUDE_CONFIG_DIR": str(tmp_path)}, tmp_path / "linked")
    assert found.env["A"] == "b"


@pytest.mark.parametrize("file", ["managed-settings.json", "managed-settings.d/10-a.json"])
@pytest.mark.parametrize(
    ("env", "stops"),
    [
        ({BASE: GATEWAY}, BASE),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, "CLAUDE_CODE_USE_BEDROCK"),
        ({"HTTPS_PROXY": GATEWAY, "NO_PROXY": ".corp"}, "NO_PROXY"),
        ({API_KEY: "sk-ant-theirs"}, API_KEY),
        ({"HTTPS_PROXY": GATEWAY}, None),
        ({BASE: NOWHERE, TOKEN: "mine"}, None),
    ],
)
def test_wrap_stops_where_a_managed_setting_would_win(tmp_path, monkeypatch, file, env, stops):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(json.dumps({"env": env}))
    started = []
    environ = {"HOME": str(tmp_path), "PERMAFROST_URL": NOWHERE, "DEEPSEEK_API_KEY": "k"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(claude_settings, "MANAGED", tmp_path)
    monkeypatch.setattr(network, "health", lambda *_: {"provider": "deepseek"})
    monkeypatch.setattr(launch.shutil, "which", str)
    monkeypatch.setattr(launch.os, "environ", environ)
    monkeypatch.setattr(launch.watcher, "start", lambda *_: None)
    monkeypatch.setattr(launch.os, "execve", lambda *given: started.append(given))
    result = CliRunner().invoke(main, ["wrap"])
    assert (result.exit_code, len(started)) == ((1, 0) if stops else (0, 1))
    assert (f"{file} sets {stops}," in result.stderr) == bool(stops)


def test_a_token_in_the_upstreams_url_is_shown_nowhere(machine, upstream):
    machine.environ |= {"PERMAFROST_UPSTREAM": f"{upstream}/t0ken/v1", "DEEPSEEK_API_KEY": "k"}
    results = [machine("up", "--upstream", machine.environ["PERMAFROST_UPSTREAM"])]
    post(machine.url, headers={"authorization": "k"}).getresponse().read()
    results += [machine("status"), machine("status", "--format", "json")]
    results += [machine("status", DEEPSEEK_API_KEY=""), machine("up")]
    assert [result.stderr for result in results] == [""] * 5
    shown = [result.stdout for result in results]
    shown.append(urlopen(f"{machine.url}/permafrost/health").read().decode())
    machine("down")
    shown.append((machine.folder / ".permafrost/proxy.log").read_text())
    assert [("/..." in text, "t0ken" in text) for text in shown] == [(True, False)] * 7
