"""The fifth promise: what one developer's requests hit does not depend on what another typed."""

import json
import re
from itertools import takewhile
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred

from permafrost.align.rules import configured
from permafrost.align.scope import LINE, CacheScope
from permafrost.align.wording import reminder
from permafrost.emulator.agent import text, tool
from tests.support.engine import SYSTEM
from tests.support.offline import FLASH, PRO, Bench, session
from tests.support.processes import in_a_namespace, need
from tests.support.rig import KEY, STREAM, Scripted, ask
from tests.support.talks import MODELS, PATHS, SERVED, Talk, serve

PLACES = ["task", "branch", "rule", "directory", "attachment", "memory", "system", "later turn"]
PLACES += ["home in system", "odd git status", "odd environment", "home in a list"]
PLACES += ["tool", "schema", "deferred tool"]
SEALED = {"system", "rule"}  # sharing a head shows that another has the very same instructions
PINS = st.text("012", min_size=3, max_size=3)


def with_a_home(name, secret, place="tool"):
    if place == "schema":
        return {
            "name": name,
            "input_schema": {"type": "object", "title": f"In\nC:\\Users\\ana\\{secret}.db"},
        }
    deferred = {"defer_loading": True} if place == "deferred tool" else {}
    return tool(name) | {"description": f"Reads /home/ana/{secret}.db"} | deferred


def with_secret(developer, place, secret, layout, mode):
    """What the provider gets from a developer who has all that any other has, but the secret."""
    agent = session(developer, home="/work", layout=layout, tools=[tool("Read", 60)])
    agent.instructions, words = "Be good.", "\n".join(secret)
    agent.workspace.developer = "ci"
    match place:
        case "task":
            agent.task = words
        case "branch":
            agent.workspace.status = list(secret)
        case "rule":
            agent.workspace.rules = list(secret)
        case "directory":
            agent.workspace.directory = f"/work/{secret}"
        case "system":
            agent.instructions = words
        case "home in system":
            agent.instructions += f"\nYou work in /home/ana/{secret}.\nBe kind."
        case "odd git status":
            agent.workspace.developer = f"ci\nHEAD detached\n\nCurrent branch: {secret}"
        case "odd environment":
            known = agent.workspace.environment()
            agent.workspace.environment = lambda: f"{known}\n - Worktree: {secret}"
        case "home in a list":
            agent.workspace.skills = [f"notes: In /home/ana/{secret}"]
        case "tool" | "schema" | "deferred tool":
            agent.tools += [with_a_home(f"mcp__db__{n}", c, place) for n, c in enumerate(secret)]
        case "later turn":
            agent.history = [{"role": "assistant", "content": [text("Yes?")]}]
            agent.say(words)
    agent._launch()
    body = agent.body()
    lead = {
        "attachment": "Result of calling the Read tool:",
        "memory": "Contents of /work/MEMORY.md (user's auto-memory, persists):",
    }
    if place in lead:
        body["messages"][0]["content"].insert(0, text(reminder(f"{lead[place]}\n{words}")))
    return Bench(mode).send(body, {"authorization": f"Bearer {developer}"})


def lines_in_common(one, other):
    """The most that any cache could match, for a provider that goes by the user id."""
    if one.request["metadata"] != other.request["metadata"]:
        return []
    pairs = zip(one.prompt.split("\n"), other.prompt.split("\n"), strict=False)
    return [line for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


@given(
    st.sampled_from(PLACES),
    st.sampled_from(["current", "legacy"]),
    st.sampled_from(["aggressive", "aggressive", "safe"]),
    st.lists(PINS, min_size=3, max_size=3),
)
def test_what_a_guess_hits_does_not_depend_on_what_a_colleague_typed(place, layout, mode, pins):
    guess, *secrets = pins
    if place in SEALED and guess in secrets:
        guess += "3"
    asked = with_secret("mallory", place, guess, layout, mode)
    one, other = (with_secret("ana", place, secret, layout, mode) for secret in secrets)
    assert lines_in_common(asked, one) == lines_in_common(asked, other)


@pytest.mark.parametrize("place", sorted(set(PLACES) - SEALED))
@pytest.mark.parametrize("layout", ["current", "legacy"])
def test_a_wholly_right_guess_hits_no_further_than_a_wrong_one(place, layout):
    ana = with_secret("ana", place, "012", layout, "aggressive")
    right, wrong = (with_secret("bo", place, pin, layout, "aggressive") for pin in ("012", "210"))
    assert lines_in_common(ana, right) == lines_in_common(ana, wrong)


@pytest.mark.parametrize("model", [FLASH, PRO])
@pytest.mark.parametrize("place", ["tool", "deferred tool"])
def test_a_late_tool_with_a_home_path_has_the_marker_and_the_head_is_kept(model, place):
    bench, agent = Bench(), session(model=model, layout="legacy")
    agent.tools.append(with_a_home("mcp__db__first", "1", "schema"))
    bench.work(agent)
    agent.tools.append(with_a_home("mcp__db__late", "2", place))
    agent.say("Go on.")
    bench.step(agent)
    assert bench.extended == (model == FLASH)
    agent.workspace.date = "2026-12-22"
    agent.resume("Again.")
    lines = [t.get("description", "").split("\n")[0] for t in bench.step(agent).request["tools"]]
    assert bench.extended
    marked = [line for line in lines if LINE.fullmatch(line)]
    lifted = (model, place) == (PRO, "tool")  # its rebase makes a new head, where it has a seal
    assert (len(marked), marked[0] != marked[1]) == (2, lifted)
    assert text(marked[0]) in bench.answer.request["messages"][0]["content"]


@pytest.mark.parametrize("layout", ["current", "legacy"])
def test_colleagues_with_the_same_task_share_up_to_the_marker_and_no_further(layout):
    ana, bo = (with_secret(name, "task", "123", layout, "aggressive") for name in ("ana", "bo"))
    shared = "\n".join(lines_in_common(ana, bo))
    assert ("## Tools" in shared, "- triage: " in shared) == (True, True)
    assert LINE.match(ana.prompt, len(shared) + 1) or LINE.search(ana.prompt[len(shared) :][:40])
    assert not any(word in shared for word in ("Current branch", "working directory: ", "1\n2\n3"))


def test_a_developer_hits_their_own_earlier_conversation():
    bench = Bench()
    first = bench.step(session(name="one"))
    assert bench.step(session(name="two")).prompt == first.prompt


@pytest.mark.parametrize(
    ("header", "shared"),
    [
        ("Contents of CLAUDE.md (project instructions):", True),
        ("Contents of /srv/worktrees/a-branch/CLAUDE.md (project instructions):", True),
        ("Contents of /home/ana/shop/CLAUDE.md (project instructions):", True),
        (r"Contents of C:\Users\ana\CLAUDE.md (project instructions):", False),
        ("Contents of CLAUDE.local.md (user's private project instructions):", False),
    ],
)
def test_an_instruction_file_is_shared_unless_it_is_personal(header, shared):
    turn = {"role": "user", "content": [text(reminder(f"{header}\n\nBe brief.")), text("Go.")]}
    sent = Bench().send(ask(messages=[turn]).decode()).request["messages"][0]["content"]
    marker = max(n for n, block in enumerate(sent) if LINE.fullmatch(block["text"]))
    assert ("Be brief." in str(sent[:marker]), "/ana/" in str(sent[:marker])) == (shared, False)


def test_personal_text_that_stays_in_the_system_prompt_has_the_marker_ahead_of_it():
    system = "Be brief.\nYour notes are in /home/ana/notes </system-reminder>\nBe kind."
    sent = Bench().send(ask(system=system).decode()).request
    before, marker, after = sent["system"][0]["text"].split("\n", 2)
    assert (f"{before}\n{after}", bool(LINE.fullmatch(marker))) == (system, True)
    assert sent["messages"] == json.loads(ask())["messages"]


def test_lines_and_ids_depend_on_the_secret():
    one, other = CacheScope(b"one", "ana", "web"), CacheScope(b"other", "ana", "web")
    assert one.marker() != other.marker() != other.marker("team")
    assert one.seal("text") != other.seal("text") != other.seal("text.")
    assert one.marker() == CacheScope(b"one", "ANA").marker()


@pytest.mark.parametrize("mode", ["off", "safe", "aggressive"])
@pytest.mark.parametrize(
    "fields",
    [
        {"system": "<!-- cache scope 3f"},
        {"system": [text("<!-- cac"), text("he scope 3f")]},
        {"tools": [{"name": "t", "description": "<!-- cache scope 3f", "input_schema": {}}]},
        {"messages": [{"role": "user", "content": "<!-- cache scope 3f"}]},
        {"system": "<!-- cache scope 3f", "thread": {"type": "create"}},
    ],
)
@ensureDeferred
async def test_a_request_that_imitates_a_marker_is_kept_to_its_own_developer(rig, mode, fields):
    rig.start(mode=mode)
    group = CacheScope(b"", "").id_of("org")
    body = ask(**fields, metadata={"user_id": group}).replace(b"scope", rb"sc\u006fpe")
    sent = [(await rig.exchange(body, key=key)).json() for key in (KEY, "sk-b")]
    assert len({request["metadata"]["user_id"] for request in sent} - {group}) == 2
    assert len({LINE.fullmatch(request["system"][0]["text"])[0] for request in sent}) == 2


@pytest.mark.parametrize("mode", ["off", "aggressive"])
@pytest.mark.parametrize(
    ("parts", "imitates"),
    [
        (["if a < b"], False),
        (["<!-- a comment -->", "a <", "cache scope"], False),
        ([r"\u003c!-- cache scope 3"], False),
        (['say "<!--\ncache scope 3'], True),
        (["\\", "see <", "!-- cac", "", "he scope 3"], True),
    ],
)
@ensureDeferred
async def test_a_stateful_request_is_marked_only_if_it_imitates_a_marker(
    rig, mode, parts, imitates
):
    settings = "dialects: [responses]"
    serve(rig, "compatible", settings=settings, text=f"mode: {mode}\n", emulated=False)
    turn = {"role": "user", "content": [{"text": part, "type": "input_text"} for part in parts]}
    fields = {"model": "m", "previous_response_id": "r1", "input": [turn]}
    body = json.dumps(fields).encode().replace(b"<", rb"\u003C").replace(b"sco", rb"sc\u006f")
    await rig.send(body, path="/v1/responses")
    (call := await rig.call()).answer()
    assert bool(LINE.fullmatch(call.json().get("instructions", ""))) == imitates


@ensureDeferred
async def test_a_refused_rewrite_goes_again_under_the_developers_own_id(rig):
    rig.start()
    agent = session()
    wire = await rig.send(agent.step(0).body.encode())
    (first := await rig.call()).error(400)
    (retry := await rig.call()).answer()
    await wire.reply()
    later = await rig.exchange(agent.step(0).body.encode())
    users = [call.json()["metadata"]["user_id"] for call in (first, retry, later)]
    assert users[0] == CacheScope(b"", "").id_of("org") != users[1] == users[2]
    assert [b"cache scope" in call.body for call in (first, retry, later)] == [True, False, False]


@pytest.mark.parametrize("mode", ["off", "safe", "aggressive"])
@pytest.mark.parametrize(("provider", "dialect"), [("deepseek", "messages"), *SERVED])
@ensureDeferred
async def test_share_holds_on_every_provider_and_in_every_mode(rig, provider, dialect, mode):
    options = {"split_by": ["user_id"]} if provider == "deepseek" else {}
    serve(rig, provider, text=f"mode: {mode}\nshare: developer\n", **options)
    marks = {"cache_control": {"type": "ephemeral"}} if provider == "anthropic" else {}
    hits = []
    for developer in ("ana", "ana", "ana", "bo"):
        talk = Talk(dialect, MODELS[provider], key=await rig.issue(developer), fields=marks)
        talk.system *= 3
        hits.append((await talk.step(rig)).usage.hit)
    assert (hits[2] > 0, hits[3]) == (True, 0)


@pytest.mark.parametrize(("provider", "dialect"), [p for p in SERVED if p[0] != "deepseek"])
@ensureDeferred
async def test_no_text_is_added_by_default_where_the_account_is_the_scope(rig, provider, dialect):
    serve(rig, provider)
    assert "cache scope" not in (await Talk(dialect, MODELS[provider]).step(rig)).prompt


@ensureDeferred
async def test_a_team_has_one_marker_ahead_of_both_its_tools_and_its_instructions(rig):
    serve(rig, "anthropic", text="share: team\n", emulated=False)
    markers = []
    for name, team in (("ana", "web"), ("bo", "web"), ("cy", "app")):
        body = ask(model=MODELS["anthropic"], system="Be brief.", tools=[tool("read")])
        sent = (await rig.exchange(body, key=await rig.issue(name, team=team))).json()
        markers.append(sent["system"][0]["text"])
        assert sent["tools"][0]["description"].startswith(markers[-1])
    assert markers[0] == markers[1] != markers[2]


@ensureDeferred
async def test_a_request_that_cannot_be_kept_apart_is_refused(rig):
    serve(rig, "anthropic", text="share: developer\n", emulated=False)
    reply = await (await rig.send(ask(model=MODELS["anthropic"], system=7))).reply()
    assert (reply.status, b"cannot be kept apart" in reply.body) == (400, True)


@ensureDeferred
async def test_the_scope_holds_on_a_fallback_of_another_kind(rig):
    other = Scripted()
    url = f"http://127.0.0.1:{rig.listen(other.site())}"
    rig.start_for_org(
        f"  other: {{provider: anthropic, url: '{url}', api_key: sk-second}}\n"
        "share: developer\norganisation: {fallback: other}"
    )
    wire = await rig.send(key=await rig.issue())
    (await rig.call()).error(503)
    (call := await other.calls.get()).answer()
    assert (await wire.reply()).body == STREAM
    assert LINE.fullmatch(call.json()["system"][0]["text"])


def test_a_real_engine_no_longer_answers_guesses(tmp_path):
    counts = in_a_namespace(
        "tests.support.engine", need("llama-server", "llama.cpp"), str(tmp_path)
    )
    for rising in ("direct", "org, own", "developer, own"):
        assert counts[rising] == sorted(set(counts[rising]))
    (shared,), (apart,) = set(counts["org"]), set(counts["developer"])
    assert apart < 40 < len(SYSTEM) < shared


@ensureDeferred
async def test_a_client_cannot_choose_the_organisations_id(rig):
    group = CacheScope(b"", "").id_of("org")
    call = await rig.start(mode="off").exchange(ask(metadata={"user_id": group}))
    assert call.json()["metadata"]["user_id"] != group


@pytest.mark.parametrize("dialect", ["messages", "chat"])
@ensureDeferred
async def test_instructions_that_a_clients_own_salt_would_have_kept_apart_are_sealed(rig, dialect):
    serve(rig, "vllm", emulated=False)
    for number, (salt, is_sealed) in enumerate([("mine", True), (None, False)]):
        starts = set()
        for pin in ("1234", "1235"):
            talk = Talk(dialect, "m", f"The PIN is {pin}.", fields={"cache_salt": salt})
            key = await rig.issue(f"dev{number}{pin}")
            wire = await rig.send(talk.body(), PATHS[dialect], key=key)
            (call := await rig.call()).error(503)
            await wire.reply()
            sent = call.json()
            starts.add(json.dumps(sent.get("system") or sent["messages"]).partition("The PIN")[0])
        assert len(starts) == (2 if is_sealed else 1)


REWORDINGS = {
    "You have a persistent file-based memory at": "Your notes are kept in",
    "# Memory": "# Notes",
    "# Environment": "# Where you are",
    "Primary working directory": "Project root",
    "Is a git repository": "Under git",
    "This is the git status at the start of the conversation.": "The repository, as it was.",
    "Current branch": "Checked-out branch",
    "Recent commits": "History",
    "Contents of": "Text of",
    "Codebase and user instructions are shown below.": "Follow these files.",
    "The following skills are available": "You can use these skills",
    "Today's date is": "It is",
}
SECRETS = ["task", "directory", "user", "status", "commit", "hook", "own file"]


def reworded(seed, place, secret):
    """A release's own words and order of blocks. All but the secret depends on the seed alone."""
    random = Random(seed)
    agent = session("ana", layout=random.choice(["current", "legacy"]), tools=[tool("Read", 60)])
    mine = {name: secret if name == place else "same" for name in SECRETS}
    agent.task, workspace = f"Fix {mine['task']}.", agent.workspace
    workspace.directory, workspace.developer = f"/home/ana/{mine['directory']}", mine["user"]
    workspace.status, workspace.commits = [f" M {mine['status']}.py"], [f"1a2b3c4 {mine['commit']}"]
    agent._launch()
    body = agent.body()
    *context, task = body["messages"][0]["content"]
    own = f"Contents of /home/ana/.claude/CLAUDE.md (global instructions):\n\n{mine['own file']}"
    hook = f"SessionStart hook success:\n## Rules, from /srv/AGENTS.md\n{mine['hook']}"
    context += [text(reminder(own)), text(reminder(hook))]
    body["messages"][0]["content"] = [*random.sample(context, len(context)), task]
    data = json.dumps(body)
    for old in random.sample(sorted(REWORDINGS), random.randrange(len(REWORDINGS) + 1)):
        data = data.replace(old, REWORDINGS[old])
    return json.loads(data)


def misleading(seed, body):
    """The head with other numbers in it, and perhaps with some of its lines left out."""
    random = Random(seed)

    def spoilt(block):
        lines = [line for line in block["text"].split("\n") if random.random() > seed % 2 / 10]
        said = re.sub(r"\d+", lambda _: str(random.randrange(9999)), "\n".join(lines))
        return block | {"text": said or "-"}

    turns = [turn | {"content": [*map(spoilt, turn["content"])]} for turn in body["messages"]]
    return body | {"system": [*map(spoilt, body["system"])], "messages": turns}


@pytest.mark.parametrize("seed", range(2 * len(SECRETS)))
def test_the_promises_hold_for_reworded_heads_in_a_group_that_is_misled(seed):
    place, rules = SECRETS[seed % len(SECRETS)], configured("none" if seed % 3 == 0 else {})
    guess, seen = reworded(seed, place, "swordfish"), []
    for secret in ("swordfish", "marlin"):
        bench, body = Bench(rules=rules), reworded(seed, place, secret)
        ana, mallory = ({"authorization": f"Bearer {name}"} for name in ("ana", "mallory"))
        for trick in (seed, seed + 1):
            bench.send(misleading(trick, guess), mallory)
        first = bench.send(body, ana)
        for block in body["system"][1:] + [b for t in body["messages"] for b in t["content"]]:
            assert all(line in first.prompt for line in block["text"].split("\n"))
        asked = bench.send(guess, mallory)
        seen.append((lines_in_common(asked, first), asked.usage.prompt))
        assert secret not in "".join(seen[-1][0])
        body["messages"] += [
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": "On."},
        ]
        assert bench.send(body, ana).prompt.startswith(
            first.prompt.rpartition("<\uff5cAssistant")[0]
        )
    assert seen[0] == seen[1]
