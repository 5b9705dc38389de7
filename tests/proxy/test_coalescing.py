"""Every way in which a leader or a follower can end. The rig checks that no timer is left."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred
from twisted.internet.task import Clock

from permafrost.dialects.usage import Usage
from permafrost.emulator.cache import CacheRule
from permafrost.warmth.coalescer import Coalescer, Turn
from permafrost.warmth.pace import Pace
from permafrost.warmth.settings import Coalesce
from tests.support.prompts import HEAD, task
from tests.support.rig import END, KEY, event, until

COLD = event("message_start", message={"usage": {"input_tokens": 20_000, "output_tokens": 0}})
FIXED = Coalesce(settle_ms=2500)


def coalescer(rig):
    return rig.part("Holding")._coalescer


async def fan_out(rig, followers=3, key=KEY, **fields):
    """The leader's wire and call, and the followers' wires, once they are all held."""
    wires = [await rig.send(task("0", **fields), key=key)]
    call = await rig.call()
    for number in range(1, followers + 1):
        wires.append(await rig.send(task(str(number), **fields), key=key))
        await until(lambda number=number: coalescer(rig).waiting == number)
    return wires[0], call, wires[1:]


async def begin(wire, call, data=COLD):
    call.begin(data)
    await until(lambda: data in wire.data)


async def all_answered(rig, wires):
    for _ in wires:
        (await rig.call()).answer()
    assert [(await wire.reply()).status for wire in wires] == [200] * len(wires)


async def nothing_is_left(rig, requests):
    await rig.settled(requests)
    assert (coalescer(rig).waiting, coalescer(rig)._leaders) == (0, {})
    assert await rig.metric("buffered_bytes") == 0


@pytest.mark.parametrize(
    ("enabled", "interval", "low", "high"),
    [(False, 128, 0, 0), (True, 128, 0.74, 0.75), (True, 2048, 0.67, 0.74), (True, 2**20, 0, 0)],
)
@ensureDeferred
async def test_four_cold_requests_pay_for_one_head(rig, enabled, interval, low, high):
    emulator = rig.emulate(CacheRule(interval, write_delay_s=2, lifetime_s=600))
    emulator._pace_s = 0.5
    rig.start(coalesce=Coalesce(enabled=enabled, settle_ms=2500))
    wires = [await rig.send(task(f"Task {n}")) for n in range(4)]
    await until(
        lambda: sum(b"message_start" in w.data for w in wires) + coalescer(rig).waiting == 4
    )
    rig.clock.advance(2.5)
    await until(lambda: len(emulator.books) == 4)
    await until(lambda: rig.clock.advance(0.5) or all(wire.closed for wire in wires))
    assert emulator.provider.billed.prompt > 80_000
    assert low <= emulator.provider.billed.hit_rate <= high


@ensureDeferred
async def test_a_key_learns_from_its_scouts_and_no_other_key_does(rig):
    rig.start()
    miss, hit = (
        event("message_start", message={"usage": {"input_tokens": a, "cache_read_input_tokens": b}})
        for a, b in ((20_000, 0), (1000, 19_000))
    )
    for n in range(2):
        wire, call, (scout, *rest) = await fan_out(rig, head=f"{n} {HEAD}")
        await begin(wire, call, miss)
        call.answer(event("message_stop"))
        rig.clock.advance(2.5)
        await begin(scout, call := await rig.call(), miss)
        call.answer(event("message_stop"))
        await rig.settled(4 * n + 2)
        assert coalescer(rig).waiting == 2
        rig.clock.advance(2.5)
        for wire in rest:
            await begin(wire, call := await rig.call(), hit)
            call.answer(event("message_stop"))
        await nothing_is_left(rig, 4 * n + 4)
    where = {"upstream": "deepseek", "model": "deepseek-flash"}
    learned = (await rig.view("stats")).json()["coalesce"]["learned"]
    assert learned == [{**where, "leaders": "one", "settle_ms": 6250}]
    assert await rig.metric("coalesce_settle_seconds", **where) == 6.25
    assert await rig.metric("coalesce_keys", **where, leaders="one") == 1
    wire, call, followers = await fan_out(rig, 1, "sk-other")
    await begin(wire, call)
    rig.clock.advance(2.5)
    await all_answered(rig, followers)


@ensureDeferred
async def test_the_wait_starts_from_a_stored_write_delay(rig):
    server = rig.start_for_org().service.config.upstream.server
    about = {"upstream": "deepseek", "model": "deepseek-flash", "server": server}
    await rig.admin("findings", about | {"answers": {"write_delay_s": 7}})
    wire, call, followers = await fan_out(rig, 1)
    await begin(wire, call)
    rig.clock.advance(6.9)
    assert coalescer(rig).waiting == 1
    rig.clock.advance(0.2)
    await all_answered(rig, followers)


@ensureDeferred
async def test_followers_go_together_once_the_first_byte_has_settled_and_pings_do_not_count(rig):
    wire, call, followers = await fan_out(rig.start(coalesce=FIXED))
    await begin(wire, call, b": keep-alive\n\n")
    rig.clock.advance(10)
    await begin(wire, call)
    rig.clock.advance(2.499)
    assert coalescer(rig).waiting == 3
    rig.clock.advance(0.001)
    await all_answered(rig, followers)
    call.answer(END)
    await nothing_is_left(rig, 4)
    assert [line.get("held_ms") for line in rig.logged()] == [12_500] * 3 + [None]
    assert await rig.metric("coalesce_wait_seconds_sum") == pytest.approx(37.5)
    assert await rig.metric("added_latency_seconds_sum") == pytest.approx(0, abs=1e-5)
    assert (await rig.view("stats")).json()["coalesce"] == {
        "enabled": True,
        "leaders": 1,
        "followers_held": 3,
        "followers_released": 3,
        "timeouts": 0,
        "tracked_anchors": 1,
        "learned": [],
    }


@pytest.mark.parametrize("ending", ["finishes", "leaves"])
@ensureDeferred
async def test_a_leader_that_ends_while_its_write_settles_has_still_written(rig, ending):
    wire, call, followers = await fan_out(rig.start())
    await begin(wire, call)
    call.answer(END) if ending == "finishes" else wire.transport.abortConnection()
    await rig.settled()
    assert coalescer(rig).waiting == 3
    rig.clock.advance(2.5)
    await all_answered(rig, followers)
    await nothing_is_left(rig, 4)


@ensureDeferred
async def test_with_release_on_completion_they_wait_for_the_whole_reply(rig):
    wire, call, followers = await fan_out(rig.start(coalesce=Coalesce(release="completion")))
    await begin(wire, call)
    rig.clock.advance(20)
    assert coalescer(rig).waiting == 3
    call.answer(END)
    await all_answered(rig, followers)
    await nothing_is_left(rig, 4)


@pytest.mark.parametrize("release", ["first_byte", "completion"])
@pytest.mark.parametrize("ending", ["leaves", "429", "drops", "error frame", "cut", "late error"])
@ensureDeferred
async def test_when_the_leader_fails_the_first_follower_leads_at_once(rig, ending, release):
    wire, call, (heir, *others) = await fan_out(rig.start(coalesce=Coalesce(release=release)))
    if ending in ("cut", "late error"):
        await begin(wire, call)
    {
        "leaves": wire.transport.abortConnection,
        "429": lambda: call.error(429),
        "drops": call.request.loseConnection,
        "cut": call.request.loseConnection,
        "error frame": lambda: call.answer(b'data: {"error":{"message":"queue"}}\n\n'),
        "late error": lambda: call.answer(event("error", error={})),
    }[ending]()
    call = await rig.call()
    assert (call.json()["messages"][0]["content"][-1]["text"], coalescer(rig).waiting) == ("1", 2)
    await begin(heir, call)
    call.answer(END)
    await rig.settled(2)
    rig.clock.advance(2.5)
    await all_answered(rig, others)
    await nothing_is_left(rig, 4)


@ensureDeferred
async def test_a_long_line_of_leaders_that_are_each_refused_at_once_ends(rig):
    issued = await rig.start_for_org().admin("keys", {"developer": "ana"})
    _, call, followers = await fan_out(rig, 80, issued["key"])
    await rig.admin(f"keys/{issued['id']}/revoke", {})
    call.error(500)
    assert [(await wire.reply()).status for wire in followers] == [401] * 80
    await nothing_is_left(rig, 81)


@ensureDeferred
async def test_a_follower_that_leaves_is_never_sent_or_booked(rig):
    wire, call, (leaver, stayer) = await fan_out(rig.start(), 2)
    leaver.transport.abortConnection()
    assert "cost_usd" not in await rig.settled()
    await begin(wire, call)
    rig.clock.advance(2.5)
    await all_answered(rig, [stayer])
    call.answer(END)
    await nothing_is_left(rig, 3)
    assert rig.upstream.count == 2


@ensureDeferred
async def test_a_follower_has_one_deadline_and_an_old_leader_takes_no_more(rig):
    _, first, (heir, follower) = await fan_out(rig.start(), 2)
    rig.clock.advance(20)
    first.error(503)
    stuck = await rig.call()
    rig.clock.advance(10)
    timed_out = await rig.call()
    rig.clock.advance(20)
    newcomer = await rig.send(task("new"))
    successor = await rig.call()
    for call in (stuck, timed_out):
        call.error(503)
    await rig.settled(3)
    late = await rig.send(task("late"))  # the old leader's end has not unseated its successor
    await until(lambda: coalescer(rig).waiting)
    await begin(newcomer, successor)
    rig.clock.advance(2.5)
    await all_answered(rig, [late])
    successor.answer(END)
    await nothing_is_left(rig, 5)
    assert await rig.metric("coalesce_events_total", event="timed_out") == 1
    assert heir.closed and follower.closed


@ensureDeferred
async def test_followers_are_told_when_the_service_has_to_stop(rig):
    rig.start(coalesce=Coalesce(timeout_s=600))
    wire, _, followers = await fan_out(rig)
    site, stopped = rig.service.site, rig.stop()
    await until(lambda: site.draining)
    rig.clock.advance(60)
    assert [(await w.reply()).status for w in [wire, *followers]] == [503] * 4
    await stopped


@ensureDeferred
async def test_a_head_that_turns_out_to_be_warm_is_not_waited_on_to_settle(rig):
    wire, call, followers = await fan_out(rig.start())
    warm = {"input_tokens": 99, "cache_read_input_tokens": 12_000}  # a sparser tokeniser
    await begin(wire, call, event("message_start", message={"usage": warm}))
    await all_answered(rig, followers)


async def both_go(rig, first, second, key=KEY):
    wires = [await rig.send(first)]
    calls = [await rig.call()]
    wires.append(await rig.send(second, key=key))
    for call in [*calls, await rig.call()]:
        call.answer()
    return [(await wire.reply()).status for wire in wires] == [200, 200]


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (task("a", HEAD[:15_000]), task("b", HEAD[:15_000]), KEY),
        (task("a"), task("b", f"{HEAD[:15_000]}Not so. {HEAD}"), KEY),
        (task("a"), task("b", model="deepseek-v4-pro"), KEY),
        (task("a"), task("b", output_config={"effort": "max"}), KEY),
        (task("a"), task("b"), "sk-other"),
    ],
    ids=["small", "little shared", "model", "effort", "key"],
)
@ensureDeferred
async def test_what_shares_too_little_does_not_wait(rig, first, second, key):
    assert await both_go(rig.start(), first, second, key)


@ensureDeferred
async def test_a_long_shared_first_message_is_worth_the_wait_too(rig):
    rig.start()
    for question in ("a", "b"):
        await rig.send(task(HEAD + question, head="Answer."))
    assert await until(lambda: coalescer(rig).waiting == rig.upstream.count == 1)


@ensureDeferred
async def test_a_lone_request_and_a_warm_head_never_wait_but_warmth_expires(rig):
    rig.start()
    for name in ("a", "b"):  # the second comes well within the time to settle
        await rig.exchange(task(name))
    rig.clock.advance(3599)
    assert await both_go(rig, task("c"), task("d"))
    rig.clock.advance(3601)
    await fan_out(rig, 1)


@given(
    st.sampled_from(["first_byte", "completion", "one", "two", "all"]),
    st.lists(st.tuples(st.sampled_from("eeebbflwtt"), st.integers(0, 9)), max_size=40),
)
def test_whatever_happens_each_goes_at_most_once_and_nothing_is_left(release, moves):
    learns = release in ("one", "two", "all")
    clock, rules = Clock(), Coalesce(release="first_byte" if learns else release, min_tokens=512)
    pace = Pace(2.5, 20)
    pace.leaders = release
    subject, turns, gone = Coalescer(clock.seconds, clock.callLater), [], []
    for move, n in moves:
        live = [turn for turn in turns if not turn.ended]
        turn = live[n % len(live)] if live else None
        if move == "e":
            new = Turn((1, 2, 10 + n % 2, 20 + n % 2, 30 + n), rules, None, list)
            new.go = lambda new=new: gone.append((new, new.ended))
            new.pace = (lambda: pace) if learns else None
            turns.append(new)
            subject.enter(new, known_warm=False)
        elif move == "t":
            clock.advance(n * n)
        elif turn and move == "b" and (turn, False) in gone and turn.begun_at is None:
            subject.begun(turn, Usage(hit=n // 7 * 1024, miss=9999))
        elif turn and move != "b":
            subject.end(turn, failed=move == "f", whole=move == "w")
    clock.advance(rules.timeout_s)
    live = [turn for turn in turns if not turn.ended]
    assert all((turn, False) in gone for turn in live)
    assert len(gone) == len(set(gone)) == sum(not ended for _, ended in gone)
    for turn in live:
        subject.end(turn, failed=False, whole=True)
    assert (subject.waiting, subject._leaders, clock.getDelayedCalls()) == (0, {}, [])


@pytest.mark.parametrize(("steps", "is_kept"), [(15, False), (16, True)])
def test_a_head_that_is_too_short_to_wait_for_takes_no_room(steps, is_kept):
    clock = Clock()
    subject, turn = (
        Coalescer(clock.seconds, clock.callLater),
        Turn((*range(steps),), FIXED, list, list),
    )
    subject.enter(turn, known_warm=True)
    subject.begun(turn, Usage(miss=5000))
    assert bool(subject._used_at.runs.size) == is_kept
