"""The page in Chromium, on the real service, with traffic from the real Claude Code.

One process, in a network namespace, walks through every scene in one browser.
"""

import csv
import json
import os
import re
import sys
import traceback
from pathlib import Path

import pytest
from playwright.sync_api import expect

from permafrost.cli.network import call
from tests.support.browser import AXE, CHROMIUM, browser, drawn, serious_faults, sign_in
from tests.support.isolated import EDITS
from tests.support.offline import session
from tests.support.processes import (
    BIN,
    CLIENTS,
    emulator,
    in_a_namespace,
    need_client,
    run,
    service,
)

TOKEN = "pf-admin-for-the-browser-test"
MARKUP = "<img src=x onerror=alert(1)>" + "long" * 12
VIEWS = "**/page/view?*"
SCENES = {}


def scene(function):
    SCENES[function.__name__] = function
    return function


class Desk:
    """One tab. Ana of web has used Claude Code, and Zed of ops has broken his cache."""

    def __init__(self, page, folder, base):
        self.page, self.folder, self.base = page, folder, base
        self.asked, self.held = [], []
        page.on("request", lambda request: self.asked.append(request))
        page.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)
        self.ana, self.zed = self._issue("ana", "web"), self._issue("zed", "ops")
        self._run_claude_code()
        agent = session(name=MARKUP)
        for effort in ("high", "high", "max"):
            agent.effort = effort
            self.send(self.zed, agent)

    def _issue(self, developer, team):
        body = json.dumps({"developer": developer, "team": team, "daily_usd": 1234}).encode()
        reply = call(f"{self.base}/permafrost/admin/keys", TOKEN, 20, "POST", body)[1]
        return json.loads(reply)["key"]

    def _run_claude_code(self):
        (self.folder / "price.py").write_text("total = int(cents)\n")
        result = run(
            [CLIENTS / "claude", "-p", "Fix the rounding.", "--allowedTools", "Read,Edit,Bash"],
            self.folder,
            PATH=os.environ["PATH"],
            ANTHROPIC_AUTH_TOKEN=self.ana,
            ANTHROPIC_BASE_URL=self.base,
            ANTHROPIC_MODEL="deepseek-flash",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_AUTOUPDATER="1",
        )
        assert result.stdout.strip() == "Rounded.", result.stdout + result.stderr

    def send(self, key, agent):
        body = agent.step(0).body.encode()
        assert call(f"{self.base}/v1/messages", key, 30, "POST", body)[0] == 200

    def command(self, *words, **environ):
        result = run([BIN / "permafrost", *words], self.folder, PERMAFROST_URL=self.base, **environ)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def begin(self):
        self.page.unroute_all(behavior="ignoreErrors")
        self.page.set_viewport_size({"width": 1200, "height": 700})
        self.page.emulate_media(color_scheme="light")
        self.page.goto(f"{self.base}/permafrost/page/icon.svg")
        self.page.evaluate("sessionStorage.clear()")
        self.held = []

    def enter(self, key, place=""):
        sign_in(self.page, f"{self.base}/permafrost/#{place}", key)
        drawn(self.page)

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()
        drawn(self.page)

    def hold_back(self, link):
        """Clicks, and gives a function that lets the slow reply through."""
        self.page.route(VIEWS, lambda route: self.held.append((route, route.fetch())), times=1)
        self.page.click(link)
        while not self.held:
            self.page.wait_for_timeout(10)
        route, response = self.held.pop()

        def release():
            route.fulfill(response=response)
            self.page.evaluate("fetch('health').then((reply) => reply.text())")

        return release

    def tile(self, name):
        return self.page.inner_text(f"#tile-{name} dd >> nth=0")


@scene
def claude_codes_turns_are_shown_with_the_digits_of_status_and_report(desk, page):
    desk.enter(desk.ana)
    figures = [desk.tile(name) for name in ("spend", "cache-hit-rate", "avoidable-misses")]
    assert figures[0] != "$0.0000" and figures[1] != "0.0%"
    status = desk.command("status", PERMAFROST_KEY=desk.ana)
    report = desk.command("report", PERMAFROST_ADMIN_TOKEN=TOKEN)
    ana, total = (re.search(rf"(?m)^{name} .*", report)[0].split() for name in ("ana", "Total"))
    assert {*figures} <= {*ana} and {*figures[:2]} <= {*re.split(r"[\s,]+", status)}, status
    expect(page.locator("td.name")).to_contain_text("claude-cli/")
    page.click("td.name a")
    expect(page.locator("td.name a")).to_have_text([f"Turn {n}" for n in (1, 2, 3, 4)])
    assert desk.tile("spend") == figures[0]
    page.click("#sign-out")
    desk.enter(TOKEN)
    assert {desk.tile("spend"), desk.tile("cache-hit-rate")} <= {*total}, report


@scene
def a_pasted_link_survives_a_mistyped_key_and_back_and_reload_keep_the_place(desk, page):
    for mistyped, said in ((TOKEN[1:], "for a mistake"), (desk.zed[:-1], "did not issue")):
        sign_in(page, f"{desk.base}/permafrost/#team=ops&since=2020-01-01", mistyped)
        expect(page.locator("#sign-in .error")).to_contain_text(said)
        assert page.inner_text("#view") == ""
    page.fill("#key", TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#view h1")).to_have_text("ops")
    desk.follow("zed")
    page.reload()
    expect(page.locator("#view h1")).to_have_text("zed")
    page.go_back()
    expect(page.locator("#view h1")).to_have_text("ops")
    expect(page.locator("[name=since]")).to_have_value("2020-01-01")


@scene
def a_slow_reply_for_one_key_never_shows_under_another(desk, page):
    desk.enter(desk.zed)
    release = desk.hold_back("#by-cause")
    page.click("#sign-out")
    assert "zed" not in page.content() and desk.zed not in page.evaluate(
        "JSON.stringify(sessionStorage)"
    )
    page.fill("#key", desk.ana)
    page.keyboard.press("Enter")
    expect(page.locator("#who strong")).to_have_text("ana")
    release()
    assert not re.search("zed|Effort changed", page.content())


@scene
def a_slow_reply_for_one_period_never_shows_under_another(desk, page):
    desk.enter(TOKEN)
    release = desk.hold_back("#today")
    expect(page.locator("#loading")).to_have_text("Loading\u2026")
    expect(page.locator("#tile-spend dd").first).to_have_css("opacity", "0")
    for name in ("since", "until"):
        page.fill(f"[name={name}]", "2020-01-01")
    page.click("#dates button")
    expect(page.locator("#heading")).to_contain_text("2020-01-01, in")
    release()
    assert (desk.tile("spend"), page.inner_text("#loading")) == ("$0.0000", "")


@scene
def a_failed_load_leaves_no_other_selections_figures(desk, page):
    desk.enter(desk.zed)
    page.route(VIEWS, lambda route: route.abort())
    page.click("#as-of button")
    expect(page.locator("#problem")).to_contain_text("no longer up to date")
    page.click("td.name a")
    expect(page.locator("#problem p")).to_have_text("The service cannot be reached.")
    assert "$" not in page.inner_text("main")
    page.unroute(VIEWS)
    page.click("#problem button")
    expect(page.locator("#view h1")).to_have_text(MARKUP)
    assert (page.is_hidden("#problem"), page.locator("main img").count()) == (True, 0)


@scene
def a_chart_is_one_tab_stop_and_opens_a_turn_with_its_excerpt(desk, page):
    desk.enter(desk.zed)
    desk.follow(MARKUP)
    page.focus("#tile-saved-by-permafrost a")
    for key in ("Tab", "Home", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".chart:focus .reading")).to_contain_text("Turn 2: ")
    page.keyboard.press("Enter")
    expect(page.locator("#turn h2")).to_have_text("Turn 2")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#turn h2")).to_have_text("Turn 3: effort changed")
    expect(page.locator(".diff pre")).to_have_text(["high", "max"])


@scene
def a_search_keeps_its_focus_and_its_rows_are_exported(desk, page):
    desk.enter(TOKEN, "by=developer")
    page.type("#search input", "ze")
    expect(page.locator("td.name a")).to_have_text(["zed"])
    expect(page.locator("#search input")).to_be_focused()
    with page.expect_download() as started:
        page.click("#download")
    rows = csv.DictReader(Path(started.value.path()).read_text().splitlines())
    assert [row["developer"] for row in rows] == ["zed"]
    page.go_back()
    expect(page.locator("td.name a")).to_have_count(2)
    expect(page.locator("#search input")).to_have_value("")


@scene
def every_view_is_accessible_in_light_and_dark_and_fits_a_phone(desk, page):
    page.goto(f"{desk.base}/permafrost/")
    assert serious_faults(page) == []
    desk.enter(desk.zed)
    backgrounds = set()
    as_admin = ["Organisation", "Effort changed", "Saving", "Notices"]
    for number, link in enumerate([None, MARKUP, *as_admin]):
        if link == "Organisation":
            page.click("#sign-out")
            desk.enter(TOKEN)
        elif link:
            desk.follow(link)
        page.emulate_media(color_scheme="dark" if number % 2 else "light")
        assert serious_faults(page) == [], link
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, link
        assert link in as_admin[2:] or page.is_visible("td.figure strong >> nth=0")
        page.set_viewport_size({"width": 1200, "height": 700})
    assert len(backgrounds) == 2


@scene
def it_updates_by_itself_and_keeps_the_focus_the_scroll_and_what_is_typed(desk, page):
    page.clock.install()
    page.set_viewport_size({"width": 1200, "height": 300})
    desk.enter(desk.zed)
    page.fill("[name=since]", "2021-02-03")
    page.evaluate("scrollTo(0, 60)")
    desk.send(desk.zed, session(name="another"))
    page.clock.fast_forward(15_000)
    expect(page.locator("#tile-spend .note")).to_have_text("4 requests")
    expect(page.locator("[name=since]:focus")).to_have_value("2021-02-03")
    assert (page.evaluate("scrollY"), "As of " in page.inner_text("#as-of")) == (60, True)


@scene
def nothing_was_asked_of_another_host_or_without_a_credential(desk, page):
    own = f"{desk.base}/permafrost/"
    assert [r.url for r in desk.asked if not r.url.startswith(own) or "pf-" in r.url] == []
    sent = {r.headers.get("authorization") for r in desk.asked if "/page/view?" in r.url}
    typed = TOKEN, TOKEN[1:], desk.ana, desk.zed, desk.zed[:-1]
    assert sent == {f"Bearer {key}" for key in typed}


def walk(folder):
    """Gives each scene's traceback, or None."""
    (folder / "script.json").write_text(
        json.dumps([*EDITS, [{"type": "text", "text": "Rounded."}]])
    )
    (folder / "c.yaml").write_text(
        f"admin_token: {TOKEN}\nupstreams: {{deepseek: {{api_key: sk-dummy}}}}"
    )
    with (
        emulator(folder, "--script", "script.json") as url,
        service(folder, url, "--config", "c.yaml") as (_, base),
        browser() as page,
    ):
        desk, failures = Desk(page, folder, base), dict.fromkeys(SCENES)
        for name, play in SCENES.items():
            try:
                desk.begin()
                play(desk, page)
            except Exception:
                failures[name] = traceback.format_exc()
        return failures


def test_every_scene(tmp_path):
    """It is one test, so that parallel workers do not each start a browser."""
    need_client("claude")
    if not (CHROMIUM and AXE.exists()):
        pytest.skip("needs Chromium and axe-core: install chromium, and run `make clients`")
    failures = in_a_namespace(__name__, tmp_path, HOME=str(tmp_path))
    assert len(failures) == len(SCENES)
    if failed := [f"{name}:\n{trace}" for name, trace in failures.items() if trace]:
        pytest.fail("\n".join(failed), pytrace=False)


if __name__ == "__main__":
    print(json.dumps(walk(Path(sys.argv[1]))))
