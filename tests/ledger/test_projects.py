"""Spend by project, reports by several things at once, and the files that finance gets."""

import csv
import json
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.cli import custom_headers
from permafrost.config.schema import Config
from permafrost.ledger import report
from permafrost.ledger.rows import labelled
from permafrost.store.stores import stores_for
from permafrost.tenants import projects
from permafrost.tenants.projects import HEADER, Projects
from tests.support.commands import PLUGIN, Machine, operator
from tests.support.processes import BIN, NOWHERE, run, service
from tests.support.replaying import MAIN, ON, replayed, turn
from tests.support.stored import row
from tests.support.talks import Talk, serve

DAY = 86_400
FIRST = datetime(2026, 11, 1, 12, tzinfo=UTC).timestamp()


def checkout(folder, remote):
    for words in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *words], cwd=folder, check=True, env={"PATH": "/usr/bin:/bin"})


@pytest.mark.parametrize(
    "remote",
    [
        "git@github.com:Acme/Shop.git",
        "work-alias:acme/shop",
        "ssh://git@ssh.github.com:443/acme/shop.git",
        "https://github.com/acme/shop/",
        "https://ana:s3cret@github.com/acme/shop.git",
        "https://ana:s3/c@ret@github.com/acme/shop.git",
        "https://github.com/acme/shop.git?token=s3cret",
        "https://bitbucket.example/scm/acme/shop.git",
        "git@ssh.dev.azure.com:v3/acme/shop",
        "https://acme@dev.azure.com/acme/_git/shop",
    ],
)
def test_every_form_of_a_remote_gives_one_name_with_no_secret(remote):
    assert projects.from_remote(remote) == "acme/shop"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("=cmd|x", "cmd-x"),
        ('a,"b"\x00c', "a--b--c"),
        ("Caf%C3%A9", "café"),
        ("x" * 500, "x" * 100),
        ("(others)", "others"),
        ("sk-0123456789abcdef", ""),
        ("https://ana:s3cret@host/acme/shop", "acme/shop"),
        ("https://host/a?token=s3@cr/et", ""),
    ],
)
def test_a_clients_name_for_a_project_is_made_plain(text, name):
    assert projects.name_of(text) == name


def test_a_key_can_make_only_so_many_projects_in_a_day():
    known = Projects()
    made = {known.of("k", "", b"p%d" % n, None, 0) for n in range(300)}
    assert len(made - {projects.TOO_MANY}) == projects.MAX_PER_KEY
    assert [known.of("k", "", b"p0", None, 0), known.of("k", "", b"", "Ops", 0)] == ["p0", "ops"]
    assert known.of("other", "", b"new", None, 0) == known.of("k", "", b"new", None, DAY) == "new"


def test_a_project_that_the_user_set_stays_and_one_from_an_outer_wrap_goes(tmp_path):
    checkout(tmp_path, "git@host:acme/café.git")
    ours = custom_headers.with_ours("x-mine: 1", "r", tmp_path)
    assert ours == f"x-mine: 1\nx-permafrost-run: r\n{HEADER}: acme/caf%C3%A9"
    assert custom_headers.without_ours(ours) == "x-mine: 1"
    theirs = "X-Permafrost-Project: mine"
    assert custom_headers.with_ours(theirs, "r", tmp_path) == f"{theirs}\nx-permafrost-run: r"
    assert custom_headers.without_ours(f"{theirs}\nx-permafrost-run: r") == theirs


async def requests_by(rig, by):
    rows = await rig.admin(f"report?{by}")
    return {tuple(v for k, v in r.items() if k in report.BY): r["requests"] for r in rows}


@pytest.mark.both_stores
@ensureDeferred
async def test_the_header_beats_the_session_which_beats_the_default(rig):
    key = await rig.start_for_org("teams: {web: {project: Site}}").issue(team="web")
    call = await rig.exchange(key=key, headers={HEADER: "Acme/Shop"})
    assert call.header(HEADER) is None
    await rig.view("project?session=s&name=told", key, "POST")
    for headers in ({}, {"x-session-id": "s"}, {"x-session-id": "s", HEADER: "acme/shop"}):
        await rig.exchange(key=key, headers=headers)
    await rig.exchange(headers={"x-session-id": "s"})  # another key's session of that name
    expected = {("web", "acme/shop"): 2, ("web", "site"): 1, ("web", "told"): 1, ("", ""): 1}
    assert await requests_by(rig, "by=team,project") == expected
    assert await requests_by(rig, "by=team&by=project") == expected
    ((upstream, key_id, _),) = await requests_by(rig, "by=upstream,key,day&project=ACME/shop")
    assert (upstream, key_id[:4]) == ("deepseek", "key-")
    assert "mean 'project'" in await rig.admin("report?by=team,projects", status=400)
    assert "acme" not in str(await rig.scrape())


@ensureDeferred
async def test_a_replay_goes_to_its_conversations_project(rig):
    key = await rig.start_for_org(ON).issue()
    await turn(rig, key, headers=MAIN | {HEADER: "shop"})
    assert (await replayed(rig)).header(HEADER) is None
    (found,) = await rig.admin("report?by=project")
    assert (found["project"], found["keepalive_replays"]) == ("shop", 1)


@ensureDeferred
async def test_a_cache_object_goes_to_its_conversations_project(rig):
    serve(rig, "gemini", "cache_objects: always", implicit=False)
    with (rig.folder / "c.yaml").open("a") as config:
        config.write("\norganisation: {project: shop}\n")
    await rig.admin("reload", {})
    talk = Talk("gemini", "gemini-3.8-flash", key=await rig.issue())
    await talk.step(rig)
    await talk.step(rig)
    (found,) = await rig.admin("report?by=project")
    assert (found["project"], found["cache_write_tokens"] > 0) == ("shop", True)


def booked(folder):
    rows = [
        row(
            f"r{n}",
            at=FIRST + n % 3 * DAY,
            team=("Web", "web", "Zoë")[n % 4 % 3],
            labels=labelled(project=f"p{n % 5}"),
            cost=10**9 * n + 1,
        )
        for n in range(60)
    ]
    stores = stores_for(Config(state_dir=folder))
    stores.accounts.write({r.id: r for r in rows})
    return stores, Decimal(sum(r.cost for r in rows)).scaleb(-12)


@pytest.mark.parametrize(("most", "count"), [(100, 30), (4, 12)])
def test_rows_by_several_things_add_up_even_when_they_are_cut(tmp_path, monkeypatch, most, count):
    monkeypatch.setattr(report, "MAX_ROWS", most)
    stores, total = booked(tmp_path)
    with closing(stores):
        rows = report.rows(report.Query("team,day,project"), stores.reports.sums, (0, 2e9), UTC)
    assert (len(rows), sum(r["cost_usd"] for r in rows)) == (count, total)


def test_finance_gets_plain_csv_and_focus(tmp_path):
    (tmp_path / ".permafrost").mkdir()
    stores, total = booked(tmp_path / ".permafrost")
    stores.close()
    (tmp_path / "c.yaml").write_text("time_zone: Europe/Berlin")
    with service(tmp_path, NOWHERE, "--config", "c.yaml") as (_, base):

        def sheet(*words):
            command = [BIN / "permafrost", "report", "--month", "2026-11", *words]
            return run(command, tmp_path, PERMAFROST_URL=base).stdout.splitlines()

        plain = sheet("--by", "team", "--by", "project", "--format", "csv")
        focus = list(csv.DictReader(sheet("--format", "focus")))
        twice = operator(tmp_path, base)("report", "--team", "a", "--team", "b", code=2)
    assert plain[0].startswith("\ufeffteam,project,requests,") and len(plain) == 11
    assert all(line.endswith(",2026-11-01,2026-11-30") for line in plain[1:])
    assert sum(Decimal(r["BilledCost"]) for r in focus) == total
    times = [focus[0][f"{a}Period{b}"] for a in ("Billing", "Charge") for b in ("Start", "End")]
    assert times == [f"2026-{day}T23:00:00Z" for day in ("10-31", "11-30", "10-31", "11-01")]
    assert json.loads(focus[0]["Tags"])["project"] == focus[0]["x_Project"]
    assert "--team only once" in twice


@ensureDeferred
async def test_wrap_and_the_plugin_name_the_project_from_the_remote(rig, tmp_path):
    key = await rig.start_for_org().issue()
    (folder := tmp_path / "work").mkdir()
    checkout(folder, "https://ana:s3cret@git.example/acme/shop.git")
    url, machine = f"http://127.0.0.1:{rig.port}", Machine(folder, NOWHERE)
    environ = {"PERMAFROST_URL": url, "ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": key}
    got = await deferToThread(machine.wrap, **environ)
    assert got["ANTHROPIC_CUSTOM_HEADERS"].endswith(f"\n{HEADER}: acme/shop")
    event = json.dumps({"session_id": "s", "cwd": str(folder)})
    hook = PLUGIN / "scripts/before-prompt.sh"
    await deferToThread(machine, hook, given=event, PERMAFROST_BIN=str(BIN), **environ)
    await rig.exchange(key=key, headers={"x-claude-code-session-id": "s"})
    assert await requests_by(rig, "by=project") == {("acme/shop",): 1}
