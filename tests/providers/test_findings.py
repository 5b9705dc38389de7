"""What follows from a finding, and when the service may ask for one."""

from decimal import Decimal

import pytest

from permafrost.config.sources import load
from permafrost.emulator.agent import tool
from permafrost.providers import DEEPSEEK
from permafrost.providers.findings import FRESH_S, Answers, Finding, amended
from permafrost.providers.probe_runs import Run, obstacle
from permafrost.providers.settings import Upstream
from tests.support.offline import FLASH, PRO, Bench, session

MEASURED = Answers(write_delay_s=4.02, lifetime_s=(600, 1200), grain=64)


def finding(at, server="s", **answers):
    return Finding("u", "m", server, Answers(**answers), dict.fromkeys(answers, at))


def configured(tmp_path, text, answers, model=PRO):
    (tmp_path / "c.yaml").write_text(text)
    config = load({"config": str(tmp_path / "c.yaml")}, {})
    config.upstream.amend({model: answers})
    return config, config.upstream.for_model(model)


def test_the_facts_are_amended_for_that_model_under_any_of_its_names(tmp_path):
    config, _ = configured(tmp_path, "{}", MEASURED)
    profile = config.upstream.for_model("claude-opus-4-1[1m]").profile
    assert (profile.grain, profile.cache_life_s, profile.keepalive_interval_s) == (64, 600, 480)
    assert (config.coalesce.at(profile).settle_ms, profile.lapsed_by_s) == (4100, 1200)
    assert config.upstream.for_model(FLASH) is config.upstream


def test_the_config_wins_even_where_it_repeats_the_default(tmp_path):
    text = "providers: {deepseek: {grain: 128, cache_life_s: 99}}\ncoalesce: {settle_ms: 7}"
    config, upstream = configured(tmp_path, text, MEASURED)
    profile = upstream.profile
    assert (profile.grain, profile.cache_life_s, profile.write_delay_s) == (128, 99, 4.02)
    assert config.coalesce.at(profile).settle_ms == 7


@pytest.mark.parametrize(
    ("stated", "wait"),
    [("write_delay_s: 9", 9000), ("settle_ms: 5", 5), ("write_delay_s: 9, settle_ms: 5", 5)],
)
def test_a_stated_delay_wins_over_a_found_one_and_over_the_shipped_wait(tmp_path, stated, wait):
    config, upstream = configured(tmp_path, f"providers: {{deepseek: {{{stated}}}}}", MEASURED)
    assert config.coalesce.at(upstream.profile).settle_ms == wait


@pytest.mark.parametrize("bounds", [(0, 675), (5, 10), (600, None)])
def test_a_lifetime_that_says_little_shortens_nothing(bounds):
    profile = amended(DEEPSEEK, Answers(lifetime_s=bounds))
    assert (profile.cache_life_s, profile.keepalive_interval_s) == (14_400, 1800)


def test_after_a_month_only_warnings_hold_and_only_a_clear_answer_ends_one():
    first = finding(0, inline_tools="yes", system_turn_tools="no", grain=64)
    assert first.in_force(FRESH_S - 1) == first.answers
    assert first.in_force(FRESH_S) == Answers(system_turn_tools="no")
    second = finding(9, inline_tools="unclear", system_turn_tools="unclear").over(first)
    assert second.in_force(9) == Answers(system_turn_tools="no", grain=64)
    assert finding(9, "another", grain=8).over(first).answers == Answers(grain=8)


@pytest.mark.parametrize(
    ("text", "does", "folds"),
    [
        ("upstreams: {vllm: {}}", "kept", False),
        ("upstreams: {vllm: {}}", "hoisted", True),
        ("upstreams: {vllm: {steps: {fold_system: true}}}", "kept", True),
        ("providers: {e: {kind: engine, dialects: [messages, chat], url: 'http://127.0.0.1:1'}}"
         "\nupstreams: {e: {}}", "dropped", True),
    ],
)  # fmt: skip
def test_system_turns_are_folded_as_the_template_needs(tmp_path, text, does, folds):
    config, upstream = configured(tmp_path, text, Answers(late_system_turn=does), "qwen")
    assert ("fold_system" in upstream.steps_for("messages")) == folds
    assert "fold_system" in upstream.steps_for("chat")
    # The steps of an open conversation suit it with the finding and without.
    assert upstream.profile.steps_for("messages") == config.upstream.profile.steps_for("messages")


def gains_a_tool(bench, agent, name, answers):
    bench.replay.aligned_for = amended(DEEPSEEK, answers)
    bench.step(agent)
    assert bench.extended
    agent.tools.append(tool(f"mcp__late__{name}"))
    bench.step(agent)
    return bench.extended


def test_an_open_conversation_follows_the_finding_at_its_next_late_tool():
    bench, agent = Bench(), session(model=PRO)
    bench.step(agent)
    assert gains_a_tool(bench, agent, "one", Answers(inline_tools="yes"))
    assert not gains_a_tool(bench, agent, "two", Answers(inline_tools="no"))


@pytest.mark.parametrize(
    ("model", "setting", "answers"),
    [
        (PRO, "system_turn", Answers(inline_tools="yes")),
        (FLASH, "auto", Answers(system_turn_tools="no")),
    ],
)
def test_a_form_is_not_used_against_the_config_or_the_finding(model, setting, answers):
    bench, agent = Bench(late_tools=setting), session(model=model)
    bench.step(agent)
    assert not gains_a_tool(bench, agent, "one", answers)


def test_a_server_is_the_same_however_its_url_was_given():
    root = "http://127.0.0.1:1"
    assert Upstream(url=root).server == Upstream(messages_url=f"{root}/anthropic").server
    assert Upstream(url=root).server != Upstream(url=f"{root}2").server


@pytest.mark.parametrize(("models", "expected"), [(1, 3), (50, 10)])
def test_a_crash_loop_is_held_to_three_runs_a_model_and_to_the_cap(models, expected):
    runs = []
    for at in range(0, FRESH_S, 3000):
        run = Run("u", str(len(runs) % models), "s", at, Decimal("0.1"))
        runs += [run] * (obstacle(run, runs, Decimal(1)) is None)
    assert len(runs) == expected
