"""The management views as the server draws them: who is offered what, and the tables."""

import csv
import html
import io
import json
import re
from urllib.parse import urlencode

from pytest_twisted import ensureDeferred

from permafrost.page.management.offers import Offers
from permafrost.tenants.records import Hash, Key, Member, Person
from tests.support.actors import admin_of, call, token

CONFIG = """
keys: {ci: {developer: bot, key: pf-declared-in-the-config}}
developers: {bot: {team: web, daily_usd: 3}}
"""
FORM = re.compile(r'<form [^>]*data-post="admin/([^"]+)"([^>]*)>')


async def drawn(rig, key, status=200, /, **place):
    reply = await rig.view(f"page/view?{urlencode({'place': urlencode(place)})}", key)
    assert reply.status == status, reply.body
    return reply.body.decode()


async def offered(rig, key, /, **place):
    return {route.split("/")[-1] for route, _ in FORM.findall(await drawn(rig, key, **place))}


async def exported(rig, key, route):
    body = (await call(rig, key, f"admin/{route}")).body
    return list(csv.DictReader(io.StringIO(body.decode("utf-8-sig"))))


@ensureDeferred
async def test_each_role_is_offered_only_what_it_can_do_to_each_key(rig):
    rig.start_for_org(CONFIG)
    plain, gone = [await rig.admin("keys", {"developer": "ana", "team": "web"}) for _ in "12"]
    await rig.admin(f"keys/{gone['id']}/revoke", {})
    await rig.admin(f"keys/{plain['id']}/rotate", {})
    lead = (await token(rig, "lead", team="web"))["token"]
    viewer = (await token(rig, "viewer"))["token"]
    sealed = (await call(rig, lead, "admin/keys", {"developer": "bo"})).json()
    usual = {"rotate", "expiry", "revoke"}
    for key, for_admin, for_lead in (
        (plain["id"], usual | {"end-overlap"}, {"revoke"}),
        (sealed["id"], usual, usual),
        (gone["id"], set(), set()),
        ("ci", set(), set()),
    ):
        found = [await offered(rig, who, view="keys", key=key) for who in (rig.token, lead, viewer)]
        assert found == [for_admin, for_lead, set()]
    for who in (viewer, plain["key"]):
        assert await offered(rig, who, view="keys") == set()
    for name, for_admin in (("ana", {"move", "stop"}), ("bot", {"stop"})):
        place = {"view": "people", "developer": name}
        found = [await offered(rig, who, **place) for who in (rig.token, lead, viewer)]
        assert found == [for_admin, {"stop"}, set()]
    await rig.admin("stop", {"developer": "ana"})
    assert await offered(rig, lead, view="people", developer="ana") == set()
    assert "resume" in await offered(rig, rig.token, view="people", developer="ana")


def test_a_signed_in_key_is_not_offered_rotation_nor_its_holder_a_move():
    key = Key("key-1", "ana", (Hash("a", 99),), person=Person("issuer", "1", "web"))
    admin = admin_of(ana := Member("developer", "ana", "web"), keys=[key])
    offers = Offers(admin.directory, admin.actor, 0)
    assert [name for name, works in offers.for_key(key).items() if works] == ["expiry", "revoke"]
    assert [name for name, result in offers.for_person(ana).items() if result] == ["stop"]


@ensureDeferred
async def test_a_budget_is_offered_unless_the_config_or_the_role_forbids_it(rig):
    rig.start_for_org(CONFIG)
    await rig.admin("budgets", {"scope": "team", "name": "web", "monthly_tokens": 900})
    lead = (await token(rig, "lead", team="web"))["token"]

    async def choices(key, scope, name):
        page = await drawn(rig, key, view="budgets", scope=scope, name=name)
        bodies = (
            html.unescape(rest.split('data-json="')[1].split('"')[0])
            for _, rest in FORM.findall(page)
        )
        lifts = [name for body in bodies for name in json.loads(body) if "_" in name]
        return len(re.findall(r'<input name="(?:daily|monthly)_', page)), lifts

    assert await choices(rig.token, "developer", "bot") == (3, [])
    assert await choices(rig.token, "team", "web") == (4, ["monthly_tokens"])
    assert await choices(lead, "team", "web") == (4, [])
    assert await choices((await token(rig, "viewer"))["token"], "team", "web") == (0, [])


@ensureDeferred
async def test_a_lead_and_a_developer_see_nothing_of_another_team(rig):
    ana = await rig.start_for_org().issue("ana", team="web", daily_usd=1)
    zed = await rig.admin("keys", {"developer": "zed", "team": "ops", "daily_usd": 2})
    lead = (await token(rig, "lead", team="web"))["token"]
    for key, views in ((lead, ("keys", "people", "budgets", "audit")), (ana, ("keys", "budgets"))):
        for view in views:
            text = await drawn(rig, key, view=view) + str(await exported(rig, key, f"{view}.csv"))
            assert re.search(r"\bana\b", text) and not re.search(r"\b(zed|ops)\b", text)
        await drawn(rig, key, 404, view="keys", key=zed["id"])
        await drawn(rig, key, 404, view="people", developer="zed")
        for scope, name in (("team", "ops"), ("developer", "zed"), ("organisation", "")):
            await drawn(rig, key, 404, view="budgets", scope=scope, name=name)
    await drawn(rig, ana, 404, view="audit")


@ensureDeferred
async def test_a_table_is_sorted_searched_and_paged_and_its_export_is_whole(rig):
    listed = [{"developer": f"dev{n:03}", "daily_tokens": 1000 - n} for n in range(120)]
    await rig.start_for_org().admin("import", [*listed, {"developer": "=1+1 <b>"}])
    place = {"view": "budgets", "sort": "limit", "order": "asc", "search": "DEV0", "offset": 50}
    page = await drawn(rig, rig.token, **place)
    assert re.findall(r">dev(\d+)<", page) == [f"{n:03}" for n in range(49, -1, -1)]
    rows = await exported(rig, rig.token, "budgets.csv?sort=limit&order=asc&search=DEV0")
    assert [row["limit"] for row in rows] == [str(n) for n in range(901, 1001)]
    for view in ("keys", "people", "budgets", "audit"):
        page = await drawn(rig, rig.token, view=view, search="1+1")
        assert "=1+1 &lt;b&gt;" in page and "<b>" not in page
        assert (
            "'=1+1 <b>" in (await exported(rig, rig.token, f"{view}.csv?search=1%2B1"))[0].values()
        )


@ensureDeferred
async def test_the_audit_tells_a_change_in_words_with_the_newest_first(rig):
    await rig.start_for_org().issue(daily_usd=5)
    await rig.admin("budgets", {"scope": "developer", "name": "ana", "daily_usd": None})
    newest = (await exported(rig, rig.token, "audit.csv"))[0]
    assert (newest["action"], newest["changes"]) == (
        "Developer changed",
        "daily budget in dollars: 5 \u2192 none",
    )
