"""The largest tables count no fewer bytes than they hold, and a flood spares the other keys."""

from decimal import Decimal
from types import SimpleNamespace

from msgspec.structs import replace

from permafrost.lineage.table import Table
from permafrost.memory import room
from permafrost.tenants.spending import Spending
from tests.support.offline import Bench, session
from tests.support.sizes import held_by


def test_what_is_kept_of_short_conversations_takes_no_more_than_is_counted():
    bench, table = Bench(), Table(10**9, 10**9)
    for number in range(12):
        agent = session(task=f"Task {number}.", instructions=f"Rule {number}. " * 40)
        bench.step(agent)
        table.add(bench.verdict.snapshot)
        bench.step(agent, edit=lambda body: body["messages"][0].update(content="Another task."))
    totals = bench.replay.by_key
    counted = [(table, table.size), *((t, t.size) for t in (totals._keys, totals._heads))]
    counted += [(t.runs, t.runs.size) for t in (totals._shadow._direct, totals._shadow._proxied)]
    for holder, size in counted:
        assert size / 2 < held_by(holder) <= size + 2000, holder


def test_one_keys_conversations_do_not_push_out_anothers():
    bench, table = Bench(), Table(400_000, 10**9)
    bench.step(session())
    quiet = table.add(bench.verdict.snapshot)
    flood = [replace(quiet, key="flood", id=b"%016d" % n) for n in range(200)]
    for snapshot in flood:
        table.add(snapshot)
    assert [table.has(one) for one in (quiet, flood[0], flood[-1])] == [True, False, True]
    table.forget(quiet.key)  # which was the first to hold the texts that all share
    for number, snapshot in enumerate(flood):
        table.add(replace(snapshot, key=f"key{number}"))
    assert table.size <= 400_000
    table.expire(2 * 10**9 + quiet.at)
    assert table.size == 0


def test_one_keys_sessions_do_not_lift_anothers_ceiling(monkeypatch):
    monkeypatch.setattr(room, "SESSION_SPEND", 50_000)
    spending = Spending(None)
    spending.add_to_session("ana", "long", Decimal(5))
    for number in range(5000):
        spending.add_to_session("flood", str(number), Decimal(1))
    ana = SimpleNamespace(key="ana", policy=SimpleNamespace(session_usd=Decimal(5)))
    assert spending.ceiling_reached(ana, "long")
