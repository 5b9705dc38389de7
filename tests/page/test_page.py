"""The web page, and the routes behind it and behind the status line."""

import pytest
from pytest_twisted import ensureDeferred

from tests.support.offline import session

pytestmark = pytest.mark.both_stores


@ensureDeferred
async def test_the_page_has_a_strict_policy_and_no_data(rig):
    rig.start()
    reply = await rig.view("", key=None)
    policy = reply.headers["content-security-policy"]
    assert (reply.status, "default-src 'none'" in policy, "unsafe" in policy) == (200, True, False)
    for route in ("sessions", "turns?session=s", "statusline", "admin/timeline"):
        assert (await rig.view(route, key=None)).status == 401
    assert "/permafrost/stats" in (await rig.view("page/../../x", key=None)).json()["try"]


@ensureDeferred
async def test_sessions_are_a_keys_own_and_outlast_a_restart_without_their_excerpts(rig):
    rig.emulate()
    rig.start_for_org()
    key, other, agent = await rig.issue(), await rig.issue("bo"), session()
    await rig.play(agent.step(0), authorization=key)
    agent.effort = "max"
    await rig.play(agent.step(0), authorization=key)
    assert (await rig.view("turns?session=s1", key)).json()[1]["now"] == "max"
    await rig.stop()
    rig.start_for_org()
    (listed,) = (await rig.view("sessions", key)).json()
    turn = (await rig.view("turns?session=s1", key)).json()[1]
    assert (listed["requests"], turn["cause"], turn["now"]) == (2, "effort_changed", None)
    assert [
        (await rig.view(route, other)).json() for route in ("sessions", "turns?session=s1")
    ] == [[], []]
    *_, yesterday, today = await rig.admin("timeline?by=developer&days=3")
    assert (yesterday["cost_usd"], float(today["cost_usd"]["ana"])) == ({}, listed["cost_usd"])


@ensureDeferred
async def test_the_originals_fields_are_there(rig):
    rig.emulate()
    rig.start()
    agent = session()
    await rig.play(agent.step(0), authorization="k")
    agent.instructions = f"New. {agent.instructions}"
    await rig.play(agent.step(0), authorization="k")
    doctor = (await rig.view("doctor", "k")).json()
    (change,) = doctor["prefix_changes"]
    assert change["from"] != change["to"] == doctor["last_request"]["anchor_fingerprint"]
    assert (change["diverged_at_byte"], change["volatile_found"]) == (0, {})
    assert doctor["coalesce"]["tracked_anchors"] == 1
