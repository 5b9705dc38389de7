"""The usage, saving and notices views, read as HTML with no browser."""

import html
import re
import threading
from datetime import UTC, datetime

import pytest
from pytest_twisted import ensureDeferred

from permafrost.jobs.booked import REFRESH_S
from permafrost.ledger.rows import BUCKET_S, labelled
from permafrost.page.rendering import prose
from tests.support.actors import token as named_token
from tests.support.offline import session
from tests.support.page import show
from tests.support.receiver import Receiver, tick
from tests.support.rig import KEY, SATURDAY, until
from tests.support.starts import NEW, OLD, line, traffic, usual
from tests.support.stored import book, get, row

MARKUP = "<img src=x onerror=alert(1)>"
DAY_S, CENT = 86_400, 10**10


async def token(rig, role, **more):
    return (await named_token(rig, role, **more))["token"]


def spent(number, cents=1, **fields):
    return row(number, **{"cost": cents * CENT, "hit": 900, "miss": 100, "team": "web"} | fields)


def lost(number, cause, **fields):
    return spent(number, 4, cause=cause, avoidable_tokens=90, avoidable_cost=3 * CENT, **fields)


@pytest.mark.both_stores
@ensureDeferred
async def test_a_total_opens_level_by_level_down_to_a_turn_and_keeps_its_period(rig):
    shop = {"labels": labelled(project="shop"), "session": MARKUP, "lineage": "main"}
    rows = [spent(1, **shop), lost(2, "tool_added", at=SATURDAY + 1, **shop)]
    rows += [spent(3, 20, session="other"), spent(4, 100, developer="bo", team="")]
    await book(rig.start_for_org(), [*rows, spent(5, 7, at=SATURDAY - DAY_S, **shop)])
    page = await show(rig, period="today")
    assert (page.tiles["Spend"], (await show(rig)).tiles["Spend"]) == ("$1.2500", "$1.3200")
    assert (await page.follow("No team")).tiles["Spend"] == "$1.0000"
    steps = {"web": "$0.2500", "Projects": "$0.2500", "shop": "$0.0500", "ana": "$0.0500"}
    for link, total in (steps | {MARKUP: "$0.0500", "Turn 3": "$0.0500"}).items():
        page = await page.follow(link)
        assert (page.tiles["Spend"], "Today, in UTC time" in page.text) == (total, True), link
    assert "Turn 3: tool added" in page.text and "What to do." in page.text
    assert (await page.follow("web")).tiles["Spend"] == "$0.2500"


@ensureDeferred
async def test_the_dearest_cause_says_who_it_affects_and_what_to_do(rig):
    rows = [lost(1, "effort_changed"), lost(2, "effort_changed", developer="bo")]
    rows += [lost(3, "tool_added", developer="cy"), spent(4, developer="di")]
    await book(rig.start_for_org(), rows)
    page = await show(rig)
    assert "Effort changed $0.0600 Tool added $0.0300" in page.text
    page = await page.follow("Effort changed")
    assert [found.split()[0] for found in page.rows] == ["ana", "bo"]
    assert "What to do Effort is the first thing in the prompt" in page.text


@ensureDeferred
async def test_a_dear_session_outlasts_many_small_ones_and_the_table_pages_sorts_and_searches(rig):
    key = await rig.start_for_org().issue()
    small = (spent(n, session=f"small-{n:03}", at=SATURDAY + n) for n in range(1, 102))
    await book(rig, [spent(0, 500, session="dear"), *small])
    page = await show(rig, key)
    assert (page.tiles["Spend"], page.rows[0].split()[0]) == ("$6.0100", "dear")
    last = await (await page.follow("Next")).follow("Next")
    assert ("101 to 102 of 102" in last.text, "Next" in last.links) == (True, False)
    assert (await last.follow("Last used")).rows[0].startswith("small-101")
    found = await show(rig, key, search="LL-07")
    assert (len(found.rows), found.tiles["Spend"]) == (10, "$6.0100")
    route = html.unescape(re.search(r'data-download="([^"]*)"', last.source)[1])
    assert len((await rig.view(route, key)).body.splitlines()) == 1 + 102


@ensureDeferred
async def test_breaks_have_their_true_numbers_and_a_subagent_is_counted_apart(rig):
    def turn(n):
        fields = {"at": SATURDAY + n, "session": "s", "lineage": "main"}
        return lost(n, "tool_added", **fields) if n in (5, 500) else spent(n, **fields)

    aside = lost("x", "effort_changed", at=SATURDAY + 2.5, session="s", lineage="sub")
    await book(rig.start_for_org(), [*map(turn, range(1, 1011)), aside])
    page = await show(rig, session="s")
    assert [link for link in page.links if ": " in link] == [
        "Conversation 1, request 1: effort changed",
        "Turn 5: tool added",
        "Turn 500: tool added",
    ]
    assert len((await page.follow("Only misses")).rows) == 3
    assert (await page.follow("Next")).bars[0].startswith("Turn 100: 1,000 tokens")


@ensureDeferred
async def test_only_the_key_that_sent_a_turn_sees_its_text(rig):
    rig.emulate()
    rig.start_for_org("mode: safe")
    key, second, agent = await rig.issue(team="web"), await rig.issue(), session()
    await rig.play(agent.step(0), authorization=key)
    agent.instructions = f"Hush {MARKUP}. {agent.instructions}"
    await rig.play(agent.step(0), authorization=key)
    others = [rig.token, second, await token(rig, "viewer"), await token(rig, "lead", team="web")]
    for reader in (key, *others):
        page = await show(rig, reader, developer="ana", session="s1")
        assert "Turn 2: instruction changed" in page.text
        assert ("hush" in page.source.lower()) == (reader == key)
    assert (await (await show(rig, second)).follow("Only this key")).tiles["Spend"] == "$0.0000"


@ensureDeferred
async def test_each_role_is_offered_only_what_it_may_open_and_sees_nobody_elses(rig):
    key = await rig.start_for_org().issue(team="web", daily_usd=5)
    await rig.issue("zed", team="zoo", daily_usd=7, monthly_usd=77)
    await book(rig, [lost(1, "tool_added", session="s"), spent(2, 9, developer="zed", team="zoo")])
    for reader, top in ((key, "Your usage"), (await token(rig, "lead", team="web"), "web")):
        page = await show(rig, reader)
        assert (page.tiles["Spend"], f">{top}</h1>" in page.source) == ("$0.0400", True)
        assert ("Notices" in page.links, "Saving" in page.links) == (reader != key,) * 2
        for link in page.links:
            assert not re.search("zed|zoo", (await page.follow(link)).text), link
        assert "reads only" in (await show(rig, reader, 403, team="zoo", developer="zed")).text
    assert "$7" not in (await show(rig, reader, developer="zed")).text
    assert "not for your role" in (await show(rig, key, 404, view="notices")).text


@ensureDeferred
async def test_a_ceiling_and_a_spent_budget_say_that_requests_are_refused(rig):
    rig.emulate()
    key = await rig.start_for_org("organisation: {session_usd: 0.001}").issue()
    page = await show(rig, key)
    assert "ceiling $0.0010" in page.text and not re.search("No budget|are refused in", page.text)
    await rig.play(session().step(0), authorization=key)
    for page in (await show(rig, key), await show(rig, developer="ana")):
        assert "Requests are refused in 1 session, at the ceiling of $0.0010" in page.text
        assert "Requests are refused in this session" in (await page.follow("s1")).text
    await rig.admin("budgets", {"scope": "developer", "name": "ana", "daily_tokens": 10})
    assert "Requests are refused. Your daily budget is used up" in (await show(rig, key)).text


@ensureDeferred
async def test_an_own_key_is_let_in_once_it_has_been_used_and_after_a_restart(rig):
    rig.start_for_org()
    for mistyped in (KEY, rig.token[1:]):
        assert "Check it for a mistake" in (await show(rig, mistyped, 401)).text
    await rig.exchange()
    before = await show(rig, KEY)
    await rig.stop()
    rig.clock.advance(DAY_S)
    rig.start_for_org()
    after = await show(rig, KEY)
    assert after.tiles == before.tiles and "own keys paid" in after.text


@ensureDeferred
async def test_the_remarks_are_there_and_expired_turns_leave_their_totals(rig):
    old = spent(1, 30, session="s", at=SATURDAY - 400 * DAY_S)
    rows = [old, spent(2, state="estimate"), spent(3, 0, unpriced=1), spent(4, proxy_saved=-1000)]
    await book(rig.start_for_org(), rows)
    await rig.part("Accounts").roll_up()
    text = (await show(rig)).text
    assert "booked as estimates: 1" in text and "with no price, at $0: 1" in text
    page = await show(rig, session="s", since="2020-01-01")
    assert (page.tiles["Spend"], page.rows) == ("$0.3000", [])
    assert "The single turns have expired" in page.text
    bars = (await show(rig, since="0001-01-01", until="9999-12-31")).bars
    assert (len(bars) in (14, 15), "$0.3000" in bars[0], "$0.0200" in bars[-1]) == (True,) * 3


@ensureDeferred
async def test_models_with_no_price_are_shown_in_tokens(rig):
    await book(rig.start_for_org(), [spent(1, 0, unpriced=1)])
    page = await show(rig)
    assert (page.tiles["Prompt tokens"], "$0.0000" in page.text) == ("1,000", False)


@ensureDeferred
async def test_a_bad_address_is_explained(rig):
    rig.start_for_org()
    for place, said in (
        ({"since": "2026-02-02", "until": "2026-02-01"}, "ends before it begins"),
        ({"by": "turn"}, "Turns are of one session"),
        ({"view": "saving", "since": "soon"}, "since"),
        ({"view": "notices", "offset": "-1"}, "offset"),
    ):
        assert said in (await show(rig, status=400, **place)).text


def test_backticks_become_code_and_the_rest_stays_text():
    assert prose("Run `a <b>` & `") == "Run <code>a &lt;b&gt;</code> &amp; `"


@ensureDeferred
async def test_the_measured_saving_is_the_routes_and_a_lead_has_only_their_teams(rig):
    def day(n):
        arm, size = "control" if n % 2 else "aligned", 100 + n * 7 % 13
        labels = labelled(arm=arm, drawn="2026-01-01", holdout="0.5")
        costs = dict.fromkeys(("likely_cost", "brief_cost", "unshared_cost"), size * CENT)
        cents = (size if n % 2 else size // 2) + n % 5
        return spent(n, cents, developer=f"d{n}", labels=labels, conversations=1, **costs)

    await book(rig.start_for_org("teams: {ops: {daily_usd: 1}}"), map(day, range(60)))
    found, page = await rig.admin("saving"), await show(rig, view="saving")
    assert page.tiles["Measured saving"] == f"{found['saving']['value']:.1%}"
    assert page.tiles["Saved"] == f"${found['saving_usd']['value']:,.4f}"
    assert "Refused requests 0.00% 0.00%" in page.text
    for page in (
        await show(rig, await token(rig, "lead", team="ops"), view="saving"),
        await show(rig, view="saving", until="2020-01-01"),
    ):
        assert ("too little data" in page.text, page.tiles) == (True, {})


@ensureDeferred
async def test_notices_and_drift_are_shown_to_those_whose_team_they_concern(rig):
    starts = [*traffic(OLD, 2, usual), *traffic(NEW, 1, line)]
    rig.start_for_org(f"notices: {{to: ['{Receiver(rig).address}']}}")
    key, _ = await rig.issue(team="web", daily_tokens=1500), await rig.issue("zed", team="ops")
    await rig.exchange(key=key)
    await tick(rig)

    def first_request(n, s):
        missed = {"cause": s.cause, "miss": s.missed, "avoidable_tokens": s.avoidable}
        return spent(n, at=s.bucket * BUCKET_S, client=s.client, developer=s.developer, **missed)

    await book(rig, [first_request(*each) for each in enumerate(starts)])
    for team in ("web", "ops"):
        lead = await token(rig, "lead", name=team, team=team)
        text = (await show(rig, lead, view="notices")).text
        exported = (await rig.view("admin/notices.csv?view=notices", lead)).body.decode()
        seen = [NEW in text, "of developer ana" in text, "of developer ana" in exported]
        assert seen == [team == "web"] * 3


@ensureDeferred
async def test_a_view_does_not_wait_for_the_metrics_to_read_the_ledger(rig):
    await book(rig.start_for_org(), [spent(1)])
    began, ends = threading.Event(), threading.Event()
    await rig.quiet()
    rig.spoil("surveys", "starts", lambda: (began.set(), ends.wait()))
    try:
        rig.clock.advance(REFRESH_S)
        await until(began.is_set)
        assert (await show(rig)).tiles["Spend"] == "$0.0100"
    finally:
        ends.set()
    await rig.quiet()
    assert await rig.metric("booked_usd", period="daily") == 0.01


@pytest.mark.parametrize("upstreams", [["deepseek"], ["claude"], ["deepseek", "claude"]])
@ensureDeferred
async def test_a_repair_is_promised_only_where_the_provider_has_it(rig, upstreams):
    other = f"  claude: {{provider: anthropic, url: '{rig.upstream_url()}', api_key: k}}\n"
    key = await rig.start_for_org(f"{other}mode: safe").issue()
    mine = {"key": (await get(rig, "stats", key))["key"], "session": "s"}
    await book(rig, [lost(name, "unshared_line", upstream=name, **mine) for name in upstreams])
    promise = "mode: aggressive"
    page = await show(rig, cause="unshared_line")
    assert (promise in page.text) == (upstreams == ["deepseek"])
    for name in upstreams:
        page = await show(rig, key, session="s", turn=name)
        assert (promise in page.text) == (name == "deepseek")
    turns = await get(rig, "turns?session=s", key)
    assert sum(promise in turn["advice"] for turn in turns) == upstreams.count("deepseek")
    if len(upstreams) == 1:
        (said,) = (await get(rig, "doctor", key))["advice"]
        assert (promise in said) == (upstreams == ["deepseek"])


@ensureDeferred
async def test_turns_keep_their_order_within_a_second_and_when_clocks_go_back(rig):
    back = datetime(2026, 10, 25, 1, tzinfo=UTC).timestamp()
    turns = [
        spent(n, at=at, session="s", lineage="main", cause="tool_added", avoidable_tokens=n + 1)
        for n, at in enumerate((back - 60, back + 60, back + 60.5))
    ]
    await book(rig.start_for_org("time_zone: Europe/Berlin"), turns)
    page, names = await show(rig, session="s", since="2026-10-25"), ["Turn 1", "Turn 2", "Turn 3"]
    assert [link[:6] for link in page.links if ": " in link] == names
    assert [bar[:6] for bar in page.bars] == names


@ensureDeferred
async def test_a_person_leads_to_their_usage(rig):
    await rig.start_for_org().issue(team="web")
    await book(rig, [spent(1), spent(2, developer="bo")])
    page = await show(rig, view="people", developer="ana")
    assert (await page.follow("See their usage")).tiles["Spend"] == "$0.0100"
