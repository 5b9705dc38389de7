"""The manual's links lead somewhere, and its settings page says what the code does."""

import re
from pathlib import Path

import pytest

from docs import build

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = build.PAGE.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    return [to for to in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in to]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `up`, then down\n```\n# no\n```\n[a](#up-then-down) [b](a.md#no) [c](b.md)")
    assert broken_links(page) == ["a.md#no", "b.md"]


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in links(PAGES[0])}


def test_the_settings_page_is_up_to_date():
    assert build.updated(SETTINGS) == SETTINGS, "run: python -m docs.build"


def test_every_setting_has_a_description():
    tables = build.descriptions(build.updated(SETTINGS))
    missing = [(t, name) for t, rows in tables.items() for name, text in rows.items() if not text]
    assert missing == []


def test_a_wrong_default_is_mended_and_a_new_setting_gets_an_empty_row():
    assert build.updated(SETTINGS.replace("| `4096` |", "| `1` |")) == SETTINGS
    without = re.sub(r"(?m)^\| `settle_ms` .*\n", "", SETTINGS)
    assert build.descriptions(build.updated(without))["Coalesce"]["settle_ms"] == ""


def test_a_section_of_settings_cannot_be_left_out():
    with pytest.raises(ValueError, match="<!-- settings: Limits -->"):
        build.updated(SETTINGS.replace("<!-- settings: Limits -->\n", ""))
