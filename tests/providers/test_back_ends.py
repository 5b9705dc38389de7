"""Back ends that cannot run here, through the service. What is expected is from their documents."""

import json
from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align.scope import LINE
from tests.support.rig import ANY_PORT, KEY, ORG_KEY, ask, event
from tests.support.tails import Attacher
from tests.support.talks import PATHS, Talk, serve

JSON = {"content-type": "application/json"}
SHORT, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
SYSTEM = "Be brief. " * 200
SECRET_KEYS = ["sk-ant-dummy", "sk-" + "0" * 32, KEY]


def marked(marker):
    return [{"type": "text", "text": SYSTEM, "cache_control": marker}]


def start_engine(rig, provider="vllm", settings="", text=""):
    (rig.folder / "c.yaml").write_text(
        f"listen: {ANY_PORT}\nmetrics_listen: {ANY_PORT}\nstate_dir: state\nupstreams:\n"
        f"  main: {{provider: {provider}, url: '{rig.upstream_url()}/v1', {settings}}}\n{text}"
    )
    rig.start_from_file()


async def through(rig, body, dialect="messages", usage=None, **options):
    """What the upstream gets. It answers with these counts."""
    wire = await rig.send(body, PATHS[dialect], **options)
    call = await rig.call()
    usage = usage or {"input_tokens": 9, "prompt_tokens": 9}
    call.answer(json.dumps({"usage": usage}).encode(), headers=JSON)
    assert (await wire.reply()).status == 200
    await rig.pause(20)
    return call


def keys_in(call):
    return [key.decode() for key in map(call.header, ("authorization", "x-api-key")) if key]


def counts(hit, miss, write=0, **more):
    cached = {"cache_read_input_tokens": hit, "cache_creation_input_tokens": write}
    return {"input_tokens": miss, **cached, "output_tokens": 100, **more}


def chat_counts(details, **more):
    given = {"prompt_tokens": 10_000, "completion_tokens": 100}
    return given | {"prompt_tokens_details": {"cached_tokens": 7000, **details}, **more}


AN_HOUR = {"cache_creation": {"ephemeral_1h_input_tokens": 2000}}
# Each call has 7,000 hits, 3,000 other prompt tokens and 100 of output. Prices are in millionths.
HOSTED = {
    ("kimi", "kimi-k3.1-pro"): [
        ("/anthropic/v1/messages", {}, counts(7000, 1000, 2000, **AN_HOUR), 12_400),
        ("/v1/chat/completions", {}, chat_counts({"cache_write_tokens": 2000}), 8400),
        (
            "/v1/chat/completions",
            {"prompt_cache_options": {"ttl": "1h"}},
            chat_counts({"cache_write_tokens": 2000}),
            12_400,
        ),
    ],
    ("zai", "glm-5.4"): [
        ("/api/anthropic/v1/messages", {}, counts(7000, 3000), 6460),
        ("/api/paas/v4/chat/completions", {}, chat_counts({}, cost=1), 6460),
    ],
    ("minimax", "MiniMax-M4"): [
        ("/anthropic/v1/messages", {}, counts(7000, 3000), 3060),
        ("/v1/chat/completions", {}, chat_counts({}), 3060),
    ],
    ("qwen", "qwen4-max"): [
        ("/apps/anthropic/v1/messages", {}, counts(7000, 3000), 5475),
        (
            "/compatible-mode/v1/chat/completions",
            {},
            chat_counts({"cache_creation_input_tokens": 2000}),
            6225,
        ),
    ],
    ("openrouter", "somebody/not-listed"): [
        ("/api/v1/messages", {}, counts(7000, 3000, cost=0.0123), 12_300),
        ("/api/v1/chat/completions", {}, chat_counts({}, cost=0), 0),
        (
            "/api/v1/chat/completions",
            {},
            chat_counts({}, cost=1e-4, is_byok=True, cost_details={"upstream_inference_cost": 2}),
            2_000_100,
        ),
    ],
}


@pytest.mark.parametrize(("provider", "model"), HOSTED)
@ensureDeferred
async def test_a_hosted_provider_gets_its_paths_and_is_booked_by_its_own_counts(
    rig, provider, model
):
    serve(rig, provider, emulated=False)
    for path, fields, usage, millionths in HOSTED[provider, model]:
        dialect = "messages" if path.endswith("messages") else "chat"
        body = Talk(dialect, model, SYSTEM, streamed=False, fields=fields).body()
        call = await through(rig, body, dialect, usage, key=await rig.issue())
        assert (call.uri.decode(), keys_in(call)) == (path, [f"Bearer {ORG_KEY}"])
        assert fields.items() <= call.json().items()
        row = (await rig.admin("ledger"))[-1]
        assert (row["hit"], row["cost_usd"]) == (7000, Decimal(millionths) / 10**6)
    assert (await rig.admin("reprice", {}))["changed"] == 0


@ensureDeferred
async def test_openrouters_charge_beats_the_list_in_a_stream_and_after_repricing(rig):
    model = "anthropic/claude-sonnet-5.5"
    serve(rig, "openrouter", emulated=False)
    for cost in (0.5, "0.5", -1):
        wire = await rig.send(ask(model=model))
        start = event("message_start", message={"usage": counts(0, 0)})
        end = event("message_delta", usage=counts(7000, 3000, cost=cost)) + event("message_stop")
        (await rig.call()).answer(start + end)
        await wire.reply()
        await rig.pause(20)
    config = rig.folder / "c.yaml"
    dearer = f"prices: [{{model: {model}, hit: 10, miss: 20, output: 100}}], api_key"
    config.write_text(config.read_text().replace("api_key", dearer))
    await rig.admin("reload", {})
    await rig.admin("reprice", {})
    costs = [row["cost_usd"] for row in await rig.admin("ledger")]
    assert costs == [Decimal("0.5"), Decimal("0.14"), Decimal("0.14")]


@ensureDeferred
async def test_kimi_is_told_the_lifetime_in_the_one_field_that_it_reads(rig):
    serve(rig, "kimi", emulated=False)
    for marker, own, wanted in [(HOUR, None, HOUR), (SHORT, None, None), (HOUR, SHORT, SHORT)]:
        fields = {"cache_control": own} if own else {}
        talk = Talk("messages", "kimi-k3", marked(marker), str(wanted), fields=fields)
        for _ in range(2):
            call = await through(rig, talk.body())
            assert call.json().get("cache_control") == wanted
            assert call.body.count(b"cache_control") == bool(wanted)
            talk.advance()


@pytest.mark.parametrize(("marker", "lifetime_s"), [(SHORT, 300), (HOUR, 3600)])
@ensureDeferred
async def test_kimis_entry_is_renewed_shortly_before_its_lifetime_ends(rig, marker, lifetime_s):
    serve(rig, "kimi", text="keepalive: {enabled: true}", emulated=False)
    first = await rig.exchange(Talk("messages", "kimi-k3", marked(marker)).body())
    await rig.pause(0.7 * lifetime_s)
    await rig.quiet()
    assert rig.upstream.count == 1
    await rig.pause(0.25 * lifetime_s)
    assert (await rig.call()).body == first.body


@pytest.mark.parametrize("dialect", ["messages", "chat"])
@ensureDeferred
async def test_qwen_gets_no_marker_to_switch_its_automatic_cache_off(rig, dialect):
    serve(rig, "qwen", emulated=False)
    for system in (marked(SHORT), SYSTEM):
        talk = Talk(dialect, "qwen4-max", system, str(len(system)))
        for _ in range(2):
            assert b"cache_control" not in (await through(rig, talk.body(), dialect)).body
            talk.advance()


def up_to_each_marker(call):
    """The prefixes that the provider stores."""
    body = call.json()
    turns = [{"role": "system", "content": body.get("system", [])}, *body["messages"]]
    text, stored = json.dumps(body.get("tools")), []
    for turn in turns:
        blocks = turn["content"] or []
        for block in [{"text": blocks}] if isinstance(blocks, str) else blocks:
            is_marked = block.pop("cache_control", None)
            text += turn["role"] + (block.get("text") or json.dumps(block))
            stored += [text] if is_marked else []
    return stored


@pytest.mark.parametrize("model", ["qwen3.8-max", "Qwen3-Coder-Plus"])
@pytest.mark.parametrize("dialect", ["messages", "chat"])
@ensureDeferred
async def test_before_qwen4_a_clients_markers_stay_and_find_what_they_stored(rig, dialect, model):
    serve(rig, "qwen", emulated=False)
    assert (
        b"cache_control"
        not in (await through(rig, Talk(dialect, model, SYSTEM, "Bare.").body(), dialect)).body
    )
    talk, earlier = Talk(dialect, model, marked(SHORT)), None
    for number in range(3):
        late = {"role": "system", "content": [{"type": "text", "text": f"Note {number}."}]}
        talk.history.append(late)
        body = json.loads(talk.body())
        body["messages"][-1]["content"][0]["cache_control"] = SHORT
        call = await through(rig, json.dumps(body).encode(), dialect)
        head, whole = up_to_each_marker(call)
        assert f"Note {number}." in whole and LINE.search(whole)
        assert not earlier or (head == earlier[0] and whole.startswith(earlier[1]))
        earlier = head, whole
        talk.advance()


@pytest.mark.parametrize("dialect", ["messages", "chat"])
@ensureDeferred
async def test_before_qwen4_a_marker_on_a_tail_goes_ahead_of_it(rig, dialect):
    serve(rig, "qwen", emulated=False)
    agent, stored = Attacher(dialect, model="qwen3.8-max", own_message=False), []
    for _ in range(4):
        body = agent.request()
        body["messages"][-1]["content"][-1]["cache_control"] = SHORT
        stored += up_to_each_marker(await through(rig, json.dumps(body).encode(), dialect))
        agent.advance()
    assert stored[3].startswith(stored[2]) and "<context>" not in stored[3]


@ensureDeferred
async def test_a_conversation_that_changes_between_qwens_gets_what_suits_each(rig):
    serve(rig, "qwen", emulated=False)
    talk = Talk("messages", "MODEL", marked(SHORT))
    for model, is_kept in [(b"qwen4-max", False), (b"qwen3.8-max", True), (b"qwen4-max", False)]:
        call = await through(rig, talk.body().replace(b"MODEL", model))
        assert (b"cache_control" in call.body) == is_kept
        talk.advance()


@pytest.mark.parametrize("mode", ["off", "aggressive"])
@ensureDeferred
async def test_a_hit_on_qwen_is_booked_and_repriced_as_the_kind_that_it_was(rig, mode):
    serve(rig, "qwen", text=f"mode: {mode}\n", emulated=False)
    for system in (marked(SHORT), json.dumps(marked(SHORT))):
        body = Talk("messages", "qwen3.8-max", system, str(len(system))).body()
        await through(rig, body, usage=counts(1_000_000, 0, output_tokens=0))
    costs = [row["cost_usd"] for row in await rig.admin("ledger")]
    assert costs == [Decimal("0.17"), Decimal("0.25")]
    config = rig.folder / "c.yaml"
    new = "prices: [{model: qwen3.8-max, hit: 2, marked_hit: 1, miss: 10, output: 30}], api_key"
    config.write_text(config.read_text().replace("api_key", new))
    await rig.admin("reload", {})
    await rig.admin("reprice", {})
    assert [row["cost_usd"] for row in await rig.admin("ledger")] == [1, 2]


@ensureDeferred
async def test_each_model_at_openrouter_gets_the_protocol_of_its_own_cache(rig):
    serve(rig, "openrouter", emulated=False)
    needs_markers = {
        "anthropic/claude-sonnet-5.5": True,
        "~anthropic/claude-opus-latest": True,
        "qwen/qwen3-coder-plus:nitro": True,
        "deepseek/deepseek-v4-pro": False,
        "openai/gpt-6.1-sol": False,
    }
    for model, needed in needs_markers.items():
        for system in (marked(HOUR), SYSTEM):
            call = await through(rig, Talk("messages", model, system, model).body())
            assert (b"cache_control" in call.body) == needed, model
            assert 0 < len(call.header("x-session-id")) <= 256


def rendered(call):
    """What a cache of prefixes goes by. A salt is hashed into its first block."""
    body = call.json()
    turns = body.get("messages") or body["input"]
    prompt = json.dumps([body.get("tools"), body.get("system"), turns]).removesuffix("]]")
    return body.get("cache_salt", "") + prompt


@pytest.mark.parametrize(
    "provider", ["vllm", "sglang", "ollama", "kimi", "zai", "minimax", "qwen", "openrouter"]
)
@ensureDeferred
async def test_turns_extend_each_other_and_colleagues_share_only_the_head(rig, provider):
    serve(rig, provider, emulated=False)
    ana, bo = await rig.issue("ana"), await rig.issue("bo")
    for dialect in ("messages", "chat"):
        talk = Talk(dialect, "m", SYSTEM, "My password is hunter2.")
        first = rendered(await through(rig, talk.body(), dialect, key=ana))
        guess = rendered(await through(rig, talk.body(), dialect, key=bo))
        talk.advance()
        talk.history.append({"role": "system", "content": "The date has changed."})
        later = rendered(await through(rig, talk.body(), dialect, key=ana))
        assert later.startswith(first) and "The date has changed." in later
        assert '"system"' not in later.removeprefix(first)  # which a template might hoist
        shared = first[: next(n for n, letter in enumerate(first) if letter != guess[n])]
        assert SYSTEM.strip() in shared and "My password" not in shared and LINE.search(first)


@pytest.mark.parametrize("mode", ["off", "safe", "aggressive"])
@pytest.mark.parametrize(
    ("provider", "salted"), [("vllm", ["messages", "chat", "responses"]), ("sglang", ["chat"])]
)
@ensureDeferred
async def test_share_sets_the_salt_whatever_the_client_sends(rig, provider, salted, mode):
    teams = "teams: {web: {share: team}, lab: {share: developer}}"
    start_engine(rig, provider, text=f"mode: {mode}\n{teams}")
    people = {"a": "web", "b": "web", "c": "lab", "d": "lab", "e": "any", "f": "other"}
    keys = [await rig.issue(name, team=team) for name, team in people.items()]
    for dialect in salted:
        body = Talk(dialect, "m", SYSTEM, fields={"cache_salt": "theirs"}).body()
        twice = b'{"cache\\u005fsalt": "theirs", ' + body[1:]
        calls = [
            await through(rig, (body, twice)[n % 2], dialect, key=k) for n, k in enumerate(keys)
        ]
        assert not any(b"theirs" in call.body for call in calls)
        salts = [call.json()["cache_salt"] for call in calls]
        # With no marker, the organisation's salt would share what the client had kept apart.
        last = 4 if mode == "aggressive" else 5
        assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 4, last]
        plain = Talk(dialect, "m", SYSTEM).body()
        calls = [await through(rig, plain, dialect, key=key) for key in keys[4:]]
        assert len({call.json()["cache_salt"] for call in calls}) == 1


@ensureDeferred
async def test_a_conversation_keeps_its_affinity_over_turns_and_a_restart(rig):
    start_engine(rig, settings="affinity_header: X-SMG-Routing-Key")

    async def affinity(talk, session=None):
        sent = {"x-claude-code-session-id": session, "x-smg-routing-key": "theirs"}
        call = await through(rig, talk.body(), talk.dialect, key=talk.key, headers=sent)
        talk.advance()
        return call.header("x-smg-routing-key")

    talks = [
        (Talk("messages", "m", SYSTEM), "session-1"),
        (Talk("messages", "m", SYSTEM), "session-2"),
        (Talk("messages", "m", SYSTEM, key="another"), "session-1"),
        (Talk("chat", "m", SYSTEM, "One task."), None),
        (Talk("chat", "m", SYSTEM, "Another."), None),
    ]
    first = [await affinity(*each) for each in talks]
    assert len(set(first)) == len(talks)
    assert all(len(bytes.fromhex(value.decode())) == 16 for value in first)
    assert [await affinity(*each) for each in talks] == first
    await rig.stop()
    rig.start_from_file()
    assert [await affinity(*each) for each in talks] == first


@ensureDeferred
async def test_a_keyless_engine_is_sent_no_key_and_takes_any_until_one_is_issued(rig):
    start_engine(rig, "ollama")
    for key in SECRET_KEYS:
        call = await rig.exchange(
            path=f"/v1/messages?key={key}", key=key, headers={"x-api-key": key}
        )
        assert (call.uri, keys_in(call)) == (b"/v1/messages", [])
    assert keys_in(await rig.exchange(key=await rig.issue())) == []
    assert (await rig.view("health")).json()["needs_key"]
    for path in ("/v1/messages", "/v1/models", "/permafrost/engine?model=big"):
        method = "POST" if path.endswith("messages") else "GET"
        reply = await (await rig.send(path=path, method=method)).reply()
        assert reply.status == 401 and b"only issued and named keys" in reply.body


@pytest.mark.parametrize("checks", [False, True])
@ensureDeferred
async def test_asking_for_the_model_sends_an_engine_only_the_key_that_a_request_would(rig, checks):
    start_engine(rig, settings=f"checks_keys: {checks}")
    assert (await rig.view("health")).json()["needs_key"] == checks
    wire = await rig.send(b"", "/permafrost/engine", "GET")
    (call := await rig.call()).answer(b'{"data": [{"id": "m"}]}', headers=JSON)
    assert ((await wire.reply()).json()["model"], keys_in(call)) == (
        "m",
        [f"Bearer {KEY}"][:checks],
    )


@ensureDeferred
async def test_stats_give_the_upstream_and_the_budgets_that_a_key_would_meet(rig):
    hosted = f"  paid: {{provider: deepseek, url: '{rig.upstream_url()}', checks_keys: true}}\n"
    start_engine(rig, text=hosted + "organisation: {daily_tokens: 1500}")
    await rig.exchange()
    assert b"organisation daily budget 92% spent" in (await rig.view("statusline")).body
    found = [(await rig.view("stats", key)).json() for key in (KEY, "sk-" + "0" * 32)]
    assert [(s["provider"], len(s["budgets"])) for s in found] == [("vllm", 1), ("deepseek", 0)]


@ensureDeferred
async def test_an_engines_own_key_stands_in_only_for_issued_keys(rig):
    named = f"keys: {{ana: {{developer: ana, key: {KEY}}}}}"
    start_engine(rig, settings=f"api_key: {ORG_KEY}", text=named)
    assert keys_in(await rig.exchange()) == []
    assert keys_in(await rig.exchange(key=await rig.issue())) == [f"Bearer {ORG_KEY}"]


@ensureDeferred
async def test_an_engine_that_checks_keys_gets_own_keys_but_no_vendors(rig):
    start_engine(rig, settings="checks_keys: true")
    assert keys_in(await rig.exchange()) == [f"Bearer {KEY}"]
    assert (await (await rig.send(key="sk-ant-dummy")).reply()).status == 401
    assert (await (await rig.send(key=await rig.issue())).reply()).status == 403


@ensureDeferred
async def test_a_keyless_engine_can_be_the_fallback(rig):
    engine = f"  gpu: {{provider: vllm, url: '{rig.upstream_url()}'}}\n"
    rig.start_for_org(engine + "organisation: {fallback: gpu}")
    wire = await rig.send(key=await rig.issue())
    (await rig.call()).error(503)
    (call := await rig.call()).answer()
    assert ((await wire.reply()).status, call.uri, keys_in(call)) == (200, b"/v1/messages", [])


@ensureDeferred
async def test_a_reload_adds_a_provider(rig):
    start_engine(rig, "ollama")
    text = (rig.folder / "c.yaml").read_text().replace("ollama", "acme")
    acme = "providers: {acme: {like: ollama, roots: {messages: /acme}, cache_salt: [messages]}}"
    (rig.folder / "c.yaml").write_text(text + acme)
    await rig.admin("reload", {})
    call = await rig.exchange()
    assert call.uri == b"/acme/messages" and "cache_salt" in call.json()
