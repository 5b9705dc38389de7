"""Real clients finish a task with tool calls through the service and the emulator."""

import re
import time

import pytest

from permafrost.providers import GEMINI, OPENAI
from tests.support.processes import CLIENTS, in_a_namespace, need_client


def isolated(client, provider, folder):
    found = in_a_namespace("tests.support.isolated", client, provider, folder, HOME=str(folder))
    assert len(found["log"]) >= 4
    assert all("outcome=ok" in line for line in found["log"])
    assert not any("retried" in line or "estimated" in line for line in found["log"])
    assert [cause["cause"] for cause in found["doctor"]["causes"]] == ["cold_start"]
    return found


def test_claude_code_finishes_a_task_and_a_second_developer_starts_warm(tmp_path):
    need_client("claude")
    found = isolated("claude_code", "deepseek", tmp_path)
    assert found["results"] == [["Rounded.", "total = round(cents)\n"]] * 2
    first, second = [miss for miss in found["doctor"]["misses"] if miss["missed_tokens"] > 300][-2:]
    assert first["session"] != second["session"]
    assert second["missed_tokens"] < first["missed_tokens"] / 4


@pytest.mark.parametrize("client", ["opencode", "codex"])
def test_the_other_agents_finish_a_task_on_deepseek(tmp_path, client):
    need_client(client)
    assert isolated(client, "deepseek", tmp_path)["results"] == ["total = round(cents)\n"]


@pytest.mark.parametrize(
    ("client", "provider", "models"),
    [
        ("claude", "anthropic", 4),
        ("codex", "openai", 1),
        ("gemini", "gemini", 2),
        ("opencode", "anthropic", 2),
        ("opencode", "openai", 1),
        ("opencode", "gemini", 1),
    ],
)
def test_an_agent_finishes_a_task_under_a_budget_on_the_models_that_it_chooses(
    tmp_path, client, provider, models
):
    need_client(client)
    found = in_a_namespace("tests.support.budgeted", client, provider, tmp_path, HOME=str(tmp_path))
    rows, (budget,) = found["ledger"], found["budgets"]
    assert found["results"] == ["total = round(cents)\n"]
    assert [line for line in found["log"] if " status=403 " in line] == []
    assert client != "claude" or not any("route=unknown" in line for line in found["log"])
    wrapped = {(row["project"], row["session"]) for row in rows if row["project"]}
    assert [("acme/shop" in project, bool(session)) for project, session in wrapped] == [
        (True, True)
    ]
    assert client == "claude" or all(row["project"] for row in rows)
    assert len({row["model"] for row in rows}) >= models
    assert all(row["cost_usd"] > 0 and not row["unpriced"] for row in rows)
    assert budget["spent_usd"] == pytest.approx(sum(row["cost_usd"] for row in rows))


def unpriced(profile, names):
    return {name for name in names if not profile.rates(profile.model(name), time.time())}


def test_every_model_that_codex_offers_has_a_price(tmp_path):
    need_client("codex")
    listed = in_a_namespace("tests.support.budgeted", "codex_models", HOME=str(tmp_path))["models"]
    names = {model["slug"] for model in listed if model["visibility"] == "list"}
    assert len(names) > 5
    assert unpriced(OPENAI, names) == set()


def test_the_default_and_helper_models_of_gemini_cli_have_prices():
    need_client("gemini")
    constant = re.compile(r'var (?:DEFAULT|BASE|LATEST|PREVIEW)_GEMINI\w*_MODEL = "(gemini-\d.*)"')
    files = (CLIENTS.parent / "@google/gemini-cli/bundle").glob("*.js")
    names = {name for file in files for name in constant.findall(file.read_text("utf-8"))}
    assert len(names) > 5
    assert unpriced(GEMINI, names) == set()


@pytest.mark.parametrize(
    ("provider", "model"), [("deepseek", "deepseek-flash"), ("anthropic", "claude-sonnet-5-5")]
)
def test_the_anthropic_sdk_runs_a_tool_conversation_streamed_and_not(tmp_path, provider, model):
    whole, streamed, tokens, models = isolated("anthropic_sdk", provider, tmp_path)["results"]
    assert whole == streamed == ["Rounded.", 8]
    assert tokens > 1200
    assert model in models


def test_the_openai_sdk_runs_chat_and_responses_streamed_and_not(tmp_path):
    results = isolated("openai_sdk", "openai", tmp_path)["results"]
    assert results == [["Rounded.", 9], ["Rounded.", 12]] * 2 + [True]


def test_the_genai_sdk_runs_a_tool_conversation_streamed_and_not(tmp_path):
    assert (
        isolated("genai_sdk", "gemini", tmp_path)["results"]
        == [["Rounded.", True]] * 2 + [True] * 2
    )


def test_claude_code_installs_the_plugin_and_finishes_a_task_through_wrap(tmp_path):
    need_client("claude")
    assert isolated("plugin", "deepseek", tmp_path)["results"] == [
        "Rounded.",
        "total = round(cents)\n",
        [True, True, False],
        "Rounded.",
        "Stopped",
    ]


def test_claude_code_draws_no_replay_once_it_has_exited(tmp_path):
    need_client("claude")
    found = in_a_namespace("tests.support.one_shot", tmp_path, "1", HOME=str(tmp_path))
    assert found["ended"] == {"wrap": ["ended"], "plugin": ["ended"]}
    assert (found["replays_after_exit"], found["replays_untold"] > 0) == (0, True)


@pytest.mark.parametrize(
    "case", ["shell", "git_root", "other_files", "no_proxy_at_all", "clouds", "fable"]
)
def test_through_wrap_only_the_upstream_hears_claude_code_and_only_the_right_key(tmp_path, case):
    need_client("claude")
    found = in_a_namespace("tests.support.misdirected", case, tmp_path, HOME=str(tmp_path))
    assert found["heard"] == ["upstream: My prompt", "upstream: sk-mine"], found["said"]
    assert found["models"] == ["deepseek-flash"]


def test_the_plugin_holds_a_prompt_back_from_a_port_that_another_has_taken(tmp_path):
    need_client("claude")
    found = in_a_namespace(
        "tests.support.misdirected", "port_taken_later", tmp_path, HOME=str(tmp_path)
    )
    assert (found["heard"], "held this prompt back" in found["said"]) == ([], True), found["said"]
