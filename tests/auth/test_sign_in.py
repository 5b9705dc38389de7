"""Sign-in on the real service, against a real OpenID Connect provider."""

import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.auth.tickets import PENDING_S
from permafrost.config.sources import load
from permafrost.settings.reader import ConfigError
from tests.support.browser import CHROMIUM, browser
from tests.support.commands import Machine
from tests.support.processes import NOWHERE, eventually
from tests.support.signing_in import (
    SECRET,
    IdentityProvider,
    Office,
    identity_provider,
    on_the_reactor,
)

HOUR = 3600


@pytest.fixture(scope="session")
def running_provider():
    with identity_provider() as provider:
        yield provider


@pytest.fixture
def office(rig, running_provider):
    made = Office(rig, running_provider)
    running_provider.reset(made.base)
    running_provider.employ("ana", "eng")
    return made


@pytest.fixture
def provider(office):
    return office.provider


def started(text="", **settings):
    """The test runs in a thread, while the reactor serves."""

    def decorate(test):
        @ensureDeferred
        @wraps(test)
        async def run(office, **fixtures):
            await deferToThread(test, office.start(text, **settings), **fixtures)

        return run

    return decorate


def audit(office, action):
    return [line for line in office.admin("audit") if line["action"] == action]


@started()
def test_a_key_expires_and_is_renewed_under_the_same_id(office):
    first = office.sign_in("ana")
    assert (first["developer"], first["team"]) == ("ana@example.com", "Platform")
    office.wait(HOUR - 1)
    assert office.call("stats", key=first["key"])["developer"] == "ana@example.com"
    office.wait(1)
    assert "expired" in office.refusal(401, "stats", key=first["key"])
    assert [key["status"] for key in office.admin("keys")] == ["expired"]

    on_the_reactor(office.rig.stop)
    on_the_reactor(office.rig.start_from_file)
    second = office.renew(first)
    assert second["id"] == first["id"] == office.sign_in("ana")["id"]
    office.call("stats", key=second["key"])
    office.refusal(401, "stats", key=first["key"])
    assert [(line["actor"], line["details"]["subject"]) for line in audit(office, "signed_in")] == [
        ("ana@example.com", "ana")
    ] * 2
    config = office.rig.folder / "c.yaml"
    config.write_text(config.read_text().replace(SECRET, f"{SECRET}-2"))
    office.admin("reload", {})
    eventually(lambda: "client_secret" in json.dumps(office.admin("audit")), 10)
    office.renew(second, 502)
    written = json.dumps(office.admin("audit")) + str(office.rig.events)
    assert not any(text in written for text in (SECRET, first["key"], first["renewal"], "code="))
    rotate = f"admin/keys/{first['id']}/rotate"
    assert "sign-in" in office.refusal(409, rotate, {}, office.rig.token)


@started()
def test_a_token_that_is_not_right_gives_no_key(office, provider):
    for forgery, cause in (
        ({"exp": int(time.time()) - 600}, "expired"),
        ({"aud": "another-client"}, "aud"),
        ({"iss": "https://elsewhere.example"}, "iss"),
        ({"nonce": "another"}, "nonce"),
        ({"stranger": True}, "bad_signature"),
    ):
        provider.control(forge=forgery)
        assert cause in office.sign_in("ana", 502)["error"]["message"]
    provider.control(forge=None, replay=True)
    assert "not valid" in office.sign_in("ana", 502)["error"]["message"]
    assert office.admin("keys") == []

    provider.control(replay=False, forge={})
    issued = office.sign_in("ana")
    for forgery in ({"sub": "bo"}, {"aud": "another-client"}, {"exp": 1}):
        provider.control(forge=forgery)
        issued = office.renew(issued, 502)
        assert "key" not in issued


@started()
def test_a_new_signing_key_is_fetched_at_once_and_the_old_one_is_dropped(office, provider):
    office.sign_in("ana")
    provider.control(signer=1 - provider.control()["signer"])
    office.sign_in("ana")
    provider.control(forge={"stranger": True})
    office.sign_in("ana", 502)


@started()
def test_an_answer_works_once_and_only_for_whoever_began(office):
    mine, theirs = office.answer("ana"), office.answer("ana")
    assert "another sign-in" in office.refusal(
        401, "signin/finish", theirs | {"ticket": mine["ticket"]}
    )
    stolen = mine | {"code": theirs["code"]}  # which PKCE catches
    assert "invalid_grant" in office.refusal(401, "signin/finish", stolen)
    office.refusal(403, "signin/finish", mine, **{"sec-fetch-site": "cross-site"})
    issued = office.call("signin/finish", mine)
    office.refusal(401, "signin/finish", mine)
    office.refusal(401, "signin/renew", {"renewal": mine["ticket"]})
    office.refusal(401, "signin/renew", {"renewal": issued["key"] + "\u00e9"})
    office.refusal(400, "signin/begin", {"port": "evil.example"})
    office.refusal(413, "signin/renew", {"renewal": "x" * 40_000})
    office.refusal(401, "signin/callback?code=1&state=//evil.example")
    late = office.answer("ana")
    office.wait(PENDING_S + 1)
    assert "too old" in office.refusal(401, "signin/finish", late)


@started()
def test_a_refresh_token_works_once_and_not_after_signing_out(office):
    first = office.sign_in("ana")
    office.renew(first)
    office.renew(first, 401)
    third = office.sign_in("ana")
    office.call("signin/end", {"renewal": third["renewal"]})
    office.refusal(401, "stats", key=third["key"])
    office.renew(third, 401)
    assert len(audit(office, "signed_out")) == 1


@started(subjects={"Dee": "subject-d"})
def test_a_person_is_their_subject_and_no_name_takes_over_a_developer(office, provider):
    for name in ("boss@example.com", "Cy", "Dee", "kim@example.com"):
        office.admin("keys", {"developer": name})

    def name_of(subject, **claims):
        provider.employ(subject, "eng", **claims)
        return office.sign_in(subject)["developer"]

    unverified = name_of("a", email="boss@example.com", email_verified=False)
    assert unverified.startswith("boss@example.com (")
    assert name_of("a", email="boss@example.com") == unverified
    assert name_of("k", email="\u212aim@example.com").casefold() != "kim@example.com"
    twins = {name_of(subject, name="Cy", email=None) for subject in "bc"}
    assert len(twins - {"Cy"}) == 2
    assert name_of("boss", email="Boss@example.com") == "boss@example.com"
    assert name_of("successor", email="boss@example.com") != "boss@example.com"
    assert name_of("boss", email="renamed@example.com") == "boss@example.com"
    assert name_of("subject-d") == "Dee"


@started()
def test_groups_are_read_afresh_and_no_group_is_no_entry(office, provider):
    provider.employ("guest", "everyone", "ENG")
    assert "no group" in office.sign_in("guest", 403)["error"]["message"]
    assert office.admin("keys") == []

    first = issued = office.sign_in("ana")
    for groups, standing in (
        (["eng", "leads"], ("lead", "Platform")),
        (["finance"], ("viewer", None)),
        (["data"], ("developer", "Data")),
    ):
        provider.employ("ana", *groups)
        issued = office.renew(issued)
        assert (issued["role"], issued["team"]) == standing
        office.call("admin/rules", key=first["key"], status=200 if "finance" in groups else 403)
    assert {line["was"]["role"] for line in audit(office, "sign_in_changed")} == {
        *("developer", "lead", "viewer")
    }
    provider.employ("ana")
    office.renew(issued, 403)
    office.refusal(401, "stats", key=first["key"])
    assert len(audit(office, "sign_in_refused")) == 2


@started()
def test_whom_an_operator_has_stopped_cannot_sign_in(office, provider):
    provider.employ("cy", "eng", email_verified=False)
    unlinked = office.sign_in("cy")
    office.admin("keys", {"developer": "cy@example.com"})
    office.admin("stop", {"developer": "cy@example.com"})
    office.refusal(401, "stats", key=unlinked["key"])
    office.renew(unlinked, 403)

    issued = office.sign_in("ana")
    office.admin("stop", {"developer": "ana@example.com"})
    office.renew(issued, 403)
    office.sign_in("ana", 403)
    office.admin("resume", {"developer": "ana@example.com"})
    assert office.sign_in("ana")["id"] == issued["id"]
    office.admin(f"keys/{issued['id']}/revoke", {})
    office.renew(issued, 403)
    assert "stopped" in office.sign_in("ana", 403)["error"]["message"]

    old = office.admin("keys", {"developer": "bo@example.com"})
    office.admin(f"keys/{old['id']}/revoke", {})
    for is_verified in (True, False):
        provider.employ("bo", "eng", email_verified=is_verified)
        office.sign_in("bo", 403)

    office.wait(1)
    office.admin("keys", {"developer": "ana@example.com"})
    assert office.sign_in("ana")["developer"] == "ana@example.com"
    office.renew(issued, 403)


@started()
def test_an_address_that_is_not_verified_stops_its_holder_but_not_for_a_lead(office, provider):
    provider.employ("fin", "finance", email_verified=False)
    provider.employ("lee", "leads")
    fin, lead = office.sign_in("fin")["key"], office.sign_in("lee")["key"]
    them = {"developer": "fin@example.com"}
    office.refusal(403, "admin/keys", them, lead)
    office.refusal(404, "admin/stop", them, lead)
    for route, status in (("stop", 401), ("resume", 200)):
        office.admin(route, them)
        office.call("stats", key=fin, status=status)


@started(trust_email=True)
def test_an_import_hands_out_no_key_and_stops_one_who_has_yet_to_renew(office, provider):
    rows = [{"developer": n.title(), "email": f"{n}@example.com"} for n in ("ana", "bo", "cy")]
    assert {(r["action"], r["key"]) for r in office.admin("import", rows)} == {("added", None)}
    assert office.admin("import?issue_keys=true", rows[2:])[0]["key"]
    provider.employ("bo", "eng", email_verified=False)
    ana, bo = office.sign_in("ana"), office.sign_in("bo")
    assert (ana["developer"], bo["developer"]) == ("Ana", "Bo")
    office.wait(HOUR)
    office.admin("import?missing=stop", rows[1:])
    office.renew(ana, 403)
    office.renew(bo)


@started()
def test_while_the_provider_is_down_keys_work_and_no_refresh_token_is_lost(office, provider):
    issued = office.sign_in("ana")
    provider.control(down="/")
    on_the_reactor(office.rig.stop)
    on_the_reactor(office.rig.start_from_file)
    assert "cannot be reached" in office.renew(issued, 502)["error"]["message"]
    office.refusal(502, "signin/begin", {})
    office.call("stats", key=issued["key"])
    provider.control(down="/me")  # which is asked once the token has been spent
    halfway = office.renew(issued, 502)
    provider.control(down="")
    assert office.renew(halfway)["id"] == issued["id"]


@started()
def test_the_commands_sign_in_renew_once_for_many_sessions_and_sign_out(office, provider, tmp_path):
    machine, stored = Machine(tmp_path, NOWHERE), tmp_path / ".permafrost/login.json"
    del machine.environ["PERMAFROST_PORT"]
    assert "as ana@example.com (developer, Platform)" in office.login(tmp_path, "ana", [])
    first = json.loads(stored.read_text())["key"]

    seen = machine.wrap(ANTHROPIC_AUTH_TOKEN=first, ANTHROPIC_BASE_URL=office.base)
    helper = seen["flag"]["apiKeyHelper"]
    assert first not in json.dumps(seen)
    assert json.loads(machine("env", "--format", "settings").stdout)["apiKeyHelper"] == helper
    shell = machine("/bin/sh", "-c", f"{machine('env').stdout}\nclaude")
    assert json.loads(shell.stdout)["flag"]["apiKeyHelper"] == helper

    office.wait(HOUR)
    with ThreadPoolExecutor() as pool:
        (key,) = set(pool.map(lambda _: machine(*shlex.split(helper)).stdout, range(2)))
    assert provider.control()["refreshes"] == 1
    office.call("stats", key=key.strip())

    provider.control(down="/")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"renew_at": 0}))
    during = machine("print-key")
    assert (during.stdout, "not renewed" in during.stderr) == (key, True)
    machine("logout")
    office.refusal(401, "stats", key=key.strip())
    pasted = office.admin("keys", {"developer": "robot"})["key"]
    assert "as robot" in machine("login", office.base, given=pasted).stdout


@pytest.mark.skipif(not CHROMIUM, reason="needs a browser: install chromium")
@started()
def test_the_page_signs_in_at_a_pasted_link_and_renews_its_key(office, provider):
    provider.employ("ana", "leads")
    foreign = office.answer("ana", port=0)
    with browser() as page:
        page.goto(f"{office.base}/permafrost/#code={foreign['code']}&state={foreign['state']}")
        page.wait_for_selector("text=did not begin in this tab")
        page.goto(link := f"{office.base}/permafrost/#period=today&by=cause")
        page.click("#with-provider")
        page.wait_for_selector("#who:has-text('ana@example.com')")
        assert page.url == link
        page.wait_for_selector("text=Nothing was spent")
        page.click("text=My usage")
        page.wait_for_selector("h1:text('ana@example.com')")
        held = "JSON.parse(sessionStorage.credential)"
        first = page.evaluate(held)
        page.clock.set_fixed_time(first["renewAt"] / 1000 + 1)
        with page.expect_request("**/page/view?*") as asked:
            page.click("#as-of button")
        last = page.evaluate(held)
        assert asked.value.headers["authorization"] == f"Bearer {last['key']}"
        assert (last["key"] != first["key"], page.is_hidden("#problem")) == (True, True)
        with page.expect_response("**/signin/end"):
            page.click("#sign-out")
    office.refusal(401, "stats", key=last["key"])
    assert "has ended" in office.refusal(401, "signin/renew", {"renewal": last["renewal"]})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"groups": {}}, "groups"),
        ({"issuer": "http://id.example.com"}, "https://"),
        ({"groups": {"leads": {"role": "lead"}}}, "needs a team"),
        ({"groups": {"eng": {"team": "Platfrom"}}}, "Did you mean 'Platform'"),
        ({"parameters": {"redirect_uri": "x"}}, "sets itself"),
    ],
)
def test_a_config_that_would_let_in_the_wrong_people_is_refused(tmp_path, settings, complaint):
    text = IdentityProvider(NOWHERE).settings(NOWHERE, **settings)
    (tmp_path / "c.yaml").write_text(f"{text}teams: {{Platform: {{daily_usd: 5}}}}")
    with pytest.raises(ConfigError, match=complaint):
        load({"config": str(tmp_path / "c.yaml")}, {})
