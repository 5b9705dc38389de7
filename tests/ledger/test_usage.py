"""One period's figures, for any place: the parts add up, and agree with the report."""

import csv
import random
from datetime import datetime
from decimal import Decimal
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

import pytest
from pytest_twisted import ensureDeferred

from permafrost.ledger import shown
from permafrost.ledger.rows import labelled
from permafrost.ledger.usage import SORTS
from tests.support.rig import KEY, SATURDAY, Rig, ask
from tests.support.stored import book, get, row

pytestmark = pytest.mark.both_stores

LEVELS = "team", "project", "developer", "session", "turn"
ZONE = "America/New_York"


def usage(rig, key=None, status=200, **arguments):
    return get(rig, f"usage?{urlencode(arguments)}", key, status)


def summed(rows):
    names = [n for n in rows[0] if n.endswith(("_usd", "_tokens", "requests", "_calls", "replays"))]
    return {name: sum(one[name] for one in rows) for name in names}


def traffic(start, seconds):
    chance = random.Random(1)
    for n in range(120):
        developer, team = chance.choice([("Émile", "web"), ("éMILE", "WEB"), ("bo", "")])
        kind = chance.choice(["request"] * 6 + ["keepalive", "cache"])
        failed = kind == "request" and n % 11 == 0
        amounts = {name: chance.randrange(10**9) for name in ("hit", "miss", "cost", "hit_saved")}
        yield row(
            n,
            at=start + n * seconds / 120,
            state="failed" if failed else chance.choice(["final", "estimate"]),
            developer=developer,
            team=team,
            kind=kind,
            payer=chance.choice(["org", "own"]),
            session=chance.choice(["", "s1", "S1"]),
            cause=chance.choice(["", "tool_added"]),
            labels=labelled(project=chance.choice(["", "shop"])),
            **({"failed": 1} if failed else amounts),
        )


@ensureDeferred
async def test_every_total_opens_into_parts_that_add_up_to_it(rig):
    await book(rig.start_for_org(), traffic(SATURDAY - 3600, 3600))

    async def walk(place, levels, expected):
        for by in ("cause", "day", levels[0]):
            found = await usage(rig, by=by, limit=1000, **place)
            assert summed(found["rows"]) == summed([found["totals"]]) == expected, (by, place)
            assert found["count"] == len(found["rows"])
        for part in found["rows"] if levels[1:] else ():
            await walk(place | {by: part[by]}, levels[1:], summed([part]))

    await walk({}, LEVELS, summed(await rig.admin("report")))
    teams = (await usage(rig, by="team"))["rows"]
    assert [summed([one]) for one in teams] == [
        summed([r]) for r in await rig.admin("report?by=team")
    ]


@ensureDeferred
async def test_days_end_at_local_midnight_on_every_node_and_after_a_restart(rig, tmp_path):
    # The clocks go back on the day in the middle, which has 25 hours.
    start = datetime(2026, 10, 31, tzinfo=ZoneInfo(ZONE)).timestamp()
    rig.clock.advance(start + 49 * 3600 - 1 - rig.clock.seconds())
    rows = [row(n, at=start + n * 1800, cost=10**12) for n in range(98)]
    await book(rig.start_for_org(f"time_zone: {ZONE}"), rows)
    await rig.stop()
    nodes = [rig.start_from_file()]
    if rig.database:
        (tmp_path / "other").mkdir()
        nodes.append(Rig(tmp_path / "other", rig.database))
        nodes[1].clock.advance(rig.clock.seconds() - SATURDAY)
        nodes[1].start_for_org(f"time_zone: {ZONE}")
    try:
        for node in nodes:
            today = await usage(node, period="today")
            assert today["period"] == {
                "since": "2026-11-01",
                "until": "2026-11-01",
                "name": "today",
                "zone": ZONE,
            }
            assert today["totals"]["cost_usd"] == 50
            assert (await usage(node))["totals"] == today["totals"]
            days = (await usage(node, since="2026-10-31"))["rows"]
            assert days == await node.admin("report?by=day&since=2026-10-31")
            assert [day["cost_usd"] for day in days] == [48, 50]
        for node in nodes:
            await node.pause(1)
            assert (await usage(node, period="today"))["totals"]["cost_usd"] == 0
            assert (await usage(node))["totals"]["cost_usd"] == 50
    finally:
        for node in nodes[1:]:
            await node.close()


@ensureDeferred
async def test_turns_keep_their_true_numbers_however_they_are_narrowed(rig):
    def turn(n):
        cause = {5: "tool_added", 500: "tool_added", 900: "compaction"}.get(n, "")
        lineage = "after" if n >= 900 else "before"
        return row(n, at=SATURDAY - 2000 + n, session="s", cause=cause, lineage=lineage, cost=n)

    aside = {"at": SATURDAY - 1997.5, "session": "s"}
    rows = [
        *map(turn, range(1, 1011)),
        row("title", **aside | {"at": SATURDAY - 2000}, lineage="title"),
        row("sub", **aside, lineage="sub", labels=labelled(conversation="subagent")),
        row("replay", **aside, lineage="before", kind="keepalive"),
        row("failed", **aside, lineage="before", state="failed", failed=1),
    ]
    await book(rig.start_for_org(), rows)

    async def numbers(**arguments):
        found = await usage(rig, by="turn", session="s", **arguments)
        return found["count"], [(one["conversation"], one["number"]) for one in found["rows"]]

    breaks = [("main", 5), ("main", 500), ("main", 900)]
    assert await numbers(caused="true") == (3, breaks)
    assert await numbers(cause="tool_added") == await numbers(search="TOOL a") == (2, breaks[:2])
    assert await numbers(sort="cost_usd", limit=1) == (1014, [("main", 1010)])
    assert (await numbers(limit=7))[1] == [
        *[("conversation 1", 1), ("main", 1), ("main", 2), ("main", None), ("main", None)],
        *[("subagent 1", 1), ("main", 3)],
    ]
    causes = (await usage(rig, by="cause", caused="true", sort="name"))["rows"]
    assert [(c["cause"], c["avoidable"]) for c in causes] == [
        ("compaction", False),
        ("tool_added", True),
    ]
    for sort in SORTS:
        assert (await numbers(sort=sort, limit=1))[0] == 1014


@ensureDeferred
async def test_a_subagents_request_is_not_a_turn_of_the_main_conversation(rig):
    rig.start()
    session = {"x-claude-code-session-id": "s"}
    agent, side = {"x-claude-code-agent-id": "a"}, {"x-claude-code-request-class": "auxiliary"}
    for more in ({}, agent, agent, agent, side, {}):
        await rig.exchange(ask(), headers=session | more)
        await rig.pause(1)
    found = await usage(rig, KEY, by="turn", session="s")
    assert [(one["conversation"], one["number"]) for one in found["rows"]] == [
        *[("main", 1), ("subagent 1", 1), ("subagent 1", 2), ("subagent 1", 3)],
        *[("side request 1", 1), ("main", 2)],
    ]


@ensureDeferred
async def test_an_unmarked_request_for_a_title_is_not_taken_for_the_main_conversation(rig):
    title, task = (
        row(1, lineage="a", session="s", miss=300),
        row(2, lineage="b", session="s", miss=9000),
    )
    await book(rig.start_for_org(), [title, task])
    found = await usage(rig, by="turn", session="s")
    assert [one["conversation"] for one in found["rows"]] == ["conversation 1", "main"]


@ensureDeferred
async def test_where_rows_have_expired_the_totals_stand_and_say_so(rig):
    rows = [
        row(n, at=SATURDAY - 1000 + n * 100, session="s", lineage="l", cost=7) for n in range(9)
    ]
    accounts = rig.start_for_org().part("Accounts")
    await book(rig, rows)
    whole = await usage(rig, by="turn", session="s")
    assert whole["rows_expired_before"] is None
    for kept in (6, 0):
        await accounts.write(lambda: accounts.store.roll_up(SATURDAY - 100 - kept * 100, SATURDAY))  # noqa: B023
        found = await usage(rig, by="turn", session="s")
        assert found["totals"] == whole["totals"]
        assert found["rows"] == whole["rows"][9 - kept :]
        assert found["rows_expired_before"]
        assert "have expired" in found["remarks"][-1]
        assert (await usage(rig, by="session"))["rows"][0]["requests"] == 9
    assert (await usage(rig, session="another"))["rows_expired_before"] is None


@ensureDeferred
async def test_rows_are_sorted_searched_and_paged_and_the_csv_is_whole(rig):
    names = ["=1+1", "100%", "a_b", "Ünï", "Zed", "5"]
    rows = [row(n, developer=name, cost=10**n, hit=n, miss=5) for n, name in enumerate(names)]
    await book(rig.start_for_org(), rows)
    whole = await usage(rig, by="developer")

    async def listed(**arguments):
        found = await usage(rig, by="developer", **arguments)
        assert found["totals"] == whole["totals"]
        return found["count"], [one["developer"] for one in found["rows"]]

    assert await listed(limit=2, offset=1) == (6, ["Zed", "Ünï"])
    assert await listed(sort="hit_rate", order="asc", limit=2) == (6, names[:2])
    assert await listed(offset=6) == await listed(limit=0) == (6, [])
    for search, name in (("%", "100%"), ("zE", "Zed"), ("_", "a_b"), ("Ünï", "Ünï")):
        assert await listed(search=search) == (1, [name])
    for sort in SORTS:
        assert (await listed(sort=sort))[0] == 6
        assert (await usage(rig, sort=sort))["count"] == 1
    reply = await rig.view("usage?by=developer&format=csv&limit=1", rig.token)
    cells = [
        one["developer"] for one in csv.DictReader(reply.body.decode("utf-8-sig").splitlines())
    ]
    assert cells == ["'5", "Zed", "Ünï", "a_b", "'100%", "'=1+1"]
    for wrong in (
        *("by=turn", "by=x", "sort=1;", "limit=-1", "place=x", "format=xml", "period=year"),
        *("since=2026-02-02&until=2026-02-01", "team=%00", f"search={quote(chr(0))}"),
    ):
        await get(rig, f"usage?{wrong}", status=400)


@ensureDeferred
async def test_a_key_reads_only_its_own(rig):
    ana = await rig.start_for_org().issue("ana", team="web")
    for key in (ana, await rig.issue("zed"), KEY):
        await rig.exchange(key=key, headers={"x-session-id": "same"})
    zeds = (await rig.admin("report?by=key&developer=zed"))[0]["key"]
    for key in (ana, KEY):
        assert (await usage(rig, key, by="turn", session="same"))["count"] == 1
        assert (await usage(rig, key, by="developer"))["totals"]["requests"] == 1
    assert (await usage(rig, ana, key_id=zeds))["totals"]["requests"] == 0
    await usage(rig, ana, 403, developer="zed")
    await usage(rig, KEY, 403, key_id=zeds)


@pytest.mark.sqlite_only
def test_figures_are_rounded_once_and_no_cost_is_shown_as_nothing():
    amounts = 0, -0.0, 1e-9, -1e-9, 0.00005, Decimal("-1234.56785")
    assert [*map(shown.money, amounts)] == [
        *("$0.0000", "$0.0000", "<$0.0001", "$0.0000", "$0.0001", "-$1,234.5679")
    ]
    assert shown.hit_rate({"cache_hit_tokens": 702_499, "cache_miss_tokens": 297_501}) == "70.2%"
    assert shown.hit_rate({"cache_unknown_tokens": 1}) == "unknown"


@pytest.mark.parametrize("limit", [3, 50])
@ensureDeferred
async def test_sessions_that_share_a_quarter_of_an_hour_have_their_own_times(rig, limit):
    rig.start_for_org()
    turns = ((n, at) for n in range(12) for at in (n, 60 + n, 900 + n, 960 + n))
    await book(rig, [row(at, at=SATURDAY + at, session=f"s{n:02}", miss=1) for n, at in turns])
    found = (await usage(rig, by="session", sort="name", limit=limit))["rows"]
    times = [(one["first"][14:19], one["last"][14:19]) for one in found]
    assert times == [(f"00:{n:02}", f"16:{n:02}") for n in range(min(limit, 12))]
    latest = (await usage(rig, by="session", sort="at", limit=limit))["rows"]
    assert [one["session"] for one in latest] == [f"s{n:02}" for n in range(11, -1, -1)][:limit]
