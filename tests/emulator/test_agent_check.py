"""`permafrost test`. Most of these stand in for the command, and so need no process or socket."""

import json
import sys
from io import BytesIO
from random import Random

import psutil
import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.web.test.requesthelper import DummyRequest

from permafrost.cli import agent_check, output
from permafrost.cli.agent_run import DUMMY_KEY, environment, run_agent
from permafrost.cli.main import main
from permafrost.emulator import witness as witnessing
from permafrost.emulator.base import acknowledge
from permafrost.emulator.script import read_replies, scripted
from permafrost.emulator.witness import Witness
from tests.support.processes import eventually, in_a_namespace
from tests.support.tails import Attacher
from tests.support.talks import Talk


def turns(dialect="chat", style="split", count=4, **options):
    records = Attacher(dialect, style, **{"model": "any-model"} | options).records(count)
    return [(record.path, record.body) for record in records]


@pytest.fixture
def judge(monkeypatch, tmp_path):
    """Runs `permafrost test` on a command that sends these paths and bodies."""

    def invoke(requests, *flags, trouble=""):
        async def send(_, witness, *rest):
            for path, body in requests:
                request = DummyRequest([])
                request.method, request.path = b"POST", path.encode()
                request.content = BytesIO(body.encode())
                request.requestHeaders.addRawHeader("authorization", "Bearer k")
                request.getHeader = lambda name, r=request: r.requestHeaders.getRawHeaders(
                    name, [None]
                )[0]
                witness.render(request)
            return trouble

        monkeypatch.setattr(agent_check, "run_agent", send)
        monkeypatch.setattr(
            agent_check, "run", lambda work: Deferred.fromCoroutine(work(Clock())).result
        )
        return CliRunner().invoke(main, ["test", *flags, "--", "agent"], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    return invoke


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini"])
def test_by_default_only_the_agent_that_splits_its_context_passes(judge, dialect):
    for style in ("as_written", "in_history"):
        result = judge(turns(dialect, style))
        assert (result.exit_code, "## Conventions" in result.stdout) == (1, True)
    assert judge(turns(dialect, "split")).exit_code == 0


def test_conversations_that_interleave_give_the_same_figures(judge):
    def figures(seed):
        talks = [turns(task=task, model=model) for task in "AB" for model in ("small", "large")]
        order = [n for n in range(4) for _ in range(4)]
        Random(seed).shuffle(order)
        found = json.loads(judge([talks[n].pop(0) for n in order], "--format", "json").stdout)
        return found["result"], found["missed_per_request"], found["avoidable_per_request"]

    assert figures(1) == figures(2) == ("passed", figures(3)[1], 0)


def test_a_changing_head_fails_as_written_and_passes_through_the_repairs(judge):
    talk, requests = Talk("chat", "any-model", "Be brief. " * 500, streamed=False), []
    for _ in range(4):
        requests.append((talk.path, talk.body().decode()))
        talk.advance()
        talk.tools.reverse()
    assert judge(requests).exit_code == 1
    assert judge(requests, "--mode", "aggressive").exit_code == 0


def test_a_provider_brings_its_own_rule(judge):
    unmarked = turns("messages", model="claude-sonnet-5-5")
    assert judge(unmarked, "--provider", "anthropic").exit_code == 1
    result = judge(turns(), "--provider", "anthropic")
    assert (result.exit_code, "does not serve the dialect chat" in result.stderr) == (4, True)


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_model_that_the_provider_is_not_known_to_have_is_judged_all_the_same(judge, dialect):
    assert judge(turns(dialect, model="next-model"), "--provider", "deepseek").exit_code == 0


def test_turns_that_the_provider_holds_are_judged_too(judge):
    agent, requests = Attacher(), []
    for n in range(4):
        earlier = {"previous_response_id": f"emulated_{n}"} if n else {}
        body = {"model": "m", "input": f"Step {n}.\n{agent.attached(n)}", **earlier}
        requests.append(("/v1/responses", json.dumps(body)))
    result = judge(requests)
    assert (result.exit_code, "## Conventions" in result.stdout) == (1, True)
    assert judge(requests, "--mode", "aggressive").exit_code == 4


def test_a_baseline_holds_an_agent_to_what_it_did(judge, tmp_path):
    good, bad, file = turns(), turns(style="as_written"), tmp_path / "b.json"
    assert "Make it with --save-baseline" in judge(good, "--baseline", "b.json").stderr
    assert judge(good, "--save-baseline", "b.json", trouble="It broke.").exit_code == 3
    assert not file.exists()
    assert judge(bad, "--save-baseline", "b.json").exit_code == 0
    assert judge(bad, "--baseline", "b.json", "--tolerance", "0").exit_code == 0
    assert judge(good, "--save-baseline", "b.json").exit_code == 0
    file.write_text(file.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert judge(bad, "--baseline", "b.json").exit_code == 1
    shorter = good[:3]  # so its first request weighs more
    assert "It had 4 requests" in judge(shorter, "--baseline", "b.json").stderr
    assert judge(shorter, "--baseline", "b.json", "--tolerance", "50").exit_code == 0
    assert judge(good, "--baseline", "b.json", "--mode", "safe").exit_code == 2
    for damaged in ("", "[]", '{"mode": "off"}', "<<<<<<< HEAD"):
        file.write_text(damaged)
        result = judge(good, "--baseline", "b.json")
        assert (result.exit_code, "b.json is not valid" in result.stderr) == (2, True)
    assert judge(good, "--save-baseline", "no/b.json").exit_code == 2


@pytest.mark.parametrize(
    ("requests", "flags", "code", "words"),
    [
        ([], ["--max-missed", "9"], 4, "no request"),
        ([("/v1/embeddings", "{}")], [], 4, "POST /v1/embeddings got 404"),
        (turns(count=1), [], 4, "One request"),
        (turns(count=1), ["--max-missed", "9"], 1, "the limit is 9"),
        (turns(style="as_written"), ["--max-avoidable", "9999"], 0, "Passed"),
        ([], ["--script", "none.json"], 2, "Cannot read the script"),
    ],
)
def test_each_ending_has_its_exit_code(judge, requests, flags, code, words):
    result = judge(requests, *flags)
    assert (result.exit_code, words in result.output) == (code, True)


def test_a_missing_emulator_is_not_taken_for_a_limit(judge, monkeypatch):
    monkeypatch.setattr(output, "find_spec", lambda name: None)
    result = judge([])
    assert (result.exit_code, "pip install" in result.stderr) == (2, True)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini"])
def test_a_script_goes_by_the_turn(dialect):
    replies = read_replies(b'[[{"type": "tool_use", "name": "read"}], "Done."]')
    talk, said = Talk(dialect, "m", "Be brief."), []
    for _ in range(3):
        said.append(scripted(replies, json.loads(talk.body())))
        talk.advance()
    call = {"type": "tool_use", "name": "read", "input": {}, "id": "call_0_0"}
    assert said == [[call], [{"type": "text", "text": "Done."}], acknowledge({})]
    assert scripted(replies, json.loads(Talk(dialect, "m", tools=[]).body())) == acknowledge({})


def test_real_keys_and_routes_are_replaced():
    real = ["ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI", "https_proxy"]
    given = dict.fromkeys(real, "real")
    closed = environment(given, "http://127.0.0.1:9", allow_network=False)
    assert ("real" in closed.values(), closed["GEMINI_API_KEY"]) == (False, DUMMY_KEY)
    allowed = environment(given | {"no_proxy": "corp"}, "http://127.0.0.1:9", allow_network=True)
    assert (allowed["https_proxy"], allowed["no_proxy"]) == ("real", "corp,127.0.0.1,localhost")


LEAVES_A_CHILD = """
import subprocess
child = subprocess.Popen(["sleep", "600"])
open("pid", "w").write(str(child.pid))
"""
# It speaks only to the emulator, as a client does that has been given it for its proxy.
LOOPS = """
import http.client, os
address = os.environ["HTTPS_PROXY"].removeprefix("http://")
body = '{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}'
for method, path in [("CONNECT", "localhost:1"), *[("POST", "/chat/completions")] * 10**6]:
    connection = http.client.HTTPConnection(address)
    connection.request(method, path, body * (method == "POST"), {"x-api-key": "k"})
    connection.getresponse().read()
"""


@ensureDeferred
async def test_a_command_that_fails_hangs_or_loops_is_told_and_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(witnessing, "MAX_REQUESTS", 3)

    async def trouble(*command, timeout=60):
        return await run_agent(reactor, witness, command, timeout, allow_network=False)

    def has_ended():
        pid = int((tmp_path / "pid").read_text())
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

    witness, python = Witness(acknowledge, reactor), (sys.executable, "-IS", "-c")
    assert "Cannot run ./none" in await trouble("./none")
    assert "exited with 7" in await trouble(*python, LEAVES_A_CHILD + "raise SystemExit(7)")
    eventually(has_ended)
    assert "had not ended" in await trouble("sleep", "600", timeout=0.01)
    witness = Witness(acknowledge, reactor)
    assert "stopped after 3 requests" in await trouble(*python, LOOPS)
    assert ["reach localhost:1" in refusal for refusal in witness.refusals] == [True]


def test_the_real_sdks_find_the_emulator_by_themselves(tmp_path):
    code, printed, errors = in_a_namespace("tests.support.sdk_agent", str(tmp_path))
    found = json.loads(printed)
    assert (code, found["result"], found["requests"]) == (1, "over_limit", 12), errors
    assert "## Memory" in [s["title"] for s in found["keys"][0]["resent"][0]["sections"]]
    assert "the agent's own output" in errors
