"""A block that comes again on every turn is found by what the client does, and priced."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from permafrost.cli.doctor import show_findings
from permafrost.dialects import bodies
from permafrost.dialects.client import Client
from permafrost.dialects.parts import text_block
from permafrost.dialects.usage import Usage
from permafrost.doctor.resending import Blocks, priced
from permafrost.emulator.prose import sentences
from permafrost.lineage import newest
from permafrost.lineage.request import parse
from permafrost.lineage.resent import compare
from permafrost.providers.prices import FREE
from permafrost.store.lineages import _without_excerpts
from tests.support.scripted import (
    DIALECTS,
    PLACES,
    Run,
    place_for,
    record,
    reply,
    tool_run,
    user,
)
from tests.support.tails import Attacher, block, changing

SYSTEM = sentences("system", 12000)
NOTES = "\n".join(sentences(f"note {n}", 60) for n in range(30))


def attacher(dialect, style, turns=5, **options):
    records = Attacher(dialect, style, PLACES[place_for(dialect)][1], **options).records(turns)
    return Run(records, dialect)


def played(dialect, turns_at, place=None, count=5, mode="off"):
    made = partial(record, dialect, place or place_for(dialect), SYSTEM)
    return Run([made(turns_at(n), 20 * n) for n in range(count)], dialect, place, mode)


def talk(dialect, last, said):
    """`said(n)` gives the texts of the user's nth message."""
    turns = [user(dialect, *said(n)) + reply(dialect, f"Reply {n}.") for n in range(last + 1)]
    return [turn for pair in turns for turn in pair][:-1]


def context(n):
    return f"<env>\n{NOTES}\n</env>\nTime:\n10:0{n}"


@pytest.mark.parametrize("own_message", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_of_the_three_ways_to_attach_context_only_the_split_one_passes(dialect, own_message):
    run = partial(attacher, dialect, own_message=own_message)
    assert run("as_written").avoidable == {"resent_text": 4}
    assert run("in_history").avoidable == {"resent_text": 3}
    split = run("split")
    assert (split.avoidable, split.report()["alarms"], split.report()["resent"]) == ({}, [], [])
    assert split.report()["advice"][0].startswith("All is stable")


@pytest.mark.parametrize("style", ["as_written", "in_history"])
def test_the_doctor_gives_the_size_the_sections_and_their_cost(style, capsys):
    report = attacher("chat", style, own_message=False).report()
    (found,) = report["resent"]
    assert found["bytes"] == pytest.approx(len(Attacher().attached(4)), rel=0.01)
    assert found["excerpt"].startswith("<context>\n## Memory\n- ")
    changed = [s["title"] for s in found["sections"] if not s["never_changed"]]
    assert changed == ["## Git state", "## Time"]
    assert found["missed_tokens_per_request"] == pytest.approx(3400, rel=0.05)
    costs = [section["missed_usd_per_request"] for section in found["sections"]]
    assert sum(costs) == pytest.approx(3400 * 0.147e-6, rel=0.05)
    show_findings(report | {"key": "k", "mode": "off"})
    shown = capsys.readouterr().out
    assert ("## Conventions" in shown, "in `system`" in shown) == (True, True)
    assert "history edited" not in shown


@pytest.mark.parametrize("lines_kept", [0, 30])
def test_only_the_repeated_lines_that_are_still_sent_are_priced(lines_kept):
    first, second = Attacher().records(2)
    earlier = Run([first], "chat").verdicts[0].snapshot
    request = parse(bodies.read(second.body.encode(), second.target), Client())
    note = "\n".join(["Update:", *block(1).split("\n")[:lines_kept], *changing(1)])
    history = request.prompt.history.edited(
        [2], lambda turn: [turn.with_blocks([text_block(note)])]
    )
    _, turnover = compare(request, earlier, replace(request.prompt, history=history))
    shapes = SimpleNamespace(sent_bytes=20_000)
    planned = SimpleNamespace(turnover=turnover, rewritten=True, shapes=shapes)
    blocks = Blocks()
    blocks.saw("", priced(planned, Usage(hit=4000, miss=1000), FREE))
    (said,) = blocks.described(costly=lines_kept > 0)
    assert "Permafrost kept the first copy" in said
    assert ("still costs" in said, "Nothing is left" in said) == (lines_kept > 0, not lines_kept)
    lost = blocks.report()[0]["missed_tokens_per_request"]
    assert lost == pytest.approx(len(note) / 4 * bool(lines_kept), rel=0.1)


SPELLINGS = {
    "behind the prompt": lambda n: f"Question {n}?\n\n{context(n)}",
    "ahead of the prompt": lambda n: f"{context(n)}\n\nQuestion {n}?",
    "on one line": lambda n: f"Question {n}? " + json.dumps({"at": n, "notes": NOTES.split("\n")}),
    "with CRLF": lambda n: f"Question {n}?\n{context(n)}".replace("\n", "\r\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_stretch_of_the_last_message_is_found(spelling):
    def turns(last):
        return talk("chat", last, lambda n: [SPELLINGS[spelling](n) if n == last else f"Q {n}?"])

    assert played("chat", turns).avoidable["resent_text"] >= 3


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_block_in_a_message_of_another_role_is_found(role):
    def turns(last):
        said = talk("chat", last, lambda n: [f"Question {n}?"])
        return [*said, {"role": role, "content": context(last)}]

    assert played("chat", turns, "openai").avoidable == {"resent_text": 4}


def work(dialect, last, output):
    runs = [turn for n in range(last) for turn in tool_run(dialect, n, output(n))]
    return user(dialect, "Fix it.") + runs


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_block_that_moves_from_result_to_result_is_found(dialect):
    def turns(last):
        return work(dialect, last, lambda n: f"Output {n}." + f"\n{context(n)}" * (n == last - 1))

    assert played(dialect, turns, count=6).avoidable["resent_text"] == 3


def test_work_that_is_billed_again_behind_a_block_counts_with_it():
    output = sentences("output", 12000)
    first = user("messages", "Fix it.") + reply("messages", "How?")
    steps = [*tool_run("messages", 1, output), *reply("messages", "Done.")]
    requests = [
        first + user("messages", "So.", context(1)),
        first + user("messages", "So.", context(1)) + steps[:2],
        first + user("messages", "So.") + steps + user("messages", "Next.", context(2)),
    ]
    verdict = played("messages", requests.__getitem__, count=3).verdicts[-1]
    assert verdict.miss.reason.cause == "resent_text"
    assert verdict.miss.tokens > verdict.resent.lost + len(output) // 6


@pytest.mark.parametrize("ahead", [True, False])
def test_a_short_tail_is_at_fault_only_if_it_keeps_the_history_out_of_the_cache(ahead):
    def turns(last):
        said = talk("messages", last, lambda n: [sentences(f"ask {n}", 6000)])
        said[-1]["content"].append({"type": "text", "text": f"It is 10:0{last}."})
        said[-1]["content"][-1 - ahead]["cache_control"] = {"type": "ephemeral"}
        return said

    run = played("messages", turns, "anthropic", 6)
    assert list(run.avoidable) == [a["kind"] for a in run.report()["alarms"]]
    assert list(run.avoidable) == ([] if ahead else ["moving_tail"])


def test_a_short_tail_is_not_at_fault_while_the_history_is_too_short_to_be_cached():
    def turns(last):
        asked = [sentences(f"ask {n}", 1500) for n in range(last + 1)]
        return talk("gemini", last, lambda n: [asked[n], *[sentences(f"{n}", 2500)] * (n == last)])

    run = played("gemini", turns, count=9)
    assert run.verdicts[-1].snapshot.promise.hit > 0
    assert run.avoidable == {}


ORDINARY = {
    "the same output again": lambda d, last: work(d, last, lambda n: NOTES),
    "a log that is pasted twice": lambda d, last: talk(
        d, last, lambda n: [NOTES * (n % 3 < 2), "?"]
    ),
    "a short reminder": lambda d, last: talk(d, last, lambda n: [f"Ask {n}.", NOTES[:900]]),
    "long texts with the same short lines": lambda d, last: talk(
        d, last, lambda n: ["\n".join(f"def f{n}_{i}():\n    return None" for i in range(200))]
    ),
}


@pytest.mark.parametrize("traffic", ORDINARY)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_ordinary_repeats_raise_no_alarm(dialect, traffic):
    run = played(dialect, partial(ORDINARY[traffic], dialect))
    assert (run.avoidable, run.report()["alarms"], run.report()["resent"]) == ({}, [], [])


def test_a_retry_and_another_keys_block_are_not_sent_again():
    (first, second), other = Attacher().records(2), Attacher(turn=2).records(1, 60, "other")
    run = Run([first, first, second, replace(second, t=30), *other], "chat")
    assert run.avoidable == {"resent_text": 1}
    assert run.report(1)["resent"] == []


EDITS = {
    "shortened": (lambda t: [*t[:2], *user("chat", "Cut."), *t[3:]], "bytes longer", "Cut."),
    "removed": (lambda t: t[:2] + t[4:], "2 messages, now removed", "Ask 2."),
    "inserted": (lambda t: [*t[:2], *user("chat", "New."), *t[2:]], "now message 4", "New."),
    "slid": (lambda t: t[2:], "dropped", "Ask 1."),
    "another task": (lambda t: user("chat", "Other.") + t[1:], "another first", "Other."),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_other_edit_says_what_was_and_is(edit):
    change, was, now = EDITS[edit]

    def turns(last):
        said = talk("chat", last, lambda n: [f"Ask {n}.\n{sentences(f'ask {n}', 2000)}"])
        return change(said) if last == 4 else said

    found = played("chat", turns).report()["misses"][-1]
    assert found["cause"] == "history_edited"
    assert (was in found["was"], found["now"].startswith(now)) == (True, True)


def test_what_is_held_is_bounded_and_is_not_stored():
    text = "\n".join(f"## Heading {n}" for n in range(2 * newest.MAX_PIECES))
    run = played("chat", lambda last: talk("chat", last, lambda n: [f"{n}", text]), "openai", 3)
    snapshot = run.verdicts[-1].snapshot
    assert snapshot.newest.held_bytes == 4 * (newest.MAX_PIECES + newest.MAX_SECTIONS)
    assert len(run.report()["resent"][0]["sections"]) <= newest.MAX_SECTIONS
    assert _without_excerpts(snapshot).newest.held_bytes == 0


@pytest.mark.parametrize(
    ("place", "style"),
    [("deepseek", "as_written"), ("deepseek", "in_history"), ("anthropic", "as_written")],
)
def test_the_mode_is_advised_only_where_it_would_repair_the_block(place, style):
    records = Attacher("messages", style, PLACES[place][1], own_message=False).records(4)
    off, repaired = (Run(records, "messages", place, mode) for mode in ("off", "aggressive"))
    (said,) = (line for line in off.report()["advice"] if line.startswith("Resent text"))
    assert ("mode: aggressive" in said) == ("resent_text" not in repaired.avoidable)
    assert ("mode: aggressive" in said) == ((place, style) == ("deepseek", "as_written"))


def test_a_block_that_changed_is_not_said_to_be_all_as_it_was():
    def turns(last):
        text = Attacher().attached(0).replace("## Time", f"## Time\n{last}")
        return talk("chat", last, lambda n: [f"Question {n}?", *[text] * (n == last)])

    assert "99% of it" in played("chat", turns).report()["advice"][0]
