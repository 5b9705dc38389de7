"""Learning in the running service: restarts, a second node, refused keys, forgetting and faults."""

import pytest
from pytest_twisted import ensureDeferred

from permafrost.store.interface import StoreError
from tests.support.rig import Rig, ask

pytestmark = pytest.mark.both_stores

PROSE = "Review the change with care, and say what you would do differently and why.\n" * 4
DAY = 86_400


def job(number, **fields):
    return ask(system=f"Pull request: #{number}\n{PROSE}", **fields)


async def lifts(node, number, key, **fields):
    sent = (await node.exchange(job(number, **fields), key=key)).json()
    assert f"Pull request: #{number}" in str(sent)
    return f"#{number}" not in str(sent["system"])


async def summary(rig):
    return await rig.part("Learning").summary()


@ensureDeferred
async def test_what_accepted_keys_teach_outlives_a_restart_and_reaches_another_node(rig):
    rig.start()
    wire = await rig.send(job(700), key="sk-made-up")
    (await rig.call()).error(401)
    assert (await wire.reply()).status == 401
    assert (await summary(rig)).stored_bytes == 0

    assert not await lifts(rig, 701, "sk-one")
    await rig.restart()
    assert await lifts(rig, 702, "sk-two")
    await rig.restart()
    assert await lifts(rig, 701, "sk-one")
    if rig.database:
        (rig.folder / "twin").mkdir()
        twin = Rig(rig.folder / "twin", rig.database, rig.clock)
        twin.upstream, twin.url = rig.upstream, rig.url
        assert await lifts(twin.start(), 701, "sk-three")
        await rig.stop()
        await twin.close()
        rig.start()

    before = (await summary(rig)).stored_bytes
    await rig.exchange(job(701), key="sk-one")
    await rig.view("forget", "sk-one", "POST")
    left = await summary(rig)
    assert (left.varying_values, 0 < left.stored_bytes < before) == (1, True)
    await rig.stop()
    rig.clock.advance(15 * DAY)
    assert (await summary(rig.start())).stored_bytes == 0


@pytest.mark.sqlite_only
@ensureDeferred
async def test_only_a_new_or_rebased_head_asks_and_a_failing_store_only_learns_nothing(rig):
    asked = []

    def fail(*given):
        asked.append(given)
        raise StoreError("disk I/O error")

    await lifts(rig.start(), 701, "sk-one")
    await rig.quiet()
    rig.stores.lineages.lessons.learn = fail
    assert not await lifts(rig, 702, "sk-one")
    roles = "user", "assistant", "user"
    await rig.exchange(
        job(702, messages=[{"role": r, "content": "hi"} for r in roles]), key="sk-one"
    )
    assert len(asked) == 1
    assert await rig.metric("store_errors_total", operation="learn") == 1

    del rig.stores.lineages.lessons.learn
    turns = [{"role": role, "content": "hi"} for role in (*roles, *roles[1:])]
    rebased = job(703, messages=turns, model="deepseek-v4-pro")
    await rig.exchange(rebased, key="sk-one")
    assert await lifts(rig, 704, "sk-two", model="deepseek-v4-pro")
