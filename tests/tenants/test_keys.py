"""Issued keys, own keys and the admin token: who gets in where."""

import hashlib

import pytest
from pytest_twisted import ensureDeferred

from tests.support.offline import session
from tests.support.rig import KEY, ORG_KEY, ask, until

pytestmark = pytest.mark.both_stores

DECLARED = "pf-declared-in-the-config"
DAY = 86_400


async def status(rig, key):
    return (await rig.view("stats", key)).status


@pytest.mark.parametrize("place", ["authorization", "x-api-key", "x-goog-api-key", "query"])
@ensureDeferred
async def test_an_issued_key_counts_wherever_it_stands_and_never_leaves_the_box(rig, place):
    key = await rig.start_for_org().issue()
    headers = dict.fromkeys(["authorization", "x-api-key", "x-goog-api-key"], "sk-own")
    query = f"beta=true&k%65y={key if place == 'query' else 'sk-own'}"
    headers |= {} if place == "query" else {place: key}
    call = await rig.exchange(path=f"/v1/messages?{query}", key=None, headers=headers)
    assert call.uri == b"/anthropic/v1/messages?beta=true"
    assert call.header("authorization") == f"Bearer {ORG_KEY}".encode()
    assert (call.header("x-api-key"), call.header("x-goog-api-key")) == (None, None)
    assert (await rig.settled())["developer"] == "ana"


@ensureDeferred
async def test_the_organisations_key_is_blanked_when_the_upstream_quotes_it(rig):
    wire = await rig.send(key=await rig.start_for_org().issue())
    call = await rig.call()
    body = f'{{"error": "Bad key {ORG_KEY}."}}'.encode()
    call.begin(body[:25], 401, {"content-length": str(len(body)), "x-debug": ORG_KEY})
    await until(lambda: wire.data)
    call.answer(body[25:], 401)
    assert (await wire.reply()).body == body.replace(ORG_KEY.encode(), b"*" * len(ORG_KEY))
    assert ORG_KEY.encode() not in wire.data


@ensureDeferred
async def test_keys_and_revocations_outlast_a_restart(rig):
    rig.start_for_org()
    kept, gone = await rig.issue(team="web"), await rig.admin("keys", {"developer": "bo"})
    await rig.admin(f"keys/{gone['id']}/revoke", {})
    token = rig.token
    await rig.stop()
    rig.start_for_org()
    assert (await status(rig, kept), await status(rig, gone["key"]), rig.token) == (200, 401, token)
    listed = [(k["developer"], k["team"], k["status"], "key" in k) for k in await rig.admin("keys")]
    assert listed == [("ana", "web", "active", False), ("bo", None, "revoked", False)]
    assert (rig.folder / "state/admin.token").stat().st_mode & 0o777 == 0o600


@ensureDeferred
async def test_rotation_overlaps_and_keeps_the_conversations_pins(rig):
    rig.emulate()
    old = await rig.start_for_org().admin("keys", {"developer": "ana"})
    agent = session(layout="legacy")
    before = await rig.play(agent.step(0, 0), authorization=old["key"])
    new = await rig.admin(f"keys/{old['id']}/rotate", {"overlap_hours": 1})
    assert (new["id"], new["old_key_works_until"]) == (old["id"], "2026-12-26T13:00:10+00:00")
    agent.workspace.date = "2026-12-27"
    agent.resume("Go on.")
    assert (await rig.play(agent.step(0), authorization=new["key"])).prompt.startswith(
        before.prompt
    )
    assert await status(rig, old["key"]) == 200
    await rig.admin(f"keys/{old['id']}/rotate", {"overlap_hours": 5})  # this extends no earlier one
    rig.clock.advance(3600)
    assert (await status(rig, old["key"]), await status(rig, new["key"])) == (401, 200)


@ensureDeferred
async def test_a_key_works_to_the_end_of_its_last_day_in_the_operators_zone(rig):
    key = await rig.start_for_org("time_zone: Asia/Tokyo").issue(expires="2026-12-26")
    rig.clock.advance(3 * 3600 - 1)
    assert await status(rig, key) == 200
    rig.clock.advance(1)
    assert b"is expired" in (await rig.view("stats", key)).body


@ensureDeferred
async def test_a_key_that_is_revoked_in_mid_upload_sends_nothing(rig):
    issued = await rig.start_for_org().admin("keys", {"developer": "ana"})
    wire = await rig.send(b"", key=issued["key"], headers={"content-length": str(len(ask()))})
    await rig.admin(f"keys/{issued['id']}/revoke", {})
    wire.transport.write(ask())
    assert ((await wire.reply()).status, rig.upstream.count) == (401, 0)


@ensureDeferred
async def test_keys_can_be_declared_in_the_config_and_leave_with_it(rig):
    digest = hashlib.sha256(b"pf-known-only-by-its-hash").hexdigest().upper()
    rig.start_for_org(
        f"keys:\n  ci: {{key: {DECLARED}, developer: Bot}}\n"
        f"  b: {{sha256: {digest}, developer: bot}}\n"
        f"  mine: {{key: {KEY}, developer: Di}}\ndevelopers:\n  Di: {{team: web}}"
    )
    views = [
        (await rig.view("stats", k)).json() for k in (DECLARED, "pf-known-only-by-its-hash", KEY)
    ]
    assert [(v["developer"], v["team"], v["payer"]) for v in views] == [
        ("Bot", None, "org"),
        ("Bot", None, "org"),
        ("Di", "web", "own"),
    ]
    assert "declared in the config" in await rig.admin("keys/ci/revoke", {}, 409)
    rig.write_config()
    await rig.admin("reload", {})
    assert await status(rig, DECLARED) == 401


@ensureDeferred
async def test_an_own_key_goes_as_it_came_and_can_be_named_or_shut_out(rig):
    rig.start_for_org("organisation: {daily_usd: 0}", "checks_keys: true")
    assert (await rig.exchange()).header("authorization") == f"Bearer {KEY}".encode()
    own = (await rig.view("stats")).json()["key"]
    await rig.admin(f"keys/{own}/name", {"developer": "Di"})
    await rig.exchange()
    rows = await rig.admin("report?payer=own")
    assert {row["developer"] for row in rows} == {own, "Di"}
    assert all(row["own_cost_usd"] == row["cost_usd"] > 0 for row in rows)
    await rig.admin(f"keys/{own}/revoke", {})
    assert await status(rig, KEY) == 401


@ensureDeferred
async def test_without_own_keys_a_stranger_is_refused_before_the_body(rig):
    rig.start_for_org("own_keys: false")
    wire = await rig.send(b"", headers={"content-length": "99"})
    assert await until(lambda: b"Only issued keys" in wire.data)


@ensureDeferred
async def test_an_issued_key_needs_the_upstream_to_have_one(rig):
    reply = await (await rig.send(key=await rig.start().issue())).reply()
    assert (reply.status, b"no api_key" in reply.body, rig.upstream.count) == (403, True, 0)


@ensureDeferred
async def test_names_that_differ_only_in_case_or_spacing_are_one_developer(rig):
    rig.start_for_org()
    for name in ("Zo\u00eb Li", " zoe\u0308  LI "):
        await rig.exchange(key=await rig.issue(name))
    assert [(r["developer"], r["requests"]) for r in await rig.admin("report")] == [
        ("Zo\u00eb Li", 2)
    ]


@pytest.mark.parametrize(
    ("route", "body", "code", "message"),
    [
        ("keys", {}, 400, "The developer's name is missing."),
        ("keys", {"developer": "a", "daily": 1}, 400, "Did you mean 'daily_usd'?"),
        ("keys", {"developer": "a\0"}, 400, "control character"),
        ("keys", {"developer": "pf-" + "a" * 48}, 400, "looks like a key"),
        ("keys", {"developer": "a", "daily_usd": "NaN"}, 400, "The daily budget in dollars must"),
        ("keys", {"developer": "a", "expires": "2020-01-01"}, 400, "has passed"),
        ("keys", {"developer": "capped", "daily_usd": 9}, 409, "config sets the daily budget in"),
        ("budgets", {"scope": "developer", "name": "capped"}, 400, "Nothing was saved"),
        ("budgets", {"scope": "organisation"}, 400, "Nothing was saved"),
        ("move", {"developer": "capped"}, 400, "The team is missing"),
        ("move", {"developer": "capped", "team": "w\u2060eb"}, 400, "(U+2060, at place 2)"),
        ("keys/key-0/expiry", {}, 400, "The last day is missing"),
        ("keys", {"developer": "\u200b"}, 400, "name has an invisible character"),
        ("keys", {"developer": "a", "project": "a\u00adb"}, 400, "project has an invisible"),
        ("import", [{"developer": "a", "email": "\u202aa@x.org"}], 400, "address has an invisible"),
        ("tokens", {"name": "\u3164", "role": "admin"}, 400, "name has an invisible"),
        ("keys", [], 400, "must be a JSON object"),
        ("keys/key-0/rotate", {}, 404, "no key with that id"),
        ("keys/../forget", {}, 404, "no key with that id"),
        ("budgets", {"scope": "developer", "name": "caped", "daily_usd": 1}, 404, "'capped'?"),
        ("import", [{"developer": "a"}, {"developer": "b", "key": "pf-x"}], 400, "at least 20"),
        ("report?by=teams", None, 400, "Did you mean 'team'?"),
        ("report?since=2027-01-02&until=2027-01-01", None, 400, "ends before it begins"),
    ],
)
@ensureDeferred
async def test_a_wrong_admin_request_is_named_and_changes_nothing(rig, route, body, code, message):
    rig.start_for_org("developers: {capped: {daily_usd: 1}}")
    assert message in await rig.admin(route, body, code)
    assert (await rig.admin("keys"), await rig.admin("audit")) == ([], [])


@ensureDeferred
async def test_a_list_can_be_imported_again_after_it_grows(rig):
    rig.start_for_org()
    rows = [
        {"developer": "ana", "team": "Web"},
        {"developer": "bo", "team": "web", "key": DECLARED},
    ]
    first = await rig.admin("import", rows)
    again = await rig.admin("import", [*rows, {"developer": "cy"}])
    assert [(r["team"], r["added"], bool(r["key"])) for r in first + again] == [
        ("Web", True, True),
        ("Web", True, False),
        ("Web", False, False),
        ("Web", False, False),
        (None, True, True),
    ]
    assert (await status(rig, first[0]["key"]), await status(rig, DECLARED)) == (200, 200)


@ensureDeferred
async def test_every_admin_change_leaves_an_audit_trail(rig):
    issued = await rig.start_for_org().admin("keys", {"developer": "ana", "daily_usd": 2.5})
    await rig.admin("budgets", {"scope": "organisation", "monthly_usd": 100})
    for action in ("rotate", "forget", "revoke", "revoke"):
        await rig.admin(f"keys/{issued['id']}/{action}", {})
    await rig.admin("reload", {})
    await until(lambda: not any(worker.pending for worker in rig.service.workers))
    events = await rig.admin("audit")
    assert [event["action"] for event in events] == [
        *("developer_set", "key_added", "organisation_set"),
        *("key_rotated", "text_forgotten", "key_revoked", "reloaded"),
    ]
    assert events[0] == {
        "at": "2026-12-26T12:00:00+00:00",
        "action": "developer_set",
        "subject": "ana",
        "details": {"daily_usd": "2.5"},
        "source": "127.0.0.1",
        "actor": "(admin token)",
        "role": "admin",
        "credential": "",
        "was": {"daily_usd": None},
        "teams": [],
    }


@ensureDeferred
async def test_keys_and_budgets_fail_closed_until_the_store_opens(rig):
    config = f"keys: {{ci: {{key: {DECLARED}, developer: ci}}}}"
    key = await rig.start_for_org(config).issue()
    await rig.stop()
    rig.spoil("accounts", "open")
    rig.start_for_org(config)
    for secret in (key, DECLARED, KEY):
        assert (await (await rig.send(key=secret)).reply()).status == 503
        assert (await (await rig.send(b"", "/v1/models", "GET", secret)).reply()).status == 503
    assert (await rig.view("ready")).status == 503
    await until(lambda: not any(worker.pending for worker in rig.service.workers))
    rig.mend("accounts", "open")
    rig.clock.advance(10)
    await until(lambda: rig.logged("accounts_recovered"))
    await rig.exchange(key=key)
    assert sum(row["requests"] for row in await rig.admin("report")) == 1


@ensureDeferred
async def test_a_change_that_cannot_be_stored_is_not_made(rig):
    rig.start_for_org().spoil("accounts", "apply")
    assert "disk I/O error" in await rig.admin("keys", {"developer": "ana"}, 503)
    assert await rig.admin("keys") == []


@ensureDeferred
async def test_a_name_whose_case_changes_in_the_config_keeps_one_bill(rig):
    key = await rig.start_for_org().issue("\u00c4na", team="Web")
    await rig.exchange(key=key)
    rig.write_config("developers: {\u00e4na: {}}\nteams: {web: {}}")
    await rig.admin("reload", {})
    await rig.exchange(key=key)
    for query in ("by=developer", "by=team", "by=model&team=WEB", "by=day&developer=%C3%84NA"):
        assert [row["requests"] for row in await rig.admin(f"report?{query}")] == [2]


@ensureDeferred
async def test_declaring_a_secret_again_does_not_undo_its_revocation_and_is_pointed_out(rig):
    issued = await rig.start_for_org().admin("keys", {"developer": "ana"})
    entries = f"ci: {{developer: ana, key: {issued['key']}}}, key-typo: {{}}, {issued['id']}: {{}}"
    rig.write_config(f"keys: {{{entries}}}")
    assert (await rig.admin("reload", {}))["unused_keys"] == ["ci", "key-typo"]
    await rig.admin(f"keys/{issued['id']}/revoke", {})
    assert await status(rig, issued["key"]) == 401


@ensureDeferred
async def test_importing_again_brings_back_no_revoked_developer_and_applies_an_expiry(rig):
    rig.start_for_org()
    bo, _ = await rig.admin("import", [{"developer": "bo"}, {"developer": "cy"}])
    await rig.admin(f"keys/{bo['id']}/revoke", {})
    again = await rig.admin(
        "import", [{"developer": "bo"}, {"developer": "cy", "expires": "2026-01-01"}]
    )
    assert [(row["status"], row["key"]) for row in again] == [("revoked", None), ("expired", None)]
    for key, why in ((bo["key"], "cy: That key is in use"), ("n/a", "cy: A key must have")):
        rows = [{"developer": "cy", "key": key}]
        assert why in await rig.admin("import", rows, 409 if "use" in why else 400)


@ensureDeferred
async def test_nobody_changes_team_by_accident(rig):
    await rig.start_for_org().issue(team="web")
    move = {"scope": "developer", "name": "ana"}
    assert "is in team web" in await rig.admin("keys", {"developer": "ana", "team": "ops"}, 409)
    assert "Did you mean 'web'?" in await rig.admin("budgets", move | {"team": "wbe"}, 404)
    assert (await rig.admin("budgets", move | {"team": "ops"}))["team"] == "ops"


@pytest.mark.parametrize(
    "line",
    ["keys: {ci: {developer: x, key:%s}}", "keys: {%s: {}}", "organisation: {credential: %s}"],
)
@ensureDeferred
async def test_a_key_in_the_wrong_place_in_the_config_is_not_quoted(rig, line):
    rig.start_for_org().write_config(line % DECLARED)
    assert DECLARED not in await rig.admin("reload", {}, 400) + repr(rig.events)


@pytest.mark.parametrize("limited_by", ["config", "command"])
@ensureDeferred
async def test_a_slip_in_a_teams_name_puts_no_key_outside_its_limits(rig, limited_by):
    rig.start_for_org("teams: {research: {concurrency: 1}}" if limited_by == "config" else "")
    await rig.issue(team="research")
    if limited_by == "command":
        await rig.admin("budgets", {"scope": "team", "name": "research", "daily_usd": 1})
    slip = {"developer": "bo", "team": "reserach"}
    for route, body in (
        ("keys", slip),
        ("import", [{"developer": "cy"}, slip]),
        ("keys/own-0123456789abcdef/name", slip),
    ):
        assert "Did you mean 'research'?" in await rig.admin(route, body, 404)
    await rig.issue("bo", team="web")
    assert [key["team"] for key in await rig.admin("keys")] == ["research", "web"]


@ensureDeferred
async def test_a_team_in_the_config_may_have_a_close_name_only_if_it_is_declared(rig):
    member = "developers: {ana: {team: reserach}}\n"
    rig.start_for_org().write_config(member + "teams: {research: {daily_usd: 1}}")
    assert "Did you mean 'research'?" in await rig.admin("reload", {}, 400)
    rig.write_config(member + "teams: {research: {daily_usd: 1}, reserach: {}}")
    await rig.admin("reload", {})
    await rig.issue("bo", team="reserach")


@ensureDeferred
async def test_a_pattern_is_no_name_for_a_developer_or_a_team(rig):
    rig.start_for_org()
    for route, body in (
        ("keys", {"developer": "*"}),
        ("keys", {"developer": "ana", "team": "web-*"}),
        ("budgets", {"scope": "developer", "name": "*", "daily_usd": 5}),
    ):
        assert "is a pattern" in await rig.admin(route, body, 400)
