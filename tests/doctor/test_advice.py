"""Advice names only what the caller's own client has."""

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align.state import CAUSES
from permafrost.cli import setup
from permafrost.cli.claude_settings import Settings
from permafrost.doctor.advice import advice
from permafrost.doctor.clients import kind_of
from tests.support.offline import Bench, session

URL = "http://127.0.0.1:8787"
# Each client's User-Agent, and words that are for its users.
WORDS = {
    "claude-cli/2.1.358": [
        "claude",
        "anthropic_",
        "enable_tool_search",
        ".mcp.json",
        "output style",
    ],
    "codex_exec/0.177.3": ["codex", "agents.md", "config.toml", "permafrost_key"],
    "GeminiCLI-tui/0.72.0": ["gemini"],
    "opencode/1.19.5": ["opencode", "agents.md", "permafrost_key"],
    "QwenCode/0.24.4": ["qwen", "openai_api_key"],
    "Anthropic/Python 0.80.0": ["`system`"],
    "OpenAI/JS 6.1.0": ["`system`"],
    "": ["`system`"],
}


def words_in(text):
    return {word for words in WORDS.values() for word in words if word in text.lower()}


@pytest.mark.parametrize("product", WORDS)
def test_every_cause_has_advice_in_the_clients_own_words_and_no_others(product):
    client = kind_of(product)
    said = [advice(c, mode, client, {c}) for c in CAUSES for mode in ("off", "aggressive")]
    assert all(text.endswith(".") and "{" not in text for text in said)
    assert words_in(" ".join([*said, client.key_hint])) == set(WORDS[product])


def test_a_key_with_two_clients_gets_the_advice_of_each():
    bench = Bench("off")
    for product in ("codex_exec/0.177.3", "GeminiCLI/0.72.0"):
        agent = session(name=product[:5], task=product)
        bench.step(agent, headers={"user-agent": product})
        agent.instructions = "Be curt."
        bench.step(agent, headers={"user-agent": product})
    report = bench.report()
    assert report["clients"] == ["Codex", "Gemini CLI"]
    assert words_in(" ".join(report["advice"])) == {"agents.md", "gemini"}


@pytest.mark.parametrize("product", WORDS)
def test_the_check_of_the_set_up_is_about_the_client_that_was_seen(product, tmp_path):
    (tmp_path / "claude").touch(0o755)
    environ = {"PATH": str(tmp_path), "ANTHROPIC_BASE_URL": URL}
    seen, stats = [kind_of(product).name], {"prompts_are_dumped": True}
    said = [finding.message for finding in setup.examine(URL, environ, Settings(), stats, seen)]
    said = " ".join([*said, setup.all_is_well(URL, environ, Settings(), seen)])
    assert words_in(said) <= set(WORDS[product])
    assert ("dump_dir" in said, "ENABLE_TOOL_SEARCH" in said) == (True, "claude" in product)


@pytest.mark.parametrize("installed", [True, False])
def test_before_any_request_claude_code_is_checked_only_if_it_is_there(installed, tmp_path):
    (tmp_path / ("claude" if installed else "codex")).touch(0o755)
    found = list(setup.examine(URL, {"PATH": str(tmp_path)}, Settings(), {}, []))
    assert ["plain `claude`" in finding.message for finding in found] == [True] * installed


@ensureDeferred
async def test_a_refused_key_is_asked_for_where_the_client_keeps_it(rig):
    rig.start()
    for product, hint in (("GeminiCLI/0.72.0", "GEMINI_API_KEY"), ("curl/8", "its API key")):
        response = await (await rig.send(key=None, headers={"user-agent": product})).reply()
        message = response.json()["error"]["message"]
        assert (response.status, hint in message, "Claude" in message) == (401, True, False)
