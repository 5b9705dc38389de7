"""Lineages in the running service: restarts, refusals, sticky betas, forgetting, store faults."""

import json
import sqlite3
import threading
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred

from permafrost.config.schema import Lineages
from permafrost.emulator.agent import text, tool
from permafrost.emulator.base import Rejected
from permafrost.state.recorder import Recorder
from tests.support.offline import session
from tests.support.prompts import NUDGE
from tests.support.rig import START, STREAM, ask, key_of, until
from tests.support.stored import stored_bytes

pytestmark = pytest.mark.both_stores

DAY = 86_400


async def with_a_note(rig):
    agent = session(layout="legacy")
    await rig.play(agent.step(0))
    await rig.play(agent.step(0, 0))
    agent.workspace.date = "2026-12-22"
    agent.resume("My secret plan.")
    return agent, await rig.play(agent.step(0))


def stored_visits(rig):
    with closing(sqlite3.connect(rig.folder / "state/lineages.db")) as db:
        return db.execute("SELECT count(*) FROM visits").fetchone()[0]


@pytest.mark.parametrize(("days", "kept"), [(0, True), (13, True), (15, False)])
@ensureDeferred
async def test_a_conversation_goes_on_with_the_same_bytes_after_a_restart(rig, days, kept):
    rig.emulate()
    agent, before = await with_a_note(rig.start())
    await rig.stop()
    rig.clock.advance(days * DAY)
    after = await rig.start().play(agent.step(0))
    assert after.prompt.startswith(before.prompt) == kept
    assert "2026-12-22" in after.prompt


@ensureDeferred
async def test_a_lineage_that_has_left_memory_is_found_on_disk(rig):
    rig.emulate()
    agent, before = await with_a_note(rig.start(lineages=Lineages(memory_mib=1)))
    for number in range(25):
        await rig.play(session(name=f"other{number}", instructions=f"{number} " * 20_000).step(0))
    assert await rig.metric("lineage_memory_bytes") <= 2**20
    assert (await rig.play(agent.step(0))).prompt.startswith(before.prompt)


@pytest.mark.sqlite_only
@ensureDeferred
async def test_a_request_that_comes_during_an_erasure_brings_none_of_it_back(rig, monkeypatch):
    begun, go_on = [], Deferred()
    monkeypatch.setattr(Recorder, "forget", lambda *_: begun.append(1) or go_on)
    rig.emulate()
    agent, before = await with_a_note(rig.start())
    await rig.restart()
    erasing = await rig.send(b"", path="/permafrost/forget", key=key_of(agent))
    await until(lambda: begun)
    during = await rig.play(agent.step(0))
    go_on.callback(None)
    assert (await erasing.reply()).status == 200
    assert not during.prompt.startswith(before.prompt)


@pytest.mark.sqlite_only
@ensureDeferred
async def test_a_note_is_on_disk_before_its_request_is_sent(rig):
    rig.start()
    agent = session(layout="legacy")
    record = agent.step(0)
    await rig.exchange(record.body.encode(), headers=dict(record.headers))
    agent.workspace.date = "2026-12-22"
    agent.resume("Go on.")
    await rig.send(agent.step(0).body.encode(), headers=dict(record.headers))
    await rig.call()
    assert b"2026-12-22" in stored_bytes(rig)


@ensureDeferred
async def test_a_lineage_keeps_the_mode_it_was_born_with_but_off_applies_at_once(rig):
    rig.emulate()
    agent, before = await with_a_note(rig.start())
    await rig.restart(mode="safe")
    assert (await rig.play(agent.step(0))).prompt.startswith(before.prompt)
    assert "first user message" not in (await rig.play(session(name="new").step(0))).prompt
    await rig.restart(mode="off")
    record = agent.step(0)
    assert (await rig.play(record)).request == json.loads(record.body)


@ensureDeferred
async def test_the_header_switches_one_request_off_and_the_next_one_extends_it(rig):
    rig.emulate()
    agent, _ = await with_a_note(rig.start())
    agent.history.append({"role": "system", "content": [text(NUDGE)]})
    record = agent.step(0)
    off = await rig.play(record, **{"x-permafrost-mode": "OFF"})
    assert off.request == json.loads(record.body)
    assert (await rig.settled(4))["cause"] == "rewrite_dropped"
    agent.workspace.date = "2026-12-23"
    agent.resume("And on.")
    assert (await rig.play(agent.step(0))).prompt.startswith(off.prompt)


@ensureDeferred
async def test_off_forwards_the_body_byte_for_byte_and_still_meters(rig):
    rig.start(mode="off")
    body = b'{ "model":"claude-opus-5-6",\n"a":1,"a":2,'
    body += b'"messages":[{"role":"user","content":"\\ud83d"}]}'
    assert (await rig.exchange(body)).body == body
    assert (await rig.settled())["model"] == "deepseek-v4-pro"


@pytest.mark.parametrize(("share", "ids"), [("org", 1), ("team", 2), ("developer", 2)])
@ensureDeferred
async def test_user_id_is_one_opaque_id_for_each_share_group_across_restarts(rig, share, ids):
    rig.start(share=share)
    seen = set()
    for key, own in (("sk-a", "one"), ("sk-a", "two"), ("sk-b", "three")):
        call = await rig.exchange(ask(metadata={"user_id": own}), key=key)
        seen.add(call.json()["metadata"]["user_id"])
        await rig.restart(share=share)
    assert len(seen) == ids
    assert all(name.isalnum() and len(name) == 32 for name in seen)


def refuses(rig, word, message="unknown variant"):
    answer = rig.upstream.provider.begin

    def picky(call):
        if word in call.body:
            raise Rejected(400, message)
        return answer(call)

    rig.upstream.provider.begin = picky


@ensureDeferred
async def test_a_refused_rewrite_is_sent_unaligned_and_its_step_suspended_for_that_lineage(rig):
    rig.emulate()
    agent, _ = await with_a_note(rig.start())
    neighbour = session("dev2")
    await rig.play(neighbour.step(0))
    refuses(rig, b"tool_addition")
    agent.tools.append(tool("mcp__a__b"))
    record = agent.step(0)
    plain = await rig.play(record)
    asked = json.loads(record.body)
    assert plain.request == asked | {"metadata": plain.request["metadata"]} != asked
    line = await rig.settled(5)
    assert (line["outcome"], line["cause"]) == ("ok", "rewrite_dropped")

    agent.workspace.date = "2026-12-23"  # notes are not what was refused, so they still work
    agent.resume("On.")
    assert (await rig.play(agent.step(0))).prompt.startswith(plain.prompt)
    agent.tools.append(tool("mcp__a__c"))
    await rig.play(agent.step(0))
    assert await rig.metric("rewrites_refused_total") == 1
    neighbour.tools.append(tool("mcp__a__b"))
    await rig.play(neighbour.step(0))
    assert await rig.metric("rewrites_refused_total") == 2


@ensureDeferred
async def test_a_context_that_overflows_with_notes_is_a_rebase_that_suspends_nothing(rig):
    rig.emulate()
    agent, _ = await with_a_note(rig.start())
    refuses(rig, b"2026-12-21", "This model's maximum context length is 1048576 tokens.")
    plain = await rig.play(agent.step(0))
    assert "Permafrost" not in plain.prompt
    agent.workspace.date = "2026-12-23"
    agent.resume("On.")
    assert (await rig.play(agent.step(0))).prompt.startswith(plain.prompt)


@pytest.mark.parametrize("status", [400, 422])
@ensureDeferred
async def test_when_the_unaligned_request_fails_too_its_error_is_the_answer(rig, status):
    rig.start()
    wire = await rig.send(session().step(0).body.encode())
    (await rig.call()).error(status, "about the rewrite")
    body = (await rig.call()).error(status, "about the original")
    reply = await wire.reply()
    assert (reply.status, reply.body) == (status, body)
    assert await rig.metric("rewrites_refused_total") == 0
    await rig.settled()


@ensureDeferred
async def test_a_request_that_was_not_rewritten_is_not_retried(rig):
    rig.start(mode="safe")
    wire = await rig.send()
    body = (await rig.call()).error(400)
    assert ((await wire.reply()).body, rig.upstream.count) == (body, 1)


@ensureDeferred
async def test_a_break_in_a_request_that_failed_is_charged_to_its_retry(rig):
    rig.emulate()
    agent, _ = await with_a_note(rig.start())
    agent.instructions = "Be curt."
    record = agent.step(0)
    rig.upstream.faults.append("503")
    wire = await rig.send(record.body.encode(), key=None, headers=dict(record.headers))
    assert (await wire.reply()).status == 503
    await rig.play(record)
    assert (await rig.settled(5))["cause"] == "instruction_changed"


class Betas:
    def __init__(self, rig):
        self.rig, self.turns = rig, [{"role": "user", "content": "hi"}]

    async def send(self, flags, **options):
        self.turns += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "u"}]
        wire = await self.rig.send(
            ask(messages=self.turns), headers={"anthropic-beta": flags}, **options
        )
        return wire, await self.rig.call()

    async def sent_as(self, flags, **options):
        wire, call = await self.send(flags, **options)
        call.answer()
        await wire.reply()
        return call.header("anthropic-beta")


@ensureDeferred
async def test_betas_stick_in_order_for_one_key_and_lineage_but_permissions_do_not(rig):
    talk = Betas(rig.start())
    assert await talk.sent_as("b, a") == b"b, a"
    assert await talk.sent_as("afk-mode-1,c,a,dangerous-tool-use-2") == (
        b"b,a,afk-mode-1,c,dangerous-tool-use-2"
    )
    assert await talk.sent_as(None) == b"b,a,c"
    assert await talk.sent_as("z", key="sk-other") == b"z"
    other = await rig.exchange(ask(messages=[{"role": "user", "content": "new"}]))
    assert other.header("anthropic-beta") is None


@pytest.mark.parametrize("retry_passes", [True, False])
@ensureDeferred
async def test_a_400_clears_the_sticky_betas(rig, retry_passes):
    talk = Betas(rig.start())
    await talk.sent_as("old")
    wire, call = await talk.send("new")
    call.error(400)
    retry = await rig.call()
    assert (call.header("anthropic-beta"), retry.header("anthropic-beta")) == (b"old,new", b"new")
    retry.answer() if retry_passes else retry.error(400)
    await wire.reply()
    assert await talk.sent_as("new") == b"new"


@pytest.mark.sqlite_only
@ensureDeferred
async def test_nothing_is_stored_for_a_key_that_the_provider_refuses(rig):
    rig.start()
    wire = await rig.send(session().step(0).body.encode())
    (await rig.call()).error(401)
    await wire.reply()
    assert await rig.metric("lineage_memory_bytes") == 0
    await rig.stop()
    assert stored_visits(rig) == 0


@pytest.mark.sqlite_only
@ensureDeferred
async def test_turns_and_keys_are_never_stored_and_forget_erases_one_keys_heads(rig):
    rig.emulate()
    agent, _ = await with_a_note(rig.start())
    await rig.play(session("dev2").step(0))
    await rig.restart()
    stored = stored_bytes(rig)
    assert b"/home/dev1/shop" in stored
    for private in (agent.task, "My secret plan", "src/part_0.py", key_of(agent)):
        assert private.encode() not in stored

    assert (await rig.view("forget", key_of(agent), "POST")).json()["requests_forgotten"] == 3
    assert (b"dev1" in stored_bytes(rig), b"dev2" in stored_bytes(rig)) == (False, True)
    assert (await rig.view("notes", key_of(agent))).json()["lineages"] == []
    assert "2026-12-21" not in (await rig.play(agent.step(0))).prompt


@pytest.mark.sqlite_only
@ensureDeferred
async def test_a_stream_that_is_open_during_forget_stores_nothing_afterwards(rig):
    rig.start()
    wire = await rig.send(ask(system="Private."))
    call = await rig.call()
    call.begin(START)
    await until(lambda: wire.data)
    await rig.view("forget", method="POST")
    call.answer(STREAM[len(START) :])
    assert (await rig.settled())["hit"] == 1280
    await rig.stop()
    assert b"Private." not in stored_bytes(rig)


@ensureDeferred
async def test_notes_show_exactly_what_was_added_and_moved_and_only_to_their_key(rig):
    rig.emulate()
    agent, answer = await with_a_note(rig.start())
    await rig.restart()
    (lineage,) = (await rig.view("notes", key_of(agent))).json()["lineages"]
    (note,) = lineage["notes"]
    assert note["text"] == answer.request["messages"][-1]["content"][-1]["text"]
    assert agent.body()["messages"][note["message"] - 1]["content"] == [text("My secret plan.")]
    from_system, from_turn = lineage["moved"]
    assert agent.workspace.memory() in from_system["text"]
    assert from_turn["text"] == agent.workspace.lists().replace("\n\n", "\n")
    assert "Today's date is 2026-12-21." in lineage["only_in_sent_head"]
    assert (await rig.view("notes", "sk-other")).json()["lineages"] == []


@ensureDeferred
async def test_a_full_disk_is_counted_and_conversations_go_on_from_memory(rig):
    rig.spoil("lineages", "save")
    rig.emulate()
    agent, before = await with_a_note(rig.start())
    assert (await rig.play(agent.step(0))).prompt.startswith(before.prompt)
    assert await rig.metric("store_errors_total", operation="save") >= 4
    assert (await rig.view("ready")).json() == {"ready": True, "store": "failing"}
    assert len(rig.logged("store_failing")) == 1
    rig.mend("lineages", "save")
    await rig.play(agent.step(0))
    assert await until(lambda: rig.logged("store_recovered"))


@ensureDeferred
async def test_a_store_that_hangs_costs_one_wait_of_a_second(rig):
    released = threading.Event()
    rig.start()
    await rig.exchange()
    await until(lambda: rig.service.workers[0].pending == 0)
    rig.spoil("lineages", "save", released.wait)
    try:
        wire = await rig.send(ask(system="A new head."))
        await until(lambda: rig.service.workers[0].pending)
        assert rig.upstream.count == 1
        rig.clock.advance(1)
        (await rig.call()).answer()
        await wire.reply()
        await rig.exchange(ask(system="Another."))
        assert await rig.metric("store_errors_total") == 1
    finally:
        released.set()
