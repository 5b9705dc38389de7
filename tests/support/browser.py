"""Headless Chromium, which can resolve no name and fails on any error in the page."""

import json
import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.processes import BIN, ROOT, started

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
AXE = ROOT / ".clients/node_modules/axe-core/axe.min.js"
_FOREGONE = re.compile(r"status of 40|net::ERR_FAILED")  # a refusal, or a load that a test broke


@contextmanager
def browser(**options):
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        page, faults = (
            playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(**options),
            [],
        )
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: _FOREGONE.search(said.text) or faults.append(said.text))
        yield page
        assert faults == []


def sign_in(page, url, key):
    page.goto(url)
    page.wait_for_selector("#key:focus")
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def drawn(page):
    """Waits until the view is that of the page's address."""
    page.wait_for_selector("#view h1")
    page.evaluate("""async () => {
      const app = await import("./page/app.js");
      while (!app.isDrawn()) await new Promise((resolve) => setTimeout(resolve, 10));
    }""")


def serious_faults(page):
    """What axe finds on the page as it is."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE.read_text())
    found = page.evaluate("axe.run({ preload: false, resultTypes: ['violations'] })")["violations"]
    return [
        (fault["id"], [node["html"] for node in fault["nodes"]])
        for fault in found
        if fault["impact"] in ("serious", "critical")
    ]


@contextmanager
def demo(folder, *flags):
    command = [BIN / "permafrost", "demo", *(flags or ["--serve"]), "--format", "json"]
    with started(command, folder, TMPDIR=str(folder)) as (process, text):
        while not text.endswith("\n}\n"):
            line = process.stdout.readline()
            assert line, text
            text += line
        yield json.loads(text)
