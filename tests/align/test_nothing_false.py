"""What the model reads after a move or a note is what the client meant."""

import re

import pytest

from permafrost.align.wording import reminder
from permafrost.emulator.agent import text
from tests.support.offline import FLASH, Bench, session
from tests.support.prompts import chat, note, sent

WHO = {"x-session-id": "one"}
PLACE = session().workspace
GIT = f"gitStatus: {PLACE.git()}"
SKILLS = "The following skills are available for use with the Skill tool:\n\n- a: One.\n- b: Two."
MEMORY = "Contents of /h/MEMORY.md (user's auto-memory, persists across conversations):\n\n"
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "1"}
ENV = "<env>\nWorking directory: /example\nIs directory a git repo: Yes\n</env>"
OPENCODE = f"Here is some useful information about the environment you are running in:\n{ENV}"
CALL = {"type": "tool_use", "id": "1", "name": "Bash", "input": {}}


@pytest.mark.parametrize(
    "system",
    [
        "For example:\nToday's date is 2024-03-15.\nQ: How old is the build?",
        f"Given\n```\n{GIT}\n```\nsay that it is clean.",
        f"<example>\n{PLACE.environment()}\n</example>",
        "A user may paste:\nWorking directory: /tmp/x\nIs directory a git repo: Yes\nAsk why.",
        f"It may begin:\n{PLACE.memory()}\nYours:\n{PLACE.memory()}",
        f"Be brief.\n{ENV}",
        f"Be brief.\n{PLACE.memory()}",
        *(
            form % context
            for context in (ENV, OPENCODE, PLACE.environment(), GIT, f"# Memory\n{PLACE.memory()}")
            for form in (
                "Example:\n%s",
                "## Examples\n\nThe first is short.\n\n%s",
                "<examples>\n<example>a</example>\n# Two\n%s\n</examples>",
                "~~~\n%s\n~~~",
                "A user may paste:\n\n%s",
            )
        ),
    ],
)
def test_a_worked_example_stays_in_the_system_prompt(system):
    request = sent(system=[text(system)])
    (kept,) = request["system"]
    for was, now in zip(system.split("\n"), kept["text"].split("\n"), strict=True):
        assert re.fullmatch(".+".join(map(re.escape, re.split(r"<path \d>", now))), was)


def test_the_clients_own_context_moves_although_an_example_looks_like_it():
    example = f"Given\n```\n{GIT}\n```\nsay that it is clean."
    request = sent(system=[text(f"{example}\n\n{GIT}")])
    assert request["system"] == [text(example)]
    assert request["messages"][0]["content"][0]["text"].endswith(f":\n{GIT}\n</system-reminder>")


def resumed(was, now, newest=(), systems=("Be brief.", "Be brief.")):
    """`was` and `now` are the context ahead of the task."""
    bench = Bench()
    for context, system, last in ((was, systems[0], []), (now, systems[1], ["Good.", "More."])):
        task = [*(text(reminder(part)) for part in context), text("Go. " * 500)]
        body = chat(system, task, "Yes.", "Next.", *last)
        if last:
            calls = [CALL for block in newest if block["type"] == "tool_result"]
            body["messages"][-2]["content"] = [THOUGHT, text("Good."), *calls]
            body["messages"][-1]["content"] = [*newest, text("More.")]
        bench.send(body | {"model": FLASH}, WHO)
    return bench


def kept(bench):
    return bench.answer.request["messages"][0] == bench.previous.request["messages"][0]


def test_an_edited_example_is_not_given_as_the_new_date():
    systems = [f"For example:\nToday's date is 2024-03-{day}." for day in (15, 16)]
    today = ["Today's date is 2026-12-21."]
    bench = resumed(today, today, systems=systems)
    assert (bench.cause, "Permafrost" in bench.answer.prompt) == ("instruction_changed", False)


@pytest.mark.parametrize(
    ("system", "real"),
    [
        ("Be brief.\n%s", True),
        ("%s\nExample:\nSay hello.", True),
        ("# Examples\nSay hello.\n# Context\n%s", True),
        ("<example>Say hello.</example>\n%s", True),
        ("Example:\n%s", False),
        ("Example:\n# Context\n%s", False),
        ("**Example 2**\n\nIt is late.\n%s", False),
        ("Suppose that you read:\n%s", False),
        ("Be brief.\n%s\nUser: when is tomorrow?", False),
        ("User: when is tomorrow?\n%s", False),
    ],
)
def test_a_date_in_a_system_prompt_is_noted_only_if_it_is_no_example(system, real):
    bench = resumed([], [], systems=[system % f"Today's date is 2024-03-{n}." for n in (15, 16)])
    assert ("The date changed" in bench.answer.prompt) == real
    assert bench.cause == (None if real else "instruction_changed")


@pytest.mark.parametrize(
    ("now", "told"),
    [
        ("- Deploy.\n- Migrate.\n- Rest.", 'just before "- Migrate.":\n<quoted-text>\n- Deploy.\n'),
        ("- Migrate.\n- Rest.\n- Deploy.", 'just before "- Deploy.":\n<quoted-text>\n- Rest.\n'),
    ],
)
def test_steps_of_the_memory_that_change_places_are_noted_as_moved(now, told):
    bench = resumed([f"{MEMORY}- Migrate.\n- Deploy.\n- Rest."], [MEMORY + now])
    assert ("\nHas moved, " in note(bench), told in note(bench)) == (True, True)
    assert ("No longer" in note(bench), kept(bench)) == (False, True)


@pytest.mark.parametrize(
    "newest",
    [
        text(reminder(SKILLS)),
        {"type": "tool_result", "tool_use_id": "1", "content": f"Done.\n\n{reminder(SKILLS)}"},
    ],
)
def test_a_list_that_moved_to_the_newest_message_is_not_denied(newest):
    bench = resumed([SKILLS], [], [newest])
    assert (kept(bench), "Permafrost" in bench.answer.prompt) == (True, False)


def test_only_what_a_moved_list_lost_is_denied():
    bench = resumed([SKILLS], [], [text(reminder(SKILLS.removesuffix("\n- b: Two.")))])
    assert "changed.\nNo longer holds:\n<quoted-text>\n- b: Two.\n</quoted-text>\n</sys" in note(
        bench
    )


def test_a_line_that_was_there_twice_and_is_there_once_is_restated_and_not_denied():
    bench = resumed([f"{MEMORY}- Rest.\n- Work.\n- Rest."], [f"{MEMORY}- Rest.\n- Work."])
    whole = f"{MEMORY.strip()}\n- Rest.\n- Work."
    assert f"changed.\nNow holds, in full:\n<quoted-text>\n{whole}\n</quoted-text>" in note(bench)
    assert kept(bench)


@pytest.mark.parametrize("old", ["- b: Two.", SKILLS])
@pytest.mark.parametrize("place", ["head", "newest message", "nowhere"])
def test_a_removed_skill_that_an_old_result_holds_is_neither_denied_nor_left_standing(old, place):
    bench, fewer = Bench(), [text(reminder(SKILLS.removesuffix("\n- b: Two.")))]
    task, result = text("Go. " * 500), {"type": "tool_result", "tool_use_id": "1", "content": old}
    turns = [THOUGHT, CALL], [result]
    bench.send(chat("Be brief.", [text(reminder(SKILLS)), task], *turns), WHO)
    first, last = fewer * (place == "head"), fewer * (place == "newest message")
    bench.send(chat("Be brief.", [*first, task], *turns, "Good.", [*last, text("More.")]), WHO)
    assert "No longer" not in bench.answer.prompt
    if place == "nowhere":
        assert (kept(bench), bench.cause) == (False, "fact_changed")
    else:
        assert "in full:" in note(bench) and "- a: One.\n</quoted-text>" in note(bench)
        assert kept(bench)


def test_old_output_of_git_does_not_keep_a_stale_status_alive():
    dirty = GIT.replace("(clean)", " M a.py")
    output = {"type": "tool_result", "tool_use_id": "1", "content": " M a.py"}
    assert '"Status:":\n<quoted-data>\n M a.py' in note(resumed([dirty], [GIT], [output]))
