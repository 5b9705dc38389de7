"""The store and the table in memory: their bounds, and the schema's migrations."""

import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from permafrost.lineage.table import Table
from permafrost.store.interface import StoreError, UnknownSchema
from permafrost.store.lineages import LineageStore
from permafrost.store.migrations import ACCOUNTS, migrate
from tests.support.offline import Bench, session
from tests.support.prompts import noted

pytestmark = pytest.mark.both_stores


def stored_part(snapshot):
    return replace(snapshot, newest=replace(snapshot.newest, copy=None), loose=None)


def snapshots(count, size=20_000):
    bench = Bench()
    for number in range(count):
        bench.step(session(task=f"Task {number}.", instructions=f"{number:03} " * (size // 4)))
        yield stored_part(bench.verdict.snapshot)


def lineages(stores, max_bytes, retention_s):
    return LineageStore(stores.lineages._database, max_bytes, retention_s)


def found(store, snapshot):
    return snapshot in store.find(
        snapshot.key, snapshot.handles, snapshot.root, snapshot.pins.told.opening
    )


def test_a_visit_comes_back_whole_from_a_reopened_file_and_only_for_its_key(stores, tmp_path):
    snapshot = stored_part(noted()[0].verdict.snapshot)
    store = lineages(stores, 10**9, 100)
    store.save(snapshot)
    store.close()
    assert store.latest(snapshot.key, 5) == [snapshot]
    assert store.find("another", snapshot.handles, snapshot.root, b"[]") == []
    assert all(path.stat().st_mode & 0o777 == 0o600 for path in tmp_path.iterdir())


def test_a_head_is_stored_once_and_lives_as_long_as_its_newest_visit(stores, tmp_path):
    (first,) = snapshots(1)
    store = lineages(stores, 10**9, 100)
    store.save(first)
    one = store.sweep(first.at)
    later = replace(first, id=b"later", at=first.at + 60)
    store.save(later)
    assert store.sweep(first.at) - one < 2000
    assert store.sweep(first.at + 101) == pytest.approx(one, abs=20)
    assert (found(store, first), found(store, later)) == (False, True)
    assert store.sweep(first.at + 161) == 0


def test_the_disk_limit_drops_the_oldest(stores, tmp_path):
    store, saved = lineages(stores, 500_000, 10**9), list(snapshots(40))
    for snapshot in saved:
        store.save(snapshot)
    kept = [found(store, snapshot) for snapshot in saved]
    assert kept == sorted(kept)
    assert 4 < sum(kept) < 12
    store.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 700_000


@pytest.mark.sqlite_only
def test_a_full_disk_is_a_store_error_that_spoils_nothing(stores, tmp_path):
    store, (first, second) = lineages(stores, 10**9, 10**9), snapshots(2)
    store.save(first)
    store._database._db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StoreError, match="full"):
        store.save(second)
    assert (found(store, first), found(store, second)) == (True, False)


def test_memory_is_bounded_and_all_of_it_is_given_back():
    table, saved = Table(500_000, retention_s=100), list(snapshots(40))
    for snapshot in saved * 2:
        table.add(snapshot)
        assert table.size <= 500_000
    assert (table.has(saved[0]), table.has(saved[-1])) == (False, True)
    table.expire(saved[-1].at + 101)
    assert (table.size, table.under(saved[-1].key, saved[-1].root)) == (0, [])


def test_a_migration_is_applied_once_and_keeps_the_data():
    later = ACCOUNTS | {max(ACCOUNTS) + 1: ["ALTER TABLE settings ADD COLUMN note TEXT"]}
    with closing(sqlite3.connect(":memory:")) as db:
        migrate(db, ACCOUNTS)
        with db:
            db.execute("INSERT INTO settings VALUES ('salt', 'x')")
        migrate(db, later)
        migrate(db, later)
        assert db.execute("SELECT * FROM settings").fetchall() == [("salt", "x", None)]
        with pytest.raises(UnknownSchema):
            migrate(db, ACCOUNTS)


def test_a_migration_that_fails_changes_nothing():
    with closing(sqlite3.connect(":memory:")) as db:
        migrate(db, ACCOUNTS)
        with pytest.raises(sqlite3.OperationalError):
            migrate(db, ACCOUNTS | {max(ACCOUNTS) + 1: ["DROP TABLE ledger", "NOT SQL"]})
        assert db.execute("PRAGMA user_version").fetchone() == (max(ACCOUNTS),)
        assert db.execute("SELECT count(*) FROM ledger").fetchone() == (0,)


@pytest.mark.both_stores
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_schema_from_before_the_first_release_is_refused(stores, database, version):
    with stores.accounts._database.transaction() as db:
        if database:
            db.execute("UPDATE versions SET version = ? WHERE name = 'accounts'", (version,))
        else:
            db.execute(f"PRAGMA user_version = {version}")
    stores.accounts._database.close()
    with pytest.raises(UnknownSchema, match=f"version {version}, which is from before the first"):
        stores.accounts.open(0)
