"""A wrong price is put right: the totals and budgets follow, and the first figure is kept."""

from decimal import Decimal

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.dialects.usage import Usage
from permafrost.jobs import repricing
from permafrost.ledger.pricing import billed
from permafrost.ledger.repricing import repriced
from permafrost.providers import PROFILES
from tests.support.released import unpack
from tests.support.replies import costing
from tests.support.rig import SATURDAY, ask, until
from tests.support.stored import EVER, row

DAY = 86_400
MILLIONS = {"input_tokens": 1_000_000, "cache_read_input_tokens": 1_000_000, "output_tokens": 0}


def priced_at(miss, model="mine"):
    price = f"model: {model}, hit: 0, miss: {miss}, output: 1, peak_multiplier: 1"
    return f"api_key: k, prices: [{{{price}}}]"


async def call(rig, key):
    wire = await rig.send(ask(model="mine"), key=key)
    (await rig.call()).answer(costing(MILLIONS))
    assert (await wire.reply()).status == 200


async def correct(rig, miss, model="mine"):
    rig.write_config(upstream=priced_at(miss, model))
    await rig.admin("reload", {})


async def spent(rig):
    return [budget["spent_usd"] for budget in await rig.admin("budgets")]


@pytest.mark.both_stores
@ensureDeferred
async def test_it_is_shown_then_booked_once_and_the_first_figure_stays(rig, monkeypatch):
    monkeypatch.setattr(repricing, "AT_ONCE", 2)
    key = await rig.start_for_org(upstream=priced_at(10)).issue(monthly_usd=40)
    await call(rig, key)
    rig.clock.advance(DAY)
    for _ in range(3):
        await call(rig, key)
    assert (await (await rig.send(key=key)).reply()).status == 402
    await correct(rig, 1)

    before, shown = await rig.admin("report"), await rig.admin("reprice?since=2026-12-27")
    assert shown["changes"] == [
        {"upstream": "deepseek", "model": "mine", "rows": 3, "was_usd": 30, "now_usd": 3}
    ]
    assert (await rig.admin("report"), await spent(rig)) == (before, [40])

    assert await rig.admin("reprice", {"since": "2026-12-27"}) == shown
    (total,) = after = await rig.admin("report")
    names = "requests", "cost_usd", "adjustment_usd", "no_hit_cost_usd"
    assert ([total[name] for name in names], await spent(rig)) == ([4, 13, -27, 26], [13])
    assert (await rig.admin("reprice", {"since": "2026-12-27"}))["changed"] == 0
    assert (await rig.admin("report"), await spent(rig)) == (after, [13])
    (event,) = (e for e in await rig.admin("audit") if e["action"] == "repriced")
    assert (event["details"]["changed"], Decimal(event["details"]["adjustment_usd"])) == (3, -27)

    await correct(rig, 2)
    await rig.admin("reprice", {})
    rows = await rig.admin("ledger")
    assert [(r["first_cost_usd"], r["cost_usd"]) for r in rows] == [(10, 2)] * 4
    await rig.stop()
    assert await spent(rig.start_from_file()) == [8]
    await call(rig, key)


@ensureDeferred
async def test_an_unpriced_row_is_named_until_it_has_a_price(rig):
    await call(rig, await rig.start_for_org().issue())
    (unpriced,) = await rig.admin("ledger")
    (group,) = (await rig.admin("reprice", {}))["inexact"]
    assert (group["reason"], group["examples"]) == ("no_price", [unpriced["id"]])
    await correct(rig, 3)
    assert (await rig.admin("reprice", {}))["inexact"] == []
    (total,) = await rig.admin("report")
    assert (total["cost_usd"], total["unpriced_requests"]) == (3, 0)

    rig.write_config()  # a price that is gone takes no money off the books
    await rig.admin("reload", {})
    assert (await rig.admin("reprice", {}))["changed"] == 0


@pytest.mark.both_stores
@ensureDeferred
async def test_reconciling_counts_an_adjustment_when_its_call_was_made(rig):
    key = await rig.start_for_org(upstream=priced_at(10)).issue()
    await until(lambda: rig.upstream.balance_keys and not rig.service._chores)
    await call(rig, key)
    rig.clock.advance(60)
    rig.upstream.balances[0]["total_balance"] = "49.00"
    assert not (await rig.admin("reconcile"))["agrees"]
    rig.clock.advance(DAY)
    await correct(rig, 1)
    await rig.admin("reprice", {})
    for period, booked in (("until=2026-12-26", 1), ("since=2026-12-27", 0), ("", 1)):
        found = await rig.admin(f"reconcile?{period}")
        assert (found["spent_by_ledger"], found["agrees"]) == (booked, True)


@pytest.mark.both_stores
@ensureDeferred
async def test_what_the_first_release_stored_is_repriced(rig):
    unpack(rig)
    rig.start_for_org()
    assert (await rig.admin("reprice"))["changed"] == 0
    await correct(rig, 7, "deepseek-flash")
    assert (await rig.admin("reprice", {}))["changed"] > 0
    rows = [r for r in await rig.admin("ledger") if r["model"] == "deepseek-flash"]
    assert [r["cost_usd"] * 10**6 for r in rows] == [7 * r["miss"] + r["output"] for r in rows]


@ensureDeferred
async def test_it_says_when_rows_have_expired(rig):
    await call(rig, await rig.start_for_org("ledger_days: 1", priced_at(1)).issue())
    rig.clock.advance(2 * DAY)
    await rig.part("Accounts").roll_up()
    found = await rig.admin("reprice")
    assert (found["rows"], found["expired_requests"]) == (0, 1)


@pytest.mark.parametrize("route", ["reprice", "reconcile", "export", "report", "ledger"])
@ensureDeferred
async def test_a_period_that_ends_before_it_begins_is_refused(rig, route):
    asked = f"{route}?since=2026-12-27&until=2026-12-26"
    assert "ends before it begins" in await rig.start_for_org().admin(asked, status=400)


@pytest.mark.both_stores
def test_a_row_that_changed_meanwhile_is_left_alone(stores):
    estimate, final = row(1, "estimate", cost=5), row(1, cost=7)
    stores.accounts.write({"1": final})
    made, notice = stores.accounts.adjust([(estimate, replace(estimate, cost=50))], SATURDAY)
    assert (made, notice.spend, [*stores.reports.rows(EVER, {}, 9)]) == ([], (), [final])


ANTHROPIC, GEMINI = PROFILES["anthropic"], PROFILES["gemini"]
OPUS = row(1, model="claude-opus-5-6")


def test_all_that_priced_a_row_is_kept():
    usage = Usage(hit=900, miss=50, write=700, long_write=700, output=9, us_only=True)
    right = billed(OPUS, usage, ANTHROPIC)
    assert right.cost > billed(OPUS, Usage(900, 50, 700, 9), ANTHROPIC).cost
    assert repriced(right, ANTHROPIC, False) == (right, None)
    mended, _ = repriced(replace(right, cost=1), ANTHROPIC, False)
    assert mended == replace(right, adjustment=right.cost - 1)


def test_an_old_row_that_may_have_been_dearer_is_changed_only_on_request():
    standard = billed(OPUS, Usage(write=700), ANTHROPIC).cost
    old = replace(billed(OPUS, Usage(write=700, long_write=700), ANTHROPIC), basis="")
    assert repriced(old, ANTHROPIC, False) == (old, "old_row")
    for given, approximate in ((old, True), (replace(old, cost=0, unpriced=1), False)):
        new, doubt = repriced(given, ANTHROPIC, approximate)
        assert (new.cost, new.basis, doubt) == (standard, "", "old_row")
    assert repriced(old, None, True) == (old, "no_upstream")


def test_an_old_row_of_a_model_with_tiers_is_repriced_and_named():
    new, doubt = repriced(row(1, model="gpt-5", miss=1000, cost=1), PROFILES["openai"], False)
    assert (new.cost, doubt) == (1000 * 1_250_000, "old_tier")


def test_rent_is_repriced_if_its_time_was_kept():
    cache = row(1, model="gemini-3.8-flash", kind="cache")
    right = billed(cache, Usage(), GEMINI, (10**6, 3600))
    mended, _ = repriced(replace(right, cost=1, other_cost=1), GEMINI, False)
    assert mended.cost == mended.other_cost == -mended.proxy_saved == right.cost > 1
    assert repriced(replace(right, basis=""), GEMINI, True)[1] == "old_cache_row"


@ensureDeferred
async def test_what_misses_cost_and_hits_saved_follows_the_price(rig):
    rig.start_for_org(upstream=priced_at(10))
    profile = rig.part("Accounts").config.upstreams["deepseek"].profile
    saved = {"avoidable_tokens": 3, "avoidable_cost": 3 * 10**7, "proxy_saved": 500}
    wrong = billed(row(1, model="mine", upstream="deepseek", **saved), Usage(miss=3), profile)
    rig.part("Accounts").ledger_writer.put(wrong.id, wrong)
    await correct(rig, 1)
    await rig.admin("reprice", {})
    (total,) = await rig.admin("report")
    assert (total["avoidable_usd"], total["proxy_saved_usd"]) == (Decimal("3e-6"), Decimal("5e-11"))
