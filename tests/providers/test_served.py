"""What each engine says that it serves, and what Claude Code is given for it."""

import asyncio
import json

import click
import pytest

from permafrost.cli import claude_code, claude_launch, credentials, engine, network
from permafrost.cli.claude_settings import Settings
from permafrost.dialects.refusal import Refusal
from permafrost.providers import PROFILES
from permafrost.providers.served import Served, served

URL = "http://127.0.0.1:1"


def listing(owner, **fields):
    return {"/v1/models": {"data": [{"id": "qwen", "owned_by": owner, **fields}]}}


ENGINES = {
    "llamacpp": listing("llamacpp", meta={"n_ctx_train": 262_144})
    | {"/props?model=qwen": {"default_generation_settings": {"n_ctx": 65_536}}},
    "vllm": listing("vllm", max_model_len=65_536),
    "sglang": listing("sglang", max_model_len=65_536),
    "ollama": listing("library")
    | {"/api/ps": {"models": [{"name": "qwen", "context_length": 65_536}]}},
}


def asked(name, answers, wanted=""):
    async def fetch(path, body):
        if body:
            answers["/api/ps"] = {"models": [{"name": "qwen:latest", "context_length": 4096}]}
            return {}
        return answers[path]

    return asyncio.run(served(PROFILES[name], wanted, fetch))


@pytest.mark.parametrize("name", ENGINES)
def test_each_engine_is_recognised_and_gives_its_model_and_context(name, monkeypatch):
    def call(url, *_):
        found = ENGINES[name].get(url.removeprefix(URL))
        return 200 if found else 404, json.dumps(found).encode()

    monkeypatch.setattr(network, "call", call)
    assert engine.variables(f"{URL}/v1/") == {
        "PERMAFROST_PROVIDER": name,
        "PERMAFROST_UPSTREAM": URL,
    }
    assert asked(name, ENGINES[name]) == Served("qwen", 65_536)


def test_a_model_that_is_named_is_loaded_and_otherwise_the_cause_is_given():
    assert asked("ollama", {"/api/ps": {"models": []}}, "qwen") == Served("qwen:latest", 4096)
    with pytest.raises(Refusal, match="no model loaded"):
        asked("ollama", {"/api/ps": {"models": []}})
    with pytest.raises(Refusal, match="It serves: qwen"):
        asked("vllm", ENGINES["vllm"], "other")
    with pytest.raises(click.ClickException, match="No engine answers"):
        engine.variables(URL)


def test_the_client_gets_the_window_or_is_told_that_it_is_too_small(monkeypatch):
    found = {"model": "qwen", "context_tokens": 65_536, "context_advice": "Raise --ctx-size."}
    monkeypatch.setattr(network, "ask", lambda *_: json.dumps(found).encode())
    values = engine.for_claude_code(URL, "k", "opus", {})
    assert (values["ANTHROPIC_DEFAULT_HAIKU_MODEL"], values[engine.CONTEXT]) == ("qwen", "65536")
    found["context_tokens"] = 4096
    with pytest.raises(click.ClickException, match=r"4,096 tokens.*Raise --ctx-size"):
        engine.for_claude_code(URL, "k", "", {})


@pytest.mark.parametrize(("confines", "search"), [(True, "false"), (False, None)])
def test_tool_search_is_off_where_calls_are_confined(confines, search):
    stats = {"provider": "mine", "confines_calls": confines}
    assert claude_code.defaults("", stats).get("ENABLE_TOOL_SEARCH") == search


def test_a_running_service_that_goes_elsewhere_is_not_used(monkeypatch):
    running = {"upstream": "https://hosted.example", "provider": "deepseek", "self_hosted": False}
    monkeypatch.setattr(network, "health", lambda url: running)
    with pytest.raises(click.ClickException, match="permafrost down"):
        engine.check_in_force(URL, {engine.VARIABLE: "ollama", "PERMAFROST_PORT": "1"})


def test_each_user_of_a_machine_gets_a_lasting_key_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "health", lambda *_: {"needs_key": False})
    keys = []
    for user, key in (("ana", None), ("ana", "sk-ant-dummy"), ("bo", None)):
        monkeypatch.setenv("PERMAFROST_HOME", str(tmp_path / user))
        keys.append(credentials.key_at(URL, key))
    assert keys[0] == keys[1] != keys[2]
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "ana").iterdir()] == [0]


@pytest.mark.parametrize(
    ("variable", "provider", "is_given"),
    [
        ("DEEPSEEK_API_KEY", "deepseek", True),
        ("DEEPSEEK_API_KEY", "qwen", False),
        ("ANTHROPIC_AUTH_TOKEN", "qwen", True),
    ],
)
def test_deepseeks_key_is_not_given_for_a_vendor_whose_keys_look_alike(
    monkeypatch, tmp_path, variable, provider, is_given
):
    key = "sk-" + "0" * 32
    monkeypatch.setattr(
        claude_launch.os, "environ", {variable: key, "PERMAFROST_HOME": str(tmp_path)}
    )
    monkeypatch.setattr(network, "health", lambda *_: {"needs_key": True})
    monkeypatch.setattr(claude_launch, "_stats", lambda *_: {"provider": provider})
    changes, _ = claude_launch.changes_for(URL, (), Settings([]))
    assert (key in changes.values()) == is_given
