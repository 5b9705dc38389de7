"""Cached counts that are missing, models with no price, and the time to the first token."""

import json

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects.reply import scanner_for
from permafrost.dialects.targets import DIALECTS
from permafrost.ledger.cached_counts import TRUSTED_S, CachedCounts
from permafrost.providers import PROFILES
from permafrost.telemetry.metrics import MAX_OWN_MODELS, Metrics
from tests.support.flows import burst, flow
from tests.support.rig import DELTA, KEY, ask, event

TIMINGS = {"timings": {"cache_n": 90, "prompt_n": 10, "predicted_n": 3}}
CHAT = {"usage": {"prompt_tokens": 100, "completion_tokens": 3}}
INPUT = {"usage": {"input_tokens": 100, "output_tokens": 3}}


def scanned(dialect, reply, streamed):
    events = {
        "chat": reply | {"choices": [{"finish_reason": "stop"}]},
        "messages": reply | {"type": "message_delta"},
        "responses": {"type": "response.completed", "response": reply},
        "gemini": reply | {"candidates": [{"finishReason": "STOP"}]},
    }
    scanner = scanner_for(DIALECTS[dialect], streamed)
    data = f"data: {json.dumps(events[dialect])}\n\n" if streamed else json.dumps(reply)
    scanner.feed(data.encode() + b"data: [DONE]\n\n" * (streamed and dialect == "chat"))
    scanner.close()
    return scanner


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("provider", "dialect", "reply", "counts"),
    [
        ("llamacpp", "chat", TIMINGS, (90, 10, 0)),
        ("llamacpp", "chat", CHAT | TIMINGS, (90, 10, 0)),
        ("llamacpp", "messages", INPUT | TIMINGS, (90, 10, 0)),
        ("llamacpp", "responses", INPUT | TIMINGS, (90, 10, 0)),
        ("vllm", "chat", {"usage": CHAT["usage"] | {"prompt_tokens_details": None}}, (0, 0, 100)),
        ("vllm", "chat", {"usage": CHAT["usage"] | {"cached_tokens": 0}}, (0, 100, 0)),
        ("sglang", "messages", INPUT, (0, 0, 100)),
        ("compatible", "responses", INPUT, (0, 0, 100)),
        ("gemini", "gemini", {"usageMetadata": {"promptTokenCount": 100}}, (0, 100, 0)),
    ],
)
def test_a_count_is_read_wherever_it_is_and_a_missing_one_is_unknown(
    provider, dialect, reply, counts, streamed
):
    usage = CachedCounts().read(scanned(dialect, reply, streamed), PROFILES[provider], (), 0)
    assert (usage.hit, usage.miss, usage.unknown) == counts


@pytest.mark.parametrize(("provider", "unknown"), [("sglang", 0), ("compatible", 100)])
def test_a_missing_count_is_zero_only_while_an_engine_that_omits_zeros_gives_others(
    provider, unknown
):
    counts = CachedCounts()

    def read(reply, now, source=("a",)):
        return counts.read(scanned("chat", reply, True), PROFILES[provider], source, now).unknown

    read({"usage": CHAT["usage"] | {"cached_tokens": 64}}, 0)
    assert (read(CHAT, 1), read(CHAT, 1, ("b",)), read(CHAT, TRUSTED_S)) == (unknown, 100, 100)


def test_only_a_few_answered_models_get_a_label():
    metrics = Metrics()
    assert metrics.label_for("a", "typo", answered=False) == "other"
    labels = {metrics.label_for("a", f"m{n}", answered=True) for n in range(100)}
    assert len(labels - {"other"}) == MAX_OWN_MODELS


async def turn(rig, hit=None, wait=0, key=KEY, **fields):
    usage = {"input_tokens": 1000 - (hit or 0), "output_tokens": 7}
    usage |= {} if hit is None else {"cache_read_input_tokens": hit}
    wire = await rig.send(ask(model="qwen", **fields), key=key)
    call = await rig.call()
    call.begin(event("message_start", message={"usage": {"input_tokens": 1000}}))
    await rig.pause(wait)
    call.request.write(DELTA + event("message_delta", usage=usage) + event("message_stop"))
    call.request.finish()
    assert (await wire.reply()).status == 200


async def refusal(rig, key):
    reply = await (await rig.send(ask(model="qwen"), key=key)).reply()
    return reply.status, reply.json()["error"]["message"]


def start(rig, provider, text=""):
    rig.write_config(text, f"provider: {provider}, api_key: none, dialects: [messages]")
    rig.start_from_file()


@ensureDeferred
async def test_unknown_tokens_are_booked_once_and_are_no_miss_anywhere(rig):
    start(rig, "vllm")
    await turn(rig)
    await turn(rig)
    stats, doctor = (await rig.view("stats")).json(), (await rig.view("doctor")).json()
    (report,) = await rig.admin("report?by=model")
    for found in (stats, report):
        figures = "requests", "hit_rate", "cache_miss_tokens", "cache_unknown_tokens"
        assert [found[name] for name in figures] == [2, None, 0, 2000]
    assert [(r["state"], r["unknown"]) for r in await rig.admin("ledger")] == [("final", 1000)] * 2
    assert (doctor["causes"], doctor["unknown_requests"]) == ([], 2)
    assert "--enable-prompt-tokens-details" in stats["count_advice"] == doctor["advice"][-1]
    assert (
        (await rig.view("statusline"))
        .body.decode()
        .endswith("unknown \u00b7 2,014 tokens this month")
    )
    assert await rig.metric("cache_unknown_tokens_total", model="qwen") == 2000
    assert await rig.metric("cache_miss_tokens_total") == 0

    await turn(rig, hit=900)
    stats = (await rig.view("stats")).json()
    assert (stats["hit_rate"], stats["count_advice"]) == (0.9, None)
    assert "$" not in (await rig.view("statusline")).body.decode()


@ensureDeferred
async def test_the_first_token_is_timed_by_hit_and_miss(rig):
    start(rig, "llamacpp")
    await turn(rig, hit=0, wait=8)
    await turn(rig, hit=900, wait=0.5)
    waits = (await rig.view("stats")).json()["first_token"]
    assert {cache: wait["median_s"] for cache, wait in waits.items()} == {"hit": 0.5, "miss": 8}
    assert await rig.metric("first_token_seconds_sum", cache="miss") == 8


@pytest.mark.parametrize(
    "who", [{"scope": "developer", "name": "ana"}, {"scope": "team", "name": "web"}, None]
)
@ensureDeferred
async def test_a_budget_in_tokens_holds_over_a_restart(rig, who):
    start(rig, "compatible", "" if who else "organisation: {daily_tokens: 1000}")
    key = await rig.issue(team="web")
    if who:
        await rig.admin("budgets", who | {"daily_tokens": 1000})
    await turn(rig, key=key)
    for _ in range(2):
        status, message = await refusal(rig, key)
        assert (status, "token budget" in message, "1,007 of 1,000" in message) == (402, True, True)
        await rig.stop()
        rig.start_from_file()
    assert await rig.metric("budget_spent_tokens") == 1007


@ensureDeferred
async def test_requests_in_flight_hold_their_share_of_a_budget_in_tokens(rig):
    start(rig, "vllm")
    key = await rig.issue(daily_tokens=40)
    await rig.send(ask(model="qwen"), key=key)
    await rig.call()
    assert (await refusal(rig, key))[0] == 429


@ensureDeferred
async def test_a_budget_in_tokens_lets_only_the_oldest_stream_finish(rig):
    start(rig, "vllm")
    streams = await burst([(rig, await rig.issue(daily_tokens=8000))] * 3, 5000)
    await flow(streams, 5000)
    assert [b"daily token budget" in wire.data for wire, _ in streams] == [False, True, True]
    assert await rig.metric("budget_spent_tokens") < 8000 + 5000


@ensureDeferred
async def test_a_stream_that_falls_back_from_an_engine_is_still_the_oldest(rig):
    hosted = f"  paid: {{provider: deepseek, url: '{rig.upstream_url()}', api_key: k}}\n"
    start(rig, "vllm", hosted + "organisation: {daily_tokens: 50, fallback: paid}")
    wire = await rig.send(key=await rig.issue())
    (await rig.call()).error(503)
    await flow([(wire, await rig.call())], 1000)
    assert b"message_stop" in wire.data


@ensureDeferred
async def test_dollars_never_stop_a_free_model_but_do_stop_its_fallback(rig):
    hosted = f"  paid: {{provider: deepseek, url: '{rig.upstream_url()}', api_key: k}}\n"
    start(rig, "vllm", hosted + "organisation: {daily_usd: 0, session_usd: 0, fallback: paid}")
    key = await rig.issue()
    await turn(rig, key=key)
    wire = await rig.send(key=key)
    (await rig.call()).error(503)
    assert ((await wire.reply()).status, rig.upstream.count) == (402, 2)


@ensureDeferred
async def test_a_hosted_model_with_no_price_is_refused_under_dollars(rig):
    start(rig, "compatible")
    status, message = await refusal(rig, await rig.issue(daily_usd=5, daily_tokens=10**6))
    assert (status, "has no price" in message) == (403, True)
