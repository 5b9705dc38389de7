"""A first request is explained by a warm head, and the explanation tells nothing of its owner."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from msgspec import json as fast_json
from pytest_twisted import ensureDeferred

from permafrost.align.head import Head
from permafrost.align.scope import CacheScope
from permafrost.cli.analyze import analyze
from permafrost.doctor import cold_start, stretches, verdict, warm_heads
from permafrost.emulator.agent import server_tools, text, tool
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.prose import paragraphs, sentences
from permafrost.memory import room
from permafrost.providers import Model
from tests.support.offline import PRO, Bench, session
from tests.support.rig import key_of

RULES = [sentences(f"team rule {n}", 200) for n in range(50)]
INSTRUCTIONS = paragraphs("instructions", 3600)


def begin(bench, developer="dev1", rules=None, **options):
    """The doctor's report after a first request."""
    agent = session(developer, f"s{bench.now}", **{"task": f"Task {bench.now}."} | options)
    agent.workspace.rules = rules or agent.workspace.rules
    agent._launch()
    bench.step(agent)
    return bench.replay.by_key.of(bench.verdict.snapshot.key).diagnoses.report()


def finding(bench, *who, **options):
    return begin(bench, *who, **options)["misses"][-1]


def styled(words):
    return {"instructions": f"{words}\n{INSTRUCTIONS}"}


@pytest.mark.parametrize("mode", ["off", "safe", "aggressive"])
def test_the_keys_own_differing_line_is_quoted_and_the_task_is_not_counted(mode):
    bench, lost = Bench(mode), []
    for words, task in (
        ("Be kind.", "Go."),
        ("Be curt.", "Go."),
        ("Shout.", paragraphs("t", 40_000)),
    ):
        report = begin(bench, instructions=f"Hello.\n{INSTRUCTIONS}\n{words}\nBye.", task=task)
        lost.append((report["misses"][-1]["missed_tokens"], bench.answer.usage))
    found = report["misses"][-1]
    assert (found["cause"], found["now"]) == ("unshared_line", "Shout.")
    assert found["where"] == "system prompt"
    (second, usage), (third, _) = lost[1:]
    assert 0.7 * usage.miss < second <= usage.miss
    assert third == pytest.approx(second, rel=0.2)
    assert found["missed_usd"] == pytest.approx(third * 0.147 / 10**6, abs=1e-6)
    assert "All is stable" not in str(report["advice"])


def test_a_colleagues_head_explains_a_cold_start_by_the_callers_own_line():
    bench = Bench("off")
    begin(bench, "ana", **styled("Only Ana knows this."))
    report = begin(bench, "ben")
    found = report["misses"][-1]
    assert found["cause"] == "unshared_line" and "/home/ben/" in found["now"]
    assert "likeliest" in found["where"]
    assert "Ana" not in str(report) and "/ana" not in str(report)


def test_a_value_that_keeps_making_jobs_start_cold_raises_the_alarm():
    bench = Bench("off")
    reports = [begin(bench, **styled(f"Started at 10:0{n}.")) for n in range(4)]
    assert [len(report["alarms"]) for report in reports] == [0, 0, 0, 1]
    assert "Started at 10:03." in reports[-1]["alarms"][0]["message"]


def with_tools(change):
    tools = session().tools
    return {"tools": change(tools)}


def reworded(tools):
    return [
        t | {"description": f"{t['description']}\nAsk first."} if t is tools[1] else t
        for t in tools
    ]


@pytest.mark.parametrize(
    ("first", "second", "cause", "where", "now"),
    [
        ({}, with_tools(lambda t: [*t, tool("Aardvark")]), "tools", "tool Aardvark", "Aardvark"),
        (with_tools(lambda t: [*t, tool("Aardvark")]), {}, "tools", "ahead of tool Agent", ""),
        (
            {"rules": RULES},
            {"rules": RULES, **with_tools(lambda t: t + server_tools("jira"))},
            "tools",
            "of the MCP server jira",
            "mcp__jira__action_0",
        ),
        ({}, with_tools(reworded), "line", "tool Bash", "Ask first."),
        ({}, {"version": "2.2.0", **styled("New.")}, "release", "system prompt", "New."),
        ({"rules": RULES}, {"rules": ["Mine.", *RULES]}, "context", "shop/CLAUDE.md", "- Mine."),
    ],
)
def test_the_words_fit_the_case(first, second, cause, where, now):
    bench = Bench("off", CacheRule(interval=128))
    begin(bench, **first)
    found = finding(bench, **second)
    assert (found["cause"], found["now"]) == (f"unshared_{cause}", now)
    assert where in found["where"]
    assert 1024 <= found["missed_tokens"] <= bench.answer.usage.miss


@pytest.mark.parametrize(
    "other",
    [
        {"model": PRO},
        {"effort": "low"},
        {"agent": "helper", "instructions": paragraphs("a subagent", 3000)},
    ],
)
def test_another_cache_or_another_agent_is_no_loss(other):
    bench = Bench()
    begin(bench)
    report = begin(bench, **styled("Be curt.") | other)
    assert [cause["cause"] for cause in report["causes"]] == ["cold_start"]
    assert report["advice"][0].startswith("All is stable")


def test_what_missed_ahead_of_the_difference_is_not_put_down_to_it():
    bench = Bench("off", CacheRule(interval=4096))
    for status in (["?? a.py"], ["?? b.py"]):
        agent = session(task=status[0])
        agent.workspace.rules, agent.workspace.status = RULES[:40], status
        agent._launch()
        bench.step(agent)
    assert bench.answer.usage.hit < bench.answer.usage.prompt - 3000
    reason = bench.verdict.miss.reason
    assert (reason.cause, reason.where) == ("cold_start", "context ahead of the task")
    assert reason.now == "?? b.py"


def test_a_new_file_is_no_loss_but_nor_is_it_called_stable():
    bench = Bench("off")
    begin(bench)
    report = begin(bench, rules=RULES * 2)
    assert [cause["cause"] for cause in report["causes"]] == ["cold_start"]
    assert "began cold" in report["advice"][0] and "CLAUDE.md" in report["advice"][0]


@pytest.mark.parametrize(("goes_on", "cause"), [(True, "unshared_line"), (False, "cold_start")])
def test_a_head_is_warm_while_it_is_used_and_later_turns_do_not_read_it(
    goes_on, cause, monkeypatch
):
    bench, agent = Bench(), session()
    bench.step(agent)
    bench.now += 3 * 3600
    with monkeypatch.context() as patch:
        patch.delattr(verdict, "stretches")
        bench.work(agent, 2 * goes_on)
    bench.now += 3 * 3600
    assert finding(bench, **styled("Be curt."))["cause"] == cause


@pytest.mark.parametrize("plan", [{"mode": "safe"}, {"share": "developer"}])
def test_a_key_is_not_compared_with_those_whose_cache_it_does_not_share(plan):
    bench = Bench(**plan)
    begin(bench, "ana")
    found = finding(bench, "ben", **styled("Be curt."))
    assert (found["cause"], found["where"]) == ("cold_start", "the first request")


# Whole phrases, since a short value would be learned, which changes what the guesser sends.
RIGHT, OTHER = (
    "under the mat by the back door",
    "what we agreed on, spelt backwards, with no vowels",
)
SECRETS = {
    "file": lambda pin: {"rules": [*RULES[:25], f"The PIN is {pin}.", *RULES[25:], f"Or {pin}."]},
    "system": lambda pin: {"instructions": f"PIN {pin}.\n{INSTRUCTIONS}\nOr {pin}."},
}


@pytest.mark.parametrize("mode", ["off", "aggressive"])
@pytest.mark.parametrize("place", SECRETS)
def test_a_guess_that_is_nearly_right_gets_the_answer_of_one_that_is_all_wrong(mode, place):
    """The guesser also differs in the first line, so that the cache itself answers nothing."""

    def answer(secret):
        bench = Bench(mode)
        begin(bench, "ana", **secret)
        guess = json.loads(json.dumps(SECRETS[place](RIGHT)).replace(f"Or {RIGHT}", "Ask Bo"))
        guess["instructions"] = f"Hm.\n{guess.get('instructions', INSTRUCTIONS)}"
        return begin(bench, "eve", home="/home/ana", **guess)

    all_wrong = {name: value[::-1][:20] for name, value in SECRETS[place](OTHER).items()}
    nearly = answer(SECRETS[place](RIGHT))
    assert nearly["misses"][-1]["cause"] == "unshared_line"
    assert nearly == answer(SECRETS[place](OTHER)) == answer(all_wrong)


def test_even_a_right_guess_at_what_stands_behind_the_marker_is_not_confirmed():
    def answer(status):
        bench, ana, eve = Bench(), session("ana"), session("ana")
        for agent, files in ((ana, status), (eve, RULES)):
            agent.workspace.status = [f"?? {name}" for name in files]
            agent._launch()
        bench.step(ana)
        bench.step(eve, headers={"authorization": "Bearer eve"})
        return bench.replay.by_key.of(bench.verdict.snapshot.key).diagnoses.report()

    assert answer(RULES) == answer(["other.py"])


def test_a_short_stretch_cannot_be_guessed_without_the_one_before_it():
    def last_digest(*texts):
        scope = CacheScope(b"", "ana")
        sealed = [*(f"{scope.seal(words)}\n{words}" for words in texts), scope.marker()]
        head = Head(fast_json.encode([text("\n".join(sealed))]), b"[]", b"[]")
        return stretches.stretches(head, scope.marker(), Model("m"), False)[-1].digest

    assert last_digest("Secret.", "PIN 1234") != last_digest("Guess.", "PIN 1234")
    assert last_digest("Secret.", INSTRUCTIONS) == last_digest("Guess.", INSTRUCTIONS)


def test_the_hashes_are_bounded_and_one_key_pushes_out_only_its_own(monkeypatch):
    monkeypatch.setattr(room, "WARM_HEADS", 2**20)
    heads, head = warm_heads.WarmHeads(), [stretches.Stretch("system", 1, 9, "a\n" * 5000, True)]
    heads.add("ana", 0, "cache", "", head, 0)
    for name in range(40):
        heads.add("eve", name, "cache", "", head, 0)
    assert [other.is_own for other in heads.near("ana", "cache", 0, 1)] == [True, False]
    for key in range(40):
        heads.add(str(key), 0, "cache", "", head, 0)
    assert 2**19 < heads.size <= 2**20
    heads.forget("39")
    assert not any(other.is_own for other in heads.near("39", "cache", 0, 1))


LINES = st.sampled_from(["", "a" * 9000, "/home/a/", "<system-reminder>", "File /a.md:", "10:00"])
HEADS = st.lists(
    st.builds(
        lambda name, lines, shared: stretches.Stretch(
            name if name in ("system", "opening") else "tools",
            len(repr((name, lines))),
            len("\n".join(lines)) + 1,
            "\n".join(lines),
            shared,
            "" if name in ("system", "opening") else name,
        ),
        st.sampled_from(["system", "opening", "", "Read", "mcp__", "mcp__a__b"]),
        st.lists(LINES, max_size=3),
        st.booleans(),
    ),
    max_size=5,
)


@given(HEADS, HEADS, HEADS, st.sampled_from(["ana", "ben"]), st.integers(0, 9000))
def test_any_two_heads_are_explained_within_what_was_missed(own, other, common, key, missed):
    heads = warm_heads.WarmHeads()
    heads.add(key, 0, "cache", "", other + common, 0)
    start = cold_start.Start(own + common, "", False, 0, missed, 0.25)
    if found := cold_start.explain(start, heads.near("ana", "cache", 0, 1), 2048):
        assert 0 <= found.tokens <= missed
        assert not found.reason or any(found.reason.now in s.text + s.name for s in start.head)


def two_starts():
    return [session(name=words, **styled(words)) for words in ("Be kind.", "Shout.")]


@ensureDeferred
async def test_the_ledger_the_page_and_analyze_count_the_same_loss(rig):
    rig.emulate()
    rig.start()
    agents = two_starts()
    records = [agent.step(20 * n) for n, agent in enumerate(agents)]
    for record in records:
        await rig.play(record)
    await rig.settled(2)
    await rig.quiet()
    (turn,) = (await rig.view("turns?session=Shout.", key_of(agents[1]))).json()
    assert (turn["cause"], turn["avoidable"], turn["now"]) == ("unshared_line", True, "Shout.")
    rows = {row["cause"]: row for row in await rig.admin("report?by=cause")}
    assert rows["unshared_line"]["avoidable_tokens"] == turn["avoidable_tokens"] > 5000

    trace = rig.folder / "t.jsonl"
    trace.write_bytes(b"\n".join(map(fast_json.encode, records)))
    options = "--mode", "aggressive", "--max-avoidable-tokens", "5000", "--format", "json"
    result = CliRunner().invoke(analyze, [str(trace), *options])
    assert result.exit_code == 1
    assert json.loads(result.stdout)["avoidable_tokens"] == turn["avoidable_tokens"]
