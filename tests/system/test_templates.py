"""Claude Code and llama-server, under templates that keep, hoist and refuse a system turn."""

import json
from itertools import pairwise

import pytest

from tests.support.processes import in_a_namespace, need, need_client
from tests.support.templated import CUE, TEMPLATES

each_template = pytest.mark.parametrize("late", TEMPLATES)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    need_client("claude")
    folder, program = tmp_path_factory.mktemp("engine"), need("llama-server", "llama.cpp")
    return in_a_namespace("tests.support.templated", program, folder, HOME=str(folder))


def calls(found, late, *kinds):
    return [c for c in found["calls"] if c["late"] == late and (not kinds or c["kind"] in kinds)]


def said(content):
    """All that a client gave the model to read, but its own reasoning."""
    if isinstance(content, str):
        yield from content.split("\n")
    for block in content if isinstance(content, list) else ():
        for name in ("text", "content", "tool_name"):
            yield from said(block.get(name))


@each_template
def test_the_engine_renders_every_line_and_no_billing_block(found, late):
    assert [call["status"] for call in calls(found, late)] == [200] * 9
    for call in calls(found, late):
        asked, prompt = call["asked"], call["engine"]["prompt"]
        billing, *lines = [*said(asked["system"]), *said(asked["messages"])]
        assert billing.startswith("x-anthropic-billing-header") and "billing-header" not in prompt
        assert [line for line in lines if line not in prompt] == []
        assert all(json.dumps(tool["name"]) in prompt for tool in asked["tools"])
        assert prompt.count("<|system|>") == 1


@each_template
def test_claude_code_extends_its_prompt_across_a_resume_with_a_late_system_turn(found, late):
    own = calls(found, late, "claude")
    assert "total = int(cents)" in own[1]["engine"]["prompt"]
    late_turns = [turn for turn in own[-1]["asked"]["messages"][2:] if turn["role"] == "system"]
    assert "Ships a release." in json.dumps(late_turns)
    for earlier, later in pairwise(call["engine"] for call in own):
        assert later["counts"][0] >= sum(earlier["counts"][:2]) - len(CUE)


@each_template
def test_a_hook_a_note_and_a_removed_tool_cost_nothing_that_was_cached(found, late):
    steps = [call["engine"] for call in calls(found, late, "first", "next", "noted", "loaded")]
    for earlier, later in pairwise(steps):
        assert later["prompt"].startswith(earlier["prompt"])
        assert later["counts"][0] >= sum(earlier["counts"][:2])
    assert "no longer available" in steps[-1]["prompt"]
    assert steps[-1]["prompt"].count("<think>") == 3


@each_template
def test_a_colleague_on_another_release_hits_the_tools(found, late):
    (call,) = calls(found, late, "colleague")
    assert call["engine"]["counts"][0] > call["engine"]["prompt"].index("<|user|>")


def test_the_ledger_has_the_engines_counts(found):
    booked = [[row["hit"], row["miss"], row["output"]] for row in found["ledger"]]
    assert sorted(booked) == sorted(call["engine"]["counts"] for call in found["calls"])


def test_tokens_can_be_counted_where_the_template_refuses_the_clients_own_form(found):
    assert [name for name, status in found["counted"].items() if status != 200] == [
        "refuses direct"
    ]
