"""Who has replays, what they may spend, how they are ended, and how they are shown."""

import json
from decimal import Decimal

import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.cli.main import main
from permafrost.ledger.rows import pico
from tests.support.replaying import ON, replayed, replays, scheduled, start, stopped, turn
from tests.support.rig import END, KEY, until
from tests.support.stored import row

ONE = Decimal("0.000067404")  # a replay of what `turn` sends


def named(session, run=None):
    return {"x-claude-code-session-id": session, "x-permafrost-run": run}


async def states(rig, key=KEY):
    return {s["session"]: s["stopped"] for s in (await rig.view("replays", key)).json()["sessions"]}


async def stop(rig, query="", key=KEY):
    return (await rig.view(f"replays{query}", key, "DELETE")).json()["stopped"]


@ensureDeferred
async def test_a_team_and_a_developer_have_their_own_settings_and_a_reload_applies_them(rig):
    team = "teams: {web: {keepalive: {enabled: true, interval_s: 100}}}\n"
    people = "developers: {ana: {team: web, keepalive: {daily_usd: 3}}, bo: {team: web, %s}}"
    rig.start_for_org(team + people % "keepalive: {enabled: false}")
    keys = [await rig.issue(name) for name in ("ana", "bo", "cy")]
    for key in keys:
        await turn(rig, key)
    await replayed(rig)
    shown = [(await rig.view("replays", key)).json() for key in keys]
    assert [(s["enabled"], s["daily_usd"]) for s in shown] == [(True, 3), (False, 1), (False, 1)]
    rig.write_config(team + "developers: {bo: {team: web}}")
    await rig.admin("reload", {})
    await rig.pause(10)
    await replayed(rig)
    assert ([line["developer"] for line in replays(rig)], len(scheduled(rig))) == (["ana", "bo"], 1)


@ensureDeferred
async def test_a_shorter_interval_applies_to_a_conversation_that_is_idle_already(rig):
    await turn(rig.start_for_org("keepalive: {enabled: true, interval_s: 3000}"))
    rig.write_config(ON)
    await rig.admin("reload", {})
    await rig.pause(10)
    await replayed(rig)
    assert len(scheduled(rig)) == 1


@pytest.mark.parametrize("query", ["?session=gone", "?run=r1"])
@pytest.mark.parametrize("told", ["before the reply", "during it", "after it"])
@ensureDeferred
async def test_an_exit_ends_that_session_alone_whenever_its_request_settles(rig, query, told):
    await turn(rig.start_for_org(ON), headers=named("live", "r2"))
    wire = await rig.send(headers=named("gone", "r1"))
    call = await rig.call()
    assert call.header("x-permafrost-run") is None
    if told == "before the reply":
        await stop(rig, query)
    call.begin(start(0, 20_018))
    await until(lambda: b"message_start" in wire.data)
    if told == "during it":
        await stop(rig, query)
    call.request.write(END)
    call.request.finish()
    await wire.reply()
    if told == "after it":
        assert await stop(rig, query) == ["gone"]
    assert (await states(rig), len(scheduled(rig))) == ({"live": None, "gone": "ended"}, 1)
    await rig.pause(1)
    await turn(rig, headers=named("gone", "r3"))  # it is resumed
    await stop(rig, "?run=r1")
    assert len(scheduled(rig)) == 2


@ensureDeferred
async def test_runs_that_have_exited_do_not_crowd_out_a_live_session(rig):
    await turn(rig.start_for_org(ON), headers=named("live"))
    for number in range(9):
        await turn(rig, headers=named(f"s{number}", f"r{number}"))
        await stop(rig, f"?run=r{number}")
    assert (await states(rig))["live"] is None


@ensureDeferred
async def test_nobody_sees_or_stops_anothers_replays_and_a_slip_stops_nothing(rig):
    ana, bo = await rig.start_for_org(ON).issue(), await rig.issue("bo")
    await turn(rig, ana, headers=named("a", "r"))
    assert await states(rig, bo) == {}
    assert [await stop(rig, query, bo) for query in ("", "?session=a", "?run=r")] == [[]] * 3
    for query in ("session=", "sesion=a", "session=a&run=r"):
        assert (await rig.view(f"replays?{query}", ana, "DELETE")).status == 400
    assert (await rig.view("replays", None, "DELETE")).status == 401
    assert (len(scheduled(rig)), await stop(rig, "", ana)) == (1, ["a"])
    await stopped(rig, "ended")


@pytest.mark.parametrize("issued", [True, False])
@ensureDeferred
async def test_the_cap_holds_over_a_restart_and_starts_again_the_next_day(rig, issued):
    rig.start_for_org(ON.replace("}", ", daily_usd: 0.00017}"))
    key = await rig.issue() if issued else KEY
    await turn(rig, key)
    for _ in range(2):
        await replayed(rig)
    await rig.pause(100)
    await stopped(rig, "cap")
    await rig.stop()
    await turn(rig.start_from_file(), key)
    await rig.pause(100)
    await stopped(rig, "cap")
    await rig.pause(86_400)
    await turn(rig, key)
    await replayed(rig)


@ensureDeferred
async def test_replays_that_are_due_together_share_the_cap(rig):
    rig.start_for_org(ON.replace("}", ", daily_usd: 0.0001}"))
    for name in "abc":
        await turn(rig, headers=named(name))
    await replayed(rig)
    assert (rig.upstream.count, await rig.metric("keepalive_stops_total", reason="cap")) == (4, 2)


@pytest.mark.parametrize(
    ("level", "limit", "fitting"),
    [
        ("developers: {ana: {%s}}", "daily_usd: 0.0081", 1),
        ("developers: {ana: {%s}}", "session_usd: 0.0081", 1),
        ("developers: {ana: {team: web}}\nteams: {web: {%s}}", "monthly_tokens: 100000", 2),
        ("organisation: {%s}", "monthly_usd: 0.0081", 1),
        ("organisation: {%s}", "daily_tokens: 60000", 1),
    ],
)
@ensureDeferred
async def test_replays_leave_the_last_part_of_every_budget(rig, level, limit, fitting):
    key = await rig.start_for_org(f"{ON}\n{level % limit}").issue()
    await turn(rig, key)
    for _ in range(fitting):
        await replayed(rig)
    await rig.pause(100)
    await stopped(rig, "budget")
    await rig.exchange(key=key, headers=named("main"))


@ensureDeferred
async def test_replays_are_in_the_cost_everywhere_and_in_no_count_or_hit_rate(rig):
    key = await rig.start_for_org(ON).issue(daily_tokens=10**6)
    await turn(rig, key)
    for _ in range(3):
        await replayed(rig)
    await rig.pause(15)
    await rig.quiet()
    whole = sum(each["cost_usd"] for each in await rig.admin("ledger"))
    (report,), stats = await rig.admin("report"), (await rig.view("stats", key)).json()
    (listed,) = (await rig.view("sessions", key)).json()
    for shown in (report, stats, stats["sessions"]["main"], listed):
        assert (shown["requests"], shown["hit_rate"]) == (1, 0)
        assert float(shown["cost_usd"]) == pytest.approx(float(whole), abs=1e-6)
    assert (report["keepalive_replays"], report["keepalive_net_usd"]) == (3, -3 * ONE)
    assert (report["estimated_requests"], listed["keepalive_replays"]) == (0, 3)
    assert len((await rig.view("turns?session=main", key)).json()) == 1
    for name, amount in {
        "cache_hit_tokens_total": 0,
        "saved_usd_total": 0,
        "cost_usd_total": whole,
        "keepalive_tokens_total": 3 * 20_018,
    }.items():
        assert await rig.metric(name) == pytest.approx(float(amount)), name
    for name, amount in {
        "requests": 1,
        "keepalive_replays": 3,
        "keepalive_net_usd": -3 * ONE,
    }.items():
        assert await rig.metric(f"booked_{name}", period="daily") == pytest.approx(float(amount))

    environ = {"PERMAFROST_URL": f"http://127.0.0.1:{rig.port}", "ANTHROPIC_AUTH_TOKEN": key}
    environ |= {"PERMAFROST_ADMIN_TOKEN": rig.token, "HOME": str(rig.folder)}
    environ |= dict.fromkeys(("ANTHROPIC_BASE_URL", "CLAUDE_CONFIG_DIR", "PERMAFROST_HOME"))

    async def command(*words):
        return (await deferToThread(CliRunner().invoke, main, words, env=environ)).output

    for name in ("status", "report"):
        assert "3 replays cost $0.0002, for a net loss of at least $0.0002" in await command(name)
    assert "main" in await command("keepalive")
    assert json.loads(await command("keepalive", "--format", "json"))["sessions"][0]["replays"] == 3
    assert json.loads(await command("keepalive", "stop", "--format", "json")) == {
        "stopped": ["main"]
    }
    await rig.stop()
    spent = (await rig.start_from_file().admin("budgets"))[0]["spent_tokens"]
    assert (spent, report["keepalive_tokens"]) == (4 * 20_018 + 9, 3 * 20_018)


@ensureDeferred
async def test_of_all_kinds_of_row_only_replays_leave_the_counts(rig):
    kinds, cost = ("request", "keepalive", "probe", "cache"), pico(Decimal(1))
    rows = [row(n, kind=kind, hit=100 * n, miss=100, cost=cost) for n, kind in enumerate(kinds)]
    accounts = rig.start_for_org().part("Accounts")
    await accounts.write(lambda: accounts.store.write({each.id: each for each in rows}))
    (report,) = await rig.admin("report")
    counts = "requests", "cache_hit_tokens", "cache_miss_tokens", "keepalive_tokens"
    assert [report[name] for name in counts] == [2, 500, 300, 200]
    assert [report[f"{name}cost_usd"] for name in ("", "keepalive_", "probe_")] == [4, 1, 1]
