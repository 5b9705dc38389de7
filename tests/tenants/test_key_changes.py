"""Changing keys and people: repeats, the ends of old secrets, last days, moves and new names."""

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects.refusal import Refusal
from permafrost.settings.values import invisible_in
from permafrost.tenants import people, wording
from permafrost.tenants.key_admin import KeyAdmin, NewKey
from permafrost.tenants.records import Key, Member, Person
from tests.support.actors import admin_of, call, token

HOUR = 3600


async def working(rig, *secrets):
    return [(await rig.view("stats", secret)).status == 200 for secret in secrets]


@ensureDeferred
async def test_a_request_that_is_sent_again_gets_the_same_secret_even_after_a_restart(rig):
    asked = {"developer": "ana", "request_id": "ticket-7"}
    first = await rig.start_for_org().admin("keys", asked)
    await rig.stop()
    assert await rig.start_for_org().admin("keys", asked) == first
    rotate = f"keys/{first['id']}/rotate"
    new = await rig.admin(rotate, {"request_id": "r", "overlap_hours": 0})
    assert await rig.admin(rotate, {"request_id": "r", "overlap_hours": 0}) == new
    assert [e["action"] for e in await rig.admin("audit")] == ["key_added", "key_rotated"]
    assert "has changed since" in await rig.admin("keys", asked, 409)
    await rig.admin(rotate, {})
    last = await rig.admin(rotate, {"request_id": "r", "overlap_hours": 0})
    assert await working(rig, first["key"], new["key"], last["key"]) == [False, False, True]


@ensureDeferred
async def test_a_request_id_gives_nobody_else_the_secret(rig):
    asked = {"developer": "ana", "request_id": "1"}
    first = await rig.start_for_org().admin("keys", asked)
    other = (await token(rig, "admin"))["token"]
    assert (await call(rig, other, "admin/keys", asked)).json()["key"] != first["key"]


@ensureDeferred
async def test_five_rotations_tell_the_end_of_each_old_secret_and_all_can_be_ended_now(rig):
    made = [await rig.start_for_org().admin("keys", {"developer": "ana"})]
    route = f"keys/{made[0]['id']}"
    for _ in range(5):
        rig.clock.advance(HOUR)
        made.append(await rig.admin(f"{route}/rotate", {}))
    secrets = [each["key"] for each in made]
    assert [each["oldest_secret_ended"] for each in made[1:]] == [False] * 4 + [True]
    assert made[-1]["old_secrets_until"] == [f"2026-12-27T{h}:00:00+00:00" for h in range(14, 18)]
    assert "The oldest secret has stopped now" in wording.rotation(made[-1])
    assert await working(rig, *secrets) == [False] + [True] * 5
    assert (await rig.admin(f"{route}/end-overlap", {}))["old_secrets_until"] == []
    assert await working(rig, *secrets) == [False] * 5 + [True]


@pytest.mark.parametrize("in_config", [False, True])
@ensureDeferred
async def test_an_old_secret_ends_with_the_last_day_even_if_that_is_put_off(rig, in_config):
    last_day = {} if in_config else {"expires": "2026-12-26"}
    old = await rig.start_for_org().admin("keys", {"developer": "ana"} | last_day)
    route, later = f"keys/{old['id']}", {"expires": "2027-01-31"}
    if in_config:
        rig.write_config(f"keys: {{{old['id']}: {{expires: 2026-12-26}}}}")
        await rig.admin("reload", {})
        assert "config sets the last day" in await rig.admin(f"{route}/expiry", later, 409)
        assert "config sets the last day" in await rig.admin(f"{route}/rotate", later, 409)
    new = await rig.admin(f"{route}/rotate", {})
    assert wording.rotation(new) == "The old secret works until 2026-12-27 00:00 (UTC)."
    rig.clock.advance(12 * HOUR)
    assert await working(rig, old["key"], new["key"]) == [False, False]
    rig.write_config()
    await rig.admin("reload", {})
    assert (await rig.admin(f"{route}/expiry", later))["expires"] == "2027-01-31"
    assert await working(rig, old["key"], new["key"]) == [False, True]
    assert (await rig.admin(f"{route}/expiry", {"expires": None}))["expires"] is None


@ensureDeferred
async def test_rotating_an_expired_key_does_not_bring_its_old_secret_back(rig):
    old = await rig.start_for_org().admin("keys", {"developer": "ana", "expires": "2026-12-26"})
    rig.clock.advance(13 * HOUR)
    new = await rig.admin(f"keys/{old['id']}/rotate", {"expires": "9999-12-31"})
    assert await working(rig, old["key"], new["key"]) == [False, True]


@ensureDeferred
async def test_a_close_team_is_made_when_the_caller_insists(rig):
    await rig.start_for_org().issue(team="platform")
    for route, body in (
        ("keys", {"developer": "bo", "team": "platfrom"}),
        ("move", {"developer": "ana", "team": "paltform"}),
        ("budgets", {"scope": "developer", "name": "ana", "team": "platforms"}),
        ("keys/own-0123456789abcdef/name", {"developer": "cy", "team": "plat-form"}),
    ):
        assert "Did you mean 'platform'?" in await rig.admin(route, body, 404)
        assert (await rig.admin(route, body | {"allow_close_teams": True}))["team"] == body["team"]


@ensureDeferred
async def test_a_lead_adds_a_newcomer_whose_default_is_above_the_teams_budget(rig):
    rig.start_for_org("newcomers: {daily_usd: 25}\nteams: {web: {daily_usd: 10}}")
    lead = (await token(rig, "lead", team="web"))["token"]
    key = (await call(rig, lead, "admin/keys", {"developer": "ana"})).json()
    assert [budget["limit_usd"] for budget in await rig.admin("budgets")] == [10, 25]
    assert (await call(rig, lead, "admin/keys", {"developer": "bo", "daily_usd": 26})).status == 403
    assert (await rig.admin("move", {"developer": "ana", "team": None}))["suspended"] == [key["id"]]


def test_a_move_that_the_next_sign_in_would_undo_is_refused():
    key = Key("key-1", "ana", person=Person("issuer", "1", "web"))
    with pytest.raises(Refusal, match="sign-in group"):
        people.move(admin_of(Member("developer", "ana", "web"), keys=[key]), "ana", "ops")


def test_a_stored_name_with_an_invisible_character_still_works():
    admin = admin_of(Member("developer", "a\u200bna"), Member("team", "w\u200beb"))
    assert KeyAdmin(admin).add(NewKey("a\u200bna", "w\u200beb"))["team"] == "w\u200beb"
    assert people.stop(admin, people.find(admin, "a\u200bna"))["status"] == "stopped"


def test_every_invisible_character_is_found_unless_the_script_needs_it():
    for char in "\u00ad\u034f\u115f\u200b\u200c\u200d\u200e\u202e\u2800\ufe0f\ufeff\U000e0041":
        assert {invisible_in(name) for name in (f"a{char}b", f"{char}a", f"a{char}")} == {char}
    for name in (
        "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627",
        "\u0915\u094d\u200d\u0937",
        "\u845b\U000e0100",
        "\u2744\ufe0f",
    ):
        assert invisible_in(name) is None
