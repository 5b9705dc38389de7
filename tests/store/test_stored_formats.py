"""What the released version stored still opens, whole."""

import re
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from pytest_twisted import ensureDeferred

from permafrost.align.scope import LINE
from permafrost.align.wording import NOT_STORED
from permafrost.config.schema import Config
from permafrost.ledger.rows import labelled
from permafrost.store.spool import Spool
from permafrost.store.stores import stores_for
from tests.support.postgres import programs
from tests.support.processes import ROOT
from tests.support.released import check_accounts, check_conversations_go_on, play, unpack
from tests.support.rig import until
from tests.support.stored import row, stored_texts

SECRETS = "hunter2", "swordfish"  # of an attachment, and of a hook's output


def secrets_stored(rig):
    stored = stored_texts(rig)
    return [word for word in SECRETS if word.encode() in stored]


def tables(rig):
    """Each table's columns in their order, and each index."""
    query = (
        'SELECT t.name, c.cid, c.name, c.type, c."notnull", c.dflt_value, c.pk'
        " FROM sqlite_master t, pragma_table_info(t.name) c UNION SELECT t.name, c.seqno, c.name,"
        " t.tbl_name, 0, 0, 0 FROM sqlite_master t, pragma_index_info(t.name) c"
    )
    if rig.database:
        query = (
            "SELECT table_name, concat_ws(' ', ordinal_position, column_name, data_type,"
            " is_nullable, column_default) FROM information_schema.columns"
            " WHERE table_schema = 'public'"
            " UNION SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'"
        )
    config = Config(state_dir=rig.folder / "state", database=rig.database)
    with closing(stores_for(config)) as stores, stores.accounts._database.transaction() as db:
        return set(db.execute(query))


@pytest.mark.both_stores
@ensureDeferred
async def test_keys_budgets_and_the_bill_carry_over_and_spooled_rows_are_booked_once(rig):
    expected = unpack(rig)
    spool, copy = rig.folder / "state/spool.db", rig.folder / "spool.db"
    shutil.copy(spool, copy)
    with closing(Spool(copy)) as saved:
        spooled = set(saved.read())
    before, after = (
        {row["id"] for row in moment["views"]["ledger"]}
        for moment in (expected["before_the_spool"], expected)
    )
    assert (len(spooled), spooled) == (2, after - before)

    for _ in range(2):
        await check_accounts(rig.start_for_org(), expected)
        assert rig.stores.spool.read() == {}
        await rig.stop()
        shutil.copy(copy, spool)  # as if it had died before it could clear the spool


@ensureDeferred
async def test_a_backup_is_restored_on_a_new_machine(rig):
    expected = unpack(rig)
    shutil.rmtree(rig.folder / "state")
    (rig.folder / "state").mkdir()
    shutil.copy(rig.folder / "backup.db", rig.folder / "state/accounts.db")
    await check_accounts(rig.start_for_org(), expected | expected["before_the_spool"])


@pytest.mark.both_stores
@ensureDeferred
async def test_a_new_database_has_the_same_tables_as_one_that_was_carried_over(rig, request):
    unpack(rig)
    carried_over = tables(rig)
    (rig.folder / "state/accounts.db").unlink(missing_ok=True)
    rig.database = rig.database and request.getfixturevalue("postgres").new_database()
    assert tables(rig) == carried_over != set()


@pytest.mark.both_stores
@ensureDeferred
async def test_open_conversations_go_on_with_no_miss_though_their_secrets_are_erased(rig):
    expected = unpack(rig)
    talks = expected["conversations"]
    changed = talks["legacy-changed"]["prompt"].partition("Go on.")
    for late in ("2026-12-22", "mcp__late__find"):  # a note, and a tool
        assert (late in changed[0], late in changed[2]) == (False, True)
    assert secrets_stored(rig) == list(SECRETS)

    rig.start_for_org()
    await until(lambda: secrets_stored(rig) == [])
    for _ in range(2):
        await check_conversations_go_on(rig, expected)
        await rig.stop()
        assert secrets_stored(rig) == []
        rig.start_for_org()

    for talk in (talks["current-attached"], talks["legacy-attached"]):
        assert not LINE.search(talk["prompt"])
        rebased = (await play(rig, expected, talk["rebase"])).prompt
        assert LINE.search(rebased).end() < min(map(rebased.index, SECRETS))
        assert NOT_STORED not in rebased


@pytest.mark.both_stores
@ensureDeferred
async def test_the_manuals_step_back_gives_the_old_tables_with_the_bill_and_revocations(rig):
    expected = unpack(rig)
    released = columns(rig)
    key = await rig.start_for_org().admin("keys", {"developer": "zed"})
    failure = row("failure", "failed", failed=1, labels=labelled(outcome="upstream_error"))
    for made in (failure, *(row(n, cost=10**9 + 1, labels=labelled(a=n)) for n in "12")):
        rig.part("Accounts").ledger_writer.put(made.id, made)
    await rig.admin(f"keys/{key['id']}/revoke", {})
    before = [(r["developer"], r["requests"], r["cost_usd"]) for r in await rig.admin("report")]
    await rig.stop()
    assert columns(rig) != released

    go_back(rig)
    assert columns(rig) == released
    (rig.folder / "state/revocations.db").unlink()  # which that release does not read
    after = await rig.start_for_org().admin("report")
    assert [(r["developer"], r["requests"], r["cost_usd"]) for r in after] == before
    for secret in (key["key"], *expected["refused"]):
        assert (await rig.view("stats", secret)).status == 401


def columns(rig):
    """Read with no migration."""
    if rig.database:
        query = (
            "SELECT table_name, column_name FROM information_schema.columns"
            " WHERE table_schema = 'public' AND table_name NOT IN ('visits', 'texts')"
        )
        with psycopg.connect(rig.database) as db:
            return set(db.execute(query))
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    with closing(sqlite3.connect(rig.folder / "state/accounts.db")) as db:
        return set(db.execute(query))


def go_back(rig):
    """Runs the command in the manual."""
    tool = programs() / "psql" if rig.database else shutil.which("sqlite3")
    if not tool:
        pytest.skip("needs SQLite's shell: install sqlite3")
    manual = (ROOT / "docs/deploying.md").read_text().replace("\\\n", "")
    (line,) = re.findall(rf"(?m)^{Path(tool).name} (.*accounts-back-to-4.*)", manual)
    given = {"URL": rig.database, "DIR/accounts.db": rig.folder / "state/accounts.db"}
    words = [given.get(word, word) for word in shlex.split(line)]
    subprocess.run([tool, *words], cwd=ROOT, env={}, check=True, stdout=subprocess.DEVNULL)
    (rig.folder / "state/lineages.db").unlink(missing_ok=True)
