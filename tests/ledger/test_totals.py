"""The totals hold any amount, any label and the failures, and the rows are given in pages."""

from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred

from permafrost.ledger.rows import labelled
from permafrost.store import own
from tests.support.rig import SATURDAY
from tests.support.stored import EVER, row

pytestmark = pytest.mark.both_stores


@pytest.mark.parametrize("apart_s", [0, 900])
def test_sums_far_beyond_a_databases_integer_are_exact(stores, apart_s):
    most = 2**63 - 1
    for n in range(30):
        made = row(
            n, at=SATURDAY + n * apart_s, cost=most, lineage="l", other_cost=1, proxy_saved=-most
        )
        assert stores.accounts.write({made.id: made}) == 0
    stores.accounts.write({"0": None})
    (total,) = stores.reports.sums(["developer"], EVER, {}, 5)
    with stores.reports.reading() as ledger:
        (session,) = own.lineages(ledger, {"key": "k"}, EVER, 5)
    assert total["cost"] == -total["proxy_saved"] == session["cost"] == 29 * most
    stores.accounts.note_balance("u", SATURDAY, ())
    assert stores.reports.readings("u", EVER)[0].booked == {"m": (29 * (most - 1), 29)}


def test_a_new_label_can_be_grouped_and_filtered_by_with_no_change_of_schema(stores):
    given = [{}, {"project": 'Wéb "%s?'}, {"project": 'Wéb "%s?', "arm": "control"}, {"arm": "x"}]
    made = [row(n, cost=10**n, labels=labelled(**some)) for n, some in enumerate(given)]
    stores.accounts.write({r.id: r for r in made})
    found = stores.reports.sums(["project"], EVER, {})
    assert {r["project"]: r["cost"] for r in found} == {"": 1001, 'Wéb "%s?': 110}
    found = stores.reports.sums(["developer", "arm"], EVER, {"project": 'wÉb "%s?'})
    assert {r["arm"]: r["cost"] for r in found} == {"": 10, "control": 100}
    assert [*stores.reports.rows(EVER, {"arm": "control"}, 9)] == [made[2]]
    assert labelled(labelled(project="a"), arm="b") == labelled(arm="b", project="a")


@ensureDeferred
async def test_a_failure_that_cost_nothing_is_counted_but_is_no_request(rig):
    key = await rig.start_for_org().issue()
    await rig.exchange(key=key)
    for caller in (key, key, "sk-a-stranger"):
        wire = await rig.send(key=caller)
        (await rig.call()).error(500)
        await wire.reply()
    (total,) = await rig.admin("report")
    assert (total["requests"], total["failed_calls"], total["unpriced_requests"]) == (1, 2, 0)
    found = await rig.admin("report?by=outcome")
    assert {r["outcome"]: r["failed_calls"] for r in found} == {"": 0, "upstream_error": 2}
    assert len(await rig.admin("ledger")) == 1
    assert [s["requests"] for s in (await rig.view("sessions", key)).json()] == [1]


@pytest.mark.parametrize("limit", [1, 3, 7, 8])
@ensureDeferred
async def test_pages_give_each_row_once_though_many_share_a_moment(rig, limit):
    writer = rig.start_for_org().part("Accounts").ledger_writer
    for n in range(9):
        at = SATURDAY + n // 4 * 0.1 - (n == 0) * 40 * 86_400
        writer.put(str(n), row(n, at=at, team="web" * (n != 5), cost=2**63 - 1))
    found, after = [], ""
    while after is not None:
        page = await rig.admin(f"export?team=WEB&limit={limit}&after={after}")
        assert page["rows"]
        found, after = found + page["rows"], page["next"]
    assert [r["id"] for r in found] == list("1234678")
    (total,) = await rig.admin("report?team=web")
    assert (
        total["cost_usd"] == sum(r["cost_usd"] for r in found) == Decimal("64563604.257983430649")
    )
    assert "`next`" in await rig.admin("export?after=nan_1", status=400)
