"""The mode `forecast` and the holdout, in the running service."""

import json
from datetime import UTC
from threading import Event
from zoneinfo import ZoneInfo

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align.scope import LINE, CacheScope
from permafrost.tenants import holdout
from tests.support.offline import session
from tests.support.rig import SATURDAY, key_of, until

DAY = 86_400


def test_the_draw_is_by_developer_and_local_day():
    def controls(fraction, at=SATURDAY, zone=UTC, name="dev", secret=b"s"):
        scopes = {n: CacheScope(secret, f"{name}{n}") for n in range(1000)}
        draws = {n: holdout.draw(scope, fraction, at, zone) for n, scope in scopes.items()}
        return {n for n, draw in draws.items() if draw.arm == "control"}

    today = controls(0.1)
    assert 70 < len(today) < 130
    assert today == controls(0.1, SATURDAY + 11 * 3600, name="DEV") < controls(0.2)
    assert len(today & controls(0.1, SATURDAY + DAY)) < 25
    assert len(today & controls(0.1, secret=b"other")) < 25
    assert controls(0.1, zone=ZoneInfo("Pacific/Auckland")) == controls(0.1, SATURDAY + DAY)


async def labels(rig):
    await rig.quiet()
    return [row["labels"] for row in await rig.admin("ledger?since=2026-12-01")]


async def as_it_came(rig, agent):
    record = agent.step(0)
    return (await rig.play(record)).request == json.loads(record.body)


@pytest.mark.both_stores
@ensureDeferred
async def test_a_conversation_keeps_its_arm_for_life(rig):
    rig.emulate()
    before, control, aligned = (session(name=name, task=name) for name in ("a", "b", "c"))
    rig.start(time_zone=ZoneInfo("UTC"))
    assert not await as_it_came(rig, before)
    await rig.restart(holdout=1, time_zone=ZoneInfo("UTC"))
    assert [await as_it_came(rig, agent) for agent in (before, control)] == [False, True]
    await rig.stop()
    rig.clock.advance(DAY)
    rig.start(holdout=1e-9, time_zone=ZoneInfo("UTC"))
    control.history[-1]["content"][0]["is_error"] = True
    assert [await as_it_came(rig, agent) for agent in (control, aligned)] == [True, False]
    await rig.restart(holdout=1)
    assert not await as_it_came(rig, aligned)
    assert rig.upstream.answers[-1].usage.hit_rate > 0.8

    drawn = [(row.get("arm"), row.get("drawn")) for row in await labels(rig)]
    arms = [(None, None), ("control", "2026-12-26"), ("aligned", "2026-12-27")]
    assert drawn == [arm for arm in arms for _ in range(2)]
    (sums,) = rig.stores.reports.sums(["arm"], (0, 2**32), {"arm": "control"})
    assert [sums[name] for name in ("conversations", "tool_calls", "tool_errors")] == [1, 1, 1]
    found = await rig.admin("saving?since=2026-12-01")
    assert [arm["requests"] for arm in found["arms"].values()] == [2, 2]
    assert "It needs 20 control developer-days" in found["missing"]


@pytest.mark.parametrize(("first", "later"), [(1, 0), (1e-9, 1), (0, 1)])
@pytest.mark.parametrize("restarts", [False, True])
@ensureDeferred
async def test_a_conversation_keeps_its_arm_through_compaction(rig, first, later, restarts):
    rig.emulate()
    rig.start_for_org(f"holdout: {first:.9f}")
    agent = session()
    for _ in range(2):
        await as_it_came(rig, agent)
    rig.write_config(f"holdout: {later}")
    if restarts:
        await rig.stop()
        rig.start_from_file()
    else:
        await rig.admin("reload", {})
    agent.compact()
    assert [await as_it_came(rig, agent) for _ in range(2)] == [first == 1] * 2
    assert len({row.get("arm") for row in await labels(rig)}) == 1
    assert await as_it_came(rig, session(name="new", task="New.")) == (later == 1)


@pytest.mark.parametrize(("share", "own"), [("team", None), ("org", "ana"), ("org", "")])
@ensureDeferred
async def test_a_control_stays_private_and_splits_the_cache_as_direct_does(rig, share, own):
    rig.emulate()
    rig.start(holdout=1, share=share)
    ids = []
    for developer, name in (("dev1", "s1"), ("dev1", "s2"), ("dev2", "s1")):
        record = session(developer, name).step(0, 0)
        body = json.loads(record.body) | ({} if own is None else {"metadata": {"user_id": own}})
        reply = await rig.send(json.dumps(body).encode(), key=None, headers=dict(record.headers))
        assert (await reply.reply()).status == 200
        answer = rig.upstream.answers[-1]
        assert bool(LINE.search(answer.prompt)) is (own == "")
        ids.append(answer.request["metadata"]["user_id"])
    assert len(set(ids)) == {None: 3, "ana": 2, "": 1}[own]


@ensureDeferred
async def test_a_refusal_counts_even_if_the_second_attempt_passes(rig):
    rig.start(holdout=1e-9)
    await rig.exchange()
    wire = await rig.send(session().step(0).body.encode())
    (await rig.call()).error(400)
    (await rig.call()).answer()
    await wire.reply()
    (sums,) = rig.stores.reports.sums(["arm"], (0, 2**32), {})
    assert (sums["requests"], sums["refused"]) == (2, 1)


@ensureDeferred
async def test_a_forecast_changes_nothing_and_is_shown_as_one(rig):
    rig.emulate()
    rig.start(mode="forecast", holdout=0.5)
    agents = [session(f"dev{n}", f"s{n}") for n in range(3)]
    for agent in agents * 2:
        assert await as_it_came(rig, agent)
    assert await labels(rig) == [{}] * 6
    (row,) = await rig.admin("report?by=model")
    assert row["forecast_cost_usd"] == row["cost_usd"] > row["forecast_saved_usd"] > 0
    assert row["proxy_saved_usd"] == 0
    net = await rig.metric("forecast_saved_usd_total") - await rig.metric(
        "forecast_added_usd_total"
    )
    assert net == pytest.approx(float(row["forecast_saved_usd"]))
    stats = (await rig.view("stats", key_of(agents[2]))).json()
    assert stats["mode"] == "forecast"
    assert stats["forecast_saved_usd"] > 0

    await rig.restart(mode="aggressive")
    assert await as_it_came(rig, agents[0])


@ensureDeferred
async def test_a_forecast_that_hangs_or_fails_holds_up_no_request(rig):
    rig.start(mode="forecast")
    go, forecasting = Event(), rig.part("Forecasting")
    forecasting.forecaster.sketch = lambda *given: go.wait(20) / 0
    for _ in range(2):
        await rig.exchange()
    go.set()
    await until(lambda: not forecasting.worker.pending)
    assert await rig.metric("step_failures_total", step="forecast") == 2
    assert forecasting._held.total == 0
