"""A store that is locked, damaged, full or gone is noticed, and costs no row."""

import json
import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred

from permafrost.cli.main import main
from permafrost.config.schema import Config
from permafrost.ledger import unbooked
from permafrost.service import StartError
from permafrost.store import cache_file, checks, database, reserve
from permafrost.store.interface import Full
from permafrost.store.spool import Spool
from permafrost.store.stores import stores_for
from permafrost.telemetry.logs import as_text
from tests.support.rig import ask
from tests.support.stored import row, states, stored_bytes


async def wait(rig, seconds=5):
    for _ in range(seconds // 5):
        await rig.pause(5)
    await rig.quiet()


async def fault(rig):
    return (await rig.view("ready")).json().get("store_fault")


async def refused_start(rig):
    with pytest.raises(StartError) as refusal:
        rig.start_for_org()
    for port in rig.service.ports:
        await port.stopListening()
    rig.stores.close()
    rig.service = rig.stores = None
    return str(refusal.value)


def another_installation(folder):
    (folder := folder / "other").mkdir()
    with closing(stores_for(Config(state_dir=folder))) as stores:
        stores.accounts.open(0)
    return folder / "accounts.db"


HARMS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "replaced": lambda path: another_installation(path.parent).replace(path),
    "overwritten": lambda path: shutil.copyfile(another_installation(path.parent), path),
}


@pytest.mark.parametrize("harm", HARMS)
@ensureDeferred
async def test_the_start_refuses_a_lost_database_until_it_is_told(rig, harm):
    await rig.start_for_org().issue()
    await rig.stop()
    HARMS[harm](rig.folder / "state/accounts.db")
    for _ in range(2):
        message = await refused_start(rig)
    assert "restore a backup" in message
    Path(message.rpartition("delete ")[2]).unlink()
    assert await rig.start_for_org().admin("keys") == []


@pytest.mark.parametrize("harm", HARMS)
@ensureDeferred
async def test_a_database_that_is_lost_while_it_is_open_is_noticed_and_rows_wait(rig, harm):
    key = await rig.start_for_org().issue()
    await wait(rig)
    HARMS[harm](rig.folder / "state/accounts.db")
    await wait(rig)
    assert await fault(rig) == "replaced"
    await rig.admin("keys", {"developer": "bo"}, 503)
    await rig.exchange(key=key)
    await rig.stop()
    assert [found.state for found in Spool(rig.folder / "state/spool.db").read().values()] == [
        "final"
    ]
    if harm in ("deleted", "replaced"):
        (rig.folder / "state/accounts.rescued").replace(rig.folder / "state/accounts.db")
        await rig.start_for_org().exchange(key=key)
        assert states(rig) == ["final"] * 2


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    "harm", ["TRUNCATE settings, keys, members", "DROP SCHEMA public CASCADE; CREATE SCHEMA public"]
)
@ensureDeferred
async def test_an_emptied_postgresql_is_noticed_and_left_empty_for_a_restore(rig, harm):
    key = await rig.start_for_org().issue()
    await rig.quiet()
    with psycopg.connect(rig.database) as db:
        db.execute(harm)
    await wait(rig, 10)
    assert await fault(rig) == "replaced"
    await rig.exchange(key=key)
    await rig.stop()
    assert "restore a backup" in await refused_start(rig)
    with psycopg.connect(rig.database) as db:
        assert db.execute("SELECT to_regclass('ledger') IS NULL").fetchone() == ("DROP" in harm,)


@contextmanager
def locked(path, patch):
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def damaged(path, patch):
    whole = path.read_bytes()
    path.write_bytes(whole[:4096].ljust(len(whole), b"x"))
    yield
    path.write_bytes(whole)


@contextmanager
def full(path, patch):
    patch.setattr(checks, "LEAST_FREE", 1 << 60)
    yield
    patch.undo()


@pytest.mark.parametrize("harm", [locked, damaged, full])
@ensureDeferred
async def test_a_fault_is_told_with_no_traffic(rig, harm, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_S", 0.01)
    rig.start_for_org(f"notices: {{to: ['json://127.0.0.1:{rig.listen(rig.upstream.site())}/']}}")
    await wait(rig, 10)
    assert await fault(rig) is None
    with harm(rig.folder / "state/accounts.db", monkeypatch):
        await wait(rig, 75)
        notice = await rig.call()
        notice.answer(b"")
        assert harm.__name__ in notice.json()["message"]
        for route in ("ready", "health", "stats"):
            assert (await rig.view(route)).json()["store_fault"] == harm.__name__
        assert await rig.metric("store_up") == 0
    await wait(rig, 65)
    assert await fault(rig) is None
    assert len(rig.logged("accounts_failing")) == len(rig.logged("accounts_recovered")) == 1


@ensureDeferred
async def test_damage_deep_in_the_ledger_is_found(rig):
    with closing(stores_for(Config(state_dir=rig.folder))) as stores:
        stores.accounts.write({str(n): row(n, at=1e9, lineage=f"mark{n}") for n in range(300)})
    data = bytearray((rig.folder / "accounts.db").read_bytes())
    at = data.index(b"mark250") // 4096 * 4096
    data[at : at + 8] = b"damaged!"
    (rig.folder / "state").mkdir()
    (rig.folder / "state/accounts.db").write_bytes(data)
    await wait(rig.start_for_org("ledger_days: 20000"))
    assert await fault(rig) == "damaged"


def fill_the_disk(rig):
    """The spool's database cannot be made, and the ledger takes nothing."""

    def refuse(*_):
        raise Full("database or disk is full")

    rig.spoil("accounts", "write", refuse)
    rig.stores.spool._database.transaction = refuse


@pytest.mark.both_stores
@pytest.mark.parametrize("render", [as_text, json.dumps])
@ensureDeferred
async def test_on_a_full_disk_rows_go_to_the_reserve_and_then_to_the_log(rig, monkeypatch, render):
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 6000)
    monkeypatch.setattr(reserve, "FOR_A_STOP", 0)
    key = await rig.start_for_org("ledger_days: 20000").issue(daily_tokens=6 * 1387)
    fill_the_disk(rig)
    for _ in range(6):
        await rig.exchange(ask(system="A secret plan."), key=key)
    await wait(rig)
    kept = await rig.metric("ledger_spooled_rows")
    on_disk = Spool(rig.folder / "state/spool.db").read().values()
    assert 0 < kept == sum(found.state == "final" for found in on_disk) < 6
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 0)
    await rig.stop()

    log = "\n".join(render(line) for line in rig.logged(unbooked.EVENT))
    logged, _ = unbooked.found_in(log.splitlines())
    assert len(logged) == 6 - kept
    assert key not in repr(logged)
    assert "secret" not in repr(logged)

    def book():
        flags = ["-", "--config", str(rig.folder / "c.yaml"), "--format", "json"]
        environ = {"PERMAFROST_DATABASE": rig.database}
        return CliRunner().invoke(main, ["book", *flags], input=log, env=environ)

    assert [json.loads(book().stdout)["booked"] for _ in range(2)] == [6 - kept, 0]
    assert (await (await rig.start_for_org().send(key=key)).reply()).status == 402
    assert states(rig) == ["final"] * 6
    assert rig.stores.spool.read() == {}
    assert rig.database or "stop it first" in book().stderr


@ensureDeferred
async def test_a_stop_has_room_of_its_own_so_no_budget_is_spent_again(rig, monkeypatch):
    monkeypatch.setattr(reserve, "FOR_A_STOP", reserve.RESERVE_BYTES)
    key = await rig.start_for_org().issue(daily_tokens=3 * 1387)
    fill_the_disk(rig)
    for _ in range(3):
        await rig.exchange(key=key)
    await wait(rig)
    assert await rig.metric("ledger_spooled_rows") == 0
    await rig.stop()
    assert rig.logged(unbooked.EVENT) == []
    assert (await (await rig.start_for_org().send(key=key)).reply()).status == 402
    assert states(rig) == ["final"] * 3


def test_only_whole_lines_of_the_service_are_booked():
    ((_, word),) = unbooked.words({"1": row(1), "2": None})
    line = as_text({"event": unbooked.EVENT, "data": word})
    quoted = as_text({"event": "request", "model": line})
    assert unbooked.found_in([quoted, line[:-9]]) == ({}, [2])
    assert unbooked.found_in([f"Dec 21 box twistd[7]: {line}"]) == ({"1": row(1), "2": None}, [])


def test_the_latest_form_of_a_row_wins_wherever_it_was_kept(tmp_path):
    opened = row(1, "open")
    with closing(Spool(tmp_path / "spool.db")) as spool:
        spool.reserve.prepare()
        spool.put({"1": opened})
        spool.reserve.put({"1": row(1), "2": row(2), "3": row(3)})
        spool.put({"2": row(2, cost=5)})
        spool.remove(["3"])
    with closing(Spool(tmp_path / "spool.db")) as spool:
        assert spool.read() == {"1": row(1), "2": row(2, cost=5)}


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("ended_by", ["forget", "age"])
@ensureDeferred
async def test_damaged_lineages_are_set_aside_and_begun_anew(rig, while_running, ended_by):
    path, aside = rig.folder / "state/lineages.db", rig.folder / "state/lineages.damaged"
    await rig.start().exchange(ask(system="A secret plan."))
    await rig.restart()
    await (rig.quiet() if while_running else rig.stop())
    with path.open("r+b") as file:
        file.write(b"damaged!" * 1024)
    os.utime(path, (rig.clock.seconds(),) * 2)
    if while_running:
        rig.stores.lineages._database.drop_cache()
    else:
        rig.start()
    for system in ("Another.", "A third."):
        await rig.exchange(ask(system=system))
    await wait(rig)
    assert (await rig.view("ready")).json() == {"ready": True, "store": "ok"}
    assert b"A secret plan." in aside.read_bytes()
    await rig.restart()
    assert b"A third." in path.read_bytes()
    assert (len(rig.logged("lineages_set_aside")), rig.logged("store_recovered")) == (1, [])
    if ended_by == "forget":
        assert (await rig.view("forget", method="POST")).status == 200
    else:
        await rig.pause(cache_file.KEPT_S)
        await rig.quiet()
    assert b"A secret plan." not in stored_bytes(rig)


@ensureDeferred
async def test_a_stop_is_no_recovery(rig):
    rig.spoil("lineages", "save")
    await rig.start().exchange()
    await rig.stop()
    assert (len(rig.logged("store_failing")), rig.logged("store_recovered")) == (1, [])


@pytest.mark.both_stores
@ensureDeferred
async def test_the_ceiling_of_a_conversation_with_no_session_outlasts_a_restart(rig):
    config = "organisation: {session_usd: 0.00001}"
    key = await rig.start_for_org(config).issue()
    await rig.exchange(key=key)
    await rig.stop()
    if rig.database:  # another node
        shutil.rmtree(rig.folder / "state")
    turns = [("user", "hi"), ("assistant", "Yes?"), ("user", "Go on.")]
    later = ask(messages=[{"role": role, "content": text} for role, text in turns])
    assert (await (await rig.start_for_org(config).send(later, key=key)).reply()).status == 402
    await rig.exchange(ask(messages=[{"role": "user", "content": "A new one."}]), key=key)
