"""Each wire format: its usage, its errors, its routes, and what alignment does within it."""

import json
from decimal import Decimal
from http.client import IncompleteRead

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.config.sources import load
from permafrost.dialects.chat import UsageHider
from permafrost.dialects.reply import scanner_for
from permafrost.dialects.targets import DIALECTS
from permafrost.dialects.usage import Usage
from permafrost.emulator import wire, wire_chat, wire_gemini, wire_messages, wire_responses
from permafrost.emulator.base import Answer, Call
from permafrost.providers import ANTHROPIC, GEMINI, OPENAI
from permafrost.settings.reader import ConfigError
from tests.support.rig import ORG_KEY, SATURDAY
from tests.support.talks import LONG, MODELS, SERVED, SHORT, Talk, account, serve

SPELLINGS = {
    "messages": wire_messages,
    "chat": wire_chat,
    "responses": wire_responses,
    "gemini": wire_gemini,
}
WITH_PINS = [pair for pair in SERVED if pair[0] != "anthropic"]
DECOY = 'h\u00e9 \u2028 "usage": {"prompt_tokens": 1} "error": {} [DONE] "finishReason"'


def reply(dialect, provider="openai", words=DECOY, asked=True):
    usage = Usage(hit=1280, miss=100, write=0 if dialect == "gemini" else 30, output=7, model="m")
    request = {"model": "m", "stream_options": {"include_usage": asked}}
    answer = Answer(request, "m", "", [{"type": "text", "text": words}], usage, print)
    return wire.Reply(answer, "id_1", provider == "deepseek"), usage


def scanned(dialect, streamed, *chunks):
    scanner = scanner_for(DIALECTS[dialect], streamed)
    for chunk in chunks:
        scanner.feed(chunk)
    scanner.close()
    return scanner


@pytest.mark.parametrize("dialect", SPELLINGS)
@pytest.mark.parametrize("provider", ["openai", "deepseek"])
def test_usage_is_the_same_wherever_a_reply_is_split(dialect, provider):
    made, usage = reply(dialect, provider)
    forms = [
        (True, b"".join(SPELLINGS[dialect].stream(made))),
        (False, wire.encoded(SPELLINGS[dialect].whole(made))),
    ]
    forms += [(False, wire.encoded(wire_gemini.chunks(made)))] if dialect == "gemini" else []
    for streamed, data in forms:
        splits = [(data[:at], data[at:]) for at in range(len(data))]
        for chunks in [*splits, [bytes([byte]) for byte in data]]:
            found = scanned(dialect, streamed, *chunks)
            assert (found.usage, found.complete, found.final, found.failed) == (
                usage,
                True,
                True,
                False,
            )


@pytest.mark.parametrize("dialect", ["chat", "responses", "gemini"])
@pytest.mark.parametrize("piece", [70_001, 10**8])
def test_a_reply_far_longer_than_the_window_is_still_metered(dialect, piece):
    made, usage = reply(dialect, words="x" * 3_000_000)
    whole = wire.encoded(SPELLINGS[dialect].whole(made))
    closing = (
        b'{"type":"response.completed","response":%b}' % whole if dialect == "responses" else whole
    )
    for streamed, data in [(False, whole), (True, b"data: %b\n\ndata: [DONE]\n\n" % closing)]:
        found = scanned(
            dialect, streamed, *(data[at : at + piece] for at in range(0, len(data), piece))
        )
        assert (found.usage, found.complete, found.final) == (usage, True, True)


COUNT = st.one_of(st.integers(-5, 10**9), st.none(), st.text(max_size=2), st.floats())


@given(COUNT, COUNT, COUNT, st.sampled_from(list(DIALECTS)))
def test_no_counts_can_make_a_hit_rate_of_over_one(total, hit, write, dialect):
    details = {"cached_tokens": hit, "cache_write_tokens": write}
    counts = dict.fromkeys(("prompt_tokens", "input_tokens", "promptTokenCount"), total)
    counts |= dict.fromkeys(("prompt_tokens_details", "input_tokens_details"), details)
    counts |= dict.fromkeys(("cachedContentTokenCount", "cache_read_input_tokens"), hit)
    usage = scanned(
        dialect, False, json.dumps({"usage": counts, "usageMetadata": counts}).encode()
    ).usage
    assert min(usage.hit, usage.miss, usage.write) >= 0
    assert 0 <= usage.hit_rate <= 1


def test_the_usage_chunk_is_hidden_wherever_the_stream_is_split():
    chunks = wire_chat.stream(reply("chat")[0])
    for newline in (b"\n", b"\r\n"):
        data, wanted = (
            b"".join(c).replace(b"\n", newline) for c in (chunks, chunks[:-2] + chunks[-1:])
        )
        for at in range(len(data)):
            hider = UsageHider()
            assert hider.feed(data[:at]) + hider.feed(data[at:]) + hider.rest() == wanted


def test_a_summary_that_anthropic_wrote_on_the_way_is_added_to_the_counts():
    steps = [
        {"type": "compaction", "input_tokens": 900, "output_tokens": 50},
        {"type": "message", "input_tokens": 9},
    ]
    counts = {"input_tokens": 9, "output_tokens": 1, "iterations": steps, "speed": "fast"}
    usage = scanned("messages", False, json.dumps({"usage": counts}).encode()).usage
    assert (usage.whole, usage.prompt) == (Usage(miss=909, output=51), 9)
    assert [part.fast for part in (usage, *usage.parts)] == [True, True]


@pytest.mark.parametrize(
    ("profile", "model", "usage", "micro_dollars"),
    [
        (ANTHROPIC, "claude-sonnet-5-5", Usage(1000, 100, 300, 10), "1150"),
        (ANTHROPIC, "claude-sonnet-5-5", Usage(write=300, long_write=100), "900"),
        (ANTHROPIC, "claude-opus-5-5", Usage(miss=100, fast=True, us_only=True), "880"),
        (ANTHROPIC, "claude-haiku-4-5-20251001", Usage(miss=1, searches=1), "10001"),
        (ANTHROPIC, "claude-haiku-5-5", Usage(miss=100_000), "10000"),
        (ANTHROPIC, "claude-haiku-5-5", Usage(hit=1, miss=100_000, output=2), "50005.05"),
        (OPENAI, "gpt-6.2-sol", Usage(1000, 100, 300, 10, long_write=100), "1400"),
        (OPENAI, "gpt-6.2-sol", Usage(miss=300_000, output=10), "1200150"),
        (OPENAI, "gpt-5.5", Usage(1000, 100, 0, 10), "1300"),
        (GEMINI, "gemini-3.8-flash", Usage(1000, 100, 0, 10), "187.5"),
    ],
)
def test_each_provider_has_its_own_prices(profile, model, usage, micro_dollars):
    assert profile.rates(profile.model(model), SATURDAY).cost(usage) * 10**6 == Decimal(
        micro_dollars
    )


@pytest.mark.parametrize(("provider", "dialect"), SERVED)
@pytest.mark.parametrize("streamed", [True, False])
@ensureDeferred
async def test_twenty_turns_hit_nine_tenths_cost_no_more_than_direct_and_are_booked(
    rig, provider, dialect, streamed
):
    behind, direct = serve(rig, provider), account(provider)
    talk = Talk(dialect, MODELS[provider], LONG, streamed=streamed, key=await rig.issue())
    rates = behind.profile.rates(behind.profile.model(talk.model), SATURDAY)
    cost = 0
    for _ in range(20):
        now = rig.clock.seconds()
        (alone := direct.begin(Call(talk.body(), now, dialect, model=talk.model))).store(now)
        cost += rates.cost(alone.usage)
        first = await talk.step(rig)
    assert first.usage.prompt > 20_000
    (row,) = await rig.admin("report")
    counts = (row[f"cache_{kind}_tokens"] for kind in ("hit", "miss", "write"))
    assert Usage(*counts, row["output_tokens"]) == behind.billed
    assert (row["requests"], row["estimated_requests"], row["avoidable_tokens"]) == (20, 0, 0)
    assert row["hit_rate"] >= Decimal("0.9")
    cost += rates.cost(Usage(miss=15 * 20 if provider == "deepseek" else 0))  # the marker
    assert row["cost_usd"] == sum(rates.cost(a.usage) for a in rig.upstream.answers) <= cost


@pytest.mark.parametrize(("provider", "dialect"), SERVED)
@ensureDeferred
async def test_a_one_off_request_costs_what_it_does_direct_but_for_a_marker(rig, provider, dialect):
    behind, direct = serve(rig, provider), account(provider)
    talk = Talk(dialect, MODELS[provider], "Be brief.", SHORT, tools=[], streamed=False)
    direct.begin(Call(talk.body(), 0, dialect, model=talk.model))
    await talk.step(rig)
    marker = 15 if provider == "deepseek" else 0
    assert direct.billed.miss <= behind.billed.miss <= direct.billed.miss + marker
    assert replace(behind.billed, miss=0) == replace(direct.billed, miss=0)


OPENCODE = """<env>
  Working directory: /w
  Workspace root folder: /w
  Is directory a git repo: yes
  Today's date: {date} Dec 25 2026
</env>
Instructions from: /w/AGENTS.md
# Rules
- Round once.{rule}

Skills provide specialized instructions and more."""
GEMINI_CLI = """Today's date is {date}, 12/25/2026 (formatted according to the user's locale).
My operating system is: linux

Showing up to 200 items (files + folders).

/w/
\u251c\u2500\u2500\u2500a.py
{tree}

--- Context from: /w/GEMINI.md ---
- Round once.{rule}
--- End of Context from: /w/GEMINI.md ---
<available_skills>
{skills}
</available_skills>
Git snapshot at conversation start. It may be stale.
```text
git: Status:
git: {status}
```"""
SKILLS = ["  <skill>\n    <name>a</name>\n  </skill>", "  <skill>\n    <name>b</name>\n  </skill>"]
BEFORE = {
    "date": "Fri",
    "rule": "",
    "tree": "\u2514\u2500\u2500\u2500b.py",
    "skills": "\n".join(SKILLS),
    "status": "M a.py",
}
AFTER = {
    "date": "Sat",
    "rule": "\n- Test first.",
    "tree": "\u251c\u2500\u2500\u2500b.py\n\u2514\u2500\u2500\u2500c.py",
    "skills": "\n".join(SKILLS[::-1]),
    "status": "?? c.py",
}


@pytest.mark.parametrize(("provider", "dialect"), WITH_PINS)
@pytest.mark.parametrize("layout", [OPENCODE, GEMINI_CLI])
@ensureDeferred
async def test_a_resume_keeps_the_head_and_says_what_changed_even_after_a_restart(
    rig, provider, dialect, layout
):
    serve(rig, provider)
    talk = Talk(dialect, MODELS[provider], f"{layout.format(**BEFORE)}\n\n{SHORT}")
    await talk.step(rig)
    before = await talk.step(rig)
    talk.system = f"{layout.format(**AFTER)}\n\n{SHORT}"
    talk.say("Go on.")
    after = await talk.step(rig)
    assert after.usage.hit >= before.usage.prompt - 256
    note = after.prompt[after.prompt.index("Go on.") :]
    assert "Test first." in note and "Sat" in note
    assert ("c.py" in note, "<name>" in note) == (layout is GEMINI_CLI, False)
    assert "\u2514\u2500\u2500\u2500b.py" not in note  # it is only drawn anew, and still there
    await rig.stop()
    rig.start_from_file()
    assert (await talk.step(rig)).usage.hit >= after.usage.prompt - 256

    talk.system = talk.system.replace("- Round once.\n", "")
    assert "Round once" not in (await talk.step(rig)).prompt
    assert (await rig.settled(5))["cause"] == "instruction_changed"


@ensureDeferred
async def test_reminders_that_are_joined_to_the_task_are_pinned_and_the_task_is_not_stored(rig):
    serve(rig, "deepseek")
    context = (
        "<system-reminder>\nToday's date is Friday, December 25, 2026.\n</system-reminder>\n\n"
    )
    date = "The current date is: Friday, December 25, 2026. Note: This is the authoritative one."
    talk = Talk(
        "chat",
        "deepseek-flash",
        task=f"{context}<system-reminder>\n{date}\n</system-reminder>\n\nA secret.",
    )
    first = await talk.step(rig)
    await talk.step(rig)
    talk.task = f"{context}A secret."
    second = await talk.step(rig)
    assert second.request["messages"][1] == first.request["messages"][1]
    assert second.request["messages"][2]["reasoning_content"] == "Read it."
    assert len(second.request["messages"]) == 6
    await rig.stop()
    assert b"A secret" not in (rig.folder / "state/lineages.db").read_bytes()


@pytest.mark.parametrize(("provider", "dialect"), WITH_PINS)
@ensureDeferred
async def test_tools_keep_their_first_order(rig, provider, dialect):
    serve(rig, provider)
    talk = Talk(dialect, MODELS[provider])
    first = await talk.step(rig)
    talk.tools.reverse()
    second = await talk.step(rig)
    assert first.request["tools"] == second.request["tools"]
    assert (await rig.settled(2)).get("cause") is None


@ensureDeferred
async def test_markers_are_stripped_from_chat_wherever_they_slide(rig):
    serve(rig, "openai")
    talk, marker = Talk("chat", "gpt-5.5"), {"cache_control": {"type": "ephemeral"}}
    talk.say([{"type": "text", "text": "And?", **marker}])
    await talk.step(rig)
    talk.history[1]["content"] = "And?"
    talk.history[-1] |= marker
    assert "cache_control" not in json.dumps((await talk.step(rig)).request)
    assert rig.logged()[0]["lineage"] == rig.logged()[1]["lineage"]


@pytest.mark.parametrize(
    ("model", "settings", "own", "named"),
    [
        ("gpt-5.5", "", None, True),
        ("gpt-5.5", "", "mine", True),
        ("gpt-6.2-sol", "", None, False),
        ("gpt-5.5", "prompt_cache_key: false", None, False),
    ],
)
@ensureDeferred
async def test_prompt_cache_key_is_set_only_where_it_helps(rig, model, settings, own, named):
    serve(rig, "openai", settings)
    talk = Talk("responses", model, fields={"prompt_cache_key": own} if own else {})
    first, second = [(await talk.step(rig)).request for _ in range(2)]
    assert (bool(first.get("prompt_cache_key")), "user" in first) == (named, False)
    assert second.get("prompt_cache_key") == (own or first.get("prompt_cache_key"))


@pytest.mark.parametrize("mode", ["off", "aggressive"])
@pytest.mark.parametrize("asked", [True, False])
@ensureDeferred
async def test_usage_is_asked_for_and_shown_only_to_a_client_that_asked(rig, mode, asked):
    serve(rig, "openai", text=f"mode: {mode}")
    talk = Talk(
        "chat", "gpt-5.5", fields={"stream_options": {"include_usage": True}} if asked else {}
    )
    answer = await talk.step(rig)
    assert (
        b"prompt_tokens" in talk.reply.body,
        talk.reply.body.endswith(b"}\n\ndata: [DONE]\n\n"),
    ) == (asked, True)
    line = await rig.settled()
    assert (line["miss"], line.get("estimated")) == (answer.usage.miss, None)


@pytest.mark.parametrize(("provider", "dialect"), SERVED)
@ensureDeferred
async def test_refusals_and_broken_streams_come_in_the_dialects_shape(rig, provider, dialect):
    serve(rig, provider)
    talk = Talk(dialect, MODELS[provider], key=await rig.issue(daily_usd=0))
    refused = await (await talk.send(rig)).reply()
    fields = {"messages": {"type"}, "gemini": {"code", "status"}}.get(
        dialect, {"type", "param", "code"}
    )
    assert (refused.status, set(refused.json()["error"])) == (402, fields | {"message"})
    talk.key = await rig.issue("bo")
    with pytest.raises(IncompleteRead) as cut:
        await (await talk.send(rig, **{"x-emulator-fault": "eof"})).reply()
    assert (
        "Permafrost" in json.loads(cut.value.partial.rpartition(b"data: ")[2])["error"]["message"]
    )
    assert (await rig.settled(2))["estimated"]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/responses/resp_1",
        "/v1/files",
        "/v1/embeddings",
        "/v1beta/cachedContents",
        "/v1beta/models/m:embedContent",
        "/v1beta/models/../cachedContents",
        "/v1beta/models/..",
        "/v1/chat/completions",  # which this upstream does not serve
    ],
)
@ensureDeferred
async def test_a_route_that_is_not_served_never_gets_the_organisations_key(rig, path):
    serve(rig, "gemini", emulated=False)
    key = await rig.issue()
    assert (await (await rig.send(b"{}", path, key=key)).reply()).status == 404
    assert rig.upstream.count == 0


@pytest.mark.parametrize(
    ("provider", "dialect", "url", "header"),
    [
        ("deepseek", "chat", "/chat/completions?fields=x", "authorization"),
        ("compatible", "chat", "/chat/completions?fields=x", "authorization"),
        ("openai", "responses", "/v1/responses?fields=x", "authorization"),
        ("anthropic", "messages", "/v1/messages?fields=x", "x-api-key"),
        ("gemini", "gemini", "/v1beta/models/pinned:generateContent", "x-goog-api-key"),
    ],
)
@ensureDeferred
async def test_each_provider_gets_its_own_path_and_key_header(rig, provider, dialect, url, header):
    serve(rig, provider, text="organisation: {model: pinned}", emulated=False)
    talk, key = Talk(dialect, "m", streamed=False), await rig.issue()
    wire = await rig.send(
        talk.body(), f"{talk.path}?key={key}&fields=x", key=None, headers={"openai-project": "p"}
    )
    call = await rig.call()
    call.error(429)
    assert (await wire.reply()).status == 429
    keys = {
        name: call.header(name)
        for name in ("authorization", "x-api-key", "x-goog-api-key", "openai-project")
    }
    assert [name for name, value in keys.items() if value] == [header]
    assert (call.uri.decode(), keys[header].split()[-1].decode()) == (url, ORG_KEY)
    assert call.json().get("model", "pinned") == "pinned"


@ensureDeferred
async def test_a_request_goes_to_the_first_upstream_that_serves_its_dialect(rig):
    url = rig.upstream_url()
    more = "".join(
        f"  {name}: {{provider: {name}, url: '{url}/{name}', api_key: sk-x}}\n"
        for name in ("openai", "gemini")
    )
    rig.start_for_org(more + "teams: {web: {upstreams: [openai, deepseek]}}")
    plain, web = await rig.issue(), await rig.issue("bo", team="web")
    for key, dialect, start in [
        (plain, "chat", b"/chat"),
        (plain, "gemini", b"/gemini/"),
        (web, "chat", b"/openai/"),
        (web, "messages", b"/anthropic/"),
    ]:
        wire = await Talk(dialect, "m", key=key).send(rig)
        call = await rig.call()
        call.error(429)
        await wire.reply()
        assert call.uri.startswith(start)
    assert (await (await Talk("gemini", "m", key=web).send(rig)).reply()).status == 404


@pytest.mark.parametrize(
    ("upstream", "words"),
    [
        ("{provider: compatible}", "needs a url"),
        ("{provider: openai, url: 'https://h/v1'}", "leave out the version"),
        ("{provider: openai, cache: ephemeral}", "is for `compatible`"),
        ("{provider: anthropic, dialects: [chat]}", "some of: messages"),
        ("{provider: anthropic, steps: {shared_head: true}}", "does not suit"),
        ("{prices: [{model: m, hit: 1, miss: 1, output: 1}]}", "lacks peak_multiplier"),
    ],
)
def test_an_upstream_that_cannot_work_is_refused_with_the_reason(tmp_path, upstream, words):
    (tmp_path / "c.yaml").write_text(f"upstreams:\n  main: {upstream}")
    with pytest.raises(ConfigError, match=words):
        load({"config": str(tmp_path / "c.yaml")}, {})


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ('### Do\n- "deploy": "freely"\n\n### More', '### Do\n- "deploy": "never"\n\n### More'),
        (
            [{"type": "text", "text": "Hi."}],
            [{"type": "text", "text": "Hi.", "prompt_cache_breakpoint": {}}],
        ),
    ],
)
@ensureDeferred
async def test_what_no_note_can_carry_reaches_the_provider_in_its_place(rig, was, now):
    serve(rig, "openai")
    talk = Talk("chat", "gpt-6.2-sol", was)
    await talk.step(rig)
    await talk.step(rig)
    talk.system = now
    assert (await talk.step(rig)).request["messages"][0]["content"] == now
