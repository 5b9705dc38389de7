"""What a client does to a history when it compacts it, or resumes it with fewer tools."""

import json

import pytest

from permafrost.align.loads import REMOVED
from permafrost.align.wording import reminder
from permafrost.emulator.agent import server_tools, text, tool
from permafrost.emulator.cache import CacheRule
from tests.support.loading import as_tools_allow, load_tools
from tests.support.offline import FLASH, PRO, Bench, fork, session

GONE = "These tools are no longer available; do not call them: "


def compact_keeping_a_turn(agent, *kept):
    """The context follows the kept turns, and the opening has only the summary."""
    agent.compact()
    attached = [text(reminder("Note: cart.py was read before.")), *map(text, agent._reminders)]
    agent.history = [
        *kept,
        {"role": "assistant", "content": [text("Kept.")]},
        {"role": "user", "content": [*attached, text("Carry on.")]},
        {"role": "system", "content": [text(f"A job has ended.\n\n{agent._system_turn}")]},
    ]

    def edit(body):
        del body["messages"][1], body["messages"][0]["content"][:-1]

    return edit


@pytest.mark.parametrize("model", [FLASH, PRO])
def test_context_behind_the_kept_turns_hits_as_a_new_conversations_does(model):
    bench, agent = Bench(rule=CacheRule(interval=128)), session(model=model)
    first = bench.step(agent).prompt
    edit = compact_keeping_a_turn(agent)
    prompt = bench.step(agent, edit=edit).prompt
    assert prompt.startswith(first[: first.index("In full, as if")])
    for once in (agent.workspace.rules[-1], "- triage: ", "Today's date", "Git user", "A job has"):
        assert prompt.count(once) == 1
    assert prompt.index("Kept.") < prompt.index("cart.py was read") < prompt.index("Git user")
    assert prompt.index("A job has") < prompt.index(agent.workspace.environment())
    assert b"cart.py" not in b"".join(bench.verdict.snapshot.pins.texts())

    agent.tools.pop()
    assert "- triage: " not in (bench.step(agent, edit=edit) and bench.new_text)
    assert GONE in bench.new_text
    agent.instructions += " Be brief."
    assert bench.step(agent, edit=edit).prompt.count("- triage: ") == 1


def test_context_does_not_overtake_earlier_context():
    agent, correction = session(), "The skill triage has been withdrawn."
    edit = compact_keeping_a_turn(
        agent,
        {"role": "assistant", "content": [text("Earlier.")]},
        {"role": "user", "content": [text(reminder(correction)), text("Go on.")]},
    )
    prompt = Bench().step(agent, edit=edit).prompt
    assert prompt.index(correction) < prompt.index("- triage: ")


@pytest.mark.parametrize(
    ("model", "late_tools", "sibling"),
    [(FLASH, "auto", True), (PRO, "auto", False), (PRO, "inline", True)],
)
def test_references_to_tools_that_have_gone_are_put_back(model, late_tools, sibling):
    bench, agent = Bench(late_tools=late_tools), session(model=model, layout="legacy")
    bench.step(agent)
    load_tools(agent, server_tools("tracker", 2), sibling)
    bench.work(agent, 2)
    agent.workspace.date = "2026-12-22"  # so that a note stands behind the references
    agent.resume("Go on.")
    bench.step(agent)
    every = list(agent.tools)
    for number in (1, 0):
        agent.tools.pop()
        bench.step(agent, edit=as_tools_allow)
        assert f"{GONE}mcp__tracker__action_{number}" in bench.new_text
        assert (REMOVED in bench.new_text) == (number == 0)
    bench.step(agent, edit=as_tools_allow)
    assert "Permafrost" not in bench.new_text
    assert bench.cause is None
    agent.tools = every
    bench.step(agent)
    assert "These tools are available again" in bench.new_text


def test_another_client_gets_no_reference_back():
    bench, agent, other = Bench(), session(), {"user-agent": "other/1"}
    load_tools(agent, server_tools("tracker", 1), True)
    bench.step(agent, headers=other)
    agent.tools.pop()
    answer = bench.step(agent, edit=as_tools_allow, headers=other)
    assert ("mcp__tracker" in json.dumps(answer.request), REMOVED in answer.prompt) == (False, True)


@pytest.mark.parametrize("model", [FLASH, PRO])
def test_a_session_without_the_passing_tool_shares_the_head_of_one_with_it(model):
    bench, agent, waits = Bench(), session(model=model), tool("WaitForMcpServers")
    first = bench.step(fork(agent, name="s0", task="Wait.", tools=[*agent.tools, waits])).prompt
    prompt = bench.step(agent).prompt
    assert prompt.startswith(first[: first.index("Wait.")])
    assert f"{GONE}WaitForMcpServers" in prompt
    bench.step(agent)
    assert "Permafrost" not in bench.new_text
    agent.tools.append(waits)
    bench.step(agent)
    assert "available again: WaitForMcpServers" in bench.new_text


@pytest.mark.parametrize("case", ["other client", "other key", "side request", "lapsed", "safe"])
def test_the_passing_tool_is_otherwise_not_declared(case):
    bench, agent = Bench("safe" if case == "safe" else "aggressive"), session()
    bench.step(fork(agent, name="s0", tools=[*agent.tools, tool("WaitForMcpServers")]))
    bench.now += 86400 * (case == "lapsed")
    headers = {
        "other client": {"user-agent": "other/1"},
        "other key": {"authorization": "Bearer other"},
        "side request": {"x-claude-code-request-class": "auxiliary"},
    }
    assert "WaitForMcpServers" not in bench.step(agent, headers=headers.get(case)).prompt


@pytest.mark.parametrize(("files", "reads"), [(2000, 1), (2000, 10), (500, 3), (20, 10)])
def test_a_staged_status_costs_no_more_than_going_direct(files, reads):
    sizes = {}
    for mode in ("off", "aggressive"):
        bench, agent = Bench(mode), session(layout="legacy")
        agent.workspace.status = [f"?? lib/part_{n}.py" for n in range(files)]
        agent._launch()
        bench.work(agent, reads)
        agent.workspace.status = [f"A  lib/part_{n}.py" for n in range(files)]
        agent.resume("Go on.")
        sizes[mode] = bench.step(agent).usage
    assert sizes["aggressive"].miss < sizes["off"].miss
    assert sizes["aggressive"].prompt < sizes["off"].prompt + 600
    assert bench.extended == (files == 20)


def test_the_lists_that_move_share_one_wrapper():
    prompt = Bench().step(session()).prompt
    assert "system-reminder" not in prompt[prompt.index("- explore: ") : prompt.index("- triage: ")]
