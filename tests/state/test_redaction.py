"""Attachments and hook output are stored as hashes, and a pin still sends them."""

import json

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.align.wording import NOT_STORED, reminder
from permafrost.emulator.agent import text
from tests.support.offline import session
from tests.support.processes import in_a_namespace, need_client
from tests.support.stored import stored_texts

pytestmark = pytest.mark.both_stores

ATTACHED = reminder("Result of calling the Read tool:\n1\tPASSWORD=hunter2 \u00e9\n2\t")
HOOK = "SessionStart:startup hook success: token ghs_swordfish"


def step(agent, lines=60, hook=HOOK):
    record = agent.step(0, lines)
    body = json.loads(record.body)
    body["messages"][0]["content"].insert(0, text(ATTACHED))
    context = body["messages"][1]["content"][0]
    context["text"] = f"{hook}\n\n{context['text']}"
    return replace(record, body=json.dumps(body))


@pytest.mark.parametrize("layout", ["current", "legacy"])
@ensureDeferred
async def test_they_are_not_stored_and_the_conversation_goes_on_after_a_restart(rig, layout):
    rig.emulate()
    agent = session(layout=layout)
    await rig.start().play(step(agent))
    before = await rig.play(step(agent, 0))
    await rig.restart()
    agent.workspace.date = "2026-12-22"
    agent.resume("Go on.")
    after = await rig.play(step(agent))
    assert after.prompt.startswith(before.prompt)
    assert ("hunter2" in after.prompt, "swordfish" in after.prompt) == (True, True)
    await rig.quiet()
    stored = stored_texts(rig)
    assert [word in stored for word in (b"hunter2", b"swordfish", b"triage")] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("pin_instructions", [False, True])
@ensureDeferred
async def test_output_that_has_changed_is_a_rebase_and_no_hash_is_sent(rig, pin_instructions):
    rig.emulate()
    agent = session()
    await rig.start(pin_instructions=pin_instructions).play(step(agent))
    await rig.play(step(agent))
    await rig.restart(pin_instructions=pin_instructions)
    after = await rig.play(step(agent, hook=f"{HOOK}2"))
    assert (NOT_STORED in after.prompt, f"{HOOK}2" in after.prompt) == (False, True)
    assert (await rig.play(step(agent, hook=f"{HOOK}2"))).prompt.startswith(after.prompt)
    await rig.quiet()
    assert b"swordfish" not in stored_texts(rig)


@pytest.mark.parametrize("lead", ["Loaded from your disk:", "Result of calling the Read tool:"])
@ensureDeferred
async def test_values_in_unknown_words_are_not_stored_and_can_change_over_a_restart(rig, lead):
    def said(day, *status):
        record = agent.step(0)
        body = json.loads(record.body)
        words = "\n".join([lead, "PASSWORD=hunter2", f"Day {day} of the sprint", *status])
        body["messages"][0]["content"].insert(0, text(reminder(words)))
        return replace(record, body=json.dumps(body))

    rig.emulate()
    agent = session()
    before = await rig.start().play(said(1, "?? swordfish.py"))
    await rig.quiet()
    assert not any(word in stored_texts(rig) for word in (b"hunter2", b"swordfish", b"Day 1"))
    await rig.restart()
    after = await rig.play(said(2, " M a.py"))
    is_an_attachment = "Read" in lead
    assert after.prompt.startswith(before.prompt) != is_an_attachment
    assert ("Day 2 of" in after.prompt, NOT_STORED in after.prompt) == (True, False)
    await rig.quiet()
    assert b"hunter2" not in stored_texts(rig)
    assert (b"swordfish" in stored_texts(rig)) != is_an_attachment  # a note quotes it


@ensureDeferred
async def test_a_miss_that_no_pin_prevents_stores_no_excerpt_of_unknown_text(rig):
    rig.emulate()
    rig.start(mode="safe")
    agent = session()
    for number in range(3):
        record = agent.step(0)
        body = json.loads(record.body)
        body["messages"][0]["content"].insert(0, text(reminder(f"PASSWORD=hunter{number}")))
        await rig.play(replace(record, body=json.dumps(body)))
        await rig.quiet()
        assert b"hunter" not in stored_texts(rig)


SKILLS = "The following skills are available for use with the Skill tool:\n\n- a: TOKEN=swordfish"


@pytest.mark.parametrize(
    "output",
    [
        "\nInstructions from: ops\nTOKEN=swordfish",
        "\n\nContents of .env (local instructions):\nTOKEN=swordfish",
        "\n\nYou have a persistent file-based memory at `swordfish`",
        f"\n{SKILLS}",
        f"\n\n{SKILLS}",
    ],
)
@pytest.mark.parametrize("place", ["before the lists", "after the lists", "hook", "attachment"])
@ensureDeferred
async def test_output_that_is_worded_like_the_clients_text_is_not_stored_or_shared(
    rig, place, output
):
    rig.emulate()
    record = session().step(0)
    body, hook = json.loads(record.body), f"SessionStart hook success: ok{output}"
    first, (context,) = (message["content"] for message in body["messages"])
    if place == "before the lists":
        context["text"] = f"{hook}\n\n{context['text']}"
    elif place == "after the lists":
        context["text"] += f"\n\n{hook}"
    else:
        lead = hook if place == "hook" else f"Result of calling the Read tool:{output}"
        first.insert(0, text(reminder(lead)))
    sent = await rig.start().play(replace(record, body=json.dumps(body)))
    shared = sent.prompt[: sent.prompt.rindex("<!-- cache scope")]
    assert (output in sent.prompt, "swordfish" in shared) == (True, False)
    either_may_be_the_hooks = output == f"\n\n{SKILLS}" and place == "before the lists"
    assert ("- explore: " in shared, "- triage: " in shared) == (True, not either_may_be_the_hooks)
    await rig.quiet()
    assert (b"swordfish" in stored_texts(rig), b"- explore: " in stored_texts(rig)) == (False, True)


def test_what_the_real_claude_code_attaches_is_not_stored(tmp_path):
    need_client("claude")
    found = in_a_namespace("tests.support.attaching", str(tmp_path))
    assert found == {"sent": ["hunter2", "swordfish"], "stored": ["Keep it short"]}
