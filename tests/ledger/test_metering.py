"""Usage is read exactly, priced exactly, and shown to its own key and to Prometheus."""

import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects.messages import MESSAGES
from permafrost.dialects.reply import StreamScanner, WholeScanner
from permafrost.dialects.usage import Usage
from permafrost.providers.settings import Upstream
from tests.support.offline import session
from tests.support.rig import COUNTS, DELTA, END, KEY, START, STREAM, ask, event, key_of

WINDOW = MESSAGES.window
FULL = Usage(hit=1280, miss=100, output=7)


def scanned(kind, *chunks):
    scanner = kind()
    for chunk in chunks:
        scanner.feed(chunk)
    scanner.close()
    return scanner


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_usage_is_the_same_wherever_the_stream_is_split(newline):
    closing = event(
        "message_delta", delta={"stop_sequence": "a\u2028b\x85"}, usage={"output_tokens": 7}
    )
    stream = (START + DELTA + closing + event("message_stop")).replace(b"\n", newline)
    splits = [(stream[:at], stream[at:]) for at in range(len(stream))]
    for chunks in [*splits, [bytes([byte]) for byte in stream]]:
        scanner = scanned(StreamScanner, *chunks)
        assert (scanner.usage, scanner.complete, scanner.final) == (FULL, True, True)


@pytest.mark.parametrize(
    ("closing", "usage"),
    [
        ({"output_tokens": 7}, FULL),
        (dict.fromkeys(COUNTS, 0) | {"output_tokens": 7}, FULL),
        (dict.fromkeys(COUNTS) | {"output_tokens": 7}, FULL),
        (COUNTS | {"input_tokens": 0, "output_tokens": 7}, Usage(1280, 0, 0, 7)),
        ({"cache_creation_input_tokens": 5, "output_tokens": 7}, Usage(1280, 100, 5, 7)),
        ({"input_tokens": -1, "cache_read_input_tokens": "9", "output_tokens": 7}, FULL),
    ],
)
def test_later_counts_replace_earlier_ones_and_empty_ones_erase_nothing(closing, usage):
    assert scanned(StreamScanner, START, event("message_delta", usage=closing)).usage == usage


@pytest.mark.parametrize("words", ["usage", "error", "message_stop", END.decode()])
def test_the_models_words_are_not_taken_for_events(words):
    scanner = scanned(StreamScanner, START, event("content_block_delta", delta={"text": words}))
    assert (scanner.usage.output, scanner.complete, scanner.failed) == (0, False, False)


def test_a_line_with_no_end_is_not_kept():
    scanner = StreamScanner()
    for _ in range(100):
        scanner.feed(b"x" * 50_000)
    assert len(scanner._partial.kept) <= 3 * WINDOW
    scanner.feed(b"\n" + STREAM)
    assert scanner.usage == FULL


@pytest.mark.parametrize("size", [0, WINDOW, 10 * WINDOW])
def test_a_whole_reply_of_any_size_is_metered_by_its_own_usage(size):
    decoy = {"type": "tool_use", "input": {"pad": "x" * size, "usage": {"input_tokens": 1}}}
    reply = json.dumps({"content": [decoy], "usage": COUNTS | {"output_tokens": 7}}).encode()
    chunks = [reply[at : at + 999] for at in range(0, len(reply), 999)]
    scanner = scanned(WholeScanner, b"\n" * 3 * WINDOW, *chunks)
    assert (scanner.usage, scanner.complete, scanner.final) == (FULL, True, True)


@pytest.mark.parametrize(
    ("model", "when", "miss"),
    [
        ("deepseek-flash", "2026-12-21T00:59:59Z", "0.15"),
        ("deepseek-flash", "2026-12-21T01:00:00Z", "0.30"),
        ("deepseek-flash", "2026-12-21T04:00:00Z", "0.15"),
        ("deepseek-flash", "2026-12-25T09:59:59Z", "0.30"),
        ("deepseek-flash", "2026-12-25T10:00:00Z", "0.15"),
        ("deepseek-flash", "2026-12-26T02:00:00Z", "0.15"),  # Saturday
        ("deepseek-flash", "2027-01-01T02:00:00Z", "0.15"),  # a holiday
        ("deepseek-v4-flash", "2026-09-10T03:59:59Z", "0.44"),
        ("deepseek-v4-flash", "2026-09-10T04:00:00Z", "0.15"),
        ("claude-sonnet-5-6", "2026-12-21T12:00:00Z", "0.15"),
        ("claude-opus-5-6", "2026-12-21T12:00:00Z", "0.66"),
        ("deepseek-v4-pro", "2026-12-21T07:00:00Z", "1.32"),
        ("deepseek-v4-pro", "2026-01-01T12:00:00Z", None),
        ("deepseek-v4-prO", "2026-12-21T12:00:00Z", None),
    ],
)
def test_the_price_is_the_one_in_force(model, when, miss):
    at = datetime.fromisoformat(when).timestamp()
    profile = Upstream(holidays=(date(2027, 1, 1),)).profile
    rates = profile.rates(profile.model(model), at)
    assert (rates and rates.miss) == (miss and Decimal(miss))


@ensureDeferred
async def test_stats_and_metrics_give_the_counts_and_the_cost(rig):
    rig.start()
    await rig.exchange(ask(model="claude-opus-5-6"), headers={"x-claude-code-session-id": "s"})
    stats = (await rig.view("stats")).json()
    cost, all_miss = (1280 * 0.022 + 100 * 0.66 + 7 * 1.98) / 1e6, (1380 * 0.66 + 7 * 1.98) / 1e6
    assert (
        stats.items()
        >= {
            "requests": 1,
            "cache_hit_tokens": 1280,
            "cache_miss_tokens": 100,
            "cache_write_tokens": 0,
            "output_tokens": 7,
            "hit_rate": 0.9275,
            "cost_usd": round(cost, 6),
            "cost_usd_if_all_miss": round(all_miss, 6),
            "saved_usd": round(all_miss - cost, 6),
            "saved_pct": 88.3,
        }.items()
    )
    (lineage,) = stats["lineages"].values()
    assert (stats["sessions"]["s"]["hit"], lineage["hit"], lineage["session"]) == (1280, 1280, "s")
    labels = {"upstream": "deepseek", "model": "deepseek-v4-pro"}
    assert await rig.metric("cost_usd_total", **labels) == pytest.approx(cost)
    assert await rig.metric("output_tokens_total", **labels) == 7
    assert await rig.metric("requests_total", route="messages", outcome="ok") == 1
    for name in ("added_latency_seconds", "upstream_first_byte_seconds", "request_missed_tokens"):
        assert await rig.metric(f"{name}_count") == 1
    other = (await rig.view("stats", "sk-other")).json()
    assert (other["requests"], other["sessions"]) == (0, {})


@ensureDeferred
async def test_a_request_is_priced_at_the_moment_that_it_is_sent(rig):
    rig.clock.advance(37 * 3600 - 1)  # a second before Monday's peak
    rig.start()
    wire = await rig.send()
    call = await rig.call()
    rig.clock.advance(2)
    call.answer()
    await wire.reply()
    await rig.exchange()
    first, second = (line["cost_usd"] for line in rig.logged())
    assert (first, second) == (0.000023, 0.000046)


@ensureDeferred
async def test_misses_are_exported_by_cause_and_the_books_match_the_providers(rig):
    emulator, agent = rig.emulate(), session()
    rig.start()
    first = await rig.play(agent.step(0))
    agent.effort = "max"
    await rig.play(agent.step(0))
    lost = first.usage.prompt // 128 * 128
    assert await rig.metric("missed_tokens_total", cause="effort_changed") == lost
    assert await rig.metric("missed_usd_total", cause="effort_changed") == pytest.approx(
        lost * 0.147e-6
    )
    assert await rig.metric("cache_miss_tokens_total") == emulator.provider.billed.miss
    await rig.play(session("dev2").step(0))
    saved = (await rig.view("stats", key_of(session("dev2")))).json()["proxy_saved_usd"]
    assert await rig.metric("proxy_saved_usd_total") == pytest.approx(saved, abs=1e-6)
    assert saved > 0.001
    assert len((await rig.view("doctor", key_of(agent))).json()["misses"]) == 2
    assert (await rig.view("doctor", "sk-other")).json()["misses"] == []


@ensureDeferred
async def test_mistyped_models_and_paths_add_no_series_and_are_flagged_as_unpriced(rig):
    rig.start()

    async def series():
        return {line.rpartition(" ")[0] for line in (await rig.scrape()).splitlines()}

    await (await rig.send(path="/v0")).reply()
    before = await series()
    for number in range(3):
        await rig.exchange(ask(model=f"typo-{number}"), key=f"sk-{number}")
        await (await rig.send(path=f"/v{number}")).reply()
    assert await series() == before
    assert await rig.metric("unpriced_requests_total", model="other") == 3
    assert (await rig.view("stats", "sk-1")).json()["unpriced_requests"] == 1


@ensureDeferred
async def test_reactor_lag_is_how_late_a_timer_ran(rig):
    rig.start()
    rig.clock.advance(0.25)
    rig.clock.advance(1.25)
    assert await rig.metric("reactor_lag_seconds_sum") == pytest.approx(1)


@ensureDeferred
async def test_no_key_or_prompt_reaches_a_log_a_metric_or_an_error(rig):
    rig.start()
    secret = ask(model="Launch codes", system="Launch codes")
    await rig.exchange(secret, path=f"/v1/messages?key={KEY}", key=None)
    wire = await rig.send(secret)
    (await rig.call()).error(401, f"Your api key {KEY} is invalid")
    await wire.reply()
    errors = b""
    for options in ({"path": f"/{KEY}?key={KEY}"}, {"key": f"pf-{KEY}"}, {"body": secret[:-9]}):
        errors += (await (await rig.send(**options)).reply()).body
    seen = repr(rig.logged()) + await rig.scrape() + errors.decode()
    assert len(rig.logged()) == 5
    assert (KEY in seen, "Launch" in seen) == (False, False)


@ensureDeferred
async def test_a_cookie_from_the_upstream_is_never_kept_or_passed_on(rig):
    rig.start()
    wire = await rig.send()
    (await rig.call()).answer(headers={"set-cookie": "tenant=a"})
    assert (await wire.reply()).headers["set-cookie"] is None
    assert (await rig.exchange(key="sk-other")).header("cookie") is None
