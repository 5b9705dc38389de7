"""A value or a listing that changes between turns, in words that no rule knows, and tool order."""

import json

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align import volatile
from permafrost.align.pins import MAX_NOTES
from permafrost.align.wording import reminder
from permafrost.dialects import rawjson
from permafrost.emulator.agent import text, tool
from permafrost.emulator.prose import paragraphs
from permafrost.lineage.redaction import redacted, restored
from tests.support.offline import FLASH, Bench
from tests.support.talks import MODELS, SERVED, Talk, serve

PROSE = paragraphs("prose", 3000)
MARKER = {"cache_control": {"type": "ephemeral"}}


def surroundings(turn):
    files = ["a.py", *(f"new{n}.py" for n in range(turn))]
    tree = [f"|-- {name}" for name in files[:-1]] + [f"`-- {files[-1]}"]
    return [f"Wall clock 09:0{turn}:00", f"Steps left: {9 - turn}", "Here lie:", "shop/", *tree]


@pytest.mark.parametrize(("provider", "dialect"), [p for p in SERVED if p[0] != "anthropic"])
@ensureDeferred
async def test_a_clock_a_counter_and_a_tree_are_noted_in_every_dialect(rig, provider, dialect):
    serve(rig, provider)
    talk, last = Talk(dialect, MODELS[provider]), None
    for turn in range(3):
        talk.system = "\n".join([*surroundings(turn), "", PROSE])
        request = json.dumps((await talk.step(rig)).request)
        assert all(line in request for line in surroundings(turn))
        assert request.count("added by the Permafrost proxy") == turn
        head = request[request.index("Wall clock") :][: len(PROSE)]
        assert head == (last or head)
        last = head


class Chat:
    """A client whose model calls no tool."""

    def __init__(self, session=None):
        self.headers = session and {"x-claude-code-session-id": session}
        self.bench, self.turns = Bench(), []

    def say(self, system, opening="", words="Go on."):
        context = [text(reminder(opening))] if opening else []
        first = {"role": "user", "content": [*context, text("Hello.")]}
        body = {"model": FLASH, "max_tokens": 9, "system": system, "messages": [first, *self.turns]}
        self.bench.send(body, self.headers)
        self.turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words}]
        return self.bench


def after(was, now, place="system"):
    """What is added to the prompt for that change, or None if it is a rebase."""
    chat = Chat("s1")
    for said in (was, now):
        head = (f"{said}\n\n{PROSE}",) if place == "system" else (PROSE, f"{said}\n\n{PROSE}")
        bench = chat.say(*head)
    assert all(line in bench.answer.prompt for line in now.split("\n"))
    earlier = bench.previous.prompt.removesuffix("<think>")
    return bench.answer.prompt[len(earlier) :] if bench.answer.prompt.startswith(earlier) else None


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("It is Monday, 1 March 2027, 11:59 PM.", "It is Tuesday, 2 March 2027, 12:00 AM."),
        ("1 step was taken in 59s", "2 steps was taken in 1m 2s"),
        ("[budget: 9,000 tokens | $0.10]", "[budget: 800 tokens | $1.25]"),
        ("<trace>0a1b-2c3d</trace>", "<trace>ff9e-aaaa</trace>"),
        ("See https://ci.test/a?job=x.", "See https://ci.test/b."),
        ("Work in /srv/shop.", "Work in C:\\code\\shop."),
        ("Work in /Users/Ann Lee/shop.", "Work in /Users/Ann Lee/shop2."),
        ("Open file: cart.py", "Open file: docs/index.md"),
        ("Git branch: main", "Git branch: rounding"),
    ],
)
def test_these_lines_differ_only_in_a_value(was, now):
    assert volatile.skeleton(was) == volatile.skeleton(now)


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("Always push after 3 commits.", "Never push after 4 commits."),
        ("Mode: strict", "Mode: lenient"),
        ("Access is read/write.", "Access is read/only."),
        ("Edit at most 3 files.", "Edit at least 3 files."),
        ("Keep it < 3.", "Keep it > 3."),
        ("Edit 3 files.", "Edit 3 files.\nEdit 4 tests."),
    ],
)
def test_these_differ_in_their_words(was, now):
    assert volatile.skeleton(was) != volatile.skeleton(now)


@pytest.mark.parametrize("place", ["system", "opening"])
def test_a_changed_limit_is_given_whole_and_as_binding(place):
    note = after("Edit at most 3 files at once.", "Edit at most 5 files at once.", place)
    assert "No longer holds:\n<quoted-text>\nEdit at most 3 files at once.\n" in note
    assert "Now holds:\n<quoted-text>\nEdit at most 5 files at once.\n" in note
    assert "binds you" in note


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("Always ask. Turn 1.", "Never ask. Turn 2."),
        ("Pushing is permitted.", "Pushing is forbidden."),
        ("Install with pnpm, build with webpack.", "Install with yarn, build with parcel."),
        ("Turn 1.\nAsk first.", "Turn 2."),
        ("Never edit:\n- a.py\n- b.py", "Never edit:\n- a.py\n- b.py\n- c.py"),
        ("<example>\nIt is 09:00.\n</example>", "<example>\nIt is 10:00.\n</example>"),
    ],
)
def test_a_changed_instruction_or_example_is_a_rebase(was, now):
    assert after(was, now) is None


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("You are run kqzvbnalte.", "You are run owjfmdyxre."),
        ("Open files:\nsrc/a.py\nsrc/b.py", "Open files:\nsrc/b.py"),
        ("Open files:\n- a.py", "Open files:\n- a.py\n- b.py"),
    ],
)
def test_a_nonce_of_letters_and_a_listing_of_one_file_are_noted(was, now):
    assert after(was, now)


def test_a_file_may_gain_a_line_and_change_a_value_at_once():
    file = "Notes from /srv/shop/guide.md\n- Be brief.\n%sWe are at release %d."
    note = after(file % ("", 7), file % ("- Be kind.\n", 8), "opening")
    said = [part.partition("\n")[0] for part in note.split("<quoted-text>\n")[1:]]
    assert said == ["We are at release 7.", "We are at release 8.", "- Be kind."]
    assert after(file % ("- Ask.\n", 7), file % ("- Push.\n- Be kind.\n", 8), "opening") is None


def test_a_file_that_no_rule_knows_may_gain_a_line_but_not_lose_one():
    short, long = (f"From /srv/shop/AGENTS.md:\n- Be brief.{more}" for more in ("", "\n- Be kind."))
    assert "<quoted-text>\n- Be kind.\n" in after(short, long, "opening")
    assert after(long, short, "opening") is None


def test_a_git_status_that_fits_its_rule_only_in_part_is_known_by_its_shape():
    said = (
        "gitStatus: This is the git status at the start of the conversation.\nStatus:\n{}\n\nMore."
    )
    assert "<quoted-data>\n?? a.py\n" in after(said.format("(clean)"), said.format("?? a.py"))


def test_a_line_that_is_said_twice_is_placed():
    note = after("Reads\nLimit: 3\nWrites\nLimit: 3", "Reads\nLimit: 3\nWrites\nLimit: 5")
    assert 'No longer holds, under "Writes":\n<quoted-text>\nLimit: 3\n' in note


def test_a_file_that_goes_to_another_listing_has_changed():
    note = after(
        "Open:\na.py\nb.py\nc.py\nShut:\nd.py\ne.py", "Open:\na.py\nb.py\nShut:\nc.py\nd.py\ne.py"
    )
    assert 'No longer holds, under "Open:":\n<quoted-data>\nc.py\n' in note
    assert 'Now holds, under "Shut:":\n<quoted-data>\nc.py\n' in note


def test_a_file_that_is_staged_has_changed():
    status = "On branch main\nChanges to be committed:\n{}\nChanges not staged for commit:\n{}"
    a, b, c = (f"\tmodified:   {name}.py" for name in "abc")
    note = after(status.format(a, f"{b}\n{c}"), status.format(f"{a}\n{b}", c))
    assert f'Now holds, under "Changes to be committed:":\n<quoted-data>\n{b}\n' in note


def test_a_note_is_not_bought_for_more_than_the_miss():
    chat, long_line = Chat(), PROSE.replace("\n", " ")[:1500]
    for turn in range(2):
        bench = chat.say(f"{PROSE}\n{PROSE}\n{long_line} Turn {turn}.")
    assert ("Permafrost" in bench.answer.prompt, bench.cause) == (False, "rewrite_dropped")


def test_the_notes_of_a_clock_do_not_pile_up_for_ever(monkeypatch):
    monkeypatch.setattr("permafrost.align.pins.MAX_NOTES", MAX_NOTES // 32)
    chat = Chat()
    prompts = [chat.say(f"Turn {turn}.\n{PROSE}").answer.prompt for turn in range(7)]
    assert [prompt.count("Permafrost") for prompt in prompts] == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize(("provider", "dialect"), [("anthropic", "messages"), ("openai", "chat")])
@ensureDeferred
async def test_tools_keep_their_first_order_where_none_are_sorted(rig, provider, dialect):
    serve(rig, provider)
    talk = Talk(dialect, MODELS[provider], tools=[tool(name) for name in ("z", "a", "m")])
    for _ in range(3):
        answer = await talk.step(rig)
        assert [t.get("function", t)["name"] for t in answer.request["tools"]] == ["z", "a", "m"]
        talk.tools.append(talk.tools.pop(0))
    assert answer.usage.hit > answer.usage.prompt * 0.8


@ensureDeferred
async def test_the_clients_marker_stays_at_the_end_of_its_tools(rig):
    serve(rig, "anthropic")
    talk = Talk("messages", MODELS["anthropic"])
    for first, last in ("za", "az"):
        talk.tools = [tool(first), tool(last) | MARKER]
        assert (await talk.step(rig)).request["tools"] == [tool("z"), tool("a") | MARKER]


def test_a_stored_file_that_grew_still_gives_back_its_old_value():
    def opening(more, release):
        file = "From /srv/shop/AGENTS.md:\n" + "- Be brief.\n" * 20 + f"{more}Release {release}."
        return rawjson.encode([{"role": "user", "content": [text(reminder(file))]}])

    stored = redacted(opening("", 7), "key")
    assert b"Release" not in stored
    assert restored(stored, "key", opening("- Be kind.\n", 8)) == opening("", 7)
