"""Tools that come, go and change in mid-conversation."""

import json

import pytest

from permafrost.emulator.agent import server_tools, text, tool
from tests.support.offline import FLASH, PRO, Bench, fork, session

LATE = tool("mcp__late__find")


def under_way(model=FLASH, extra=(), **plan):
    bench, agent = Bench(**plan), session(model=model)
    agent.tools += [*server_tools("early", 2), *extra]
    bench.step(agent)
    bench.step(agent)
    return bench, agent


def schema_line(definition):
    names = {"name": "name", "description": "description", "parameters": "input_schema"}
    return json.dumps({name: definition[source] for name, source in names.items()})


def no_system_turns(body):
    body["messages"] = [turn for turn in body["messages"] if turn["role"] != "system"]


def without(agent, word):
    agent.tools = [tool for tool in agent.tools if word not in tool["name"]]


def loads(agent, definition):
    agent.tools.append(definition | {"defer_loading": True})
    reference = {"type": "tool_reference", "tool_name": definition["name"]}
    agent.history[-1]["content"][0]["content"] = [reference]


def test_on_flash_an_added_tool_is_deferred_and_introduced_where_it_came():
    bench, agent = under_way()
    agent.tools.append(LATE)
    request = bench.step(agent).request
    assert request["tools"][-1] == LATE | {"defer_loading": True}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": LATE["name"]}}
    assert request["messages"][-1] == {"role": "system", "content": [addition]}
    assert schema_line(LATE) in bench.new_text
    bench.step(agent)
    assert LATE["name"] not in bench.new_text


def test_a_client_whose_only_system_turn_was_moved_still_counts_as_sending_them():
    bench, agent = Bench(), session(layout="legacy")
    bench.step(agent)
    agent.tools.append(LATE)
    bench.step(agent)
    assert schema_line(LATE) in bench.new_text


def test_a_tool_that_the_client_deferred_needs_no_introduction():
    bench, agent = under_way()
    loads(agent, LATE)
    bench.step(agent)
    assert bench.new_text.count(schema_line(LATE)) == 1


@pytest.mark.parametrize(
    ("way", "kept"), [("auto", False), ("system_turn", True), ("inline", True)]
)
def test_by_default_a_client_that_sends_no_system_turns_is_given_none(way, kept):
    bench, agent = Bench(late_tools=way), session()
    bench.step(agent, edit=no_system_turns)
    agent.tools.append(LATE)
    request = bench.step(agent, edit=no_system_turns).request
    assert bench.extended == kept
    assert schema_line(LATE) in bench.answer.prompt
    assert (request["messages"][-1]["role"] == "system") == (way == "system_turn")


def test_on_pro_the_miss_is_taken_and_explained_and_the_old_tools_keep_their_order():
    bench, agent = under_way(PRO)
    before = bench.tool_names
    agent.tools.append(tool("AAA"))
    bench.step(agent)
    assert (bench.cause, bench.verdict.miss.reason.now) == ("tool_added", "AAA")
    assert bench.tool_names == [*before, "AAA"]


@pytest.mark.parametrize("referenced", [True, False])
def test_inline_gives_the_schema_as_text_and_turns_references_into_text(referenced):
    bench, agent = under_way(PRO, late_tools="inline")
    if referenced:
        loads(agent, LATE)
    else:  # Pro renders even a deferred tool that nothing references
        agent.tools.append(LATE | {"defer_loading": True})
    bench.step(agent)
    assert schema_line(LATE) in bench.new_text
    for _ in range(2):
        bench.step(agent)
        assert bench.extended
        assert LATE["name"] not in bench.tool_names
        assert "tool_reference" not in json.dumps(bench.answer.request)


def test_a_removed_tool_stays_declared_with_a_note_and_can_return():
    bench, agent = under_way()
    without(agent, "early")
    bench.step(agent)
    names = "mcp__early__action_0, mcp__early__action_1"
    assert f"no longer available; do not call them: {names}" in bench.new_text
    agent.tools += server_tools("early", 1)
    bench.step(agent)
    assert "available again: mcp__early__action_0\n" in bench.new_text


def test_another_client_might_run_a_removed_tool_so_it_is_really_removed():
    bench, agent = Bench(), session()
    agent.tools += server_tools("early", 2)
    bench.step(agent, headers={"user-agent": "other/1.0"})
    without(agent, "early")
    bench.step(agent, headers={"user-agent": "other/1.0"})
    assert bench.cause == "tool_removed"
    assert "early" not in bench.answer.prompt


@pytest.mark.parametrize("was_removed", [False, True])
def test_changed_parameters_are_a_rebase_even_when_instructions_are_pinned(was_removed):
    bench, agent = under_way(extra=[LATE], pin_instructions=True)
    without(agent, "late")
    if was_removed:
        bench.step(agent)
    changed = LATE | {"input_schema": {"type": "object", "properties": {}}}
    agent.tools.append(changed)
    bench.step(agent)
    assert bench.cause == "tool_changed"
    assert schema_line(changed) in bench.answer.prompt
    assert schema_line(LATE) not in bench.answer.prompt


@pytest.mark.parametrize(
    ("was", "now", "is_fact"),
    [
        ("The month is December 2026.", "The month is January 2027.", True),
        (
            "Open http://localhost:5001/s/abc first.",
            "Open http://localhost:6002/s/xyz first.",
            True,
        ),
        ("Session 0a1b2c3d4e.", "Session 9f8e7d6c5b.", True),
        ("For example:\nnews of May 2026", "For example:\nnews of June 2026", True),
        ("Always ask first.", "Never ask first.", False),
        ("Return at most 10.", "Return at most 50.", True),
    ],
)
def test_a_description_is_pinned_only_if_a_value_is_all_that_changed(was, now, is_fact):
    bench, agent = under_way(extra=[LATE | {"description": was}])
    agent.tools[-1]["description"] = now
    bench.step(agent)
    assert bench.extended == is_fact
    assert schema_line(LATE | {"description": now}) in bench.answer.prompt
    assert is_fact == ("no longer hold" in bench.answer.prompt)


@pytest.mark.parametrize("mode", ["safe", "aggressive"])
def test_a_schema_or_a_list_in_another_order_is_sent_as_first_seen(mode):
    bench, agent = under_way(mode=mode)

    def shuffle(body):
        body["tools"].reverse()
        schema = body["tools"][0]["input_schema"]
        schema["properties"] = dict(reversed(schema["properties"].items()))

    for edit in (shuffle, None):
        bench.step(agent, edit=edit)
        assert bench.answer.request["tools"] == bench.previous.request["tools"]
        assert "Permafrost" not in bench.new_text
    assert list(bench.answer.request["tools"][-1]["input_schema"]["properties"]) == [
        "target",
        "limit",
    ]


@pytest.mark.parametrize(
    ("keep", "headers"),
    [(None, {}), (0, {}), (2, {}), (11, {"x-claude-code-request-class": "auxiliary"})],
)
@pytest.mark.parametrize("own_words", [[text("Summarise.")], []])
def test_a_side_request_gets_only_its_own_tools_and_leaves_the_main_line_unharmed(
    keep, headers, own_words
):
    bench, agent = under_way()
    agent.tools.append(LATE)
    main = bench.step(agent)
    side = fork(agent, requests=99)
    side.history[-1]["content"] += own_words

    def fewer(body):
        tools = body.pop("tools")
        if keep is not None:
            body["tools"] = tools[:keep]

    request = bench.step(side, 0, fewer, headers).request
    assert ("tools" in request, len(request.get("tools", []))) == (keep is not None, keep or 0)
    assert "tool_addition" not in json.dumps(request)
    assert bench.step(agent).prompt.startswith(main.prompt)
    assert bench.cause is None


def test_a_tool_that_must_be_called_is_really_declared():
    bench, agent = under_way(PRO, late_tools="inline")
    agent.tools.append(LATE)
    bench.step(agent)
    forced = {
        "tool_choice": {"type": "tool", "name": LATE["name"]},
        "thinking": {"type": "disabled"},
    }
    bench.step(agent, edit=lambda body: body.update(forced))
    assert LATE["name"] in bench.tool_names


def test_a_rewind_keeps_the_order_in_which_the_provider_has_the_later_tools():
    bench, agent = under_way(PRO)
    for name in ("mcp__z", "mcp__a"):
        agent.tools.append(tool(name))
        bench.step(agent)
    cached = bench.tool_names
    del agent.history[2:]
    bench.step(agent)
    assert bench.tool_names == cached
