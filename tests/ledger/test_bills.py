"""A call is booked at what its reply says was done, and at the same cost everywhere."""

import json
from decimal import Decimal

import pytest
from pytest_twisted import ensureDeferred

from tests.support.rig import event
from tests.support.talks import Talk, serve

OPUS, SONNET, SOL, FLASH = "claude-opus-5-5", "claude-sonnet-5", "gpt-6.2-sol", "gemini-3.8-flash"
FORMS = pytest.mark.parametrize("streamed", [True, False], ids=["stream", "whole"])


def tokens(miss, output, **more):
    return {"input_tokens": miss, "output_tokens": output, **more}


def step(kind, model, miss, output):
    return tokens(miss, output, type=kind, model=model)


def claude(model, usage, content=(), **stop):
    reply = {"model": model, "content": list(content), **stop, "usage": usage}
    return "anthropic", "messages", reply


def fell_back(output, category):
    steps = [step("message", OPUS, 1000, output), step("fallback_message", SONNET, 1000, 100)]
    trigger = {"type": "refusal", "category": category}
    block = {"type": "fallback", "to": {"model": SONNET}, "trigger": trigger}
    return claude(OPUS, tokens(1000, 100, iterations=steps), [block])


def refused(category):
    details = {"type": "refusal", "category": category}
    return claude(OPUS, tokens(1000, 0), stop_reason="refusal", stop_details=details)


def response(*output, provider="openai", **more):
    reply = {"model": SOL, "output": list(output), "usage": tokens(1000, 100)}
    return provider, "responses", reply | more


def call(kind, **more):
    return {"type": f"{kind}_call", "status": "completed", **more}


CHAT = {"prompt_tokens": 1000, "completion_tokens": 100}


def chat(provider="openai", choice=None, **more):
    choices = [{"finish_reason": "stop"} | (choice or {})]
    return provider, "chat", {"choices": choices, "usage": CHAT} | more


def gemini(counts=None, text="", **grounds):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}
    candidate |= {"groundingMetadata": grounds}
    counts = {"promptTokenCount": 200, "candidatesTokenCount": 40} | (counts or {})
    return "gemini", "gemini", {"candidates": [candidate], "usageMetadata": counts}


def stream_of(dialect, reply):
    if dialect == "messages":
        start = {"model": reply["model"], "usage": tokens(reply["usage"]["input_tokens"], 1)}
        stop = {name: reply[name] for name in reply if name.startswith(("stop", "container"))}
        closing = {name: n for name, n in reply["usage"].items() if name != "cache_creation"}
        return b"".join(
            [
                event("message_start", message=start),
                *(event("content_block_start", content_block=b) for b in reply["content"]),
                event("message_delta", delta=stop, usage=closing),
                event("message_stop"),
            ]
        )
    if dialect == "responses":
        return event("response.completed", response=reply)
    return f"data: {json.dumps(reply)}\n\n".encode() + b"data: [DONE]\n\n" * (dialect == "chat")


async def book(rig, asked, case, streamed, settings="", **fields):
    """The call's row, once every other account of its cost has been found to agree."""
    provider, dialect, reply = case
    serve(rig, provider, settings, emulated=False)
    await rig.admin("budgets", {"scope": "organisation", "daily_usd": 100})
    talk = Talk(dialect, asked, "Be brief.", streamed=streamed, key=await rig.issue())
    talk.fields |= fields
    wire = await rig.send(talk.body(), talk.path, key=talk.key)
    data = stream_of(dialect, reply) if streamed else json.dumps(reply).encode()
    kind = "text/event-stream" if streamed else "application/json"
    (await rig.call()).answer(data, headers={"content-type": kind})
    assert (await wire.reply()).status == 200
    line, (row,) = await rig.settled(), await rig.admin("ledger")
    stats = (await rig.view("stats", talk.key)).json()
    assert (await rig.admin("budgets"))[0]["spent_usd"] == row["cost_usd"]
    others = [line["cost_usd"], stats["cost_usd"], await rig.metric("cost_usd_total")]
    assert others == pytest.approx([float(row["cost_usd"])] * 3, abs=1e-6)
    assert (line["miss"], line["output"], line["model"]) == (
        row["miss"],
        row["output"],
        row["model"],
    )
    assert stats["unpriced_requests"] == row["unpriced"]
    assert not line.get("estimated")
    return row


def advised(model):
    steps = [
        step("message", None, 1000, 80),
        step("advisor_message", model, 50_000, 2000),
        step("message", None, 2000, 200),
    ]
    return claude(SONNET, tokens(3000, 280, iterations=steps))


def long_write(number):
    split = {"ephemeral_1h_input_tokens": number}
    return {"cache_creation_input_tokens": number, "cache_creation": split}


def wrote(*steps):
    return claude(OPUS, tokens(1000, 100, iterations=steps, **long_write(10_000)))


CONTAINER = {"id": "container_1", "expires_at": "2027-01-01T00:00:00Z"}
RAN_CODE = claude("", tokens(1000, 100), container=CONTAINER)
ROUNDS = tokens(120_000, 0, iterations=[step("message", None, 60_000, 0)] * 2)
IMAGE = {
    "tools": [{"type": "image_generation", "model": "gpt-image-2"}],
    "tool_usage": {"image_gen": tokens(300, 1000, input_tokens_details={"image_tokens": 100})},
}
SEARCH, PAGE = (call("web_search", action={"type": kind}) for kind in ("search", "open_page"))
CODE = call("code_interpreter", container_id="cntr_1")
LARGE = [{"type": "code_interpreter", "container": {"type": "auto", "memory_limit": "4g"}}]
FETCHED = {"toolUsePromptTokenCount": 8000, "totalTokenCount": 8240}
FLEX_HIT = {"serviceTier": "flex", "cachedContentTokenCount": 100}
SOUND = {
    "cachedContentTokenCount": 50,
    "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 100}],
    "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 20}],
}
IMAGE_HITS = {
    "tools": [{"type": "image_generation", "model": "gpt-image-1.5"}],
    "tool_usage": {
        "image_gen": IMAGE["tool_usage"]["image_gen"]
        | {
            "cached_tokens_details": {"cached_text_tokens": 100, "cached_image_tokens": 50},
            "output_tokens_details": {"text_tokens": 200},
        }
    },
}
PREVIEW = [{"type": "web_search_preview"}]


def searched_and_read(text=""):
    case = gemini(FETCHED, text, webSearchQueries=["a"])
    case[2]["candidates"][0]["urlContextMetadata"] = {"urlMetadata": [{"retrievedUrl": "u"}]}
    return case


def searching(model, cost):
    return model, chat(model=model), cost


PRICED = {
    "Codex's reviewer": ("codex-auto-review", response(model="codex-auto-review"), "0.00032"),
    "a search model": searching("gpt-5-search-api-2025-10-14", "0.01225"),
    "a preview search model": searching("gpt-4o-search-preview", "0.0285"),
    "a small search model": searching("gpt-4o-mini-search-preview-2025-03-11", "0.02521"),
    "search preview": ("gpt-4.1", response(SEARCH, model="gpt-4.1", tools=PREVIEW), "0.0278"),
    "search preview, reasoning": (SOL, response(SEARCH, tools=PREVIEW), "0.013"),
    "a search that is not billable": (
        SOL,
        response(SEARCH, tool_usage={"web_search": {"num_requests": 0}}),
        "0.003",
    ),
    # 100 x 5 + 50 x 8 + 100 x 1.25 + 50 x 2 + 200 x 10 + 800 x 32
    "an image's hits and text": (SOL, response(call("image_generation"), **IMAGE_HITS), "0.031725"),
    "priority at Gemini 3": ("gemini-3.5-flash", gemini({"serviceTier": "priority"}), "0.001188"),
    "flex spares no hit": ("gemini-3.1-pro-preview", gemini(FLEX_HIT), "0.00036"),
    "flex halves a hit": ("gemini-3.1-flash-lite", gemini(FLEX_HIT), "0.00004375"),
    # 70 x 0.5 + 80 x 1 + 30 x 0.05 + 20 x 0.1 + 40 x 3
    "sound": ("gemini-3-flash-preview", gemini(SOUND), "0.0002385"),
    "maps": ("gemini-2.5-flash-lite", gemini(groundingChunks=[{"maps": {}}]), "0.025036"),
    "what a search found": (FLASH, gemini(FETCHED, webSearchQueries=["a"]), "0.0143"),
    "a search and a page": (FLASH, searched_and_read(), "0.0203"),
    "a search and a page, in a long reply": (FLASH, searched_and_read("x" * 300_000), "0.0203"),
    "advisor": (SONNET, advised(OPUS), "0.2488"),
    "rounds are each a short prompt": ("claude-haiku-5-5", claude("", ROUNDS), "0.012"),
    "another model": (OPUS, claude(SONNET, tokens(1000, 100)), "0.003"),
    "declined after output": (OPUS, fell_back(50, "cyber"), "0.008"),
    "declined at once": (OPUS, fell_back(0, "cyber"), "0.003"),
    "declined at once, billed": (OPUS, fell_back(0, "bio"), "0.007"),
    "refused": (OPUS, refused("cyber"), "0"),
    "refused, billed": (OPUS, refused("bio"), "0.004"),
    "refused, with no details": (OPUS, claude(OPUS, tokens(1000, 0), stop_reason="refusal"), "0"),
    "refused part way": (OPUS, claude(OPUS, tokens(1000, 50), stop_reason="refusal"), "0.005"),
    "a fallback's long write": (  # 1,000 x 2 + 10,000 x 4 + 100 x 10
        OPUS,
        wrote(
            step("message", OPUS, 1000, 0),
            step("fallback_message", SONNET, 1000, 100) | long_write(10_000),
        ),
        "0.043",
    ),
    "a later round's long write": (
        OPUS,
        wrote(step("message", None, 400, 50), step("message", None, 600, 50) | long_write(10_000)),
        "0.086",
    ),
    "only a compaction": (
        SONNET,
        claude("", tokens(0, 0, iterations=[step("compaction", None, 1000, 100)])),
        "0.003",
    ),
    "code": (SONNET, RAN_CODE, "0.007166666667"),
    "code, in a long reply": (
        SONNET,
        claude(
            "", tokens(1000, 100), [{"type": "text", "text": "x" * 300_000}], container=CONTAINER
        ),
        "0.007166666667",
    ),
    "code that ran three times": (
        SONNET,
        claude("", tokens(1000, 100, server_tool_use={"code_execution_requests": 3})),
        "0.007166666667",
    ),
    "Mythos": ("claude-mythos-5-1", claude("", tokens(1000, 100)), "0.015"),
    "fast": ("claude-opus-5", claude("", tokens(1000, 100, speed="fast")), "0.015"),
    "default tier": (SOL, response(service_tier="default"), "0.003"),
    "priority": (SOL, response(service_tier="priority"), "0.006"),
    "priority's new name": (SOL, response(service_tier="fast"), "0.006"),
    "priority on 5.5": ("gpt-5.5", chat(service_tier="priority"), "0.02"),
    "ultrafast": (SOL, response(service_tier="ultrafast"), "0.009"),
    "priority at Gemini": ("gemini-4-neon", gemini({"serviceTier": "priority"}), "0.00216"),
    "grounding by the prompt": (
        "gemini-2.5-flash-lite",
        gemini(webSearchQueries=["a", "b"]),
        "0.035036",
    ),
    "flex": (SOL, chat(service_tier="flex"), "0.0015"),
    "another model in chat": (SOL, chat(model="gpt-6.1-terra"), "0.0015"),
    "web search": (SOL, response(SEARCH, PAGE, SEARCH, service_tier="flex"), "0.0215"),
    "file search": (SOL, response(call("file_search"), call("function")), "0.0055"),
    "one container": (SOL, response(CODE, CODE), "0.033"),
    "a large container": (SOL, response(CODE, tools=LARGE), "0.123"),
    "image": (SOL, response(call("image_generation"), **IMAGE), "0.0348"),
    "a large image": (
        SOL,
        response(call("image_generation", result="A" * 3_000_000), service_tier="flex", **IMAGE),
        "0.0333",
    ),
    "grounding": (FLASH, gemini(webSearchQueries=["a", "b", "a", ""]), "0.0283"),
    "long grounding": (FLASH, gemini(text="x" * 300_000, webSearchQueries=["a"]), "0.0143"),
    "a picture": (  # 200 x 2 + 10 x 12 + 30 x 120
        "gemini-3-pro-image-preview",
        gemini({"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 30}]}),
        "0.00412",
    ),
    "tool prompt": (
        FLASH,
        gemini({"toolUsePromptTokenCount": 8000, "totalTokenCount": 8240}),
        "0.0063",
    ),
    "hits at the top": (SOL, chat(usage=CHAT | {"cached_tokens": 500}), "0.00205"),
    "usage in a choice": (SOL, chat(choice={"usage": CHAT}, usage=None), "0.003"),
}
UNPRICED = {
    "tool": (SOL, response(call("teleport")), "0.003"),
    "image with no counts": (SOL, response(call("image_generation")), "0.003"),
    "tier": (SOL, response(service_tier="scale"), "0.003"),
    "model": (SOL, response(model="mystery"), "0.003"),
    "advisor": (SONNET, advised("mystery"), "0.1288"),
    "maps": (FLASH, gemini(groundingChunks=[{"maps": {}}]), "0.0003"),
    "a tool of Anthropic's": (
        SONNET,
        claude("", tokens(1000, 100, server_tool_use={"teleport_requests": 1})),
        "0.003",
    ),
}


@FORMS
@pytest.mark.parametrize("name", PRICED)
@ensureDeferred
async def test_a_reply_is_booked_at_what_the_provider_bills(rig, name, streamed):
    asked, case, cost = PRICED[name]
    row = await book(rig, asked, case, streamed)
    assert (row["cost_usd"], row["unpriced"]) == (Decimal(cost), False)
    assert await rig.metric("unexplained_requests_total") == 0


@pytest.mark.parametrize("name", UNPRICED)
@ensureDeferred
async def test_what_has_no_price_flags_the_row_and_the_rest_is_booked(rig, name):
    asked, case, cost = UNPRICED[name]
    row = await book(rig, asked, case, True)
    assert (row["cost_usd"], row["unpriced"]) == (Decimal(cost), True)


@FORMS
@pytest.mark.parametrize(
    ("tool", "cost"),
    [("web_fetch_20260209", "0.003"), ("web_search_20250305", "0.007166666667")],
)
@ensureDeferred
async def test_code_runs_free_beside_a_newer_web_tool(rig, tool, cost, streamed):
    row = await book(rig, SONNET, RAN_CODE, streamed, tools=[{"type": tool, "name": "web"}])
    assert (row["cost_usd"], row["unpriced"]) == (Decimal(cost), False)


@ensureDeferred
async def test_a_container_is_booked_once_for_each_session_at_its_first_size(rig):
    serve(rig, "openai", emulated=False)
    talk = Talk("responses", SOL, streamed=False, key=await rig.issue())
    other = call("code_interpreter", container_id="cntr_2")
    replies = response(CODE, tools=LARGE), response(CODE), response(CODE, other), response(CODE)
    costs = []
    for _, _, reply in replies:
        wire = await rig.send(talk.body(), talk.path, key=talk.key)
        headers = {"content-type": "application/json"}
        (await rig.call()).answer(json.dumps(reply).encode(), headers=headers)
        await wire.reply()
        costs.append((await rig.settled(len(costs) + 1))["cost_usd"])
        rig.clock.advance(7 * 60)
    assert costs == [0.123, 0.003, 0.033, 0.123]


@pytest.mark.parametrize("named", ["mine-2026-12-01", "/models/mine.gguf"])
@ensureDeferred
async def test_a_servers_own_name_for_a_model_keeps_the_operators_price(rig, named):
    every = "{model: '*', hit: 0, miss: 9, output: 9}"
    prices = f"prices: [{every}, {{model: mine, hit: 1, miss: 1, output: 10}}]"
    row = await book(rig, "mine", chat("compatible", model=named), True, prices)
    assert (row["model"], row["cost_usd"], row["unpriced"]) == ("mine", Decimal("0.002"), False)


@FORMS
@pytest.mark.parametrize(
    ("asked", "case", "miss", "output"),
    [
        (SONNET, claude("", tokens(1000, 100, total_tokens=1500)), 1000, 500),
        (SOL, chat(usage=CHAT | {"total_tokens": 1500}), 1000, 500),
        (SOL, chat(usage={"completion_tokens": 100, "total_tokens": 1500}), 1400, 100),
        (SOL, response(usage=tokens(1000, 100, total_tokens=1500)), 1000, 500),
        (FLASH, gemini({"toolUsePromptTokenCount": 8000, "totalTokenCount": 8300}), 8200, 100),
    ],
)
@ensureDeferred
async def test_the_rest_of_a_total_is_booked_and_counted(rig, asked, case, miss, output, streamed):
    row = await book(rig, asked, case, streamed)
    assert (row["miss"] + row["unknown"], row["output"]) == (miss, output)
    assert await rig.metric("unexplained_requests_total") == 1


SHORT_OF = "insufficient_system_resource"


@FORMS
@pytest.mark.parametrize(
    "case",
    [
        chat("deepseek", {"finish_reason": SHORT_OF}),
        ("deepseek", *claude("", tokens(1000, 100), stop_reason=SHORT_OF)[1:]),
        response(provider="deepseek", model="", incomplete_details={"reason": SHORT_OF}),
    ],
)
@ensureDeferred
async def test_a_reply_that_the_provider_gave_up_is_booked_and_is_a_failure(rig, case, streamed):
    row = await book(rig, "deepseek-flash", case, streamed)
    assert row["cost_usd"] == Decimal("0.00021")
    assert await rig.metric("requests_total", outcome="upstream_error") == 1


@pytest.mark.parametrize(
    "naming",
    [
        lambda model: {"tools": [{"type": "advisor_20260301", "name": "advisor", "model": model}]},
        lambda model: {"fallbacks": [{"model": model}]},
    ],
)
@ensureDeferred
async def test_an_advisor_or_a_fallback_obeys_the_list_of_models(rig, naming):
    rules = f"teams: {{core: {{models: [{SONNET}, 'claude-haiku-*']}}}}"
    serve(rig, "anthropic", text=rules, emulated=False)
    key = await rig.issue(team="core")
    talk = Talk("messages", SONNET, fields=naming("claude-haiku-4-5"))
    await rig.exchange(talk.body(), key=key)
    talk.advance()
    talk.fields = naming(OPUS)
    reply = await (await rig.send(talk.body(), key=key)).reply()
    assert (reply.status, rig.upstream.count) == (403, 1)
    assert "advisor or a fallback" in reply.json()["error"]["message"]


@ensureDeferred
async def test_a_tier_multiplies_the_operators_own_price(rig):
    prices = f"prices: [{{model: {SOL}, hit: 0.1, miss: 1, output: 10}}]"
    row = await book(rig, SOL, response(service_tier="priority"), True, prices)
    assert (row["cost_usd"], row["unpriced"]) == (Decimal("0.004"), False)
