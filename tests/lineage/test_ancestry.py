"""Which earlier request a request continues."""

import pytest

from permafrost.align.wording import reminder
from permafrost.emulator.agent import text, tool
from tests.support.offline import Bench, fork, session
from tests.support.prompts import NUDGE, chat, noted


def test_a_fork_that_changes_a_tool_and_is_first_with_a_turn_does_not_take_the_trunks_cache():
    bench, agent = Bench(), session(layout="legacy")
    trunk = bench.step(agent)
    agent.workspace.status = [" M cart.py"]
    agent._launch()
    twin = fork(agent, name="fork", requests=99)
    twin.tools[0]["input_schema"]["title"] = "Another"
    bench.step(twin)
    assert bench.step(agent).prompt.startswith(trunk.prompt)


def test_a_fork_inherits_the_pins_under_a_name_of_its_own():
    bench, agent = noted()
    trunk, lineage = bench.answer, bench.verdict.snapshot.lineage
    for changes in ({"name": "s2"}, {"agent": "helper"}):
        assert bench.step(fork(agent, **changes)).prompt.startswith(trunk.prompt)
        assert bench.verdict.snapshot.lineage != lineage
    assert bench.step(agent).prompt.startswith(trunk.prompt)
    assert bench.verdict.snapshot.lineage == lineage


def test_a_rewind_to_before_a_note_is_told_the_change_again():
    bench, agent = noted()
    del agent.history[1:]
    agent.say("Something else.")
    prompt = bench.step(agent).prompt
    assert prompt.count("2026-12-22") == 1
    assert prompt.index("Something else.") < prompt.index("2026-12-22")
    assert bench.cause is None


def test_spelling_markers_and_merged_messages_do_not_change_the_lineage():
    bench, agent = noted()
    lineage = bench.verdict.snapshot.lineage

    def respell(body):
        body["messages"][3]["content"] = "Go on."
        result = body["messages"][5]["content"][0]
        result["content"] = [text(result["content"]) | {"cache_control": {"type": "ephemeral"}}]
        call = body["messages"][4]["content"][1]
        body["messages"][4]["content"][1] = dict(reversed(call.items()))

    bench.step(agent, edit=respell)
    assert bench.extended
    assert bench.verdict.snapshot.lineage == lineage


def test_text_appended_to_a_noted_message_goes_behind_the_note():
    bench, agent = noted()
    del agent.history[2:]
    agent.history[-1]["content"].append(text("Summarise all of this."))
    prompt = bench.step(agent).prompt
    assert prompt.index("2026-12-22") < prompt.index("Summarise all")
    assert bench.cause is None


@pytest.mark.parametrize(("words", "extends"), [(NUDGE, True), ("A file changed.", False)])
def test_a_reminder_that_arrives_in_mid_history_keeps_the_lineage(words, extends):
    bench, agent = noted()
    lineage = bench.verdict.snapshot.lineage
    agent.history[1]["content"].insert(0, text(reminder(words)))
    prompt = bench.step(agent).prompt
    assert bench.verdict.snapshot.lineage == lineage
    assert bench.extended == extends
    assert prompt.count("2026-12-22") == 1


def test_a_first_request_never_inherits_a_pin():
    bench, agent = noted()
    agent.history.clear()
    assert "2026-12-21" not in bench.step(agent).prompt


def test_a_changed_task_is_a_new_lineage():
    bench, agent = noted()
    lineage = bench.verdict.snapshot.lineage
    agent.task = "Another task."
    assert "2026-12-21" not in bench.step(agent).prompt
    assert bench.verdict.snapshot.lineage != lineage


def test_another_key_with_the_very_same_history_inherits_nothing():
    bench, agent = noted()
    prompt = bench.step(agent, headers={"authorization": "Bearer other"}).prompt
    assert "2026-12-21" not in prompt


@pytest.mark.parametrize("sessions", [("", ""), ("one", "two")])
def test_two_conversations_with_the_same_short_turns_stay_apart(sessions):
    bench, turns = Bench(), ["hi", "Yes.", "go on", "Yes.", "go on", "Yes.", "go on"]
    for directory, who, upto in (("/one", sessions[0], 5), ("/two", sessions[1], 7)):
        for count in range(1, upto + 1, 2):
            body = chat(f"Working directory: {directory}", *turns[:count])
            prompt = bench.send(body, {"x-session-id": who}).prompt
            assert ("/one" in prompt, "/two" in prompt) == (
                directory == "/one",
                directory == "/two",
            )


def test_the_session_is_read_from_the_metadata_when_no_header_gives_it():
    bench, agent = Bench(), session(name="in-the-body")
    bench.step(agent, headers={"x-claude-code-session-id": ""})
    assert bench.verdict.snapshot.session == "in-the-body"


def test_many_conversations_that_differ_only_in_their_tools_each_find_their_own():
    bench = Bench()

    def body(number, *turns):
        return chat("Be brief.", *turns) | {
            "tools": [tool("t") | {"description": f"https://t{number}/"}]
        }

    for number in range(12):
        bench.send(body(number, "hi"))
    bench.send(body(0, "hi", "Yes.", "go on"))
    assert bench.answer.prompt.count("https://") == bench.answer.prompt.count("https://t0/") == 1
