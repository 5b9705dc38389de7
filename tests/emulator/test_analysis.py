"""Recording and `permafrost analyze`, in every dialect and at any provider."""

import json
import lzma
from contextlib import contextmanager
from threading import Event

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred, gatherResults

from permafrost.cli.main import main
from permafrost.dialects.content import said_in
from permafrost.dialects.usage import Usage
from permafrost.emulator import wire, wire_chat, wire_gemini, wire_messages, wire_responses
from permafrost.emulator.base import Answer
from permafrost.providers import PROFILES
from permafrost.state import recorder
from permafrost.store import recordings
from tests.support.rig import KEY
from tests.support.tails import Attacher
from tests.support.talks import MODELS, SERVED, Talk, serve

RECORDING = "recording: true\n"


def analyze(folder, records, *flags, config=""):
    data = records if isinstance(records, bytes) else b"".join(r.line() for r in records)
    (folder / "t.jsonl").write_bytes(data)
    if config:
        (folder / "a.yaml").write_text(config)
        flags = (*flags, "--config", str(folder / "a.yaml"))
    return CliRunner().invoke(main, ["analyze", str(folder / "t.jsonl"), *flags])


def report(*arguments, **options):
    return json.loads(analyze(*arguments, "--format", "json", **options).stdout)


def providers(found):
    return {each["provider"]: each["requests"] for each in found["providers"]}


async def saved(rig):
    return lzma.decompress((await rig.view("recording")).body)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", [wire_messages, wire_chat, wire_responses, wire_gemini])
def test_a_reply_is_read_alike_in_every_dialect(form, streamed):
    signed = {"signature": "s"} if form is wire_messages else {}
    content = [
        {"type": "thinking", "thinking": "Think it over. " * 4, **signed},
        {"type": "text", "text": "Voilà, two files to read. " * 4},
        *({"type": "tool_use", "id": n, "name": "read", "input": {"path": n * 40}} for n in "ab"),
    ]
    reply = wire.Reply(Answer({"model": "m"}, "m", "", content, Usage(), print), "id1", True)
    data = b"".join(form.stream(reply)) if streamed else wire.encoded(form.whole(reply))
    assert said_in(data, streamed, form.__name__.rpartition("_")[2]) == ("id1", content)


@pytest.mark.parametrize(("provider", "dialect"), SERVED[1:])
@ensureDeferred
async def test_a_recording_costs_what_the_ledger_booked_and_holds_no_key(rig, provider, dialect):
    serve(rig, provider, "cache_objects: 'off'", RECORDING)
    talk = Talk(dialect, MODELS[provider], key=KEY)
    await talk.step(rig)  # so that the key is known
    await rig.view("record", method="POST")
    before = (await rig.view("stats")).json()["cost_usd"]
    talk = Talk(dialect, MODELS[provider], f"Another agent.\n{talk.system}", tools=[])
    for _ in range(3):
        await talk.step(rig)
    if dialect == "gemini":
        await (await rig.send(talk.body(), f"{talk.path}&key={KEY}", key=None)).reply()
    await rig.quiet()
    data, booked = await saved(rig), (await rig.view("stats")).json()["cost_usd"] - before
    found = report(rig.folder, data, "--mode", "aggressive")
    assert providers(found) == {provider: 3 + (dialect == "gemini")}
    assert found["modes"]["aggressive"]["cost_usd"] == pytest.approx(booked, rel=0.03)
    assert KEY.encode() not in data
    assert "emulator, not a model" in json.loads(data.splitlines()[0])["reply"][0]["text"]


@ensureDeferred
async def test_a_burst_is_recorded_whole_and_any_loss_is_told(rig, monkeypatch):
    serve(rig, "deepseek", text=RECORDING + "coalesce: {enabled: false}\n")
    await rig.view("record", method="POST")

    async def ask(number, **headers):
        talk = Talk("chat", "deepseek-flash", "Be brief.", f"Task {number}", tools=[])
        await (await talk.send(rig, **headers)).reply()

    async def burst_at_a_slow_disk(count):
        with recordings_held(monkeypatch):
            await gatherResults([Deferred.fromCoroutine(ask(n)) for n in range(count)])
        await rig.quiet()

    await burst_at_a_slow_disk(40)
    assert len((await saved(rig)).splitlines()) == 40
    monkeypatch.setattr(recorder, "MAX_WAITING_BYTES", 1)
    await burst_at_a_slow_disk(3)
    await ask(0, **{"x-emulator-fault": "400"})
    await ask(0, **{"x-emulator-fault": "400"})
    monkeypatch.setattr(recordings, "MAX_FILE_BYTES", 1)
    await ask(1)
    await rig.quiet()
    lost = (await rig.view("record", method="DELETE")).json()["lost"]
    assert (lost["the disk could not keep up"], lost["the recording is full"]) == (2, 1)
    shown = analyze(rig.folder, await saved(rig)).stdout
    assert "41 requests by the cache rule and prices of deepseek" in shown
    assert "Not recorded: 1 request, because the recording is full." in shown
    await rig.view("forget", method="POST")
    assert (await rig.view("record")).json()["lost"] == {}


@contextmanager
def recordings_held(monkeypatch):
    free, append = Event(), recordings.Recordings.append
    with monkeypatch.context() as patch:
        patch.setattr(recordings.Recordings, "append", lambda *a: free.wait(60) and append(*a))
        try:
            yield
        finally:
            free.set()


def test_a_mixed_trace_is_analysed_whole_and_what_is_skipped_is_told(tmp_path):
    stable = Attacher("messages", "in_history", "claude-sonnet-5-5").records(1)
    busting = [
        replace(record, body=record.body.replace("coding agent", f"coding agent {record.t}"))
        for record in Attacher("chat", "in_history", MODELS["openai"]).records(2)
    ]
    gemini = Attacher("gemini", "split", MODELS["gemini"]).records(1)
    local = Attacher("chat", "split", "my-own-model").records(1)
    odd = [
        replace(stable[0], path="/v1/messages/count_tokens"),
        replace(stable[0], reply=None),
        replace(stable[0], body="{"),
        replace(stable[0], body='{"model": "deepseek-flash"}'),
        replace(stable[0], reply=[{}]),
        replace(stable[0], provider="acme"),
    ]
    records = [*stable, *busting, *gemini, *local, *odd]
    found = report(tmp_path, records, "--max-avoidable-tokens", "0")
    assert providers(found) == {"deepseek": 1, "openai": 2, "gemini": 1, "compatible": 1}
    assert [each["unpriced_requests"] for each in found["providers"]] == [0, 0, 0, 1]
    assert [each["requests"] for each in found["skipped"]] == [1] * len(odd)
    assert len(found["failures"]) == 1
    result = analyze(tmp_path, odd)
    assert (result.exit_code, "acme is not known" in result.stderr) == (2, True)


def test_the_provider_is_the_flags_or_the_traces_or_the_configs(tmp_path):
    released = Attacher("messages", "split", "claude-sonnet-5-5").records(1)
    named = [replace(released[0], provider="kimi")]
    config = "upstreams: {main: {provider: anthropic, prices: [%s]}}"
    listed = report(tmp_path, released, config=config % "")
    assert providers(listed) == {"anthropic": 1}
    price = "{model: claude-sonnet-5-5, hit: 1, miss: 1000, write: 1000, output: 0}"
    off = report(tmp_path, released, config=config % price)["modes"]["off"]
    assert off["cost_usd"] == pytest.approx(off["missed_per_request"] / 1000)
    assert providers(report(tmp_path, named, config=config % "")) == {"kimi": 1}
    assert providers(report(tmp_path, named, "--provider", "Anthropic")) == {"anthropic": 1}
    assert "'anthropic'" in analyze(tmp_path, named, "--provider", "antropic").stderr


@pytest.mark.parametrize("name", sorted(PROFILES.keys() - MODELS.keys()))
def test_any_profile_is_played_by_its_own_facts(tmp_path, name):
    profile, records = PROFILES[name], Attacher("chat", "in_history", "some-model").records(2)
    first = report(tmp_path, records[:1], "--provider", name)["modes"]["off"]["cache_miss_tokens"]
    both = report(tmp_path, records, "--provider", name)["modes"]["off"]
    assert both["cache_hit_tokens"] == first - first % profile.grain


def test_a_router_has_the_cache_of_whoever_serves_the_model(tmp_path):
    records = Attacher("chat", "in_history", "anthropic/claude-sonnet-5").records(2)
    found = report(tmp_path, records, "--provider", "openrouter")
    assert found["providers"][0]["cache"] == "ephemeral"
    assert found["modes"]["off"]["cache_hit_tokens"] == 0  # nothing was marked


@ensureDeferred
async def test_a_recording_that_has_no_room_is_refused_and_ends_no_other(rig, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_KEYS", 2)
    rig.start(recording=True)
    keys = "sk-test-a", "sk-test-b", "sk-test-c", "sk-test-a"
    started = [await rig.view("record", key, "POST") for key in keys]
    assert [reply.status for reply in started] == [200, 200, 503, 200]
    assert b"2 keys are recording already" in started[2].body
    states = [(await rig.view("record", key)).json()["recording"] for key in keys]
    assert states == [True, True, False, True]
