"""Joiners and leavers: stopping a person, importing a list, and another gateway's keys."""

import hashlib
import json
import threading
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThread

from permafrost.config.schema import Config
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.providers.settings import Upstream
from permafrost.store.stores import stores_for
from permafrost.tenants import roster, sign_in, wording
from permafrost.tenants.admin import Admin
from permafrost.tenants.holders import Holders
from permafrost.tenants.importing import Import
from permafrost.tenants.keys import TOKEN_PREFIX
from permafrost.tenants.records import Change, Hash, Key, Member, Person
from permafrost.tenants.roles import the_service
from permafrost.tenants.routing import upstream_for
from permafrost.tenants.settings import Policy
from permafrost.tenants.sign_in_settings import Membership
from tests.support.processes import BIN, NOWHERE, run
from tests.support.rig import ORG_KEY

LITELLM = "sk-Ab3_dEf-gH1jK2mN4pQ5rS"
HASH = hashlib.sha256(LITELLM.encode()).hexdigest()
OWN = "sk-" + "0123456789abcdef" * 2
DEEPSEEK = "https://api.deepseek.com/anthropic"
DECLARED = "pf-declared-in-the-config"
HR = "Name,Work Email,Department,Status,daily_usd\n"
ANA = "Ana Silva,ana@x.org,Web,Active,25\n"


async def bring(rig, text, query="", status=200):
    return await rig.admin(f"import?{query}", roster.read(text.encode()).rows, status)


async def answers(rig, *secrets):
    return [(await rig.view("stats", key)).status for key in secrets]


def actions(results):
    return [(r["developer"], r["team"], r["action"]) for r in results]


async def budgets(rig):
    return {row["name"]: row["limit_usd"] for row in await rig.admin("budgets")}


@pytest.mark.both_stores
@ensureDeferred
async def test_one_command_stops_every_kind_of_key_and_another_undoes_it(rig):
    rig.start_for_org(f"keys: {{ci: {{developer: Ana Silva, key: {DECLARED}}}}}")
    await bring(rig, HR + ANA)
    theirs = [await rig.issue("ana silva"), LITELLM, OWN, DECLARED]
    for key in (LITELLM, OWN):
        await rig.admin("keys", {"developer": "Ana Silva", "key": key})
    other = await rig.issue("bo")
    assert len((await rig.admin("stop", {"developer": "ANA@x.org"}))["keys"]) == 4
    assert await answers(rig, *theirs, other) == [401] * 4 + [200]
    assert "is stopped" in await rig.admin("keys", {"developer": "ana@x.org"}, 409)
    assert (await bring(rig, HR + ANA))[0]["status"] == "stopped"
    assert "mean 'bo'" in await rig.admin("stop", {"developer": "boo"}, 404)
    await rig.admin("resume", {"developer": "Ana Silva"})
    assert await answers(rig, *theirs) == [200] * 4
    trail = [(e["action"], e["was"], e["details"]) for e in await rig.admin("audit")]
    assert trail[-2:] == [
        ("developer_stopped", {"status": "active"}, {"status": "stopped"}),
        ("developer_resumed", {"status": "stopped"}, {"status": "active"}),
    ]


async def post(rig, token, route, body):
    path = f"/permafrost/admin/{route}"
    return await (await rig.send(json.dumps(body).encode(), path, key=token["token"])).reply()


async def token_from(rig, issuer, name, role="admin", **more):
    return (await post(rig, issuer, "tokens", {"name": name, "role": role, **more})).json()


async def working(rig, *tokens):
    return [(await rig.view("admin/keys", token["token"])).status == 200 for token in tokens]


@pytest.mark.parametrize("how", ["stop", "import"])
@ensureDeferred
async def test_every_token_that_a_leaver_may_have_seen_stops_and_no_key_of_another(rig, how):
    rig.start_for_org()
    kim = await rig.admin("tokens", {"name": "kim@x.org", "role": "admin"})
    lee = await token_from(rig, kim, "lee")
    script = await token_from(rig, lee, "script", "viewer")
    await rig.admin(f"tokens/{(await token_from(rig, kim, 'old'))['id']}/revoke", {})
    other_lee = await rig.admin("tokens", {"name": "lee", "role": "admin"})
    unseen = other_lee, await token_from(rig, other_lee, "script", "viewer")
    bo, cy = [(await post(rig, kim, "keys", {"developer": name})).json() for name in ("bo", "cy")]
    await rig.admin(f"keys/{cy['id']}/rotate", {"overlap_hours": 0})
    assert (await post(rig, kim, "stop", {"developer": "kim@x.org"})).status == 409
    for _ in range(2):  # the first answer may have been lost
        if how == "stop":
            result = await rig.admin("stop", {"developer": "KIM@x.org"})
        else:
            (result,) = await bring(rig, HR + "Kim Lee,kim@x.org,Ops,Terminated,")
        assert [token["id"] for token in result["tokens"]] == [lee["id"], script["id"]]
        assert result["issued"] == [bo["id"]]
        assert await working(rig, kim, lee, script, *unseen) == [False] * 3 + [True] * 2
        assert await answers(rig, bo["key"]) == [200]
    (event,) = (e for e in await rig.admin("audit") if e["action"] == "developer_stopped")
    assert event["details"]["tokens"] == [lee["id"], script["id"]]
    assert "is stopped" in await rig.admin("tokens", {"name": "kim@x.org", "role": "viewer"}, 409)
    await rig.admin(f"tokens/{script['id']}/revoke", {})
    resumed = await rig.admin("resume", {"developer": "kim@x.org"})
    assert [token["id"] for token in resumed["tokens"]] == [lee["id"]]
    assert await working(rig, kim, lee, script) == [True, True, False]


@pytest.mark.parametrize("how", ["stop", "import"])
@ensureDeferred
async def test_a_stop_ends_the_callers_own_token_only_if_told_or_unattended(rig, how):
    rig.start_for_org()
    lee = await token_from(rig, await rig.admin("tokens", {"name": "kim", "role": "admin"}), "lee")
    refused = await post(rig, lee, "stop", {"developer": "kim"})
    assert (refused.status, await working(rig, lee)) == (409, [True])
    if how == "stop":
        told = (await post(rig, lee, "stop", {"developer": "kim", "allow_own_token": True})).json()
    else:
        (told,) = (await post(rig, lee, "import", [{"developer": "kim", "status": "left"}])).json()
    ended, mine = wording.left_behind(told)
    assert (f"{lee['id']} (lee, admin)" in ended, "the token that you used" in mine) == (True, True)
    assert await working(rig, lee) == [False]


@ensureDeferred
async def test_a_lead_cannot_end_an_admins_token_by_stopping_its_issuer(rig):
    await rig.start_for_org().admin("keys", {"developer": "kim", "team": "web"})
    kim = await rig.admin("tokens", {"name": "kim", "role": "admin"})
    lee = await token_from(rig, kim, "lee")
    await rig.admin(f"tokens/{kim['id']}/revoke", {})
    lead = await rig.admin("tokens", {"name": "lena", "role": "lead", "team": "web"})
    assert (await post(rig, lead, "stop", {"developer": "kim"})).status == 403
    assert await working(rig, lee) == [True]


@ensureDeferred
async def test_a_token_stays_stopped_with_its_issuer_after_a_restore(rig):
    rig.start_for_org()
    lee = await token_from(rig, await rig.admin("tokens", {"name": "kim", "role": "admin"}), "lee")
    await rig.stop()
    backup = (store := rig.folder / "state/accounts.db").read_bytes()
    assert await working(rig.start_for_org(), lee) == [True]
    await rig.admin("stop", {"developer": "kim"})
    await rig.stop()
    store.write_bytes(backup)
    assert await working(rig.start_for_org(), lee) == [False]


def test_a_token_that_was_issued_from_a_sign_in_stops_with_its_address():
    person = Person("issuer", "1", addresses=("Kim@x.org",))
    signed_in = Key("key-1", "Kim Lee", role="admin", person=person)
    token = Key(f"{TOKEN_PREFIX}1", "script", issued_by="Kim Lee", issued_with=signed_in.id)
    for name, stops in (("kim@x.org", True), ("kim lee", True), ("kim", False)):
        holders = Holders([token, signed_in], [Member("developer", name, stopped_at=1)], ())
        assert holders.stops(token) == stops


@ensureDeferred
async def test_an_address_stands_for_its_developer_and_makes_no_second_one(rig):
    await bring(rig.start_for_org(), HR + ANA)
    assert (await rig.admin("keys", {"developer": "ana@x.org"}))["developer"] == "Ana Silva"
    await rig.admin("budgets", {"scope": "developer", "name": "ANA@x.org", "daily_usd": 3})
    assert await budgets(rig) == {"Ana Silva": 3}


@ensureDeferred
async def test_the_service_answers_while_an_import_is_worked_out(rig, monkeypatch):
    key = await rig.start_for_org().issue("bo")
    began, answered = threading.Event(), threading.Event()

    def slow(*arguments, run=Import.run):
        began.set()
        assert answered.wait(10)
        return run(*arguments)

    monkeypatch.setattr(Import, "run", slow)
    importing = Deferred.fromCoroutine(bring(rig, HR + ANA))
    await deferToThread(began.wait, 10)
    await rig.exchange(key=key)
    answered.set()
    assert actions(await importing) == [("Ana Silva", "Web", "added")]


@pytest.mark.parametrize("resumed_at", [None, 2])
def test_a_store_that_goes_back_brings_back_only_one_who_was_resumed(tmp_path, resumed_at):
    ana = Member("developer", "ana")
    with closing(stores_for(Config(state_dir=tmp_path))) as stores:
        store = stores.accounts
        version = store.apply(
            Change(members=[replace(ana, stopped_at=1)]), store.open(0).registry.version
        )
        store.revocations.note = lambda *_: None  # as if another hand had written the store
        store.apply(Change(members=[replace(ana, resumed_at=resumed_at)]), version)
    with closing(stores_for(Config(state_dir=tmp_path))) as stores:
        (found,) = stores.accounts.open(3).registry.members.values()
    assert found.stopped_at == (None if resumed_at else 1)


@ensureDeferred
async def test_a_newcomer_gets_the_default_budget_and_nobody_else_does(rig):
    await rig.start_for_org().issue("old")
    rig.write_config("newcomers: {daily_usd: 5}\ndevelopers: {vip: {daily_usd: 90}}")
    await rig.admin("reload", {})
    for name in ("old", "new", "vip"):
        await rig.issue(name)
    await bring(rig, "name,daily_usd\nlisted,\ngiven,0")
    assert await budgets(rig) == {"new": 5, "vip": 90, "listed": 5, "given": 0}


@ensureDeferred
async def test_a_dry_run_shows_what_the_real_one_does_and_stores_nothing(rig):
    rig.start_for_org()
    await bring(rig, HR + ANA + "Bo,bo@x.org,Web,Active,\nCy,cy@x.org,Web,Active,\n")
    before = await rig.admin("keys"), await rig.admin("audit")
    text = HR + "Ana Costa,ana@x.org,Ops,Active,30\nBo,bo@x.org,Web,Terminated,\n"
    text += "Di,di@x.org,Old Team,Terminated,\nEd,ed@x.org,Web,Pre-hire,\nFay,f@x.org,Web,Active,"
    dry = await bring(rig, text, "dry_run=true&missing=stop")
    assert (await rig.admin("keys"), await rig.admin("audit")) == before
    real = await bring(rig, text, "missing=stop")
    assert actions(dry) == actions(real)
    assert [(r["action"], r["status"], bool(r["key"])) for r in real] == [
        ("changed", "active", False),
        ("stopped", "stopped", False),
        *[("skipped", None, False)] * 2,
        ("added", "active", True),
        ("missing", "stopped", False),
    ]
    changes = {"team": {"old": "Web", "new": "Ops"}, "daily_usd": {"old": 25, "new": 30}}
    assert (dry[0]["changes"], dry[4]["key"]) == (changes, None)
    statuses = [key["status"] for key in await rig.admin("keys")]
    assert statuses == ["active", "stopped", "stopped", "active"]


@ensureDeferred
async def test_a_wrong_or_partial_list_stops_nobody(rig):
    rig.start_for_org()
    await bring(rig, "name\na\nb\nc\nd")
    assert "has nobody" in await rig.admin("import?missing=stop&max_stops=9", [], 409)
    assert "has nobody" in await bring(rig, "name\nx\ny", "missing=stop", 409)
    assert "--max-stops 2" in await bring(rig, "name\na\nb", "missing=stop", 409)
    assert [key["status"] for key in await rig.admin("keys")] == ["active"] * 4
    await bring(rig, "name\na\nb", "missing=stop&max_stops=2")
    assert [key["status"] for key in await rig.admin("keys")] == ["active"] * 2 + ["stopped"] * 2


@pytest.mark.parametrize("first", [HR + ANA, "name,team\nAna Silva,Web"])
@ensureDeferred
async def test_two_people_of_one_name_are_told_apart(rig, first):
    rig.start_for_org()
    await bring(rig, first)
    assert "--allow-moves" in await bring(rig, "name,team\nAna Silva,Ops", status=409)
    both = HR + "Ana Silva,ana2@x.org,Ops,Active,\nAna Silva,ana3@x.org,Ops,Terminated,\n" + ANA
    await bring(rig, both)
    assert [r["action"] for r in await bring(rig, both)] == ["unchanged", "skipped", "unchanged"]
    assert [(k["developer"], k["team"], k["status"]) for k in await rig.admin("keys")] == [
        ("Ana Silva", "Web", "active"),
        ("ana2@x.org", "Ops", "active"),
    ]


@ensureDeferred
async def test_a_lowered_budget_stays_until_the_import_is_told_to_raise_it(rig):
    rig.start_for_org()
    await bring(rig, HR + ANA)
    await rig.admin("budgets", {"scope": "developer", "name": "Ana Silva", "daily_usd": 2})
    (found,) = await bring(rig, HR + ANA)
    assert found["kept"] == {"daily_usd": {"kept": 2, "listed": 25}}
    assert await budgets(rig) == {"Ana Silva": 2}
    await bring(rig, HR + ANA, "allow_raises=true")
    assert await budgets(rig) == {"Ana Silva": 25}


@ensureDeferred
async def test_a_slip_makes_no_team_even_in_the_first_list(rig):
    rig.start_for_org()
    text = "name,team\na,Platfrom Engineering\nb,Platform Engineering\nc,Platform Engineering"
    assert "a: There is no such team. Did you mean 'Platform" in await bring(rig, text, status=404)
    wrong = "name,team\n" + "".join(f"p{n},t{n}\n" for n in range(501))
    assert "the right column" in await bring(rig, wrong, status=400)
    await bring(rig, "name,team\nb,Platform Engineering\nd,Data Engineering\ne,SRE")
    await rig.admin("keys", {"developer": "a", "team": "Platfrom Engineering"}, 404)
    assert (await bring(rig, "name,team\nf,SWE", "allow_close_teams=true"))[0]["team"] == "SWE"


@pytest.mark.parametrize("how", ["key", "sha256", "token", "config key", "config sha256"])
@ensureDeferred
async def test_a_litellm_key_works_and_never_leaves_the_box(rig, how):
    column, given = how.split()[-1], LITELLM if how.endswith("key") else HASH
    rig.start_for_org(f"keys: {{k: {{developer: a, {column}: '{given}'}}}}" * ("config" in how))
    if "config" not in how:
        for added in (True, False):
            assert (await bring(rig, f"name,{column}\na,{given}"))[0]["added"] == added
    for key, headers in ((LITELLM, {}), (OWN, {"x-litellm-api-key": f"Bearer {LITELLM}"})):
        call = await rig.exchange(key=key, headers=headers)
        assert call.header("authorization") == f"Bearer {ORG_KEY}".encode()
        assert (call.header("x-api-key"), call.header("x-litellm-api-key")) == (None, None)
    assert [(k["kind"], k["status"]) for k in await rig.admin("keys")] == [("issued", "active")]


@pytest.mark.parametrize(
    ("cells", "then"),
    [
        ("2020-01-01 10:11:12.345,f,active", []),
        (",t,active", []),
        (",,terminated", []),
        (",,active", ["revoke"]),
        (",,active", ["rotate"] * 7),
    ],
)
@ensureDeferred
async def test_a_litellm_key_that_no_longer_works_is_not_forwarded_either(rig, cells, then):
    rig.start_for_org()
    (key,) = await bring(rig, f"name,sha256,expires,blocked,status\na,{HASH},{cells}")
    for action in then:
        await rig.admin(f"keys/{key['id']}/{action}", {})
    assert ((await (await rig.send(key=LITELLM)).reply()).status, rig.upstream.count) == (401, 0)


@pytest.mark.parametrize(
    ("upstream", "is_sent"),
    [({}, False), ({"checks_keys": True}, True), ({"url": DEEPSEEK, "checks_keys": True}, False)],
)
def test_a_litellm_key_that_was_never_imported_goes_only_to_a_gateway(upstream, is_sent):
    upstreams = {"deepseek": Upstream(**{"provider": "deepseek", "url": NOWHERE} | upstream)}
    with nullcontext() if is_sent else pytest.raises(Refusal, match="LiteLLM key"):
        assert upstream_for(TO_MESSAGES, Policy(), upstreams, [LITELLM.encode()]) == "deepseek"


@ensureDeferred
async def test_a_developers_keys_cannot_give_two_budgets_and_each_has_its_project(rig):
    rig.start_for_org()
    text = f"name,key,project,daily_usd\na,{LITELLM},Shop,5\na,{DECLARED},,"
    assert "daily_usd 5 and 6" in await bring(rig, f"{text}6", status=409)
    await bring(rig, text)
    await rig.exchange(key=LITELLM)
    assert (await rig.admin("report?by=project"))[0]["project"] == "shop"


@ensureDeferred
async def test_the_command_says_what_it_read_and_what_changes(rig, tmp_path):
    rig.start_for_org()
    await bring(rig, HR + ANA + "Bo,bo@x.org,Web,Active,")
    (tmp_path / "hr.csv").write_text("Work Email;Cost Centre\nana@x.org;Ops\n")
    words = "keys", "import", "hr.csv", "--dry-run", "--column", "Cost Centre=team"
    environ = {
        "PERMAFROST_URL": f"http://127.0.0.1:{rig.port}",
        "PERMAFROST_ADMIN_TOKEN": rig.token,
    }
    done = await deferToThread(run, [BIN / "permafrost", *words], tmp_path, **environ)
    assert done.stderr.splitlines() == [
        "Columns read: 'Work Email' as email, 'Cost Centre' as team",
        "Ana Silva: team Web -> Ops",
        "Bo: not in the file, and still active.",
        "A dry run, so nothing was stored: 1 changed, 1 missing.",
    ]


@ensureDeferred
async def test_one_who_was_imported_signs_in_as_themselves_until_they_are_stopped(rig):
    await bring(rig.start_for_org(), HR + ANA)
    settings = SimpleNamespace(issuer="i", subjects={}, groups={"all": Membership()})
    who = sign_in.Identity("s", "ana@x.org", "", frozenset(["all"]), frozenset())

    def signed_in():
        admin = Admin(rig.part("Accounts").directory, 0, the_service("test"))
        return sign_in.admit(admin, settings, who, Hash("0", 1))

    assert signed_in().developer == "Ana Silva"
    await rig.admin("stop", {"developer": "Ana Silva"})
    assert isinstance(signed_in(), Refusal)


@ensureDeferred
async def test_an_imported_key_is_forwarded_only_if_it_is_a_vendors_or_said_to_be_own(rig):
    chosen = "sk-chosen-by-its-holder"
    text = f"name,key,kind\na,{chosen},\nb,{OWN},\nc,{chosen}-2,own\nd,{OWN[:-1]}0,issued"
    found = await bring(rig.start_for_org(), text)
    assert [row["kind"] for row in found] == ["issued", "own", "own", "issued"]


@pytest.mark.parametrize("header", ["name,notes,team", "name"])
def test_a_cell_that_looks_like_a_header_does_not_replace_the_files_own(header):
    cell = "a;Name;Email;b;c"
    rest = [f"ana,{cell},web", "bo,,web"] if "," in header else [cell, "bo"]
    rows = roster.read("\n".join([header, *rest]).encode()).rows
    assert [row["developer"] for row in rows] == [rest[0].partition(",")[0], "bo"]
