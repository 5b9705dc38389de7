"""The service asks for findings by itself, and acts on those that are stored."""

import random
from functools import partial

import pytest
from pytest_twisted import ensureDeferred

from permafrost.cli import claude_code
from permafrost.cli.claude_settings import Settings
from permafrost.emulator.agent import tool
from permafrost.emulator.render import Rejected
from permafrost.emulator.stub_model import answer_probe
from permafrost.jobs.probing import LOOK_S
from permafrost.providers.findings import FRESH_S
from tests.support.offline import PRO, session
from tests.support.rig import ORG_KEY, Rig, ask, key_of, until

AUTO = "probe: auto\n"


async def use(rig, model=PRO):
    assert (await (await rig.send(ask(model=model))).reply()).status == 200


async def look(*nodes, seconds=LOOK_S):
    """Until each node has looked for work, and done it."""
    for node in nodes:
        await node.quiet()
    nodes[0].clock.advance(seconds)
    await until(lambda: not any(node.service._chores for node in nodes))


async def late_tool(rig, name):
    """Whether a conversation that gains a tool keeps its prefix, and how much of that it hits."""
    agent = session(name=name, task=name, model=PRO)
    first = await rig.play(agent.step(0))
    agent.tools.append(tool("mcp__late__find"))
    second = await rig.play(agent.step(0))
    return second.prompt.startswith(first.prompt) and second.usage.hit >= first.usage.prompt - 128


async def store(rig, status=200, **changes):
    server = rig.service.config.upstream.server
    finding = {"upstream": "deepseek", "model": PRO, "server": server, "finished": True}
    return await rig.admin(
        "findings", finding | {"answers": {"inline_tools": "yes"}} | changes, status
    )


async def states(rig):
    return [row["state"] for row in (await rig.admin("findings"))["findings"]]


@pytest.mark.parametrize(("fails", "answer"), [(0, "yes"), (0.5, "no"), (1, "no")])
@ensureDeferred
async def test_it_uses_inline_tools_only_where_they_are_obeyed(rig, fails, answer):
    random.seed(1)
    provider = rig.emulate(script=partial(answer_probe, ["inline"], share=fails)).provider
    begin, keys = provider.begin, []
    provider.begin = lambda call: (keys.append(call.caller["key"]), begin(call))[1]
    rig.start_for_org(AUTO)
    await look(rig)
    assert keys == []
    await use(rig, "claude-opus-4-1")
    await look(rig)
    assert set(keys[1:]) == {f"Bearer {ORG_KEY}"}

    report, ledger = await rig.admin("findings"), await rig.admin("ledger")
    found = {(row["model"], row["question"]): row["answer"] for row in report["findings"]}
    assert (found[PRO, "inline_tools"], found[PRO, "grain"]) == (answer, 128)
    booked = [row["cost_usd"] for row in ledger if row["kind"] == "probe"]
    assert len(booked) == len(keys) - 1
    assert sum(booked) <= report["probe_spent_usd"] < 0.05
    assert await late_tool(rig, "a") == (answer == "yes")
    await look(rig, seconds=7200)
    assert len(rig.logged("probe_started")) == 1


@pytest.mark.both_stores
@ensureDeferred
async def test_a_failing_provider_is_not_asked_again_by_a_restart_or_another_node(rig):
    provider = rig.emulate().provider
    nodes = [rig.start_for_org(AUTO)]
    if rig.database:
        (rig.folder / "twin").mkdir()
        nodes.append(twin := Rig(rig.folder / "twin", rig.database, rig.clock))
        twin.upstream, twin.url = rig.upstream, rig.url
        twin.start_for_org(AUTO)
    await use(rig)

    def fail(call):
        raise Rejected(503, "Busy")

    provider.begin = fail
    await look(*nodes)
    await rig.stop()
    rig.start_from_file()
    await look(*nodes)
    assert ["503" in line["reason"] for line in rig.logged("probe_ended")] == [True]

    await store(rig)
    await look(*nodes)
    assert [node.service.config.upstream.inline_models for node in nodes] == [[PRO]] * len(nodes)
    await rig.stop()
    for node in nodes[1:]:
        await node.close()


@pytest.mark.parametrize(
    ("text", "upstream"),
    [
        ("", ""),
        (AUTO, "concurrency: 9"),  # and no key of the organisation's
        (f"{AUTO}organisation: {{daily_usd: 0.1}}", ""),
        (f"{AUTO}probe_monthly_usd: 0.05", ""),
    ],
)
@ensureDeferred
async def test_it_does_not_ask_without_leave_a_key_or_money(rig, text, upstream):
    emulator = rig.emulate()
    rig.start_for_org(text, upstream)
    await use(rig)
    await look(rig)
    assert len(emulator.books) == 1


@ensureDeferred
async def test_a_stop_in_the_middle_of_a_run_books_the_call_and_keeps_the_claim(rig):
    rig.start_for_org(AUTO)
    await rig.exchange()
    await rig.pause(LOOK_S)
    await rig.call()
    await rig.exchange()  # which the probe does not hold up
    await rig.stop()
    rig.start_from_file()
    await look(rig)
    rows = [row["state"] for row in await rig.admin("ledger") if row["kind"] == "probe"]
    assert (rows, float((await rig.admin("findings"))["probe_spent_usd"])) == (["estimate"], 0.03)


@ensureDeferred
async def test_models_that_share_only_a_price_for_all_are_still_told_apart(rig):
    price = "prices: [{model: '*', hit: 0.1, miss: 0.1, output: 0.1, peak_multiplier: 1}]"
    rig.start_for_org(f"{AUTO}teams: {{web: {{models: [one]}}}}", f"api_key: {ORG_KEY}, {price}")
    await store(rig, model="one")
    upstream = rig.service.config.upstream
    assert [upstream.for_model(m).profile.tool_form for m in ("one", "two")] == ["inline", "auto"]

    key = (await rig.admin("keys", {"developer": "ana", "team": "web"}))["key"]
    assert (await (await rig.send(ask(model="two"), key=key)).reply()).status == 403

    wire = await rig.send(ask(model="two"), key=await rig.issue("bo"))
    (await rig.call()).answer()
    await wire.reply()
    await rig.pause(LOOK_S)
    (await rig.call()).error(503)
    await until(lambda: rig.logged("probe_ended"))
    assert [line["model"] for line in rig.logged("probe_started")] == ["two"]


@ensureDeferred
async def test_the_life_of_a_stored_finding(rig):
    rig.emulate()
    rig.start_for_org()
    assert not await late_tool(rig, "a")
    (missing,) = (await rig.view("doctor", key_of(session()))).json()["missing_findings"]
    (row,) = await rig.admin("report")
    assert missing["missed_usd"] == pytest.approx(float(row["avoidable_usd"]))
    assert missing["missed_tokens"] > 1000
    assert missing["command"] == f"permafrost probe --apply --model {PRO}"

    assert "that server" in await store(rig, 409, server="another")
    assert "grain" in await store(rig, 400, answers={"grain": 0})
    await store(rig)
    assert (await rig.view("doctor", key_of(session()))).json()["missing_findings"] == []
    await rig.stop()
    rig.start_from_file()
    assert (await rig.view("stats")).json()["inline_models"] == [PRO]
    for view in ("stats", "health"):
        told = (await rig.view(view)).json()
        assert claude_code.defaults("opus", told)["ENABLE_TOOL_SEARCH"] == "true"
        found = claude_code.examine(rig.url, {"ANTHROPIC_BASE_URL": rig.url}, Settings(), told)
        assert not any(finding.serious for finding in found)

    first, rig.url = rig.url, None
    for url, state in ((None, "another server"), (first, "current")):
        rig.url = url
        rig.write_config()
        await rig.admin("reload", {})
        assert (await late_tool(rig, state), await states(rig)) == (state == "current", [state])

    await look(rig, seconds=FRESH_S)
    assert (await late_tool(rig, "b"), await states(rig)) == (False, ["too old"])
    await rig.admin("findings/drop", {"upstream": "deepseek"})
    assert await states(rig) == []
    actions = [event["action"] for event in await rig.admin("audit")]
    assert (actions[0], actions[-1]) == ("finding_stored", "finding_dropped")
