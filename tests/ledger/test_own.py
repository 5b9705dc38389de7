"""A key's own routes give the ledger's figures, whatever the service remembers."""

import threading

import pytest
from pytest_twisted import ensureDeferred

from permafrost.api.status_lines import FRESH_S, PATIENT_S
from permafrost.ledger import shown
from permafrost.ledger.own import MAX_LISTED
from permafrost.ledger.status_line import status_line
from tests.support.offline import session
from tests.support.rig import KEY, SATURDAY, key_of, until
from tests.support.stored import book, get, row

S1 = {"x-claude-code-session-id": "s1"}


async def line(rig, key=KEY):
    reply = await rig.view("statusline?session=s1", key)
    assert reply.status == 200
    return reply.body.decode()


@pytest.mark.both_stores
@ensureDeferred
async def test_a_restart_changes_no_figure(rig):
    rig.emulate()
    key, agent = await rig.start_for_org().issue(), session()
    for agent.effort in ("high", "high", "max"):
        await rig.play(agent.step(0), authorization=key)

    async def figures():
        stats, doctor = await get(rig, "stats", key), await get(rig, "doctor", key)
        for name in ("uptime_s", "coalesce", "first_token"):
            del stats[name]
        del stats["keepalive"]["slots"]
        for part in (*stats["sessions"].values(), *stats["lineages"].values()):
            part["last_seen"] = part["prev_anchor"] = None
        return stats, doctor["requests"], doctor["causes"], await line(rig, key)

    before, remembered = await figures(), rig.part("RunningTotals")
    stats, requests, causes, _ = before
    counted = remembered.of(stats["key"]).diagnoses.report()["causes"]
    assert [c | {"missed_usd": float(c["missed_usd"])} for c in causes] == counted
    assert {c["cause"] for c in causes} == {"cold_start", "effort_changed"}
    assert (stats["requests"], requests, stats["prefix_changes"]) == (3, 3, 1)
    assert [stats["totals"] | {"developer": "ana"}] == await rig.admin("report")
    await rig.stop()
    rig.start_for_org()
    assert await figures() == before
    assert (await get(rig, "doctor", key))["advice"][0].startswith("Effort changed")
    for route in ("stats", "doctor"):
        found = await get(rig, f"{route}?until=2020-01-01", key)
        assert (found["requests"], found["period"]["name"]) == (0, "up to 2020-01-01")
        await get(rig, f"{route}?period=year", key, 400)


@pytest.mark.both_stores
@ensureDeferred
async def test_a_dear_session_stays_in_the_spend_however_many_follow_it(rig):
    key = (await get(rig.start_for_org(), "stats", KEY))["key"]
    small = [row(n, key=key, at=SATURDAY - n, session=f"s{n}", cost=10**6) for n in range(1, 202)]
    await book(rig, [row(0, key=key, at=SATURDAY - 9000, session="dear", cost=10**12), *small])
    stats = await get(rig, "stats", KEY)
    assert (str(stats["cost_usd"]), len(stats["sessions"])) == ("1.000201", MAX_LISTED)
    assert (await get(rig, "usage?by=session", KEY))["rows"][0]["session"] == "dear"
    assert [s["session"] for s in await get(rig, "sessions", KEY)] == [
        f"s{n}" for n in range(1, 101)
    ]


@pytest.mark.both_stores
@ensureDeferred
async def test_requests_that_name_no_session_go_by_their_lineage(rig):
    await rig.start().exchange()
    (listed,) = await get(rig, "sessions", KEY)
    (turn,) = await get(rig, f"turns?session={listed['session']}", KEY)
    assert (turn["number"], turn["lineage"]) == (1, listed["session"])
    assert turn["cost_usd"] == listed["cost_usd"] > 0


@pytest.mark.both_stores
@ensureDeferred
async def test_failures_are_told_and_a_key_is_known_only_once_it_is_accepted(rig):
    async def fail(status):
        wire = await rig.send()
        (await rig.call()).error(status)
        await wire.reply()
        await rig.pause(1)

    async def told():
        stats = await get(rig, "stats", KEY)
        failures = stats["failures"]
        return stats["known"], failures["count"], failures["last"]["status"], failures["ongoing"]

    rig.start()
    await fail(401)
    assert await told() == (False, 1, 401, True)
    await rig.exchange()
    assert await told() == (True, 1, 401, False)
    await fail(500)
    await fail(502)
    await rig.restart()
    assert await told() == (True, 2, 502, True)
    accounts = rig.part("Accounts")
    await accounts.write(lambda: accounts.store.roll_up(2 * SATURDAY, SATURDAY))
    assert await told() == (True, 2, None, True)


@ensureDeferred
async def test_a_reached_ceiling_and_a_spent_budget_are_shown(rig):
    key = await rig.start_for_org("organisation: {session_usd: 0.00001}").issue()
    assert (await get(rig, "stats", key))["session_ceiling"]["reached"] == []
    await rig.exchange(key=key, headers=S1)
    assert (await (await rig.send(key=key, headers=S1)).reply()).status == 402
    assert (await line(rig, key)).endswith("session ceiling of <$0.0001 reached")
    stats = await get(rig, "stats", key)
    assert (stats["session_ceiling"]["reached"], stats["refused"]) == (["s1"], None)
    await rig.admin("budgets", {"scope": "organisation", "daily_usd": 0.00001})
    assert "is used up" in (await get(rig, "stats", key))["refused"]


@ensureDeferred
async def test_the_status_line_gives_the_session_its_break_for_a_while_and_a_near_budget(rig):
    rig.emulate()
    rig.start_for_org()
    key, agent = await rig.issue(), session()

    async def line(query="?session=s1"):
        return (await rig.view(f"statusline{query}", key)).body.decode()

    for _ in range(9):
        await rig.play(agent.step(0), authorization=key)
    totals = (await get(rig, "stats", key))["totals"]
    plain = f"\u2744 {shown.hit_rate(totals, 0)} cache hit \u00b7 {shown.spend(totals)} spent"
    assert (await line(), await line(""), await line("?session=x")) == (
        plain,
        f"{plain} this month",
        "\u2744 no requests yet",
    )
    agent.effort = "max"
    warned = []
    for _ in range(6):
        await rig.play(agent.step(0), authorization=key)
        warned.append((await line()).endswith("\u26a0 effort changed"))
    assert warned == [True] * 5 + [False]
    spent = (await rig.view("stats", key)).json()["cost_usd"]
    await rig.admin("budgets", {"scope": "organisation", "daily_usd": round(spent / 0.9, 6)})
    assert (await line()).endswith("\u26a0 organisation daily budget 90% spent")


@ensureDeferred
async def test_the_only_saving_on_the_status_line_is_our_own(rig):
    rig.emulate()
    rig.start()
    first, second = session(), session("dev2")
    for agent in (first, first, second):
        await rig.play(agent.step(0))
    assert b"saved" not in (await rig.view("statusline", key_of(first))).body
    saved = shown.money((await get(rig, "stats", key_of(second)))["totals"]["proxy_saved_usd"])
    said = (await rig.view("statusline", key_of(second))).body.decode()
    assert said.endswith(f"Permafrost saved about {saved}")


@ensureDeferred
async def test_the_status_line_is_read_once_a_second_but_at_once_after_a_request(rig):
    reads, report_ends = [], threading.Event()
    rig.start().spoil("glances", "reading", lambda: reads.append(1))
    rig.part("Accounts").reader.run(report_ends.wait)
    try:
        assert {await line(rig) for _ in range(5)} == {"\u2744 no requests yet"}
        await rig.exchange(headers=S1)
        assert ("93% cache hit" in await line(rig), len(reads)) == (True, 2)
    finally:
        report_ends.set()


@ensureDeferred
async def test_while_the_store_fails_or_hangs_no_figure_passes_for_current(rig):
    await rig.start().exchange(headers=S1)
    behind = f"{await line(rig)} \u00b7 \u26a0 figures may be behind"
    await rig.pause(FRESH_S)
    rig.spoil("glances", "reading")
    assert await line(rig) == behind
    assert await line(rig, "sk-another") == "\u2744 figures unavailable"
    stats = await get(rig, "stats", KEY)
    assert (stats["cost_usd"], stats["mode"]) == (None, "aggressive")
    assert "disk I/O error" in stats["ledger_error"]
    assert "since the service started" in (await get(rig, "doctor", KEY))["advice"][-1]

    answers = threading.Event()
    rig.spoil("glances", "reading", answers.wait)
    try:
        wire = await rig.send(b"", "/permafrost/statusline?session=s1", "GET")
        await until(lambda: rig.part("Accounts").glancer.pending)
        rig.clock.advance(PATIENT_S)
        assert (await wire.reply()).body.decode() == behind
    finally:
        answers.set()


@pytest.mark.parametrize(("spent", "said"), [(856, "86%"), (999, "99%"), (1000, "100%")])
def test_the_status_line_says_that_a_budget_is_spent_only_once_it_is(spent, said):
    budget = {"scope": "developer", "period": "daily", "warning": True}
    budget |= {"spent_tokens": spent, "limit_tokens": 1000}
    assert status_line(None, True, [budget], None).endswith(f"daily budget {said} spent")
