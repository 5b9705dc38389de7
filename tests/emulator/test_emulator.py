"""The emulator keeps DeepSeek's documented rules, since every other figure rests on it."""

from array import array

import pytest
import treq
from pytest_twisted import ensureDeferred
from twisted.web.client import ResponseFailed, ResponseNeverReceived

from permafrost.dialects.content import said_in
from permafrost.emulator import wire, wire_messages
from permafrost.emulator.base import Rejected
from permafrost.emulator.cache import Cache, CacheRule
from permafrost.emulator.provider import Provider
from tests.support.offline import session
from tests.support.rig import ask

A, B, C, D = (array("I", [n] * 1000) for n in range(4))


def hits(prompts, every=0, **rule):
    cache, found = Cache(CacheRule(**rule)), []
    for number, prompt in enumerate(prompts):
        found.append(cache.read("scope", prompt, number * every))
        cache.write("scope", prompt, number * every)
    return found


def test_a_whole_earlier_prompt_hits_in_multiples_of_128():
    assert hits([A + B, A + B, A + B + C]) == [0, 1920, 1920]


def test_a_shared_prefix_hits_once_it_has_been_seen_twice():
    assert hits([A + B, A + C, A + D]) == [0, 0, 896]


@pytest.mark.parametrize(("interval", "hit"), [(128, 2944), (2048, 2048), (4096, 0)])
def test_long_text_is_stored_at_fixed_intervals(interval, hit):
    assert hits([A + B + C + D, A + B + C + A], interval=interval) == [0, hit]


def test_a_write_takes_time():
    assert hits([A] * 4, every=2, write_delay_s=5) == [0, 0, 0, 896]


@pytest.mark.parametrize(("every", "hit"), [(60, 896), (61, 0)])
def test_use_renews_a_prefix_and_idleness_evicts_it(every, hit):
    assert hits([A] * 3, every, lifetime_s=60) == [0, hit, hit]


def test_the_models_own_output_is_a_unit_too():
    agent, provider = session(), Provider(CacheRule())
    record = agent.step(0)
    record.reply[0]["thinking"] *= 30
    provider.script = lambda request: record.reply
    first = provider.answer(record.body.encode(), 0).usage
    second = provider.answer(agent.step(0).body.encode(), 0).usage
    assert second.hit == (first.prompt + first.output) // 128 * 128 > first.prompt


@pytest.mark.parametrize(
    ("change", "partition", "shared"),
    [
        ({"metadata": {"user_id": "b"}}, False, True),
        ({"metadata": {"user_id": "b"}}, True, False),
        ({"model": "deepseek-v4-pro"}, False, False),
        ({"model": "claude-sonnet-5-6"}, False, True),
    ],
)
def test_what_splits_the_cache(change, partition, shared):
    provider = Provider(CacheRule(), split_by=["user_id"] * partition)
    provider.answer(ask(system="word " * 300), 0)
    assert bool(provider.answer(ask(system="word " * 300, **change), 0).usage.hit) == shared


@pytest.mark.parametrize(
    "body",
    [b"[]", ask(model="gpt"), ask(system="x y " * 99), ask(system="\ud83d"), ask(tools=["a"])],
)
def test_what_deepseek_refuses_is_refused(body):
    with pytest.raises(Rejected):
        Provider(CacheRule(), context_tokens=100).answer(body, 0)


def test_a_streamed_reply_assembles_to_the_whole_one():
    record = session().step(0)
    answer = Provider(CacheRule(), lambda request: record.reply).answer(record.body.encode(), 0)
    reply = wire.Reply(answer, "id", extends_chat=True)
    assert said_in(b"".join(wire_messages.stream(reply)), streamed=True)[1] == record.reply
    assert wire_messages.whole(reply)["content"] == record.reply


@pytest.mark.parametrize(
    ("fault", "status", "outcome"),
    [
        ("gzip", 200, "ok"),
        ("429", 429, "upstream_error"),
        ("queue-timeout", 200, "upstream_error"),
        ("drop", 502, "upstream_failed"),
        ("cut", 200, "upstream_failed"),
        ("eof", 200, "upstream_failed"),
        ("nonsense", 400, "upstream_error"),
    ],
)
@ensureDeferred
async def test_a_test_can_ask_for_a_fault(rig, fault, status, outcome):
    rig.emulate()
    headers = {"x-api-key": "k", "x-emulator-fault": fault}
    url = f"http://127.0.0.1:{rig.start().port}/v1/messages"
    response = await treq.post(url, ask(), headers=headers, persistent=False)
    await response.content().addErrback(lambda f: f.trap(ResponseFailed, ResponseNeverReceived))
    assert (response.code, (await rig.settled())["outcome"]) == (status, outcome)
