"""Planted causes are named and priced; a clean conversation raises no alarm."""

import uuid
from decimal import Decimal

import pytest

from permafrost.align.plan import plan_for
from permafrost.align.wording import reminder
from permafrost.emulator.agent import server_tools, text, tool
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.day import team_day
from permafrost.emulator.prose import paragraphs
from permafrost.emulator.provider import Provider
from permafrost.emulator.replay import Replay
from tests.support.offline import FLASH, PRO, Bench, fork, session
from tests.support.prompts import chat
from tests.support.rig import SATURDAY

MODES = ["off", "safe", "aggressive"]


def alarms(bench):
    return [alarm["kind"] for alarm in bench.report()["alarms"]]


def upgrade(agent, bench):
    agent.version = "2.2.0"
    agent.instructions = paragraphs("the next release", 3600)


def edit_result(agent, bench):
    agent.history[3]["content"][0]["content"] = "[cleared]"


def switch_model(agent, bench):
    agent.model = FLASH
    for turn in agent.history:  # as Claude Code does
        turn["content"] = [block for block in turn["content"] if block["type"] != "thinking"]


def pause(agent, bench):
    bench.now += 7200


def evict(agent, bench):
    bench.provider.__init__(CacheRule())


PLANTED = {
    "tool_added": lambda agent, bench: agent.tools.append(tool("Extra")),
    "tool_removed": lambda agent, bench: agent.tools.__delitem__(slice(0, 7)),
    "tool_changed": lambda agent, bench: agent.tools[0]["input_schema"].pop("required"),
    "instruction_changed": lambda agent, bench: setattr(agent, "instructions", "Be curt."),
    "history_edited": edit_result,
    "compaction": lambda agent, bench: agent.compact(),
    "model_changed": switch_model,
    "effort_changed": lambda agent, bench: setattr(agent, "effort", "low"),
    "client_version_changed": upgrade,
    "lapsed_while_idle": pause,
    "provider_miss": evict,
}


def planted(cause, mode):
    bench, agent = Bench(mode, CacheRule(lifetime_s=3600)), session(model=PRO)
    for _ in range(6):
        bench.step(agent)
    PLANTED[cause](agent, bench)
    bench.step(agent)
    return bench, agent


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_cause_is_named_once_with_its_tokens_and_dollars(cause, mode):
    bench, agent = planted(cause, mode)
    before, usage = bench.previous.usage, bench.answer.usage
    bench.step(agent)
    start, found = bench.report()["misses"]
    assert (start["cause"], found["cause"], found["request"]) == ("cold_start", cause, 7)
    promised = min(before.prompt, usage.prompt) // 128 * 128
    tokens = usage.miss if cause == "compaction" else promised - usage.hit
    price = Decimal("0.147") if cause == "model_changed" else Decimal("0.638")
    assert found["missed_tokens"] == tokens > 0
    assert found["missed_usd"] == float(round(tokens * price / 10**6, 6))
    assert found["advice"]
    assert alarms(bench) == []


@pytest.mark.parametrize(
    ("cause", "where", "was", "now"),
    [
        ("history_edited", "message 6", "", ""),
        ("effort_changed", "effort", "high", "low"),
        ("model_changed", "model", PRO, FLASH),
        ("tool_added", "tools", "", "Extra"),
        ("tool_changed", "tool Agent", '"required"', '"minimum"'),
        ("instruction_changed", "system prompt", "of each", "Be curt."),
        ("client_version_changed", "system prompt", "claude-cli/2.1.358", "claude-cli/2.2.0"),
    ],
)
def test_a_finding_says_where_the_prompt_diverged(cause, where, was, now):
    found = planted(cause, "off")[0].report()["misses"][-1]
    assert found["where"] == where
    assert (was in found["was"], now in found["now"]) == (True, True)


def test_measuring_in_off_mode_points_to_the_mode_that_would_help():
    bench, agent = Bench("off"), session(layout="legacy")
    bench.work(agent)
    agent.workspace.status = ["?? new.py"]
    agent.resume("Go on.")
    bench.step(agent)
    found = bench.report()["misses"][-1]
    assert (found["cause"], found["where"]) == ("fact_changed", "git status")
    assert ("(clean)" in found["was"], "?? new.py" in found["now"]) == (True, True)
    assert "mode: aggressive" in found["advice"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", [FLASH, PRO])
def test_interleaved_conversations_forks_and_rewinds_raise_no_alarm(mode, model):
    bench = Bench(mode, CacheRule(write_delay_s=6))
    one, two = session(model=model), session(name="s2", task="Another.", layout="legacy")
    two.instructions, two.tools = paragraphs("another agent", 9000), two.tools[:3]
    for _ in range(4):
        bench.step(one)
        bench.step(two)
        aside = fork(one, requests=50 + one.requests)
        aside.history[-1]["content"].append(text("By the way?"))
        bench.step(aside, 0)
    del one.history[4:]
    one.effort = "medium"  # which renders as high does
    bench.work(one)
    report = bench.report()
    assert [cause["cause"] for cause in report["causes"]] == ["cold_start"]
    assert (report["alarms"], report["prefix_changes"]) == ([], [])
    assert report["advice"][0].startswith("All is stable")


def test_a_chat_with_no_tools_raises_no_alarm():
    bench, turns = Bench("off"), []
    for number in range(6):
        turns.append(paragraphs(f"question {number}", 1200))
        bench.send(chat(paragraphs("system", 9000), *turns))
        turns.append("Yes.")
    assert (len(bench.report()["causes"]), alarms(bench)) == (1, [])


@pytest.mark.parametrize("mode", ["off", "safe"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"2026-12-21T10:0{n}:00Z",
        lambda n: f"Fri Dec 25 2026 10:0{n}",
        lambda n: str(uuid.UUID(int=n * 10**30)),
        lambda n: f"9fceb02d0ae598e95dc970b74767f19372d61af{n}",
    ],
)
def test_volatile_text_that_no_rule_knows_is_spotted(mode, spell):
    bench, agent = Bench(mode), session()
    static = f"Released 2020-01-01.\n{agent.instructions}"
    for number in range(4):
        assert number >= 3 or not number or alarms(bench) == []
        agent.instructions = f"Run: {spell(number)}\n{static}"
        bench.step(agent)
    (alarm,) = bench.report()["alarms"]
    assert (alarm["kind"], spell(3) in alarm["message"]) == ("volatile_text", True)


def test_a_client_with_no_session_and_a_changing_system_prompt_is_still_diagnosed():
    bench, turns = Bench("safe"), ["hi"]
    for number in range(4):
        system = f"Now: 10:00:0{number}\n{paragraphs('system', 20000)}"
        bench.send(chat(system, *turns), reply=[text(f"Reply {number}.")])
        turns += [f"Reply {number}.", f"Question {number}?"]
    assert bench.cause == "fact_changed"
    assert alarms(bench) == ["volatile_text"]


@pytest.mark.parametrize("mode", ["off", "aggressive"])
def test_a_short_tail_that_moves_each_turn_raises_no_alarm(mode):
    bench, agent = Bench(mode), session()

    def tail(body):
        last = [turn for turn in body["messages"] if turn["role"] == "user"][-1]
        last["content"].append(text(reminder("Open files: a.py")))

    for _ in range(6):
        bench.step(agent, edit=tail)
    assert [cause for cause in bench.report()["causes"] if cause["avoidable"]] == []
    assert alarms(bench) == []


def test_an_upstream_that_hardly_caches_is_spotted():
    bench = Bench("off", CacheRule(lifetime_s=0))
    bench.work(session(), 5)
    assert alarms(bench) == ["upstream_hardly_caches"]


def saved(records, **rule):
    runs = [
        Replay(plan_for(mode, late_tools="inline"), Provider(CacheRule(**rule)), SATURDAY)
        for mode in ("off", "aggressive")
    ]
    verdicts = [[run.play(record)[1] for record in records] for run in runs]
    estimates = [float(sum(v.proxy_saved_usd for v in each if v)) for each in verdicts]
    assert estimates[0] == 0
    return estimates[1], float(runs[0].totals.cost - runs[1].totals.cost)


@pytest.mark.parametrize(("seed", "interval"), [(1, 2048), (2, 128), (3, 4096)])
def test_the_estimate_of_a_days_savings_is_within_a_tenth(seed, interval):
    estimate, real = saved(team_day(seed), interval=interval)
    assert real > 0.01
    assert estimate == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("model", [FLASH, PRO])
def test_the_estimate_follows_tools_that_come_and_go(model):
    agent, records = session(model=model), []
    own = list(agent.tools)
    for tools in (own, own + server_tools("a"), own, own + server_tools("b", 20)):
        agent.tools = tools
        records += [agent.step(20 * agent.requests, 150) for _ in range(6)]
    estimate, real = saved(records)
    assert estimate == pytest.approx(real, rel=0.1)


def test_nothing_is_claimed_for_a_conversation_that_needed_no_help():
    agent = session()
    estimate, real = saved([agent.step(20 * n) for n in range(8)])
    assert -0.0001 < estimate <= 0
    assert abs(real) < 0.0001


@pytest.mark.parametrize("who", [{"x-session-id": "s"}, {}])
def test_a_window_that_slides_over_the_first_message_is_an_edit_and_no_cold_start(who):
    bench, turns = Bench("off"), []
    for number in range(6):
        turns.append(paragraphs(f"question {number}", 4000))
        bench.send(chat("Be brief.", *turns[-5:]), who, [text(f"Reply {number}.")])
        turns.append(f"Reply {number}.")
    assert (bench.cause, bench.verdict.miss.reason.where) == ("history_edited", "message 1")


def test_volatile_text_that_pins_absorb_raises_no_alarm():
    bench, agent = Bench(), session()
    for number in range(4):
        agent.tools[0]["description"] = f"It is 10:0{number}."
        bench.step(agent)
    assert (bench.cause, alarms(bench)) == (None, [])
