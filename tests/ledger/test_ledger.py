"""Every billable call has one row, at the price in force, and the sums stay exact."""

import secrets
import threading
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.ledger import report
from permafrost.ledger.reconcile import Balance, NoRate, Reading, reconcile
from permafrost.ledger.rows import pico
from permafrost.providers import DEEPSEEK
from permafrost.state import ledger_writer
from permafrost.store.accounts import DEAD_S
from permafrost.store.copies import back_up
from tests.support.offline import session
from tests.support.replies import JSON, WHOLE, costing, spend_a_dollar
from tests.support.rig import COUNTS, END, ORG_KEY, SATURDAY, START, STREAM, ask, until
from tests.support.stored import EVER, row, states

pytestmark = pytest.mark.both_stores

DAY = 86_400


def write(stores, *rows):
    return stores.accounts.write({row.id: row for row in rows})


@ensureDeferred
async def test_a_row_says_who_what_and_exactly_how_much(rig):
    rig.clock.advance(38 * 3600)  # Monday's peak
    issued = await rig.start_for_org(
        "mode: safe", "api_key: sk-1, search_usd_per_1000: 0.75"
    ).admin("keys", {"developer": "ana", "team": "web"})
    headers = {"x-claude-code-session-id": "s1", "user-agent": "claude-cli/2.1.358 (external)"}
    wire = await rig.send(ask(model="claude-opus-5-6"), key=issued["key"], headers=headers)
    searched = {"output_tokens": 7, "server_tool_use": {"tool_search": 2}}
    (await rig.call()).answer(costing(COUNTS | searched))
    await wire.reply()
    (found,) = await rig.admin("ledger")
    tokens = Decimal("0.00021604")  # 1280 x 0.044 + 100 x 1.32 + 7 x 3.96
    assert found == {
        "id": found["id"],
        "at": "2026-12-28T02:00:00+00:00",
        "state": "final",
        "key": issued["id"],
        "project": "",
        "developer": "ana",
        "team": "web",
        "payer": "org",
        "upstream": "deepseek",
        "model": "deepseek-v4-pro",
        "kind": "request",
        "cause": "cold_start",
        "client": "claude-cli/2.1.358",
        "session": "s1",
        "lineage": (await rig.settled())["lineage"],
        "hit": 1280,
        "miss": 100,
        "write": 0,
        "output": 7,
        "searches": 2,
        "cost_usd": tokens + Decimal("0.0015"),
        "other_cost_usd": Decimal("0.0015"),
        "peak_cost_usd": tokens / 2,
        "avoidable_tokens": 0,
        "avoidable_cost_usd": 0,
        "proxy_saved_usd": 0,
        "keepalive_saved_usd": 0,
        "unpriced": False,
        "failed": False,
        "labels": {},
        "adjustment_usd": 0,
        "unknown": 0,
        "forecast_saved_usd": None,
        "first_cost_usd": found["cost_usd"],
        "no_hit_cost_usd": found["cost_usd"] + 1280 * Decimal("1.276e-6"),
        "priced_by": {
            "model": "claude-opus-5-6",
            "usage": {"hit": 1280, "miss": 100, "output": 7, "searches": 2},
            "penalty": 1_276_000_000_000,
        },
    }


@pytest.mark.parametrize(
    ("prices", "model", "cost"),
    [
        ("model: deepseek-flash, peak_multiplier: 1", "claude-haiku-5-5", "0.001501"),
        ("model: mine, peak_multiplier: 3", "mine", "0.004503"),
        (
            "model: deepseek-flash, peak_multiplier: 2, since: 2026-12-28T02:00Z",
            "claude",
            "0.003002",
        ),
        (
            "model: deepseek-flash, peak_multiplier: 2, since: 2026-12-28T02:01Z",
            "claude",
            "0.00004608",
        ),
    ],
)
@ensureDeferred
async def test_the_operator_can_override_prices_from_a_date(rig, prices, model, cost):
    rig.clock.advance(38 * 3600)
    rig.start_for_org(upstream=f"api_key: k, prices: [{{{prices}, hit: 1, miss: 2, output: 3}}]")
    await rig.exchange(ask(model=model), key=await rig.issue(daily_usd=1))
    assert (await rig.admin("report"))[0]["cost_usd"] == Decimal(cost)


@pytest.mark.parametrize(
    ("early", "last", "headers"),
    [
        (START, END, None),
        (WHOLE[:9], WHOLE[9:], JSON | {"content-length": str(len(WHOLE))}),
        (WHOLE, b"", JSON),
    ],
)
@ensureDeferred
async def test_the_row_is_open_before_sending_and_durable_before_the_reply_ends(
    rig, early, last, headers
):
    wire = await rig.send(key=await rig.start_for_org().issue())
    call = await rig.call()
    assert states(rig) == ["open"]
    go = threading.Event()
    rig.spoil("accounts", "write", go.wait)
    try:
        call.begin(early, headers=headers)
        await until(lambda: early in wire.data)
        seen = wire.data
        call.answer(last)
        await rig.settled()
        await rig.view("health")
        assert (wire.data, states(rig)) == (seen, ["open"])
    finally:
        go.set()
    assert ((await wire.reply()).body, states(rig)) == (early + last, ["final"])


@ensureDeferred
async def test_a_client_is_not_kept_from_the_closing_event_by_an_upstream_that_lingers(rig):
    wire = await rig.send(key=await rig.start_for_org().issue())
    (await rig.call()).begin(STREAM)
    await until(lambda: b"message_stop" in wire.data)
    assert states(rig) == ["final"]


@ensureDeferred
async def test_an_error_has_no_row_and_a_client_that_leaves_has_an_estimate(rig):
    key = await rig.start_for_org().issue()
    wire = await rig.send(key=key)
    (await rig.call()).error(429)
    await wire.reply()
    assert states(rig) == []
    wire = await rig.send(key=key)
    (await rig.call()).begin(START)
    await until(lambda: wire.data)
    wire.transport.abortConnection()
    await rig.settled(2)
    (found,) = await rig.admin("report")
    assert (found["requests"], found["estimated_requests"], found["cache_hit_tokens"]) == (
        1,
        1,
        1280,
    )


@ensureDeferred
async def test_a_clients_ids_and_odd_text_lose_no_row(rig):
    key = await rig.start_for_org().issue()
    odd = ask(model="a\0'b", metadata={"user_id": '{"session_id": "\\u0000\'); --"}'})
    for _ in range(2):
        await rig.exchange(odd, key=key, headers={"x-request-id": "same"})
    assert [(r["model"], r["session"]) for r in await rig.admin("ledger")] == [
        ("a\ufffd'b", "\ufffd'); --")
    ] * 2


@ensureDeferred
async def test_rows_wait_out_a_failing_store_and_the_budget_still_holds(rig, monkeypatch):
    rig.start_for_org()
    ana, bo = await rig.issue(daily_usd=1), await rig.issue("bo")
    rig.spoil("accounts", "write")
    await spend_a_dollar(rig, ana)
    await rig.exchange(key=bo)
    assert (await (await rig.send(key=ana)).reply()).status == 402
    assert (await rig.metric("ledger_pending_rows"), states(rig)) == (2, [])
    assert (await rig.view("ready")).json()["store"] == "failing"
    monkeypatch.setattr(ledger_writer, "MAX_PENDING", 2)
    assert (await (await rig.send(key=bo)).reply()).status == 503
    rig.mend("accounts", "write")
    await rig.stop()  # an orderly stop writes what is queued
    assert states(rig) == ["final", "final"]


@ensureDeferred
async def test_a_store_that_hangs_delays_one_request_and_loses_no_row(rig):
    key = await rig.start_for_org().issue()
    go = threading.Event()
    rig.spoil("accounts", "write", go.wait)
    try:
        wire = await rig.send(key=key)
        await until(lambda: rig.part("Accounts").ledger_writer.behind)
        rig.clock.advance(ledger_writer.WAIT_S)
        (await rig.call()).answer()
        await wire.reply()
        await rig.exchange(key=key)
    finally:
        go.set()
    assert (await rig.admin("report"))[0]["requests"] == 2


@ensureDeferred
async def test_reports_group_filter_and_add_up_and_survive_the_roll_up(rig):
    emulator = rig.emulate()
    rig.start_for_org("time_zone: Asia/Kathmandu\nledger_days: 1")
    keys = {"dev1": await rig.issue("ana", team="web"), "dev2": await rig.issue("bo")}
    rig.clock.advance(6.25 * 3600 - 25)  # three requests fall before midnight
    for developer, key in keys.items():
        agent = session(developer, f"{developer}'s")
        await rig.play(agent.step(0), authorization=key)
        agent.effort = "max" if developer == "dev1" else agent.effort
        await rig.play(agent.step(0), authorization=key)

    async def counts(query):
        return {next(iter(r.values())): r["requests"] for r in await rig.admin(f"report?{query}")}

    assert await counts("by=day") == {"2026-12-26": 3, "2026-12-27": 1}
    assert await counts("by=team") == {"web": 2, "": 2}
    assert await counts("by=session&developer=ANA") == {"dev1's": 2}
    assert await counts("by=cause") == {"cold_start": 2, "effort_changed": 1, "": 1}
    assert await counts("by=client&team=web") == {"claude-cli/2.1.358": 2}
    assert await counts("since=2026-12-27") == {"bo": 1}
    assert await counts("since=0001-01-01&until=2026-12-26") == {"ana": 2, "bo": 1}
    ana, bo = before = await rig.admin("report")
    assert (
        ana["avoidable_usd"]
        == ana["avoidable_tokens"] * Decimal("0.147e-6")
        > bo["avoidable_usd"]
        == 0
    )
    assert bo["proxy_saved_usd"] > 0
    assert ana["cache_miss_tokens"] + bo["cache_miss_tokens"] == emulator.provider.billed.miss

    await until(lambda: not any(worker.pending for worker in rig.service.workers))
    rig.clock.advance(2 * DAY)
    await until(lambda: states(rig) == [])
    assert await rig.admin("report") == before
    rig.clock.advance(5 * DAY)
    assert await rig.admin("report") == []


def test_a_report_with_too_many_rows_folds_the_cheapest_into_one(stores):
    store, count = stores.reports, report.MAX_ROWS + 5
    write(stores, *(row(n, session=str(n), cost=n) for n in range(count)))
    rows = report.rows(report.Query("session"), store.sums, EVER, None)
    assert (len(rows), rows[-1]["session"], rows[-1]["requests"]) == (
        report.MAX_ROWS,
        "(others)",
        6,
    )
    assert (rows[0]["session"], pico(rows[-1]["cost_usd"])) == (str(count - 1), sum(range(6)))


def test_one_bad_row_loses_no_other(stores):
    assert write(stores, row(1), row(2, cost=2**64), row(3, session="\ud800"), row(4)) == 2
    assert [found.id for found in stores.reports.rows(EVER, {}, 9)] == ["1", "4"]


def test_however_rows_are_rewritten_the_sums_count_each_once(stores):
    moves = st.lists(
        st.tuples(
            st.integers(0, 3),
            st.sampled_from(["open", "final", "drop", "crash"]),
            st.integers(0, 10**13),
        )
    )
    given(moves=moves)(lambda moves: check_sums(stores, moves))()


def check_sums(stores, moves):
    store, expected, name = stores.accounts, {}, secrets.token_hex(8)
    for number, move, cost in [*moves, (0, "crash", 0)]:
        if move == "crash":
            store.open(SATURDAY + 2 * DEAD_S)
            expected = {
                n: replace(r, state="estimate") if r.state == "open" else r
                for n, r in expected.items()
            }
        elif move == "drop":
            store.write({f"{name}{number}": None})
            expected.pop(number, None)
        else:
            expected[number] = row(f"{name}{number}", move, cost=cost, cause=move, developer=name)
            write(stores, expected[number])
    (sums,) = stores.reports.sums(["developer"], EVER, {"developer": name}) or [Counter()]
    assert (sums["requests"], sums["cost"]) == (
        len(expected),
        sum(r.cost for r in expected.values()),
    )
    assert sums["estimated"] == sum(r.state == "estimate" for r in expected.values())


@pytest.mark.sqlite_only
@ensureDeferred
async def test_a_backup_taken_while_running_restores_keys_and_spend(rig):
    key = await rig.start_for_org().issue(daily_usd=1)
    await spend_a_dollar(rig, key)
    back_up(rig.folder / "state", rig.folder / "copy.db")
    await rig.stop()
    (rig.folder / "state").rename(rig.folder / "lost")
    (rig.folder / "state").mkdir()
    (rig.folder / "copy.db").rename(rig.folder / "state/accounts.db")
    assert (await (await rig.start_for_org().send(key=key)).reply()).status == 402


def readings(currency, *points, model="deepseek-v4-pro"):
    return [
        Reading(
            number,
            (Balance("USD", Decimal(0)), Balance(currency, Decimal(left), Decimal(left)))[
                currency == "USD" :
            ],
            {model: (pico(Decimal(booked)), 0)},
        )
        for number, (left, booked) in enumerate(points)
    ]


@pytest.mark.parametrize(
    ("found", "top_ups", "expected"),
    [
        (readings("USD", ("50", "7"), ("40.01", "17")), None, (0, "-0.01", 0, True)),
        (readings("USD", ("50", "0"), ("38", "10")), None, (0, "2", 0, False)),
        (
            readings("USD", ("5", "0"), ("5", "0.15"), ("50", "20")),
            None,
            ("64.85", "-0.15", "19.85", False),
        ),
        (readings("CNY", ("100", "0"), ("91", "1.32")), None, (0, "0", 0, True)),
        (readings("USD", ("5", "0"), ("104", "1"), ("100", "5")), None, (100, "0", 1, True)),
        (readings("USD", ("5", "0"), ("101", "1")), Decimal(100), (100, "3", 0, False)),
    ],
)
def test_reconciling_allows_for_top_ups_and_the_currency(found, top_ups, expected):
    result = reconcile(found, DEEPSEEK, top_ups, None)
    names = "top_ups", "difference", "unchecked", "agrees"
    assert [result[name] for name in names] == list(map(Decimal, expected))


def test_a_model_with_no_price_in_yuan_needs_a_rate():
    found = readings("CNY", ("100", "0"), ("93", "1"), model="mine")
    with pytest.raises(NoRate):
        reconcile(found, DEEPSEEK, None, None)
    assert reconcile(found, DEEPSEEK, None, Decimal(7))["agrees"]


@ensureDeferred
async def test_the_balance_is_read_exported_and_set_against_what_the_organisation_paid(rig):
    key = await rig.start_for_org().issue()
    await until(lambda: rig.upstream.balance_keys and not rig.service._chores)
    assert rig.upstream.balance_keys == [f"Bearer {ORG_KEY}"]
    assert await rig.metric("account_balance", upstream="deepseek", currency="USD") == 50
    await spend_a_dollar(rig, key)
    await spend_a_dollar(rig, "sk-own")
    for left, agrees in (("49.00", True), ("45.00", False)):
        rig.upstream.balances[0]["total_balance"] = left
        result = await rig.admin("reconcile")
        assert (result["spent_by_ledger"], result["agrees"]) == (1, agrees)
    rig.upstream.balances = "nonsense"
    assert "cannot be read" in await rig.admin("reconcile", status=502)
    assert "permafrost_account_balance{" not in await rig.scrape()
