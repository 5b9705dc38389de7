"""Stores that share PostgreSQL: in real threads, and stopped wherever a node could stop."""

import random
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from decimal import Decimal

import psycopg
import pytest
from msgspec.structs import replace

from permafrost.config.history import snapshot
from permafrost.config.schema import Config
from permafrost.learning.lessons import Lesson
from permafrost.notices.due import Notice
from permafrost.notices.outbox import Round
from permafrost.notices.settings import Notifying
from permafrost.providers.probe_runs import Run
from permafrost.store.accounts import DEAD_S
from permafrost.store.interface import Outdated
from permafrost.store.lessons import _Table
from permafrost.store.stores import stores_for
from permafrost.tenants.leases import Lease
from permafrost.tenants.records import Change, Event, Key
from permafrost.warmth.endings import End
from tests.support.processes import eventually
from tests.support.prompts import noted
from tests.support.relay import Relay
from tests.support.rig import SATURDAY as NOW
from tests.support.stored import EVER, row

pytestmark = pytest.mark.parametrize("database", ["postgres"], indirect=True)

EVENT = Event(NOW, "tested", "it")
NOTIFYING = Notifying(to=("http://127.0.0.1:1/hook",))
ROUND = Round(
    [Notice("budget_near", "topic", "Text.", NOW, NOW + 99)], {}, NOTIFYING, ["to[1]"], NOW
)
RUN = Run("u", "m", "server", NOW, Decimal("0.1"))


@pytest.fixture
def node(tmp_path, database):
    """Makes the stores of one more node."""
    with ExitStack() as stack:

        def made(url=database):
            (folder := tmp_path / str(len([*tmp_path.iterdir()]))).mkdir()
            return stack.enter_context(closing(stores_for(Config(state_dir=folder, database=url))))

        yield made


@pytest.fixture
def relay(database):
    with closing(Relay(database)) as made:
        yield made


def spend_in(news):
    return sum(spend.cost for notice in news.notices for spend in notice.spend)


def bills(stores, database):
    """By the rows, by the totals and by what is set against the provider's balance."""
    rows = list(stores.reports.rows(EVER, {}, 10**6))
    (totals,) = stores.reports.sums(["payer"], EVER, {})
    with psycopg.connect(database) as db:
        query = "SELECT sum(tokens_micro * 1000000 + tokens_pico) FROM booked"
        (booked,) = db.execute(query).fetchone()
    assert totals["requests"] == len(rows)
    return sum(one.cost for one in rows), totals["cost"], booked


def test_the_bill_is_exact_while_nodes_write_at_once_and_take_each_other_for_dead(node, database):
    def work(number, store):
        rng, last = random.Random(number), {}
        for turn in range(40):
            names = [f"{number}-{turn}-{n}" for n in range(rng.randint(1, 4))]
            whose = {name: {"model": rng.choice("abc"), "node": store.node} for name in names}
            store.write({n: row(n, "open", cost=10**6, **whose[n]) for n in names}, spend_in)
            if turn % 3 == number:
                store.beat(NOW + 2 * DEAD_S * turn)
            for _ in range(rng.choice([1, 1, 2])):
                closed = {n: row(n, cost=rng.randrange(10**9), **whose[n]) for n in names}
                closed |= {names[0]: None} if turn % 7 == 0 else {}
                assert store.write(closed) == 0
            last |= closed
        return [one for one in last.values() if one]

    reader, *writers = nodes = [node() for _ in range(4)]
    for stores in nodes:
        stores.accounts.open(NOW)
    heard = []
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work, n, stores.accounts) for n, stores in enumerate(writers)]
        while wait(jobs, 0.002).not_done:
            heard.append(reader.accounts.news())
    heard.append(reader.accounts.news())
    written = {one for job in jobs for one in job.result()}
    assert set(reader.reports.rows(EVER, {}, 10**6)) == written
    cost = sum(one.cost for one in written)
    assert (*bills(reader, database), sum(map(spend_in, heard))) == (cost,) * 4
    assert any(spend.cost == 10**6 for news in heard for n in news.notices for spend in n.spend)


def test_of_nodes_that_reserve_at_once_one_at_least_sees_the_other(node):
    stores = [node().accounts for _ in range(2)]

    def reserve(store):
        heard = []
        store.write(
            {store.node: row(store.node, "open", node=store.node, reserved=5)}, heard.append
        )
        return heard[0].reserved

    for store in stores:
        store.open(NOW)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            assert [("ana", "", 5, 0)] in list(pool.map(reserve, stores))
            stores[0].write({store.node: None for store in stores})


def test_a_node_holds_no_lock_wherever_it_is_paused(node, relay, database):
    stores, held, pauses = node(relay.url), [], []
    accounts, visit = stores.accounts, noted()[0].verdict.snapshot
    with psycopg.connect(database, autocommit=True) as db:
        relayed = "SELECT pid FROM pg_stat_activity WHERE application_name = 'relayed'"
        # Those two are on a table, and stop only a migration. A written row shows as a transaction.
        locks = (
            f"SELECT locktype FROM pg_locks WHERE pid IN ({relayed})"
            " AND mode NOT IN ('AccessShareLock', 'RowExclusiveLock') AND locktype != 'virtualxid'"
        )

        def look():
            """The server may still be at work on what it has, but must need no more to let go."""
            pauses.append(True)
            try:
                eventually(lambda: held or not db.execute(locks).fetchall(), seconds=8)
            except AssertionError:
                held.append(db.execute(locks).fetchall())

        relay.at_a_pause = look
        version = accounts.open(NOW).registry.version  # which migrates
        accounts.write({"1": row(1, "open", node="dead"), "2": row(2, "open")}, spend_in)
        accounts.write({"2": row(2, cost=5)})
        accounts.beat(NOW)
        accounts.adjust([(row(2, cost=5), row(2, cost=6))], NOW)
        accounts.write({"1": row(1, cost=7), "2": None})
        stores.leases.renew(Lease("a", version, NOW), NOW, first=True)
        accounts.apply(Change([Key("k", "ana")], events=[EVENT]), version)
        accounts.note_config("a", snapshot(Config(), b"token"), EVENT, True)
        stores.claims.add("k", ["file-1", "file-2"], "u", NOW)
        accounts.announce_forgetting("k", NOW)
        accounts.announce_end(End("k", NOW))
        stores.cache_objects.adopt()
        accounts.roll_up(NOW + 1, NOW)
        accounts.leave()
        stores.notices.play(ROUND, "a")
        stores.findings.begin(RUN, Decimal(1))
        stores.lineages.save(visit)
        with stores.lineages._database.transaction() as lessons:
            taught = [Lesson(name, visit.key, "g", b"h", "text", NOW, NOW) for name in (b"a", b"b")]
            _Table(lessons).put(taught)
        stores.lineages.sweep(NOW)
        stores.lineages.forget(visit.key)
        relay.at_a_pause = None
    assert (held, len(pauses) > 60) == ([], True)


def overtaken(relay, slow, quick):
    """Runs `slow` through the relay, with all of `quick` between its reading and its writing."""
    began, results = relay.trips, []

    def overtake():
        if relay.trips == began + 2 and not results:
            results.append(quick())

    relay.at_a_pause = overtake
    return slow(), *results


def test_what_a_paused_node_had_read_is_read_again_before_it_counts(node, relay, database):
    slow, quick = node(relay.url), node()
    version = slow.accounts.open(NOW).registry.version
    quick.accounts.open(NOW)

    def race(call):
        return overtaken(relay, lambda: call(slow), lambda: call(quick))

    def issue(stores):
        with suppress(Outdated):
            return bool(stores.accounts.apply(Change([Key("k", "ana")]), version))

    assert race(issue) == (None, True)
    assert race(lambda stores: len(stores.notices.play(ROUND, "a")[0])) == (0, 1)
    assert race(lambda stores: stores.findings.begin(RUN, Decimal(1))) == (False, True)

    quick.accounts.write({"1": row(1, "open", node=quick.accounts.node, cost=5)})
    overtaken(
        relay,
        lambda: slow.accounts.beat(NOW + 2 * DEAD_S),
        lambda: quick.accounts.write({"1": row(1, cost=7)}),
    )
    assert bills(quick, database) == (7, 7, 7)
    repriced = [(row(1, cost=7), row(1, cost=9))]
    assert race(lambda stores: len(stores.accounts.adjust(repriced, NOW)[0])) == (0, 1)
    assert bills(quick, database) == (9, 9, 7)


def test_text_that_looks_like_sql_stays_text_and_a_bad_row_spoils_no_other(stores):
    odd = "'); DROP TABLE ledger; -- \\' $$ $1 ? %s \u00e9"
    stores.accounts.open(NOW)
    good = row(odd, session=odd, cost=-1, at=NOW + 0.1)
    for _ in range(2):
        bad = {"2": row(2, session="\0"), "3": row(3, cost=2**63)}
        assert stores.accounts.write({odd: good} | bad) == 2
    assert list(stores.reports.rows(EVER, {}, 9)) == [good]


def test_a_lookup_takes_two_round_trips_and_passes_over_a_snapshot_without_its_texts(
    node, relay, database
):
    store, visit = node(relay.url).lineages, noted()[0].verdict.snapshot
    earlier = [replace(visit, id=b"%d" % n, handles=(b"%d" % n,)) for n in range(30)]
    store.save(*earlier)
    handles = [b"%d" % n for n in reversed(range(100))] + [b"none"] * 900

    def find():
        return store.find(visit.key, handles, visit.root, visit.pins.told.opening)

    relay.trips, relay.delay_s = 0, 0.2
    assert {one.id for one in find()} >= {b"%d" % n for n in range(24, 30)}
    assert relay.trips == 2
    relay.delay_s = 0
    with psycopg.connect(database) as db:
        db.execute("DELETE FROM texts WHERE size = (SELECT max(size) FROM texts)")
    assert find() == []
    store.save(visit)
    assert find() != []
