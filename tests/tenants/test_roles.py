"""Who may call what, and how far a team lead reaches."""

import re
import shutil
from types import SimpleNamespace

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects.refusal import Refusal
from permafrost.ledger.report import BY
from permafrost.store.copies import back_up
from permafrost.tenants import roles
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.key_admin import KeyAdmin, NewKey, Rotation
from permafrost.tenants.records import Change, Hash, Key, Member, Registry
from permafrost.tenants.roles import ACCESS, Actor
from permafrost.tenants.settings import Developer, Tenancy
from tests.support.actors import call, token
from tests.support.offline import session
from tests.support.rig import KEY, ORG_KEY, SATURDAY, ask
from tests.support.stored import row, stored_bytes

# Written out apart from the table, so that a slip in the table shows.
OWN = {f"GET {r}" for r in ("report", "timeline", "saving", "ledger", "export", "keys")}
OWN |= {"GET budgets", "GET prices", "GET drift", "GET keys.csv", "GET budgets.csv"}
TEAM = OWN | {"GET audit", "GET notices", "GET people.csv", "GET audit.csv", "GET notices.csv"}
MAY = {
    "developer": OWN,
    "lead": TEAM
    | {f"POST {r}" for r in ("keys", "import", "keys/*/rotate", "keys/*/revoke", "budgets", "stop")}
    | {"POST keys/*/end-overlap", "POST keys/*/expiry"},
    "viewer": TEAM | {"GET reconcile", "GET reprice", "GET findings", "GET rules"},
}


async def two_teams(rig):
    """Ana is in web. Zed is in ops, and all that is his or his team's has `zed` or `ops` in it."""
    rig.start_for_org("recording: true")
    ana = await rig.admin("keys", {"developer": "ana", "team": "Web", "daily_usd": 5})
    zed = await rig.admin("keys", {"developer": "zed", "team": "ops", "daily_usd": 7})
    for name in ("web", "ops"):
        await rig.admin("budgets", {"scope": "team", "name": name, "daily_usd": 10})
    await rig.view("record", zed["key"], "POST")
    await rig.exchange(key=ana["key"])
    private = {"x-claude-code-session-id": "zeds-session"}
    await rig.exchange(ask(system="Zeds prompt"), key=zed["key"], headers=private)
    lead = (await token(rig, "lead", team="WEB"))["token"]
    return SimpleNamespace(ana=ana, zed=zed, lead=lead)


@ensureDeferred
async def test_every_route_with_every_role(rig):
    org, router = await two_teams(rig), rig.service.site.router
    gone, gone_token = await rig.admin("keys", {"developer": "cy"}), await token(rig, "admin")
    await rig.admin(f"keys/{gone['id']}/revoke", {})
    await rig.admin(f"tokens/{gone_token['id']}/revoke", {})
    named = {role: (await token(rig, role))["token"] for role in ("admin", "viewer")}
    named |= {"lead": org.lead, "developer": (await token(rig, "developer", "ANA"))["token"]}
    served = {f"{m.decode()} {r}" for r, methods in router.keyed.items() for m in methods}
    served |= {f"{m.decode()} admin/{r}" for r, methods in router.admin.items() for m in methods}
    assert served <= ACCESS.keys()
    strangers = None, gone["key"], gone_token["token"], "pf-never-issued"
    seen = b""

    async def status(key, method, path):
        nonlocal seen
        reply = await call(rig, key, path, {} if method == "POST" else None, method)
        seen += reply.body
        if key in (org.ana["key"], named["lead"], named["developer"]):
            assert not re.search(rb"(?i)\b(zed|ops\b)", reply.body), path
        return reply.status

    for route in sorted(served):
        method, name = route.split()
        if roles.ANYONE in ACCESS[route]:
            continue
        if roles.CREDENTIAL in ACCESS[route]:
            for by in ("developer", "team", "session", "turn&session=zeds-session"):
                for key in (*strangers, rig.token, *named.values(), org.ana["key"]):
                    expected = 401 if key in strangers else 200
                    assert await status(key, method, f"{name}?by={by}") == expected, route
            continue
        if not name.startswith("admin/"):
            path = f"{name}?session=zeds-session"
            for key in (*strangers, rig.token, *named.values()):
                assert await status(key, method, path) == 401, route
            fine = (404,) if name == "engine" else (200, 400, 409)
            assert await status(org.ana["key"], method, path) in fine, route
            continue
        path = name.replace("*", gone["id"])
        for key in (*strangers, KEY, ORG_KEY, rig.token[:-1]):
            assert await status(key, method, path) == (403 if key else 401), route
        for role, key in (*named.items(), ("admin", rig.token), ("developer", org.ana["key"])):
            may = role == "admin" or route.replace("admin/", "") in MAY[role]
            expected = (200, 400, 404, 409) if may else (403,)
            assert await status(key, method, path) in expected, (route, role)
    for path in ("/v1/messages", "/v1/messages/count_tokens", "/v1/models"):
        for key in (*strangers, rig.token, *named.values()):
            assert await status(key, "GET" if "models" in path else "POST", path) == 401
    assert (rig.upstream.count, b"Zeds prompt" in seen) == (2, False)
    assert len((await rig.view("notes", org.zed["key"])).json()["lineages"]) == 1

    secrets = [org.ana["key"], org.zed["key"], gone["key"], *named.values(), rig.token]
    seen += (repr(rig.events) + await rig.scrape()).encode()
    await rig.stop()
    (rig.folder / "state/admin.token").unlink()
    for secret in (*secrets, KEY, ORG_KEY):
        assert secret.encode() not in seen + stored_bytes(rig)


@ensureDeferred
async def test_a_route_that_is_not_in_the_table_is_refused_to_all(rig, monkeypatch):
    key = await rig.start_for_org().issue()
    monkeypatch.setattr(roles, "ACCESS", {})
    for route, secret in (("admin/keys", rig.token), ("stats", key), ("health", None)):
        assert (await call(rig, secret, route)).status == 403
    assert (await call(rig, key, "/v1/messages", {})).status == 403


@pytest.mark.both_stores
@ensureDeferred
async def test_a_lead_reads_one_team_and_a_developer_their_own(rig):
    org = await two_teams(rig)
    await rig.exchange(key=await rig.issue("bo", team="web"))
    await rig.admin("keys", {"developer": "zed"})  # so that the newest of everything is not theirs
    await rig.exchange(key=org.zed["key"])

    async def read(key, route):
        reply = await call(rig, key, f"admin/{route}")
        assert reply.status == 200 and b"zed" not in reply.body, reply.body
        return reply.json()

    for key, people in ((org.lead, {"ana", "bo"}), (org.ana["key"], {"ana"})):
        for by in (*BY, "day,team"):
            assert sum(r["requests"] for r in await read(key, f"report?by={by}")) == len(people)
        assert {r["developer"] for r in await read(key, "keys")} == people
        assert {r["developer"] for r in (await read(key, "export"))["rows"]} == people
        assert len(await read(key, "ledger?limit=1")) == 1
        assert (await read(key, "timeline?by=developer"))[-1]["cost_usd"].keys() == people
    assert {r["name"] for r in await read(org.lead, "budgets")} == {"Web", "ana"}
    assert [e["action"] for e in await read(org.lead, "audit?limit=1")] == ["key_added"]
    assert await read(org.lead, "report?team=WEB&developer=zed") == []
    for key, route in ((org.lead, "saving?team=ops"), (org.ana["key"], "ledger?developer=bo")):
        assert b"reads only" in (await call(rig, key, f"admin/{route}")).body

    await rig.admin("budgets", {"scope": "developer", "name": "ana", "team": "ops"})
    (left,) = await read(org.lead, "audit?limit=1")
    assert (left["was"], left["details"]) == ({"team": "Web"}, {"team": "ops"})


def test_drift_is_read_for_one_team(stores):
    stores.accounts.open(SATURDAY)
    rows = [row(n, at=SATURDAY, developer=n, team=n, cause="cold_start") for n in ("Web", "ops")]
    stores.accounts.write({each.id: each for each in rows})
    found = stores.reports.starts(SATURDAY, {"team": "web"})
    assert [each.developer for each in found] == ["Web"]


def as_lead(operation):
    keys = [
        Key("key-ana", "ana", (Hash("a"),)),
        Key("key-zed", "zed", (Hash("z"),), revoked_at=1),
        Key("key-boss", "boss", (Hash("b"),), role="admin"),
        Key("key-sealed", "ana", (Hash("s"),), team="web", sealed=True),
    ]
    teams = {"ana": "web", "boss": "web", "zed": "ops", "Paola": "ops", "loner": None}
    members = [Member("developer", name, team) for name, team in teams.items()]
    members += [Member("team", "web", daily_usd=10, monthly_tokens=500), Member("team", "ops")]
    config = Tenancy(developers={"filer": Developer(team="web", granted_ids=("file-1",))})
    directory = Directory(config, Registry().after(Change(keys, members), b""), b"", b"t")
    admin = Admin(directory, SATURDAY, Actor("lena", "lead", "web"))
    operation(admin)
    return admin.finished()


def add(name, **settings):
    return lambda admin: KeyAdmin(admin).add(NewKey(name, **settings))


def set_(scope, name, **settings):
    return lambda admin: admin.set(scope, name, settings)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (set_("team", "WEB", daily_usd=11), "cannot raise or lift"),
        (set_("team", "web", monthly_tokens=None), "cannot raise or lift"),
        (set_("team", "ops", daily_usd=1), "no other team"),
        (set_("organisation", "", daily_usd=1), "no other team"),
        (set_("developer", "ana", daily_usd=11), "above the team's budget, 10"),
        (set_("developer", "ana", monthly_usd=311), "above the team's budget, 310"),
        (add("new", daily_tokens=501), "above the team's budget, 500"),
        (set_("developer", "ana", team="ops"), "no other team"),
        (set_("developer", "ana", team=None), "cannot move"),
        (set_("developer", "ZED", team="web"), "taken outside"),
        (set_("developer", "nobody", daily_usd=1), "Choose from: filer, ana, boss."),
        (add("new", team="w\u0435b"), "no other team"),
        *(
            (add(name), "taken outside")
            for name in ("Zed", "loner", "z\u0435d", "ze\u200bd", "\uff5aed", "Pa0Ia", "z\u00e9d.")
        ),
        *((add(name), "taken outside") for name in ("own-0123456789abcdef", "(probe)", "\u3164")),
        (add("ana", key="sk-" + "a" * 32), "Only an admin"),
        (add("filer"), "opens the files"),
        (lambda admin: KeyAdmin(admin).rotate("key-ana", Rotation()), "owner's prompts"),
        (lambda admin: KeyAdmin(admin).rotate("key-boss", Rotation()), "with the role admin"),
        (lambda admin: KeyAdmin(admin).revoke("key-boss"), "with the role admin"),
        (lambda admin: KeyAdmin(admin).revoke("key-zed"), "no key with that id"),
        (lambda admin: KeyAdmin(admin).revoke("own-0123456789abcdef"), "no key with that id"),
    ],
)
def test_what_a_lead_cannot_do(operation, message):
    with pytest.raises(Refusal) as refused:
        as_lead(operation)
    assert message in refused.value.message and "ops" not in refused.value.message


@pytest.mark.parametrize(
    "operation",
    [
        set_("team", "web", daily_usd=9),
        set_("developer", "ANA", daily_usd=10),
        add("new", daily_usd=10),
        add("boss"),
        lambda admin: KeyAdmin(admin).revoke("key-ana"),
        lambda admin: KeyAdmin(admin).rotate("key-sealed", Rotation()),
    ],
)
def test_what_a_lead_can_do(operation):
    change = as_lead(operation)
    assert {(event.actor, event.teams) for event in change.events} == {("lena", ("web",))}
    assert all(key.role == "developer" and (key.sealed or key.revoked_at) for key in change.keys)


@ensureDeferred
async def test_a_lead_cannot_escape_by_import(rig):
    org = await two_teams(rig)
    before = await rig.admin("audit")
    for line in (
        {"developer": "ZED"},
        {"developer": "zed", "team": "web"},
        {"developer": "ana", "team": "ops"},
        {"developer": "ana", "daily_usd": 11},
        {"developer": "ana", "expires": "2030-01-01"},
        {"developer": "new", "key": org.zed["key"]},
    ):
        route = "admin/import?allow_raises=true"
        reply = await call(rig, org.lead, route, [{"developer": "fine"}, line])
        assert (reply.status, org.zed["id"].encode() in reply.body) == (403, False), line
    assert await rig.admin("audit") == before
    assert (await call(rig, org.lead, "admin/import", [{"developer": "fine"}])).status == 200
    assert [k["team"] for k in await rig.admin("keys") if k["developer"] == "fine"] == ["Web"]


@ensureDeferred
async def test_a_lead_learns_no_name_by_an_address_and_stops_no_higher_token(rig):
    org = await two_teams(rig)
    await rig.admin("import", [{"developer": "zed", "email": "z@x.org"}])
    for route, body in (
        ("import", [{"developer": "new", "email": "z@x.org"}]),
        ("import", [{"developer": "z@x.org", "status": "left"}]),
        ("keys", {"developer": "z@x.org"}),
        ("budgets", {"scope": "developer", "name": "z@x.org", "daily_usd": 1}),
    ):
        reply = await call(rig, org.lead, f"admin/{route}", body)
        assert (reply.status, "zed" in reply.json()["error"]["message"]) == (403, False)

    await token(rig, "admin", "ana")
    assert (await call(rig, org.lead, "admin/stop", {"developer": "ana"})).status == 403
    await call(rig, org.lead, "admin/keys", {"developer": "bo"})
    listed = await call(rig, org.lead, "admin/import?missing=stop", [{"developer": "bo"}])
    assert [row["status"] for row in listed.json()] == ["active", "active"]


@ensureDeferred
async def test_a_lead_adds_a_newcomer_whose_default_budget_is_above_the_teams(rig):
    rig.start_for_org("newcomers: {monthly_usd: 300}\nteams: {web: {monthly_usd: 200}}")
    lead = (await token(rig, "lead", team="web"))["token"]
    for more, status in (({"monthly_usd": 301}, 403), ({}, 200)):
        assert (await call(rig, lead, "admin/keys", {"developer": "bo"} | more)).status == status


@ensureDeferred
async def test_a_key_from_a_lead_shows_no_prompt_and_works_only_in_their_team(rig):
    rig.emulate()
    await rig.start_for_org("recording: true").issue(team="web")
    lead = (await token(rig, "lead", team="web"))["token"]
    made = (await call(rig, lead, "admin/keys", {"developer": "ana"})).json()
    agent = session()
    await rig.play(agent.step(0), authorization=made["key"])
    agent.effort = "max"
    await rig.play(agent.step(0), authorization=made["key"])
    for route in ("doctor", "notes", "record", "recording"):
        assert b"A team lead issued" in (await rig.view(route, made["key"])).body
    assert (await rig.view("record", made["key"], "POST")).status == 403
    turn = (await rig.view("turns?session=s1", made["key"])).json()[1]
    (held,) = (
        f
        for f in rig.part("RunningTotals").of(made["id"]).diagnoses.findings().values()
        if f["now"]
    )
    assert (turn["cause"], turn["now"], held["now"]) == ("effort_changed", None, "max")
    await rig.admin("budgets", {"scope": "developer", "name": "ana", "team": "ops"})
    assert b"is suspended" in (await rig.view("stats", made["key"])).body


@ensureDeferred
async def test_a_token_expires_is_no_key_and_stays_revoked_after_a_restore(rig):
    rig.start_for_org()
    brief, gone = await token(rig, "viewer", expires="2026-12-26"), await token(rig, "admin")
    assert await rig.admin("keys") == []
    await rig.admin(f"keys/{gone['id']}/rotate", {}, 404)
    await rig.admin("keys", {"developer": "ana", "key": gone["token"]}, 409)
    await rig.admin("tokens", {"name": "l", "role": "lead"}, 400)
    await rig.admin("tokens", {"name": "l", "role": "lead", "team": "none"}, 404)
    back_up(rig.folder / "state", rig.folder / "backup")
    await rig.admin(f"tokens/{gone['id']}/revoke", {})
    await rig.stop()
    for path in rig.folder.glob("state/accounts.db*"):
        path.unlink()
    shutil.copy(rig.folder / "backup", rig.folder / "state/accounts.db")
    rig.start_for_org()
    assert b"is revoked" in (await call(rig, gone["token"], "admin/keys")).body
    assert (await call(rig, brief["token"], "admin/keys")).status == 200
    await rig.pause(12 * 3600)
    assert b"is expired" in (await call(rig, brief["token"], "admin/keys")).body
    assert [each["status"] for each in await rig.admin("tokens")] == ["expired", "revoked"]
