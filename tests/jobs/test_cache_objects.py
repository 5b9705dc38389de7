"""Gemini's cache objects: made once, renewed while used, booked, and deleted."""

from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred
from twisted.web.server import NOT_DONE_YET

from tests.support.rig import KEY, SATURDAY, until
from tests.support.talks import LONG, Talk, serve

pytestmark = pytest.mark.both_stores

FLASH = "gemini-3.8-flash"
IDLE_LIMIT_S = 4860  # (0.75 - 0.075) / 0.50 hours


async def wait(rig, seconds):
    for _ in range(seconds // 60):
        await rig.pause(60)
        await rig.quiet()
        await until(lambda: not rig.part("CacheObjects")._busy)


def live(rig, gemini):
    return [name for name, held in gemini.objects.items() if held.expires_at > rig.clock.seconds()]


async def with_object(rig, issued=True, **options):
    gemini = serve(rig, "gemini", "cache_objects: always", implicit=False)
    talk = Talk("gemini", FLASH, key=await rig.issue() if issued else KEY, **options)
    await talk.step(rig)
    assert "cachedContent" in (await talk.step(rig)).request
    return gemini, talk


@pytest.mark.parametrize(("setting", "first"), [("always", 1), ("auto", 2)])
@ensureDeferred
async def test_where_the_automatic_cache_fails_one_object_serves_and_all_of_it_is_booked(
    rig, setting, first
):
    gemini = serve(rig, "gemini", f"cache_objects: {setting}", implicit=False)
    talk = Talk(
        "gemini",
        FLASH,
        LONG,
        key=await rig.issue(),
        fields={"toolConfig": {"functionCallingConfig": {}}},
    )
    answers = [await talk.step(rig) for _ in range(20)]
    assert ["cachedContent" in a.request for a in answers] == [False] * first + [True] * (
        20 - first
    )
    await wait(rig, IDLE_LIMIT_S - 120)
    assert len(live(rig, gemini)) == len(gemini.objects) == 1
    await wait(rig, 240)
    assert live(rig, gemini) == []

    (row,), rent = await rig.admin("report"), gemini.rent(rig.clock.seconds())
    rates = gemini.profile.rates(gemini.profile.model(FLASH), SATURDAY)
    assert (row["requests"], row["cache_write_tokens"]) == (20, gemini.billed.write)
    assert abs(row["other_cost_usd"] - rent) < Decimal("1e-9") < rent
    assert row["cost_usd"] - row["other_cost_usd"] == rates.cost(gemini.billed)
    direct = sum(rates.cost_if_all_miss(answer.usage) for answer in answers)
    assert row["cost_usd"] < direct / 2
    assert 0 < row["proxy_saved_usd"] <= direct - row["cost_usd"]
    assert await rig.metric("cost_usd_total") == pytest.approx(float(row["cost_usd"]))


@ensureDeferred
async def test_once_it_has_failed_one_head_the_next_gets_its_object_when_seen_again(rig):
    serve(rig, "gemini", implicit=False)
    for system, used in ((LONG, False), (f"Other. {LONG}", True)):
        talk = Talk("gemini", FLASH, system)
        await talk.step(rig)
        assert ("cachedContent" in (await talk.step(rig)).request) == used


@pytest.mark.parametrize(
    ("settings", "text", "talk"),
    [
        ("cache_objects: off", "", {}),
        ("cache_objects: always", "mode: off", {}),
        ("cache_objects: always", "", {"system": "Short."}),
        ("cache_objects: always", "", {"model": "gemini-4-neon"}),
    ],
)
@ensureDeferred
async def test_no_object_is_made_where_none_could_serve(rig, settings, text, talk):
    gemini = serve(rig, "gemini", settings, text, implicit=False)
    talk = Talk("gemini", **{"model": FLASH} | talk)
    for _ in range(4):
        await talk.step(rig)
    assert (gemini.objects, await rig.metric("cache_object_events_total")) == ({}, 0)


@pytest.mark.parametrize("issued", [True, False])
@ensureDeferred
async def test_an_object_is_renewed_while_it_is_used_and_survives_a_restart(rig, issued):
    gemini, talk = await with_object(rig, issued)
    await rig.stop()
    rig.start_from_file()
    for _ in range(4):
        await wait(rig, 3600)
        assert "cachedContent" in (await talk.step(rig, pause=0)).request
        await until(lambda: not rig.part("CacheObjects")._busy)
    assert len(gemini.objects) == 1
    await wait(rig, 60)
    assert abs(
        (await rig.admin("report"))[0]["other_cost_usd"] - gemini.rent(rig.clock.seconds())
    ) < Decimal("1e-4")


@ensureDeferred
async def test_if_it_has_vanished_the_whole_request_goes_and_the_client_notices_nothing(rig):
    gemini, talk = await with_object(rig)
    (held,) = gemini.objects.values()
    held.expires_at = rig.clock.seconds()
    assert "cachedContent" not in (await talk.step(rig)).request
    assert ((await rig.settled(3))["outcome"], (await rig.admin("report"))[0]["requests"]) == (
        "ok",
        3,
    )
    assert "cachedContent" in (await talk.step(rig)).request


@ensureDeferred
async def test_an_object_serves_only_its_key_and_goes_when_that_is_forgotten_or_revoked(rig):
    gemini, talk = await with_object(rig)
    other = Talk("gemini", FLASH, key=await rig.issue("bo"))
    assert "cachedContent" not in (await other.step(rig)).request
    await other.step(rig)
    first, second = live(rig, gemini)
    other.fields = {"cachedContent": first}
    assert (await (await other.send(rig)).reply()).status == 404
    await rig.view("forget", talk.key, "POST")
    await until(lambda: live(rig, gemini) == [second])
    await rig.admin(f"keys/{(await rig.admin('keys'))[1]['id']}/revoke", {})
    await wait(rig, 60)
    assert live(rig, gemini) == []


@ensureDeferred
async def test_requests_that_come_together_share_one_making(rig):
    gemini = serve(rig, "gemini", "cache_objects: always", implicit=False)
    await Talk("gemini", FLASH).step(rig)
    wires = [await Talk("gemini", FLASH, task=f"Part {n}.").send(rig) for n in range(4)]
    assert [(await wire.reply()).status for wire in wires] == [200] * 4
    assert (len(gemini.objects), gemini.billed.hit) == (1, 4 * gemini.billed.write)


@pytest.mark.parametrize("hangs", [True, False])
@ensureDeferred
async def test_a_making_that_fails_or_hangs_holds_up_no_request_for_long(rig, hangs):
    serve(rig, "gemini", "cache_objects: always", emulated=False)
    talk = Talk("gemini", FLASH)
    answer = b'data: {"candidates":[{"finishReason":"STOP"}],'
    answer += b'"usageMetadata":{"promptTokenCount":9000}}\n\n'
    for number in range(3):
        wire = await talk.send(rig)
        call = await rig.call()
        if number == 1:
            assert call.uri == b"/v1beta/cachedContents"
            rig.clock.advance(10) if hangs else call.error(400)
            call = await rig.call()
        assert "systemInstruction" in call.json()
        call.answer(answer)
        assert (await wire.reply()).body == answer
        rig.clock.advance(60)
        if hangs and number == 1:  # it may have been made all the same
            call = await rig.call()
            assert (call.request.method, call.request.path) == (b"GET", b"/v1beta/cachedContents")
            call.answer(b"{}")
            await until(lambda: not rig.part("CacheObjects")._objects)


@ensureDeferred
async def test_a_request_that_is_refused_buys_no_object(rig):
    gemini = serve(rig, "gemini", "cache_objects: always", "organisation: {session_usd: 0.001}")
    talk = Talk("gemini", FLASH)
    await talk.step(rig)
    assert ((await (await talk.send(rig)).reply()).status, gemini.objects) == (402, {})


@ensureDeferred
async def test_when_the_client_leaves_the_objects_tokens_are_hits(rig):
    gemini, talk = await with_object(rig)
    rig.upstream.faults.append("stall")
    gemini.script = lambda request: [{"type": "text", "text": "word " * 200}]
    wire = await talk.send(rig)
    await until(lambda: b"word" in wire.data)
    wire.transport.abortConnection()
    line, billed = await rig.settled(3), rig.upstream.answers[-1].usage
    assert (line["estimated"], line["hit"], line["miss"]) == (True, billed.hit, billed.miss)


async def died_while_making(rig, issued):
    """The provider has made the object, and the service never hears of it."""
    gemini = serve(rig, "gemini", "cache_objects: always", implicit=False)
    talk = Talk("gemini", FLASH, key=await rig.issue() if issued else KEY)
    await talk.step(rig)
    render = rig.upstream.render
    rig.upstream.render = lambda request: render(request) and NOT_DONE_YET
    wire = await talk.send(rig)
    await until(lambda: gemini.objects)
    wire.transport.abortConnection()
    await rig.settled(2)
    await rig.stop()
    rig.upstream.render = render
    rig.start_from_file()
    await wait(rig, 120)
    return gemini, talk


@pytest.mark.parametrize("issued", [True, False])
@ensureDeferred
async def test_an_object_that_was_being_made_at_a_crash_is_found_booked_and_used(rig, issued):
    gemini, talk = await died_while_making(rig, issued)
    if issued:
        assert (await rig.admin("report"))[0]["cache_write_tokens"] == gemini.billed.write
    assert "cachedContent" in (await talk.step(rig)).request
    await wait(rig, IDLE_LIMIT_S + 120)
    assert (len(gemini.objects), live(rig, gemini)) == (1, [])
    (row,) = await rig.admin("report")
    assert row["cache_write_tokens"] == gemini.billed.write
    assert abs(row["other_cost_usd"] - gemini.rent(rig.clock.seconds())) < Decimal("1e-4")


@ensureDeferred
async def test_one_that_cannot_be_looked_for_is_booked_as_an_estimate_when_it_expires(rig):
    gemini, _ = await died_while_making(rig, issued=False)
    await rig.pause(2 * IDLE_LIMIT_S)
    await wait(rig, 120)
    (row,) = (row for row in await rig.admin("ledger") if row["kind"] == "cache")
    assert (row["state"], row["write"]) == ("estimate", pytest.approx(gemini.billed.write, rel=0.3))
