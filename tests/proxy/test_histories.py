"""Histories that real agents send, and that a provider would refuse or cache badly as they are."""

import json
from itertools import pairwise

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects import responses
from permafrost.dialects.parts import Tools
from permafrost.emulator.base import Call, Rejected
from permafrost.emulator.server import Emulator
from tests.support.talks import Talk, account, serve

SONNET, GPT = "claude-sonnet-5-5", "gpt-6.2-sol"


def thinks(name):
    thought = {"type": "thinking", "thinking": f"{name} thinks."}
    return lambda request: [thought, {"type": "text", "text": f"{name} speaks."}]


async def two_providers(rig, first, second):
    spare = Emulator(account(second, script=thinks(second)), rig.clock)
    url = f"http://127.0.0.1:{rig.listen(spare.site())}"
    text = f"  spare: {{provider: {second}, url: '{url}', api_key: sk-x}}\n"
    serve(rig, first, text=text + "organisation: {upstream: main, fallback: spare}")
    rig.upstream.provider.script = thinks(first)
    return Talk("messages", SONNET, key=await rig.issue(), streamed=False), spare


async def turn(rig, talk, fault=None):
    """The client keeps the whole reply."""
    rig.upstream.faults.extend([fault] if fault else [])
    reply = await (await talk.send(rig)).reply()
    assert reply.status == 200, reply.body
    talk.history += [
        {"role": "assistant", "content": reply.json()["content"]},
        {"role": "user", "content": f"Go on from {len(talk.history)}."},
    ]
    await rig.pause(20)


@pytest.mark.both_stores
@pytest.mark.parametrize("signature", [None, "c2lnbmVk"], ids=["deepseek", "unknown"])
@ensureDeferred
async def test_a_conversation_goes_on_cached_after_a_fallback_has_thought(rig, signature):
    talk, _ = await two_providers(rig, "anthropic", "deepseek")
    for fault in (None, None, "529", "529", None, None, "529", None, None):
        await turn(rig, talk, fault)
        if fault and signature:
            talk.history[-2]["content"][0]["signature"] = signature
        if len(talk.history) in (6, 10):
            await rig.stop()
            rig.start_from_file()
    answers = list(rig.upstream.answers)
    for earlier, later in pairwise(answers):
        assert later.prompt.startswith(earlier.prompt)
        assert later.usage.hit == earlier.usage.hit + earlier.usage.write > 5000
    said = ("anthropic thinks", "deepseek thinks", "deepseek speaks")
    assert [answers[-1].prompt.count(words) for words in said] == [5, 0, 3]
    assert not any(line.get("retried_unaligned") for line in rig.logged("request"))


@ensureDeferred
async def test_a_conversation_that_is_not_remembered_goes_on_without_deepseeks_thinking(rig):
    talk, _ = await two_providers(rig, "anthropic", "deepseek")
    await turn(rig, talk, "529")
    with pytest.raises(Rejected, match="signature"):
        account("anthropic").begin(Call(talk.body(), 0))
    talk.key = await rig.issue("bo")
    await turn(rig, talk)
    assert "deepseek speaks" in rig.upstream.answers[-1].prompt


@ensureDeferred
async def test_a_request_that_is_sent_again_unaligned_still_lacks_the_foreign_thinking(rig):
    talk, _ = await two_providers(rig, "anthropic", "deepseek")
    for fault in (None, "529", "400", None):
        await turn(rig, talk, fault)
    assert [line.get("retried_unaligned") for line in rig.logged("request")].count(True) == 1


@ensureDeferred
async def test_anthropic_can_stand_in_for_deepseek_which_still_gets_all_the_thinking(rig):
    talk, spare = await two_providers(rig, "deepseek", "anthropic")
    for fault in (None, "503", "503", None):
        await turn(rig, talk, fault)
    assert ["deepseek speaks" in answer.prompt for answer in spare.answers] == [True, True]
    assert json.dumps(rig.upstream.answers[-1].request).count(" thinks.") == 3


def items(order, batch):
    """Letters are calls, their capitals are the outputs, and a digit is a hook's message."""
    thought = {"type": "reasoning_text", "text": "Read it."}
    yield {"type": "reasoning", "summary": [], "content": [thought]}
    for name in order:
        call = {"call_id": f"call_{name.lower()}{batch}"}
        if name.isdigit():
            role = "user" if name == "9" else "developer"
            yield {"type": "message", "role": role, "content": f"Said {name}{batch}."}
        elif name.islower():
            yield {"type": "function_call", "name": "read", "arguments": "{}", **call}
        else:
            yield {"type": "function_call_output", "output": f"Said {name}{batch}.", **call}


@pytest.mark.parametrize("order", ["a1A", "a9A", "abA1B", "a1b2A3B4"])
@ensureDeferred
async def test_deepseek_reads_a_hooks_message_that_stood_between_a_call_and_its_output(rig, order):
    serve(rig, "deepseek")
    talk = Talk("responses", "deepseek-flash", key=await rig.issue())
    earlier = await talk.step(rig)
    for batch in range(4):
        talk.history += items(order, batch)
        with pytest.raises(Rejected):
            account("deepseek").begin(Call(talk.body(), 0, dialect="responses"))
        answer = await talk.step(rig)
        names = [*filter(str.isupper, order), *filter(str.isdigit, order)]
        places = [answer.prompt.index(f"Said {name}{batch}.") for name in names]
        assert places == sorted(places)
        assert answer.prompt.startswith(earlier.prompt)
        assert answer.prompt.count("Said ") == len(names) * (batch + 1)
        earlier = answer


@pytest.mark.parametrize(
    ("provider", "model", "order"), [("openai", GPT, "a1A"), ("deepseek", "deepseek-flash", "aA1")]
)
@ensureDeferred
async def test_a_hooks_message_stays_where_the_provider_takes_it(rig, provider, model, order):
    serve(rig, provider)
    talk = Talk("responses", model, key=await rig.issue())
    talk.say("And the tax.")
    talk.history += [*items(order, 0), *items("bB", 1)]
    asked = list(talk.history)
    assert (await talk.step(rig)).request["input"][2:] == asked


class Codex(Talk):
    """Its tools lead the input, but for the first `at_the_top`."""

    at_the_top = 0

    def body(self):
        body = json.loads(super().body())
        tools, count = body.pop("tools"), self.at_the_top
        item = {"type": "additional_tools", "role": "developer", "tools": tools[count:]}
        body["input"].insert(0, item)
        return json.dumps(body | ({"tools": tools[:count]} if count else {})).encode()


@pytest.mark.parametrize("at_the_top", [0, 1])
@ensureDeferred
async def test_leading_tools_are_part_of_the_head(rig, at_the_top):
    rig.upstream = Emulator(account("openai"), rig.clock)
    rig.url = f"{rig.upstream_url()}/v1"
    serve(rig, "compatible", "dialects: [responses]", emulated=False)
    talk = Codex("responses", GPT, key=await rig.issue())
    talk.at_the_top = at_the_top
    talk.tools += [talk.tools[0] | {"name": "write"}]
    first = earlier = await talk.step(rig)
    item, instructions, task = first.request["input"]
    assert (item["type"], len(item["tools"])) == ("additional_tools", 3 - at_the_top)
    assert len(first.request.get("tools", [])) == at_the_top
    assert ["cache scope" in json.dumps(turn) for turn in (instructions, task)] == [False, True]
    for _ in range(4):
        talk.tools[1:] = talk.tools[:0:-1]
        answer = await talk.step(rig)
        assert answer.usage.hit == earlier.usage.prompt
        earlier = answer
    talk.tools.pop()
    await talk.step(rig)
    causes = (await rig.view("doctor", talk.key)).json()["causes"]
    assert {cause["cause"] for cause in causes} == {"cold_start", "tool_removed"}


@pytest.mark.both_stores
@ensureDeferred
async def test_a_conversation_that_was_stored_with_its_tools_as_a_turn_goes_on(rig, monkeypatch):
    serve(rig, "openai")
    talk = Codex("responses", GPT, key=await rig.issue())
    with monkeypatch.context() as patch:
        patch.setattr(responses, "_tools_in", lambda item: Tools())
        await talk.step(rig)
        earlier = await talk.step(rig)
    await rig.stop()
    rig.start_from_file()
    for _ in range(3):
        answer = await talk.step(rig)
        assert answer.usage.hit == earlier.usage.prompt
        earlier = answer


CONTAINER = {"type": "code_interpreter", "container": "cntr_1"}


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
@pytest.mark.parametrize(
    "tool",
    [
        CONTAINER,
        {"type": "namespace", "name": "more", "tools": [CONTAINER]},
        {"type": "shell", "environment": {"container_id": "cntr_1"}},
        {"type": "file_search", "vector_store_ids": ["vs_1"]},
    ],
)
@ensureDeferred
async def test_a_tool_in_the_input_cannot_name_what_another_stored(rig, kind, tool):
    serve(rig, "openai")
    given = [{"type": kind, "tools": [tool]}, {"role": "user", "content": "Hi."}]
    talk = Talk("responses", GPT, key=await rig.issue(), fields={"input": given})
    reply = await (await talk.send(rig)).reply()
    assert (reply.status, len(rig.upstream.answers)) == (404, 0)


@pytest.mark.parametrize("spelling", [{}, {"reasoning_content": None}], ids=["absent", "null"])
@ensureDeferred
async def test_a_chat_reply_that_comes_back_without_its_reasoning_is_not_refused(rig, spelling):
    provider, talk, last = serve(rig, "deepseek"), Talk("chat", "deepseek-flash"), ""
    for step in range(5):
        talk.advance()
        if step != 1:
            del talk.history[-2]["reasoning_content"]
            talk.history[-2] |= spelling
        assert (await (await talk.send(rig)).reply()).status == 200
        answer = rig.upstream.answers[-1]
        assert answer.prompt.startswith(last)
        last = answer.prompt
    replies = [turn for turn in answer.request["messages"] if turn["role"] == "assistant"]
    assert [turn["reasoning_content"] for turn in replies] == ["", "Read it.", "", "", ""]

    talk.advance()  # the latest call has its reasoning, and the earlier ones still lack it
    talk.history.append({"role": "user", "content": "Go on."})
    with pytest.raises(Rejected, match="must be passed back"):
        provider.begin(Call(talk.body(), 0, dialect="chat"))


@pytest.mark.parametrize("streamed", [True, False])
@ensureDeferred
async def test_a_call_comes_back_in_the_order_that_the_model_wrote(rig, streamed):
    def call(number, **arguments):
        return [{"type": "tool_use", "id": f"call_{number}", "name": "read", "input": arguments}]

    provider, talk = serve(rig, "deepseek"), Talk("messages", "deepseek-flash", streamed=streamed)
    wrote = {"target": 'a "long" line\n' * 400, "limit": 1}
    reordered = dict(reversed(wrote.items()))
    returned = [reordered, wrote, reordered | {"default": False}, reordered, wrote]
    for number, arguments in enumerate(returned):
        provider.script = lambda request, number=number: call(number, **wrote)
        assert (await (await talk.send(rig)).reply()).status == 200
        result = {"type": "tool_result", "tool_use_id": f"call_{number}", "content": "ok"}
        talk.history += [
            {"role": "assistant", "content": call(number, **arguments)},
            {"role": "user", "content": [result]},
        ]
        if number == 3:
            await rig.stop()
            rig.start_from_file()
    answers = list(rig.upstream.answers)
    assert all(later.prompt.startswith(earlier.prompt) for earlier, later in pairwise(answers))
    assert [answer.usage.miss < 200 for answer in answers[1:]] == [True, True, False, True]
    assert answers[-1].request["messages"][5]["content"][0]["input"] == returned[2]
