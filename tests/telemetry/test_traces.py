"""Spans from the running service, through the real OTLP exporter, to a collector on loopback."""

import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pytest_twisted import ensureDeferred

from tests.support.receiver import Receiver
from tests.support.rig import KEY, ask, until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


def start(rig, monkeypatch, collector):
    environ = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.host}",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
    }
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    rig.start(environ=environ, mode="off")


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


@ensureDeferred
async def test_each_request_is_a_span_under_its_caller_with_counts_and_no_text(rig, monkeypatch):
    start(rig, monkeypatch, collector := Receiver(rig))
    body = ask(messages=[{"role": "user", "content": "my private words"}])
    await rig.exchange(body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    wire = await rig.send(body, headers={"traceparent": "\xff nonsense"})
    (await rig.call()).error(400, "you said: my private words")
    await wire.reply()

    def batches():
        bodies = map(ExportTraceServiceRequest.FromString, collector.bodies)
        return [batch for body in bodies for batch in body.resource_spans]

    def spans():
        return [span for batch in batches() for span in batch.scope_spans[0].spans]

    await until(lambda: len(spans()) == 2)
    good, bad = spans()
    assert (good.trace_id.hex(), good.parent_span_id.hex()) == (TRACE, PARENT)
    assert good.name == "chat deepseek-flash"
    wanted = {
        "gen_ai.provider.name": "deepseek",
        "gen_ai.usage.input_tokens": 1380,
        "gen_ai.usage.cache_read.input_tokens": 1280,
        "gen_ai.usage.cache_write.input_tokens": 0,
        "gen_ai.usage.output_tokens": 7,
    }
    assert wanted.items() <= values(good.attributes).items()
    assert (good.status.code, bad.status.code, bad.parent_span_id) == (0, 2, b"")
    assert values(bad.attributes)["http.response.status_code"] == 400
    assert values(batches()[0].resource.attributes)["service.name"] == "permafrost"
    for secret in ("private words", KEY, rig.logged()[0]["key"]):
        assert secret.encode() not in b"".join(collector.bodies)


@ensureDeferred
async def test_requests_and_a_stop_end_while_the_collector_hangs(rig, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    start(rig, monkeypatch, collector := Receiver(rig, None))
    await rig.exchange()
    await until(lambda: collector.hanging)
    await rig.exchange()
    await rig.stop()
    collector.status = 400
    collector.hanging[0].setResponseCode(400)
    collector.hanging[0].finish()
    await until(lambda: len(collector.bodies) == 2 and rig.logged("traces_failing"))


@pytest.mark.parametrize(
    ("environ", "reason"),
    [
        (ENDPOINT, "pip install 'permafrost[traces]'"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, None),
        ({"OTEL_SERVICE_NAME": "another"}, None),
    ],
)
@ensureDeferred
async def test_it_says_why_if_traces_are_asked_for_in_vain(rig, monkeypatch, environ, reason):
    monkeypatch.setitem(sys.modules, "permafrost.telemetry.spans", None)
    rig.start(environ=environ)
    await rig.exchange()
    assert [reason in line["reason"] for line in rig.logged("traces_off")] == [True] * bool(reason)


def test_the_service_imports_neither_library_until_it_is_wanted():
    check = (
        "import sys, permafrost.tap; sys.exit(bool({'apprise', 'opentelemetry'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
