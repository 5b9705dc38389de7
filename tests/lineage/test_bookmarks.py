"""A request is read from where its conversation's last one ended, and nothing is lost by that."""

import gc
import json
import sys
from threading import current_thread

import pytest
from pytest_twisted import ensureDeferred

from permafrost.dialects import bodies, memo
from permafrost.dialects.parts import Turn
from permafrost.memory import room
from tests.support.offline import session
from tests.support.talks import MODELS, Talk, serve


@pytest.fixture
def parsed(monkeypatch):
    """The turns that have been parsed."""
    found, parse = [], Turn.parse
    monkeypatch.setattr(Turn, "parse", lambda value: found.append(value) or parse(value))
    return found


def spelt(agent):
    return json.dumps(agent.body(), separators=(",", ":")).encode()


def long_session(turns):
    agent = session()
    for _ in range(turns):
        agent.step(0, 30)
    return agent


@ensureDeferred
async def test_the_work_follows_what_is_new_and_not_the_conversations_length(rig, parsed):
    rig.start()
    counts = []
    for agent in (long_session(5), long_session(200)):
        for _ in range(3):
            parsed.clear()
            call = await rig.exchange(spelt(agent))
            assert len(call.json()["messages"]) == len(agent.body()["messages"])
            agent.step(0, 30)
        counts.append(len(parsed))
    assert counts[0] == counts[1] < 10


@ensureDeferred
async def test_one_changed_byte_anywhere_in_the_indexed_turns_is_seen(rig):
    rig.start()
    agent = long_session(100)
    await rig.exchange(data := spelt(agent))
    for word in (b"part_0.py", b"part_50.py", b"part_98.py"):
        changed = word.replace(b".py", b'.p"')
        wire = await rig.send(data.replace(word, changed))
        assert (await wire.reply()).status == 400


@ensureDeferred
async def test_a_field_that_is_given_again_behind_the_indexed_turns_is_not_sent_twice(rig):
    rig.start_for_org()
    key, data = await rig.issue(), spelt(long_session(5))
    await rig.exchange(data, key=key)
    other = [{"role": "user", "content": "Other."}, {"role": "assistant", "content": "Yes."}]
    call = await rig.exchange(data[:-1] + b',"messages":%b}' % json.dumps(other).encode(), key=key)
    assert call.body.count(b'"messages"') == 1
    assert b"part_0.py" not in call.body


@ensureDeferred
async def test_a_indexed_turn_cannot_carry_another_keys_stored_id_past_the_check(rig):
    serve(rig, "openai")
    talk = Talk("responses", MODELS["openai"], key=await rig.issue())
    talk.advance()
    talk.history.append({"type": "item_reference", "id": "msg_of_someone_else"})
    for _ in range(3):
        talk.advance()
        assert (await (await talk.send(rig)).reply()).status == 404


@ensureDeferred
async def test_a_conversation_whose_lineage_has_gone_from_memory_is_traced_whole(rig):
    rig.emulate()
    rig.start()
    agent = session(layout="legacy")
    for turn in range(6):
        agent.workspace.date = f"2027-01-0{1 + turn // 3}"
        agent.resume("Go on.")
        before = await rig.play(agent.step(0))
    await rig.pause(1)
    await rig.quiet()
    rig.part("Lineages").forget_in_memory(rig.logged()[-1]["key"])
    assert (await rig.play(agent.step(0))).prompt.startswith(before.prompt)


@pytest.mark.parametrize("ending", [b'"\\ud83d"', b"5"])
@ensureDeferred
async def test_a_long_body_that_has_to_be_read_whole_after_all_is_read_off_the_reactor(
    rig, monkeypatch, ending
):
    rig.start()
    await rig.exchange(data := spelt(long_session(300)))
    threads, read = [], bodies.read
    monkeypatch.setattr(
        bodies, "read", lambda *given: threads.append(current_thread().name) or read(*given)
    )
    turn = b',{"role":"user","content":%b}],"system"' % ending
    await rig.exchange(data.replace(b'],"system"', turn))
    assert threads == ["parser"]


@pytest.mark.parametrize("refused", [False, True])
@ensureDeferred
async def test_in_a_crowd_a_waiting_request_holds_no_parsed_history_and_sends_the_same(
    rig, monkeypatch, refused
):
    def turns():
        gc.collect()
        return sys.getrefcount(Turn)  # each instance refers to its class

    async def sent_after_a_restart(key):
        agent = long_session(100)
        await rig.exchange(spelt(agent), key=key)
        await rig.restart()
        agent.step(0, 30)
        before, wire = turns(), await rig.send(spelt(agent), key=key)
        call = await rig.call()
        held = turns() - before
        if refused:
            call.error(400)
            call = await rig.call()
        call.answer()
        await wire.reply()
        return held, call.json()["messages"][1:]

    rig.start()
    whole, usual = await sent_after_a_restart("sk-test-alone")
    monkeypatch.setattr("permafrost.proxy.read.CROWDED_BYTES", -1)
    few, sent = await sent_after_a_restart("sk-test-crowded")
    assert (whole > 150, few < 20, sent) == (True, True, usual)


@pytest.mark.parametrize("way", ["forget", "time"])
@ensureDeferred
async def test_what_is_kept_of_a_body_goes_when_it_is_forgotten_or_unused(rig, way):
    rig.start()
    for _ in range(2):
        await rig.exchange(spelt(long_session(5)))
    parse_cache = rig.part("ParseCache")
    assert (parse_cache._scopes.size > 0, bool(memo._memo.newer)) == (True, True)
    if way == "forget":
        await rig.view("forget", method="POST")
    else:
        for seconds in (1, 600, 600):
            await rig.pause(seconds)
    assert (parse_cache._scopes.size, memo._memo.newer, memo._memo.older) == (0, {}, {})


@ensureDeferred
async def test_the_parse_cache_and_the_memo_stay_within_their_bytes(rig, monkeypatch):
    monkeypatch.setattr(room, "BOOKMARKS", 10_000)
    monkeypatch.setattr(room, "MEMO", 2_000_000)
    memo.clear()
    rig.emulate()
    parse_cache = rig.start().part("ParseCache")
    for number in range(12):
        agent = session(f"dev{number}", task=f"Task {number}.")
        for lines in (60, 60, 0):
            await rig.play(agent.step(0, lines))
        assert 0 < parse_cache._scopes.size <= 10_000
        assert 0 < memo._memo.size <= 1_000_000
    assert len(parse_cache._scopes.places()) == 3


@ensureDeferred
async def test_a_head_that_is_not_utf8_goes_as_it_came_and_harms_no_later_turn(rig):
    rig.start()
    agent = long_session(1)
    agent.tools[0]["input_schema"] = {"type": "object", "title": "Its"}
    broken = spelt(agent).replace(b'"Its"', b'"It\xffs"')
    assert b"cache_control" in (await rig.exchange(broken)).body
    agent.step(0, 30)
    assert b"cache_control" not in (await rig.exchange(spelt(agent))).body
    assert not rig.logged("alignment_failed")
