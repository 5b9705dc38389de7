"""Every way in which replaying can end. The rig checks that no timer is left."""

from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred

from permafrost.emulator.agent import text, tool
from permafrost.emulator.cache import CacheRule
from permafrost.warmth.settings import Keepalive
from tests.support.offline import session
from tests.support.replaying import MAIN, ON, replayed, replays, scheduled, start, stopped, turn
from tests.support.rig import END, KEY, ORG_KEY, ask, event, until
from tests.support.stored import stored_bytes


@pytest.mark.parametrize("enabled", [True, False])
@ensureDeferred
async def test_a_pause_longer_than_the_caches_lifetime_loses_nothing(rig, enabled):
    emulator = rig.emulate(CacheRule(write_delay_s=6, lifetime_s=2400))
    key = await rig.start_for_org(f"keepalive: {{enabled: {enabled}}}").issue()
    agent = session()
    before = await rig.play(agent.step(0), authorization=key)
    for _ in range(110):
        rig.clock.advance(60)
        await until(lambda: not rig.part("Keepalive")._in_flight)
    after = await rig.play(agent.step(0), authorization=key)
    (report,), stats = await rig.admin("report"), (await rig.view("stats", key)).json()
    assert (report["requests"], report["cache_hit_tokens"]) == (2, after.usage.hit)
    if not enabled:
        assert (after.usage.hit, len(emulator.books), report["keepalive_cost_usd"]) == (0, 2, 0)
        return
    assert after.usage.hit >= 0.99 * before.usage.prompt
    saved = before.usage.prompt // 128 * 128 * Decimal("0.147e-6")
    assert 0 < 5 * report["keepalive_cost_usd"] < report["keepalive_saved_usd"] == saved
    assert report["keepalive_net_usd"] == saved - report["keepalive_cost_usd"]
    assert (stats["requests"], stats["keepalive"]["fires"]) == (2, len(emulator.books) - 2)
    assert stats["keepalive"]["saved_usd"] == pytest.approx(float(saved), abs=1e-6)
    assert await rig.metric("keepalive_cost_usd_total") == pytest.approx(
        float(report["keepalive_cost_usd"])
    )


@ensureDeferred
async def test_a_replay_is_the_request_as_it_was_sent_and_is_booked_against_the_budget(rig):
    key = await rig.start_for_org(ON).issue(daily_usd=1)
    record = session().step(0)
    headers = dict(record.headers) | {"authorization": key, "x-odd": "\xe9"}
    first = await turn(rig, None, record.body.encode(), headers, record.path)
    (timer,) = scheduled(rig)
    assert 90 <= timer.getTime() - rig.clock.seconds() <= 100
    again = await replayed(rig)
    assert (again.uri, again.body) == (first.uri, first.body)
    assert again.request.requestHeaders == first.request.requestHeaders
    assert again.header("authorization") == f"Bearer {ORG_KEY}".encode()
    rows = await rig.admin("ledger")
    assert [(row["kind"], row["hit"], row["session"]) for row in rows] == [
        ("request", 0, "s1"),
        ("keepalive", 19_968, "s1"),
    ]
    assert (await rig.admin("budgets"))[0]["spent_usd"] == sum(row["cost_usd"] for row in rows)


@ensureDeferred
async def test_replays_stop_before_they_have_cost_what_the_miss_would(rig):
    await turn(rig.start_for_org(ON))
    while scheduled(rig) and rig.upstream.count < 44:
        await replayed(rig)
    rig.clock.advance(100)
    await stopped(rig, "not_worth_it")
    one, miss = Decimal("0.000067404"), 19_968 * Decimal("0.147e-6")
    assert (await rig.admin("report"))[0]["keepalive_cost_usd"] == 43 * one < miss < 44 * one


@ensureDeferred
async def test_replays_stop_after_the_idle_time_and_the_body_is_let_go(rig):
    await turn(rig.start_for_org(ON.replace("86400", "250")))
    for _ in range(2):
        await replayed(rig)
    rig.clock.advance(100)
    await stopped(rig, "idle")
    assert (rig.upstream.count, await rig.metric("keepalive_held_bytes")) == (3, 0)


@ensureDeferred
async def test_replays_stop_at_a_miss_and_then_no_saving_is_claimed(rig):
    await turn(rig.start_for_org(ON))
    await replayed(rig)
    await replayed(rig, start(2048, 17_970))
    await stopped(rig, "miss")
    await rig.exchange(headers=MAIN)
    assert (await rig.admin("report"))[0]["keepalive_saved_usd"] == 0


@pytest.mark.parametrize("ending", [401, 429, "error frame", "drop", "silence"])
@ensureDeferred
async def test_replays_stop_when_one_is_refused_and_use_no_fallback(rig, ending):
    other = "  other: {url: 'http://127.0.0.1:1', api_key: k}\norganisation: {fallback: other}\n"
    await turn(rig, await rig.start_for_org(other + ON).issue())
    rig.clock.advance(100)
    call = await rig.call()
    if ending == "error frame":
        call.answer(event("error", error={}))
    elif ending in ("drop", "silence"):
        rig.clock.advance(900 if ending == "silence" else 3)
        call.request.loseConnection()
    else:
        call.error(ending)
    await until(lambda: replays(rig))
    await stopped(rig, "refused")
    assert await rig.metric("fallbacks_total") == 0


@pytest.mark.parametrize("change", ["revoke", "budget", "forget", "reload", "credential"])
@ensureDeferred
async def test_nothing_more_is_sent_once_the_operator_or_the_developer_says_so(rig, change):
    issued = await rig.start_for_org(ON).admin("keys", {"developer": "ana"})
    await turn(rig, issued["key"])
    if change in ("revoke", "forget"):
        await rig.admin(f"keys/{issued['id']}/{change}", {})
    elif change == "budget":
        await rig.admin("budgets", {"scope": "organisation", "daily_usd": 0})
    else:
        rig.write_config(*(["", ""] if change == "reload" else [ON, "api_keys: {new: k}"]))
        await rig.admin("reload", {})
    rig.clock.advance(100)
    assert (scheduled(rig), rig.upstream.count, await rig.metric("keepalive_stops_total")) == (
        [],
        1,
        1,
    )
    assert (await rig.metric("keepalive_held_bytes") == 0) == (change in ("revoke", "forget"))


def later(words, **fields):
    turns = [("user", "hi"), ("assistant", "Yes."), ("user", words)]
    return ask(messages=[{"role": role, "content": [text(w)]} for role, w in turns], **fields)


@ensureDeferred
async def test_a_newer_turn_takes_the_place_of_the_old_one_even_in_mid_replay(rig):
    await turn(rig.start_for_org(ON))
    rig.clock.advance(100)
    under_way = await rig.call()
    await turn(rig, body=later("next"))
    under_way.begin(start(19_968))
    await until(lambda: replays(rig))
    assert len(scheduled(rig)) == 1
    assert b"next" in (await replayed(rig)).body


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (later("Sum up."), {"x-claude-code-request-class": "compaction"}),
        (later("CRITICAL: Respond with TEXT ONLY. Sum up."), {}),
        (later("next", tools=[{"type": "web_search_20250305", "name": "web_search"}]), {}),
        (later("next", thread="t"), {}),
    ],
)
@ensureDeferred
async def test_compaction_and_calls_with_effects_end_the_replays_and_are_not_replayed(
    rig, body, headers
):
    await turn(rig.start_for_org(ON))
    await turn(rig, body=body, headers=MAIN | headers)
    await stopped(rig, "newer_turn")
    assert (await rig.view("warm", method="POST")).status == 409


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (later("aside"), {"x-claude-code-agent-id": "helper"}),
        (later("aside"), {"x-claude-code-request-class": "auxiliary"}),
        (later("aside"), {"user-agent": "claude-cli/2.1.358"}),
        (later("aside", tools=[{"type": "web_search_20250305"}]), {"user-agent": "claude-cli/2"}),
        (later("<system-reminder>This is a side question from the user. aside"), {}),
    ],
)
@ensureDeferred
async def test_subagents_and_side_requests_are_skipped_and_the_main_line_goes_on(
    rig, body, headers
):
    first = await turn(rig.start_for_org(ON))
    await turn(rig, body=body, headers=MAIN | headers)
    assert ((await replayed(rig)).body, len(scheduled(rig))) == (first.body, 1)


@pytest.mark.parametrize(("who_ends_it", "is_held"), [("user", True), ("upstream", False)])
@ensureDeferred
async def test_a_turn_that_the_user_interrupts_is_held_and_one_that_breaks_is_not(
    rig, who_ends_it, is_held
):
    wire = await rig.start_for_org(ON).send()
    call = await rig.call()
    call.begin(start(0, 20_000))
    await until(lambda: b"message_start" in wire.data)
    wire.transport.abortConnection() if who_ends_it == "user" else call.request.loseConnection()
    await rig.settled()
    assert len(scheduled(rig)) == bool(await rig.metric("keepalive_held_bytes")) == is_held


@ensureDeferred
async def test_a_newer_turn_that_is_refused_ends_nothing_and_its_retry_counts_the_saving(rig):
    first = await turn(rig.start_for_org(ON))
    await replayed(rig)
    wire = await rig.send(later("next"), headers=MAIN)
    call = await rig.call()
    assert scheduled(rig) == []
    call.error(529)
    await wire.reply()
    assert (await replayed(rig)).body == first.body
    await rig.exchange(later("next"), headers=MAIN)
    assert (await rig.admin("report"))[0]["keepalive_saved_usd"] > 0


@ensureDeferred
async def test_another_clients_title_request_does_not_displace_its_conversation(rig):
    first = await turn(rig.start_for_org(ON), body=later("work", tools=[tool("t")]))
    await turn(rig, body=ask(messages=[{"role": "user", "content": "Give it a title."}]))
    assert (await replayed(rig)).body == first.body


@ensureDeferred
async def test_switching_it_on_covers_what_is_held_and_a_long_interval_is_not_cut_short(rig):
    await turn(rig.start_for_org())
    rig.write_config("keepalive: {enabled: true, interval_s: 9000}")
    await rig.admin("reload", {})
    rig.clock.advance(10)
    rig.clock.advance(8900)
    assert (await replayed(rig)).closed


@ensureDeferred
async def test_a_replay_yields_to_real_traffic(rig):
    key = await rig.start_for_org(ON, "api_key: k, concurrency: 2").issue()
    await turn(rig, key)
    wire = await rig.send(ask(system="busy"), key=await rig.issue("bo"))
    busy = await rig.call()
    rig.clock.advance(100)
    assert (rig.upstream.count, replays(rig)) == (2, [])
    busy.error(500)
    await wire.reply()
    rig.clock.advance(10)
    assert b"busy" not in (await rig.call()).body


@ensureDeferred
async def test_stopping_ends_a_replay_in_flight_and_books_it_and_an_own_key_is_never_stored(rig):
    await turn(rig.start_for_org(ON), body=later("A private turn."))
    rig.clock.advance(100)
    call = await rig.call()
    assert call.header("authorization") == f"Bearer {KEY}".encode()
    await rig.stop()
    await until(lambda: call.closed)
    assert [(line["outcome"], line["estimated"]) for line in replays(rig)] == [("shutdown", True)]
    assert (KEY.encode() in stored_bytes(rig), b"private turn" in stored_bytes(rig)) == (
        False,
        False,
    )


@ensureDeferred
async def test_held_bodies_are_bounded_in_bytes_and_for_each_key(rig):
    rig.start(keepalive=Keepalive(enabled=True, memory_mib=1))
    for number in range(12):
        await turn(rig, headers={"x-claude-code-session-id": str(number)})
    assert len(scheduled(rig)) == 8
    for number, size in enumerate([400_000] * 3 + [1_100_000]):
        await turn(rig, f"sk-{number}", later("x" * size))
    assert (len(scheduled(rig)), await rig.metric("keepalive_held_bytes") < 2**20) == (2, True)


@ensureDeferred
async def test_warm_replays_only_the_callers_own_last_request_even_with_keepalive_off(rig):
    rig.start()
    await turn(rig, headers={})
    last = await turn(rig, body=later("last"))
    refused = await rig.view("warm", "sk-other", "POST")
    assert (refused.status, refused.json()["warmed"], scheduled(rig)) == (409, False, [])
    for answer, status in (
        (lambda call: call.answer(start(19_968) + END[:9]), 200),
        (lambda call: call.error(503), 409),
    ):
        wire = await rig.send(b"", "/permafrost/warm")
        call = await rig.call()
        answer(call)
        reply = await wire.reply()
        assert (reply.status, call.body) == (status, last.body)
        if status == 200:
            assert reply.json()["usage"] == {
                "input": 20_018,
                "hit": 19_968,
                "miss": 50,
                "output": 0,
            }
    assert (await rig.view("stats")).json()["keepalive"].items() >= {
        "fires": 2,
        "errors": 1,
        "slots": 1,
    }.items()
