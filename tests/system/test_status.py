"""`status`, `doctor` and `report`, as a developer with no admin token runs them."""

import json
import os
import re
from datetime import UTC, datetime
from itertools import count

import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.cli import report
from permafrost.cli.main import main
from permafrost.ledger import shown
from tests.support.page import show
from tests.support.processes import NOWHERE
from tests.support.replies import costing
from tests.support.rig import KEY, SATURDAY, Rig
from tests.support.stored import book, get, row

DAY = 86_400
MIDNIGHT = datetime(2026, 12, 26, tzinfo=UTC).timestamp()


@pytest.fixture
def permafrost(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def run(key, *words, code=0, url=None):
        base = url or f"http://127.0.0.1:{rig.port}"
        environ = {"HOME": str(tmp_path), "PERMAFROST_URL": base, "PERMAFROST_KEY": key}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environ)
            done = await deferToThread(CliRunner().invoke, main, words, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return re.sub(" +", " ", done.output)

    return run


@pytest.mark.parametrize("is_issued", [True, False])
@ensureDeferred
async def test_the_commands_agree_with_the_ledger_on_any_period_across_a_restart(
    rig, permafrost, monkeypatch, is_issued
):
    monkeypatch.setattr(report, "PAGE", 1)
    rig.start_for_org("time_zone: UTC")
    key = await rig.issue() if is_issued else KEY
    who = await get(rig, "stats", key)
    mine = {"key": who["key"], "developer": who["developer"], "hit": 70_249, "miss": 29_751}
    # Rounded to six places first, each of these amounts would be shown as one more.
    missed = {"cause": "tool_added", "avoidable_tokens": 9, "avoidable_cost": 149_600_000}
    await book(
        rig,
        [
            row(0, at=MIDNIGHT - 1, session="late", cost=10**12, **mine),
            row(1, at=MIDNIGHT, session="early", cost=12_949_600_000, **mine, **missed),
            row(2, at=SATURDAY - 40 * DAY, session="old", cost=5 * 10**12, **mine),
            row(3, at=MIDNIGHT, session="theirs", key="k", developer="bo", cost=10**13),
        ],
    )
    periods = {
        "": ("", "this month", "$1.0129", ["late", "early"]),
        "--today": ("period=today", "today", "$0.0129", ["early"]),
        "--until=2026-12-25": ("until=2026-12-25", "up to 2026-12-25", "$6.0000", ["old", "late"]),
    }

    async def said(flag):
        commands = ["status"], ["doctor"], ["report", "--by", "session"], ["report", "--by", "day"]
        return [await permafrost(key, *words, *flag.split()) for words in commands]

    before = {flag: await said(flag) for flag in periods}
    for flag, (query, name, spend, sessions) in periods.items():
        status, doctor, by_session, by_day = texts = before[flag]
        view = await get(rig, f"usage?by=session&{query}", key)
        assert (shown.spend(view["totals"]), shown.hit_rate(view["totals"])) == (spend, "70.2%")
        assert all(name in text and "theirs" not in text for text in texts)
        assert f"spend {spend}\n" in status
        assert "cache hit rate 70.2%" in status
        assert all(f"Total {len(sessions)} 70.2% {spend} " in text for text in texts[2:])
        assert [each["session"] for each in view["rows"]] == sessions
        for each in view["rows"]:
            line = rf"{each['session']}( \S+)? 1 70.2% {re.escape(shown.spend(each))} "
            assert all(re.search(line, text) for text in (status, doctor, by_session))
        assert all(remark in text for remark in view["remarks"] for text in (status, by_day))
    assert "tool added 1 9 $0.0001" in before["--today"][1]
    assert all("2026-12-25 1 70.2% $1.0000" in before[""][n] for n in (0, 1, 3))
    await rig.stop()
    rig.start_for_org("time_zone: UTC")
    after = {flag: await said(flag) for flag in periods}
    assert after.keys() == before.keys()
    unported = (re.sub(r"127\.0\.0\.1:\d+", "", json.dumps(each)) for each in (before, after))
    assert len(set(unported)) == 1


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@ensureDeferred
async def test_page_status_and_report_agree_on_two_nodes_across_local_midnight(rig, permafrost):
    config, midnight = "time_zone: Asia/Kolkata", MIDNIGHT + DAY - 5.5 * 3600
    rig.clock.advance(midnight - 1 - rig.clock.seconds())
    key = await rig.start_for_org(config).issue(team="web")
    (rig.folder / "twin").mkdir()
    twin = Rig(rig.folder / "twin", rig.database, rig.clock)
    twin.upstream, twin.url = rig.upstream, rig.url
    misses = count(297_501, 54_321)

    async def send(*nodes):
        for node in nodes:
            wire = await node.send(key=key, headers={"x-claude-code-session-id": "overnight"})
            counts = {"input_tokens": next(misses), "cache_read_input_tokens": 702_499}
            (await node.call()).answer(costing(counts | {"output_tokens": 77}))
            await wire.reply()
            await node.quiet()

    async def figures(node, flags="", **period):
        """The requests, hit rate and spend of every face and level, which must be one answer."""
        url, found = f"http://127.0.0.1:{node.port}", []
        said = await permafrost(key, "status", *flags.split(), url=url)
        found += re.findall(r"(\d+) requests?\ncache hit rate (\S+).*\nspend (\S+)", said)
        for by in ("team", "session", "day"):
            said = await permafrost(key, "report", "--by", by, *flags.split(), url=url)
            found += re.findall(r"Total (\d+) (\S+) (\S+)", said)
        places = {}, {"team": "web"}, {"developer": "ana"}, {"session": "overnight"}
        for reader, place in ((key, {}), *((node.token, place) for place in places)):
            page = await show(node, reader, **place, **period)
            (requests,) = re.findall(r"Spend \S+ (\d+) request", page.text)
            found.append((requests, page.tiles["Cache hit rate"], page.tiles["Spend"]))
        assert (len(found), len(set(found))) == (9, 1), found
        return found[0]

    try:
        await send(rig, twin.start_for_org(config), rig)
        evening = await figures(twin, "--today", period="today")
        await rig.pause(2)
        await send(twin, rig)
        await twin.stop()
        twin.start_for_org(config)
        for node in (rig, twin):
            assert await figures(node, "--until 2026-12-26", until="2026-12-26") == evening
            today, month = await figures(node, "--today", period="today"), await figures(node)
            assert [each[0] for each in (evening, today, month)] == ["3", "2", "5"]
            assert len({each[1] for each in (evening, today, month)}) == 3
            assert len({each[2] for each in (evening, today, month)}) == 3
    finally:
        await rig.stop()
        await twin.close()


@ensureDeferred
async def test_status_says_when_the_cache_has_not_repaid_and_keeps_the_period_in_a_hint(
    rig, permafrost
):
    key = await rig.start_for_org().issue()
    mine = {"key": (await get(rig, "stats", key))["key"], "write": 10, "cost": 125 * 10**8}
    await book(rig, [row(n, session=str(n), hit_saved=-25 * 10**8, **mine) for n in range(6)])
    said = await permafrost(key, "status", "--since", "2026-01-01")
    assert "nothing by the cache, which cost 25.0% more than having none" in said
    assert "`permafrost report --by session --since 2026-01-01` lists" in said


@ensureDeferred
async def test_status_gives_the_total_of_a_developers_keys_too(rig, permafrost):
    key = await rig.start_for_org().issue()
    await book(rig, [row(0, at=SATURDAY, key="other", developer="ana", cost=10**12)])
    assert "all your keys $1.0000 for 1 request" in await permafrost(key, "status")


@pytest.mark.parametrize("is_issued", [True, False])
@ensureDeferred
async def test_failures_are_named_and_give_an_exit_status_until_they_end(
    rig, permafrost, is_issued
):
    rig.start_for_org()
    key = await rig.issue() if is_issued else KEY
    for _ in range(4):
        client = await rig.send(key=key)
        (await rig.call()).error(502)
        await client.reply()
    await rig.settled(4)
    for command in ("status", "doctor"):
        text = await permafrost(key, command, code=3)
        assert re.search("4 requests failed.*answered with an error .status 502", text)
        await permafrost(key, command, "--format", "json", code=3)
    await rig.pause(1)
    await rig.exchange(key=key)
    assert "Later ones succeeded" in await permafrost(key, "status")


@pytest.mark.parametrize(
    ("limit", "code", "words"),
    [("session_usd", 0, "1 session reached the ceiling"), ("daily_usd", 3, "requests are refused")],
)
@ensureDeferred
async def test_a_limit_that_is_reached_is_shown(rig, permafrost, limit, code, words):
    key = await rig.start_for_org(f"developers: {{ana: {{{limit}: 0.5}}}}").issue()
    mine = {"key": (await get(rig, "stats", key))["key"], "developer": "ana", "payer": "org"}
    await book(rig, [row(0, at=SATURDAY, session="s1", cost=10**12, **mine)])
    await rig.stop()
    rig.start_from_file()
    for command in ("status", "doctor"):
        assert words in await permafrost(key, command, code=code)


@pytest.mark.parametrize("command", ["status", "doctor", "report"])
@pytest.mark.parametrize("key", ["pf-k", KEY])
@ensureDeferred
async def test_nobody_is_told_to_start_their_teams_service(permafrost, command, key):
    text = await permafrost(key, command, code=1, url=NOWHERE)
    assert ("ask the service's operator" in text, "permafrost up" in text) == (True, False)
