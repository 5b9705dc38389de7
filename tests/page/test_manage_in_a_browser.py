"""The management views in Chromium, on two real nodes that share PostgreSQL.

One process, in a network namespace, walks through every scene. Each is then reported as a test.
"""

import json
import re
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from permafrost.cli.network import call
from tests.support.browser import AXE, CHROMIUM, browser, sign_in
from tests.support.processes import NOWHERE, eventually, in_a_namespace, service

TOKEN = "pf-admin-for-the-browser-test"
LONG_NAME = "<img src=x> Maximiliane Featherstonehaugh-Cholmondeley"


class Desk:
    """An admin's tab at the first node. `questions` has what the page has asked."""

    def __init__(self, page, urls):
        self.page, (self.url, self.other) = page, urls
        self.questions, self.agrees = [], True
        page.on("dialog", self._answer)
        page.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)

    def _answer(self, dialog):
        self.questions.append(dialog.message)
        dialog.accept() if self.agrees else dialog.dismiss()

    def admin(self, route, body=None):
        method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
        status, reply = call(f"{self.url}/permafrost/admin/{route}", TOKEN, 20, method, data)
        assert status == 200, reply
        return json.loads(reply)

    def keys_of(self, name):
        return [key for key in self.admin("keys") if key["developer"] == name]

    def on_the_other_node(self, secret):
        """502 shows that the request was let through, since no upstream listens."""
        turn = {"role": "user", "content": "Hi."}
        body = json.dumps({"model": "deepseek-flash", "max_tokens": 9, "messages": [turn]})
        return call(f"{self.other}/v1/messages", secret, 20, "POST", body.encode())[0]

    def begin(self):
        self.page.goto(f"{self.url}/permafrost/page/icon.svg")
        self.page.evaluate("sessionStorage.clear()")
        self.questions, self.agrees = [], True
        sign_in(self.page, f"{self.url}/permafrost/#view=keys", TOKEN)
        expect(self.page.locator("h1:visible")).to_have_text("Keys")

    def go(self, heading, **place):
        self.page.evaluate("place => { location.hash = place; }", urlencode(place))
        expect(self.page.locator("#view h1")).to_have_text(heading)

    def fill_in_a_key(self, **fields):
        if not self.page.is_visible("#issue"):
            self.page.click("#issuing summary")
        for name, value in fields.items():
            self.page.fill(f"#issue [name={name}]", value)

    def press(self, name, said=None):
        self.page.get_by_role("button", name=name, exact=True).click()
        if said:
            expect(self.page.locator("#done")).to_contain_text(said)

    def secrets(self, count):
        expect(self.page.locator("#kept code")).to_have_count(count)
        return self.page.locator("#kept code").all_inner_texts()


def a_double_click_or_a_lost_answer_issues_one_key(desk, page):
    desk.fill_in_a_key(developer="twice")
    page.dblclick("#issue .primary")
    desk.secrets(1)
    assert len(desk.keys_of("twice")) == 1

    def lose(route):
        route.fetch()
        route.fulfill(status=200, body="lost")

    page.route("**/admin/keys", lose, times=1)
    desk.fill_in_a_key(developer="lost")
    desk.press("Issue the key")
    expect(page.locator("#issue .error")).to_be_visible()
    page.reload()
    desk.fill_in_a_key(developer="lost")
    desk.press("Issue the key")
    assert (desk.on_the_other_node(desk.secrets(2)[1]), len(desk.keys_of("lost"))) == (502, 1)
    desk.fill_in_a_key(developer="lost")
    desk.press("Issue the key")
    assert (len(set(desk.secrets(3))), len(desk.keys_of("lost"))) == (3, 2)


def a_secret_stays_until_it_is_dismissed_or_its_reader_signs_out(desk, page):
    for count, name in enumerate(("kim", "lee"), 1):
        desk.fill_in_a_key(developer=name)
        desk.press("Issue the key")
        shown = desk.secrets(count)
    desk.fill_in_a_key(developer="half typed")
    desk.admin("keys", {"developer": "meanwhile"})
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("tbody")).to_contain_text("meanwhile")
    expect(page.locator("#issue [name=developer]")).to_have_value("half typed")
    desk.go("Audit", view="audit")
    page.reload()
    assert desk.secrets(2) == shown
    page.locator("[data-dismiss]").first.click()
    page.reload()
    assert desk.secrets(1) == shown[1:]
    desk.press("Sign out")
    assert shown[1] not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")


def a_slip_in_a_team_is_asked_about_and_errors_are_in_words(desk, page):
    desk.fill_in_a_key(developer="sl\u200bip", team="wbe", daily_usd="ten")
    problem = page.locator("#issue .error")
    desk.press("Issue the key")
    expect(problem).to_contain_text("The daily budget in dollars must be a number")
    expect(page.locator("#issue [name=daily_usd]")).to_be_focused()
    desk.fill_in_a_key(daily_usd="")
    desk.press("Issue the key")
    expect(problem).to_contain_text("invisible character")
    for name, answer, team in (("slip", "Use", "web"), ("meant", "Make a new team", "wbe")):
        desk.fill_in_a_key(developer=name, team="wbe")
        desk.press("Issue the key")
        expect(problem).to_contain_text("Did you mean \u201cweb\u201d?")
        assert desk.keys_of(name) == []
        desk.press(f"{answer} \u201c{team}\u201d")
        expect(page.locator("#kept")).to_contain_text(name)
        assert [key["team"] for key in desk.keys_of(name)] == [team]


def a_key_is_rotated_and_revoked_for_both_nodes_after_asking(desk, page):
    old = desk.admin("keys", {"developer": "rita"})
    desk.go("Key of rita", view="keys", key=old["id"])
    page.fill("#expiring input", "2099-01-01")
    desk.press("Save the last day", "saved")
    expect(page.locator("#facts")).to_contain_text("2099-01-01")
    page.fill("[name=overlap_hours]", str(24 * 90))
    desk.press("Rotate", "rotated")
    (new,), (end,) = desk.secrets(1), desk.keys_of("rita")[0]["old_secrets_until"]
    for place in ("#kept", "#old-secrets"):
        expect(page.locator(place)).to_contain_text(f"{end[:10]} {end[11:16]}")
    desk.agrees = False
    for action in ("End them now", "Rotate", "Revoke"):
        desk.press(action)
    assert len(desk.questions) == 4
    assert [desk.on_the_other_node(key) for key in (old["key"], new)] == [502, 502]
    desk.agrees = True
    desk.press("End them now", "Only the newest")
    assert [desk.on_the_other_node(key) for key in (old["key"], new)] == [401, 502]
    desk.press("Revoke", "revoked")
    assert desk.on_the_other_node(new) == 401
    expect(page.locator("#view form")).to_have_count(0)


def a_budget_is_confirmed_and_holds_on_the_other_node(desk, page):
    key = desk.admin("keys", {"developer": "bud", "team": "money"})["key"]
    for scope, name, field in (
        ("organisation", "", "monthly_usd"),
        ("team", "money", "daily_tokens"),
    ):
        whose = f"{scope} {name}" if name else "the organisation"
        desk.go(f"Budgets of {whose}", view="budgets", scope=scope, name=name)
        desk.press("Save")
        expect(page.locator("#setting .error")).to_contain_text("Nothing was saved")
        page.fill(f"[name={field}]", "0")
        desk.press("Save", f"The budget of {whose} is saved")
        assert "refuses every request" in desk.questions[-1]
        assert desk.on_the_other_node(key) == 402
        desk.press("Lift this budget", "is lifted")
        assert desk.on_the_other_node(key) == 502


def a_developer_is_moved_stopped_and_resumed_from_the_keyboard(desk, page):
    key = desk.admin("keys", {"developer": "kay", "team": "web"})["key"]

    def tab_to(selector):
        page.wait_for_selector(selector)
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
                return
        raise AssertionError(f"{selector} is not within 12 presses")

    desk.go("People", view="people")
    tab_to("#search input")
    page.keyboard.type("kay")
    expect(page.locator("tbody tr")).to_have_count(1)
    tab_to("tbody a")
    page.keyboard.press("Enter")
    tab_to("#moving input")
    page.keyboard.type("platform\n")
    expect(page.locator("#facts")).to_contain_text("platform")
    tab_to("#access button")
    for status, code in (("stopped", 401), ("active", 502)):
        page.keyboard.press("Enter")
        expect(page.locator("#facts")).to_contain_text(status)
        assert desk.on_the_other_node(key) == code
    assert len(desk.questions) == 3


def an_export_has_the_rows_that_were_searched_for(desk, page):
    page.fill("#search input", "Maximiliane")
    expect(page.locator("#export")).to_have_attribute("data-download", re.compile("Maximiliane"))
    with page.expect_download() as download:
        desk.press("Export CSV")
    _, row = Path(download.value.path()).read_text().splitlines()
    assert LONG_NAME in row


def every_view_fits_a_phone_and_axe_finds_nothing_serious(desk, page):
    key = desk.keys_of(LONG_NAME)[0]["id"]
    desk.go(f"Key of {LONG_NAME}", view="keys", key=key)
    desk.press("Rotate", "rotated")
    page.set_viewport_size({"width": 360, "height": 740})
    page.evaluate(AXE.read_text())
    for heading, place in (
        (f"Key of {LONG_NAME}", {"view": "keys", "key": key}),
        *((view.title(), {"view": view}) for view in ("keys", "people", "budgets", "audit")),
        (LONG_NAME, {"view": "people", "developer": LONG_NAME}),
        ("Budgets of team web", {"view": "budgets", "scope": "team", "name": "web"}),
    ):
        desk.go(heading, **place)
        if heading == "Keys":
            desk.fill_in_a_key()
            page.hover("#issue .primary")
        beyond = page.evaluate("""() => [...document.querySelectorAll("main *")]
            .filter((node) => node.getBoundingClientRect().right > innerWidth).length""")
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        serious = [
            (v["id"], v["nodes"][0]["html"])
            for v in found
            if v["impact"] in ("serious", "critical")
        ]
        assert (beyond, serious) == (0, []), (heading, beyond, serious)


SCENES = {
    scene.__name__: scene
    for scene in (
        a_double_click_or_a_lost_answer_issues_one_key,
        a_secret_stays_until_it_is_dismissed_or_its_reader_signs_out,
        a_slip_in_a_team_is_asked_about_and_errors_are_in_words,
        a_key_is_rotated_and_revoked_for_both_nodes_after_asking,
        a_budget_is_confirmed_and_holds_on_the_other_node,
        a_developer_is_moved_stopped_and_resumed_from_the_keyboard,
        an_export_has_the_rows_that_were_searched_for,
        every_view_fits_a_phone_and_axe_finds_nothing_serious,
    )
}


def walk(folder, database):
    """Gives each scene's traceback, or None."""
    (config := folder / "c.yaml").write_text(
        f"database: {database}\nadmin_token: {TOKEN}\ncoalesce: {{enabled: false}}\n"
        "upstreams: {deepseek: {api_key: sk-dummy}}"
    )
    with ExitStack() as stack:
        flags = (("--config", config, "--state-dir", folder / node) for node in "ab")
        urls = [stack.enter_context(service(folder, NOWHERE, *each))[1] for each in flags]
        for url in urls:
            eventually(lambda url=url: call(f"{url}/permafrost/ready", None, 5)[0] == 200)
        desk, failures = Desk(stack.enter_context(browser()), urls), dict.fromkeys(SCENES)
        budgets = {"daily_usd": 12500, "monthly_tokens": 5 * 10**10}
        desk.admin(
            "keys", {"developer": LONG_NAME, "team": "web", "expires": "2099-01-01"} | budgets
        )
        desk.admin("budgets", {"scope": "team", "name": "web"} | budgets)
        for name, scene in SCENES.items():
            try:
                desk.begin()
                scene(desk, desk.page)
            except Exception:
                failures[name] = traceback.format_exc()
        return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory, postgres):
    if not (CHROMIUM and AXE.exists()):
        pytest.skip("needs Chromium and axe-core: install chromium, and run `make clients`")
    folder = tmp_path_factory.mktemp("manage")
    return in_a_namespace(__name__, folder, postgres.new_database(), HOME=str(folder))


@pytest.mark.parametrize("scene", SCENES)
def test_that(failures, scene):
    if failures[scene]:
        pytest.fail(failures[scene], pytrace=False)


if __name__ == "__main__":
    print(json.dumps(walk(Path(sys.argv[1]), sys.argv[2])))
