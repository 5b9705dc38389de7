"""Which agent `wrap` starts, with which key, and what it stops for."""

import os
import tomllib

import click
import msgspec
import pytest

from permafrost.cli import claude_prices, credentials, network
from permafrost.cli.agents import AGENTS, access
from permafrost.cli.agents.agent import Access
from permafrost.cli.claude_settings import Settings, Source
from permafrost.cli.wrap_arguments import split
from permafrost.providers.for_clients import Offer, TokenPrices
from tests.support.commands import PLUGIN
from tests.support.processes import NOWHERE, free_port, run

TEAM, OTHER = "https://box.example:8787", "https://gateway.example"
PRICES = {"flash": TokenPrices(1, 2, 3, 4)}


def offer(vendor="deepseek", model="flash"):
    return Offer(vendor, self_hosted=False, forwards_key=True, model=model, prices=PRICES)


@pytest.fixture
def environ(tmp_path, monkeypatch):
    values = {"HOME": str(tmp_path), "PERMAFROST_URL": TEAM}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", values)
    monkeypatch.setattr(network, "health", lambda *_: {"dialects": ["chat", "gemini"]})
    return values


@pytest.mark.parametrize(
    ("line", "agent", "passed"),
    [
        ("opencode run hi", "opencode", "run hi"),
        ("-- codex exec hi", "codex", "exec hi"),
        ("--engine vllm --agent=gemini -p hi", "gemini", "-p hi"),
        ("--agent opencode opencode run --agent plan", "opencode", "run --agent plan"),
        ("--agent claude --agent codex sh", "claude", "--agent codex sh"),
        ("--agent reviewer -p opencode", None, "--agent reviewer -p opencode"),
        ("install", None, "install"),
    ],
)
def test_the_agent_is_the_one_that_was_meant(line, agent, passed):
    ours, theirs = split(line.split())
    assert (ours.get("--agent"), theirs) == (agent, passed.split())


@pytest.mark.parametrize(
    "line", ["qwen -p hi", "sh -c opencode", "./bin/codex", "-p hi --agent codex", "--agent=aider"]
)
def test_another_programs_command_line_is_never_a_prompt_for_claude_code(line):
    with pytest.raises(click.UsageError, match="Claude Code was not started"):
        split(line.split())


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ({"PERMAFROST_KEY": "k", "DEEPSEEK_API_KEY": "d"}, "k"),
        ({"PERMAFROST_KEY": "k", "PERMAFROST_BASE": f"{TEAM}/"}, "k"),
        ({"PERMAFROST_KEY": "pf-k", "PERMAFROST_BASE": OTHER}, None),
        ({"GEMINI_API_KEY": "g"}, None),
        ({"GEMINI_API_KEY": "g", "PERMAFROST_URL": ""}, "g"),
        ({"GEMINI_API_KEY": "g", "PERMAFROST_URL": "", "DEEPSEEK_API_KEY": "d"}, "d"),
        ({"GEMINI_API_KEY": "pf-g"}, "pf-g"),
        ({"GEMINI_API_KEY": "g", "PERMAFROST_BASE": TEAM}, "g"),
        ({"GEMINI_API_KEY": "g", "GOOGLE_GEMINI_BASE_URL": TEAM, "DEEPSEEK_API_KEY": "d"}, "g"),
        ({"GEMINI_API_KEY": "pf-g", "GOOGLE_GEMINI_BASE_URL": OTHER}, None),
    ],
)
def test_the_commands_send_a_key_only_to_the_service_that_it_is_for(environ, given, key):
    environ |= given
    assert credentials.callers_key(environ["PERMAFROST_URL"] or "http://127.0.0.1:8787") == key


@pytest.mark.parametrize(
    ("agent", "given", "stops"),
    [
        ("codex", {"PERMAFROST_KEY": "k"}, "serves the dialect responses"),
        ("gemini", {"DEEPSEEK_API_KEY": "d", "ANTHROPIC_API_KEY": "a"}, "no key"),
        ("gemini", {"DEEPSEEK_API_KEY": "d", "PERMAFROST_KEY": "d"}, "no key"),
        ("gemini", {"GEMINI_API_KEY": "g", "GOOGLE_GEMINI_BASE_URL": OTHER}, "another gateway"),
        ("opencode", {"DEEPSEEK_API_KEY": "d"}, "would go to another provider"),
    ],
)
def test_no_agent_is_given_another_vendors_key(environ, monkeypatch, agent, given, stops):
    reply = msgspec.json.encode({"offers": {"chat": offer("qwen")}, "refusals": {}})
    monkeypatch.setattr(network, "ask", lambda *_, **__: reply)
    environ |= given
    with pytest.raises(click.ClickException, match=stops):
        access.access_for(AGENTS[agent], TEAM, [])


def test_codex_renews_a_sign_in_and_the_users_flags_cannot_change_its_route():
    way = Access(TEAM, "k", {"responses": offer()}, {"x-a": "1"}, ["C:\\zoë's", "print-key"])
    given = ["exec", "-c", "model='mine'", "--config=model_provider='openai'", "--", "-c"]
    arguments = AGENTS["codex"].set_up(way, given, {}).arguments
    assert arguments[-3:] == ["exec", "--", "-c"]
    texts = dict(setting.split("=", 1) for setting in arguments[1:-3:2])
    config = tomllib.loads("\n".join(map("=".join, texts.items())))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], provider["base_url"]) == ("mine", f"{TEAM}/v1")
    assert (provider["auth"]["command"], "env_key" in provider) == ("C:\\zoë's", False)


@pytest.mark.parametrize(
    ("agent", "model", "arguments", "stops"),
    [
        ("codex", "flash", ["--oss"], "bypass"),
        ("codex", None, [], "--model NAME. The service knows flash"),
        ("opencode", None, [], "knows permafrost/flash"),
        ("opencode", "flash", ["-m", "anthropic/opus"], "must be permafrost/NAME"),
        ("gemini", None, [], "vertex-ai, which would bypass"),
    ],
)
def test_an_agent_that_would_go_astray_is_not_started(
    environ, tmp_path, agent, model, arguments, stops
):
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini/settings.json").write_text('// Ours\n{"selectedType": "vertex-ai"}')
    way = Access(TEAM, "k", dict.fromkeys(("chat", "responses"), offer(model=model)))
    with pytest.raises(click.ClickException, match=stops):
        AGENTS[agent].set_up(way, arguments, {"GEMINI_CLI_HOME": str(tmp_path / "home")})


def test_each_run_of_gemini_cli_is_a_session_even_inside_another(environ):
    environ["GEMINI_CLI_CUSTOM_HEADERS"] = "x-mine: a, b"
    for name in ("outer", "inner"):
        way = Access(TEAM, "k", {}, {"x-permafrost-run": name})
        environ |= AGENTS["gemini"].set_up(way, [], environ).variables
    wanted = "x-mine: a, b, x-permafrost-run: inner, x-session-id: inner"
    assert environ["GEMINI_CLI_CUSTOM_HEADERS"] == wanted


@pytest.mark.parametrize(
    ("source", "version", "is_priced"),
    [
        (Source("user", {"env": {"EDITOR": "ed"}}), "2.1.358", True),
        (Source("user", {}), "2.1.170", False),
        (Source("user", {"apiKeyHelper": "print"}), "2.2.0", False),
        (Source("user", {"env": {"HTTPS_PROXY": OTHER}}), "2.2.0", False),
        (Source("admin", {"model": "opus"}, managed=True), "2.2.0", False),
    ],
)
def test_claude_code_is_given_prices_only_where_that_takes_nothing_from_it(
    tmp_path, monkeypatch, source, version, is_priced
):
    (program := tmp_path / "claude").write_text(f"#!/bin/sh\necho {version}")
    program.chmod(0o755)
    monkeypatch.setattr(claude_prices, "_rows", lambda *_: {"flash": {}})
    start = claude_prices.set_up(TEAM, "k", str(program), Settings([source]), {}, [])
    assert bool(start.arguments) == bool(start.variables[claude_prices.BY_HOST]) == is_priced


@pytest.mark.parametrize("is_routed", [True, False])
def test_without_the_package_the_hook_says_what_to_install(tmp_path, is_routed):
    port = str(free_port())
    base = f"http://127.0.0.1:{port}" if is_routed else NOWHERE
    environ = {"PATH": "/usr/bin:/bin", "PERMAFROST_PORT": port, "ANTHROPIC_BASE_URL": base}
    hook = run([PLUGIN / "scripts/before-prompt.sh"], tmp_path, **environ)
    assert (hook.returncode, "make install" in hook.stderr) == (2 * is_routed, is_routed)
