"""The `permafrost` command, as a developer runs it."""

import json
import lzma

import pytest
from click.testing import CliRunner

from permafrost.cli.main import main
from tests.support.offline import PRO, session
from tests.support.plain_http import post
from tests.support.processes import BIN, NOWHERE, emulator, run, service
from tests.support.rig import key_of


def resumed():
    agent = session(layout="legacy", model=PRO)
    records = [agent.step(10 * n, lines) for n, lines in enumerate((60, 60, 0))]
    agent.workspace.status = ["?? [bold]\x1b[2J.py"]
    agent.resume("Go on.")
    return agent, [*records, agent.step(40)]


@pytest.fixture(scope="module")
def lines():
    return [record.line() for record in resumed()[1]]


def analyze(tmp_path, data, *flags, name="t.jsonl"):
    (tmp_path / name).write_bytes(data)
    return CliRunner().invoke(main, ["analyze", str(tmp_path / name), *flags])


def test_the_demo_says_that_it_is_emulated_and_shows_a_saving(tmp_path):
    shown = run([BIN / "permafrost", "demo"], tmp_path)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert all(word in shown.stdout for word in ("Emulated", "Direct", "Through Permafrost"))
    report = json.loads(run([BIN / "permafrost", "demo", "--format", "json"], tmp_path).stdout)
    direct, proxied = report["direct"], report["proxied"]
    assert proxied["missed_per_request"] < 0.7 * direct["missed_per_request"]
    saved = direct["cost_usd"] - proxied["cost_usd"]
    assert report["proxy_saved_usd"] == pytest.approx(saved, rel=0.1)
    assert list(tmp_path.iterdir()) == []


def test_analyze_says_what_each_mode_would_have_saved(tmp_path, lines):
    report = json.loads(analyze(tmp_path, b"".join(lines), "--format", "json").stdout)
    modes = report["modes"]
    assert modes["off"]["saved_usd"] == modes["safe"]["saved_usd"] == 0
    assert modes["aggressive"]["saved_usd"] > 0.005
    assert report["avoidable_tokens"] == report["keys"][0]["misses"][-1]["missed_tokens"]


def test_an_excerpt_is_shown_as_text(tmp_path, lines):
    output = analyze(tmp_path, b"".join(lines)).stdout
    assert r"?? [bold]\x1b[2J.py" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--max-avoidable-tokens", "0"], 1),
        (["--max-avoidable-tokens", "0", "--mode", "aggressive"], 0),
        (["--max-avoidable-tokens", "99999"], 0),
        (["--min-hit-rate", "0.6"], 1),
        (["--min-hit-rate", "0.4"], 0),
    ],
)
def test_a_threshold_sets_the_exit_status(tmp_path, lines, flags, code):
    result = analyze(tmp_path, b"".join(lines), *flags, "--format", "json")
    assert (result.exit_code, len(json.loads(result.stdout)["failures"])) == (code, code)


def test_a_trace_as_people_save_it_gives_the_same_result(tmp_path, lines):
    clean = analyze(tmp_path, b"".join(lines)).stdout
    windows = b"\xef\xbb\xbf" + b"\r\n\r\n".join(line.strip() for line in lines)
    assert analyze(tmp_path, windows).stdout == clean
    packed = b"".join(map(lzma.compress, lines))
    assert analyze(tmp_path, packed, name="T.JSONL.XZ").stdout == clean


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (lambda data: data + b"{", "t.jsonl", "line 5"),
        (lambda data: b'{"t": 1}\n', "t.jsonl", "missing required field `method`"),
        (lambda data: lzma.compress(data)[:-99], "t.xz", "cannot read"),
        (lzma.compress, "t.jsonl", "must be named .xz"),
        (lambda data: b"", "t.jsonl", "holds no request that can be analysed"),
    ],
)
def test_a_bad_trace_is_named_and_is_not_taken_for_a_threshold(
    tmp_path, lines, spoil, name, message
):
    result = analyze(tmp_path, spoil(b"".join(lines)), name=name)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_developer_records_diagnoses_and_forgets(tmp_path):
    (tmp_path / "c.yaml").write_text("recording: true")
    agent, records = resumed()
    with emulator(tmp_path) as url, service(tmp_path, url, "--config", "c.yaml") as (_, base):

        def permafrost(*words, key=key_of(agent)):  # noqa: B008
            result = run(
                [BIN / "permafrost", *words],
                tmp_path,
                PERMAFROST_URL=base,
                ANTHROPIC_AUTH_TOKEN=key,
            )
            return result.stdout + result.stderr

        assert "Recording is on" in permafrost("record", "start")
        agent.effort = "low"
        for record in [*records, agent.step(50)]:
            headers = dict(record.headers) | {"cookie": "private"}
            post(base, record.body.encode(), headers).getresponse().read()
        post(base).getresponse().read()
        assert "Recording is off" in permafrost("record", "stop")

        doctor = permafrost("doctor")
        assert "Request 5: effort changed" in doctor
        assert "Change it in a new conversation." in doctor
        assert "Note at message 8:" in permafrost("doctor", "--notes")

        assert "Nothing has been recorded" in permafrost("record", "save", "x.xz", key="sk-other")
        permafrost("record", "save", "day.jsonl.xz")
        recorded = lzma.decompress((tmp_path / "day.jsonl.xz").read_bytes())
        assert [json.loads(line)["body"] for line in recorded.splitlines()][:4] == [
            r.body for r in records
        ]
        assert (key_of(agent).encode() in recorded, b"private" in recorded) == (False, False)
        assert "fact changed" in permafrost("analyze", "day.jsonl.xz")

        assert "Forgot 5 requests" in permafrost("forget")
        assert "Nothing is stored" in permafrost("doctor", "--notes")
        assert list((tmp_path / ".permafrost/recordings").iterdir()) == []


def test_recording_is_off_until_the_operator_allows_it(tmp_path):
    with service(tmp_path, NOWHERE) as (_, base):
        command = [BIN / "permafrost", "record", "start"]
        result = run(command, tmp_path, PERMAFROST_URL=base, ANTHROPIC_API_KEY="k")
    assert (result.returncode, "`recording: true`" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("environ", "advice"),
    [
        ({"PERMAFROST_URL": NOWHERE}, "Set ANTHROPIC_AUTH_TOKEN"),
        ({"PERMAFROST_PORT": "1", "ANTHROPIC_API_KEY": "k"}, f"No answer from {NOWHERE}"),
        ({"PERMAFROST_URL": "box:8787", "ANTHROPIC_API_KEY": "k"}, "starts with http://"),
    ],
)
def test_an_error_says_what_to_do(tmp_path, environ, advice):
    result = run([BIN / "permafrost", "doctor"], tmp_path, **environ)
    assert (result.returncode, advice in result.stderr, result.stdout) == (1, True, "")
