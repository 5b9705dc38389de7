"""Replies reach the client as they came and as they come, and every way out is settled once."""

import gc
import gzip
import json
import tracemalloc
from http.client import IncompleteRead

import pytest
import zstandard
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.protocol import Factory, Protocol

from permafrost.config.schema import Timeouts
from permafrost.transport.bypass import Bypass
from tests.support.replies import JSON, WHOLE
from tests.support.rig import DELTA, END, KEY, START, STREAM, ask, event, message, until
from tests.support.stored import states


async def begun(rig, data=START):
    wire = await rig.send()
    call = await rig.call()
    call.begin(data)
    await until(lambda: data in wire.data)
    return wire, call


async def partial(wire):
    with pytest.raises(IncompleteRead) as cut:
        await wire.reply()
    return cut.value.partial


@ensureDeferred
async def test_a_request_goes_to_the_providers_path_with_the_callers_key_and_query(rig):
    rig.start()
    headers = {"accept-encoding": "gzip, br", "anthropic-version": "2026-10-21", "te": "trailers"}
    call = await rig.exchange(path="/v1/messages?beta=true&a=[1]", headers=headers)
    assert call.uri == b"/anthropic/v1/messages?beta=true&a=[1]"
    assert call.header("authorization") == f"Bearer {KEY}".encode()
    assert call.header("anthropic-version") == b"2026-10-21"
    assert call.header("accept-encoding") == b"identity"
    assert call.header("te") is None
    assert call.header("host").startswith(b"127.0.0.1:")


@pytest.mark.parametrize(
    ("method", "path", "at_root", "under_base"),
    [
        ("GET", "/v1/models?limit=5", b"/models?limit=5", b"/base/v1/models?limit=5"),
        (
            "POST",
            "/v1/messages/count_tokens",
            b"/anthropic/v1/messages/count_tokens",
            b"/base/v1/messages/count_tokens",
        ),
    ],
)
@ensureDeferred
async def test_side_routes_are_relayed_unaligned_and_unbooked(
    rig, method, path, at_root, under_base
):
    body = ask(cache_control={}) if method == "POST" else b""
    rig.start()
    for expected in (at_root, under_base):
        wire = await rig.send(body, path, method)
        call = await rig.call()
        call.answer(b'{"input_tokens": 5}', headers=JSON)
        assert (call.uri, call.body) == (expected, body)
        assert (await wire.reply()).body == b'{"input_tokens": 5}'
        assert (await rig.view("stats")).json()["requests"] == 0
        await rig.restart(upstream={"messages_url": f"{rig.url}/base"})


@ensureDeferred
async def test_each_ping_is_passed_on_at_once_and_keeps_the_stream_alive(rig):
    rig.start()
    wire, call = await begun(rig, START)
    for number in range(5):
        rig.clock.advance(299)
        ping = b": keep-alive %d\n\n" % number
        call.request.write(ping)
        await until(lambda ping=ping: ping in wire.data)
    call.answer()
    assert (await wire.reply()).body.endswith(STREAM)
    assert (await rig.settled())["outcome"] == "ok"


async def trickle(wire, call, *pieces):
    """Each is a read of its own."""
    for piece in pieces:
        size = len(wire.data)
        call.request.write(piece)
        await until(lambda size=size, piece=piece: piece in wire.data[size:])


@ensureDeferred
async def test_events_that_take_the_bypass_are_relayed_measured_and_keep_the_stream_alive(
    rig, monkeypatch
):
    taken, take = [], Bypass.take
    monkeypatch.setattr(Bypass, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    rig.start(timeouts=Timeouts(silence_s=10))
    wire, call = await begun(rig, START + DELTA)
    words = event("content_block_delta", delta={"type": "text_delta", "text": "four" * 25})
    for _ in range(6):
        rig.clock.advance(9)
        await trickle(wire, call, words)
    await trickle(wire, call, words[:60], words[60:], words)
    assert taken == [True] * 6 + [False, False, True]
    rig.clock.advance(10)
    assert (await partial(wire)).startswith(START + DELTA + words * 8 + b"event: error")
    line = await rig.settled()
    assert (line["outcome"], line["output"]) == ("upstream_timeout", 8 * 25)


@ensureDeferred
async def test_a_whole_reply_is_relayed_with_its_blank_lines_and_metered(rig):
    rig.start()
    wire = await rig.send(ask(stream=False))
    (await rig.call()).answer(b"\n\n" + WHOLE, headers=JSON)
    assert (await wire.reply()).body == b"\n\n" + WHOLE
    line = await rig.settled()
    assert (line["outcome"], line["hit"], line["miss"], line["output"]) == ("ok", 1280, 100, 7)


@pytest.mark.parametrize("status", [401, 402, 429, 500, 529])
@ensureDeferred
async def test_an_upstream_error_passes_unaltered_and_costs_nothing(rig, status):
    rig.start()
    await rig.exchange()
    wire = await rig.send()
    headers = {"retry-after": "7", "x-should-retry": "false"}
    body = (await rig.call()).error(status, "slow down", headers)
    reply = await wire.reply()
    assert (reply.status, reply.body) == (status, body)
    assert (reply.headers["retry-after"], reply.headers["x-should-retry"]) == ("7", "false")
    line = await rig.settled(2)
    assert (line["outcome"], line["cost_usd"]) == ("upstream_error", 0)
    assert rig.upstream.count == 2


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)]
)
@pytest.mark.parametrize(("status", "body"), [(200, STREAM), (429, b'{"error": {}}')])
@ensureDeferred
async def test_headers_describe_the_bytes_when_the_upstream_compresses_anyway(
    rig, encoding, pack, status, body
):
    rig.start()
    wire = await rig.send()
    headers = {"content-encoding": encoding, "content-length": str(len(pack(body)))}
    (await rig.call()).answer(pack(body), status, headers)
    reply = await wire.reply()
    assert (reply.status, reply.body, reply.headers["content-encoding"]) == (status, body, None)
    assert (await rig.settled())["hit"] == (1280 if status == 200 else 0)


@ensureDeferred
async def test_a_reply_in_an_unknown_encoding_keeps_its_header_and_is_booked_as_an_estimate(rig):
    rig.start()
    wire = await rig.send()
    (await rig.call()).answer(b"\x0b\x01\x80", headers={"content-encoding": "br"})
    reply = await wire.reply()
    assert (reply.body, reply.headers["content-encoding"]) == (b"\x0b\x01\x80", "br")
    assert (await rig.settled())["estimated"]


@pytest.mark.parametrize("ending", ["loseConnection", "finish"])
@ensureDeferred
async def test_a_stream_that_stops_midway_is_a_failure_that_the_client_sees(rig, ending):
    rig.start()
    wire, call = await begun(rig, START + DELTA + DELTA)
    getattr(call.request, ending)()
    last = (await partial(wire)).split(b"\n\n")[-2]
    assert last.startswith(b"event: error\ndata: ")
    assert json.loads(last.split(b"data: ")[1])["error"]["type"] == "api_error"
    line = await rig.settled()
    assert (line["outcome"], line["estimated"]) == ("upstream_failed", True)
    assert (line["hit"], line["miss"], line["output"]) == (1280, 100, 2)


@ensureDeferred
async def test_a_whole_reply_that_is_cut_is_not_made_to_look_complete(rig):
    rig.start()
    wire = await rig.send(ask(stream=False))
    call = await rig.call()
    call.begin(WHOLE[:20], headers=JSON)
    call.request.loseConnection()
    assert await partial(wire) == WHOLE[:20]
    assert (await rig.settled())["outcome"] == "upstream_failed"


@ensureDeferred
async def test_a_connection_that_breaks_after_the_closing_event_is_a_success(rig):
    rig.start()
    wire, call = await begun(rig, STREAM)
    call.request.loseConnection()
    assert (await wire.reply()).body == STREAM
    assert (await rig.settled())["outcome"] == "ok"


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        (b': keep-alive\n\ndata: {"error":{"message":"We were unable"}}\n\n', None),
        (event("error", error={"type": "overloaded_error"}), None),
        (b'\n\n{"error":{"message":"We were unable"}}', JSON),
    ],
)
@ensureDeferred
async def test_an_error_under_status_200_is_relayed_and_counted_as_a_failure(rig, data, headers):
    rig.start()
    wire = await rig.send()
    (await rig.call()).answer(data, headers=headers)
    assert (await wire.reply()).body == data
    line = await rig.settled()
    assert (line["outcome"], line["cost_usd"]) == ("upstream_error", 0)
    assert (await rig.view("doctor")).json()["requests"] == 0


@ensureDeferred
async def test_a_client_that_leaves_midway_closes_the_upstream_and_is_booked_as_an_estimate(rig):
    rig.start()
    wire, call = await begun(rig, START + DELTA)
    wire.transport.abortConnection()
    await until(lambda: call.closed)
    line = await rig.settled()
    assert (line["outcome"], line["estimated"], line["output"]) == ("client_left", True, 1)
    assert await rig.metric("open_streams") == 0
    assert await rig.metric("estimated_requests_total") == 1


@ensureDeferred
async def test_a_client_that_leaves_before_the_reply_is_not_retried_or_blamed_on_the_upstream(rig):
    rig.start()
    await rig.exchange()
    wire = await rig.send(ask(system="x" * 4000))
    call = await rig.call()
    wire.transport.loseConnection()
    await until(lambda: call.closed)
    line = await rig.settled(2)
    assert (line["outcome"], line["estimated"]) == ("client_left", True)
    assert 1000 <= line["miss"] < 1020
    assert rig.upstream.count == 2


@ensureDeferred
async def test_a_client_that_leaves_on_the_closing_event_had_its_whole_reply(rig):
    rig.start()
    wire, call = await begun(rig, STREAM)
    wire.transport.loseConnection()
    line = await rig.settled()
    assert (line["outcome"], line["output"], "estimated" in line) == ("ok", 7, False)
    await until(lambda: call.closed)


@ensureDeferred
async def test_an_upstream_that_never_answers_gets_a_deadline(rig):
    rig.start(timeouts=Timeouts(first_byte_s=40))
    wire = await rig.send()
    call = await rig.call()
    rig.clock.advance(39)
    assert rig.logged() == []
    rig.clock.advance(1)
    reply = await wire.reply()
    assert (reply.status, reply.json()["error"]["type"]) == (504, "timeout_error")
    await until(lambda: call.closed)
    assert (await rig.settled())["outcome"] == "upstream_timeout"


@ensureDeferred
async def test_an_upstream_that_falls_silent_gets_a_deadline(rig):
    rig.start()
    wire, call = await begun(rig)
    rig.clock.advance(300)
    assert b"silent for 300 s" in await partial(wire)
    await until(lambda: call.closed)
    assert (await rig.settled())["outcome"] == "upstream_timeout"


@ensureDeferred
async def test_an_upstream_that_cannot_be_reached_is_a_502_that_names_the_cause(rig):
    port = rig.listen(rig.upstream.site())
    await rig._ports.pop().stopListening()
    rig.start(upstream={"url": f"http://127.0.0.1:{port}"})
    reply = await (await rig.send()).reply()
    assert reply.status == 502
    assert "refused" in reply.json()["error"]["message"]
    line = await rig.settled()
    assert (line["outcome"], line["cost_usd"]) == ("upstream_failed", 0)


@ensureDeferred
async def test_a_request_lost_on_a_reused_connection_goes_again_and_the_first_is_an_estimate(rig):
    rig.start()
    first = await rig.exchange()
    wire = await rig.send()
    stale = await rig.call()
    assert stale.port == first.port
    stale.request.loseConnection()
    fresh = await rig.call()
    assert (fresh.body, fresh.port != stale.port) == (stale.body, True)
    fresh.answer()
    assert (await wire.reply()).body == STREAM
    line = await rig.settled(2)
    assert (line["hit"], "estimated" in line) == (1280, False)
    await rig.quiet()
    assert sorted(states(rig)) == ["estimate", "final", "final"]
    assert await rig.metric("estimated_requests_total") == 1


@ensureDeferred
async def test_a_request_lost_before_all_of_it_had_gone_is_booked_once(rig):
    rig.start()
    first = await rig.exchange()
    (channel,) = (r for r in reactor.getReaders() if getattr(r, "client", (0, 0))[1] == first.port)
    channel.protocol.dataReceived = lambda data: channel.abortConnection()
    await rig.exchange(ask(system="x" * 30_000_000))
    await rig.quiet()
    assert states(rig) == ["final", "final"]


@pytest.mark.parametrize("ping", [b": keep-alive\n\n", event("ping")])
@pytest.mark.parametrize("closes", [False, True])
@ensureDeferred
async def test_a_stream_that_is_only_kept_alive_ends_at_the_deadline_and_costs_nothing(
    rig, ping, closes
):
    rig.start(timeouts=Timeouts(first_byte_s=400))
    wire = await rig.send()
    call = await rig.call()
    await rig.pause(100)
    for count, seconds in enumerate((100, 100, 99), 1):
        call.begin(ping) if count == 1 else call.request.write(ping)
        await until(lambda count=count: wire.data.count(ping) == count)
        await rig.pause(seconds)
    assert rig.logged() == []
    call.request.finish() if closes else rig.clock.advance(1)
    assert (b"before it was complete" if closes else b"within 400 s") in await partial(wire)
    line = await rig.settled()
    assert (line["cost_usd"], line["miss"], states(rig)) == (0, 0, [])


@pytest.mark.parametrize("more", [4, 0])
@ensureDeferred
async def test_a_stream_whose_first_word_is_ping_is_not_booked_as_a_queued_one(rig, more):
    def chunk(text):
        return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()

    rig.start(timeouts=Timeouts(first_byte_s=10, silence_s=20))
    body = ask(stream_options={"include_usage": True})
    wire = await rig.send(body, path="/v1/chat/completions")
    call = await rig.call()
    call.begin(chunk("ping"))
    await until(lambda: chunk("ping") in wire.data)
    await trickle(wire, call, *[chunk("four" * 25)] * more)
    rig.clock.advance(20)
    line = await rig.settled()
    assert (line["output"], line["cost_usd"] > 0) == (1 + 25 * more, True)
    assert b"silent for 20 s" in await partial(wire)


@ensureDeferred
async def test_a_new_connection_that_is_dropped_is_not_retried(rig):
    rig.start()
    wire = await rig.send()
    (await rig.call()).request.loseConnection()
    assert (await wire.reply()).status == 502
    assert rig.upstream.count == 1


class Firehose:
    """Writes only when the transport asks, so what it has written is what is buffered."""

    def __init__(self, request, total):
        self.request, self.total, self.written, self.paused = request, total, 0, False
        request.registerProducer(self, True)
        self.resumeProducing()

    def resumeProducing(self):
        self.paused = False
        while not self.paused and self.written < self.total:
            self.request.write(DELTA * 600)
            self.written += len(DELTA) * 600
        if self.written >= self.total and self.request.producer:
            self.request.unregisterProducer()
            self.request.write(END)
            self.request.finish()

    def pauseProducing(self):
        self.paused = True

    stopProducing = pauseProducing


@ensureDeferred
async def test_a_client_that_stops_reading_pauses_the_upstream_and_is_dropped_in_the_end(rig):
    rig.start(timeouts=Timeouts(silence_s=10, stalled_client_s=100))
    wire, call = await begun(rig)
    wire.transport.pauseProducing()
    hose = Firehose(call.request, 60_000_000)
    (channel,) = rig.service.site.channels
    await until(lambda: channel.transport.producerPaused and hose.paused)
    rig.clock.advance(99)  # the upstream's silence is the client's doing
    assert rig.logged() == []
    rig.clock.advance(1)
    assert (await rig.settled())["outcome"] == "client_stalled"
    await until(lambda: call.closed)
    assert hose.written < 30_000_000


@ensureDeferred
async def test_a_client_that_reads_again_gets_the_rest(rig):
    rig.start()
    wire, call = await begun(rig)
    wire.transport.pauseProducing()
    hose = Firehose(call.request, 12_000_000)
    (channel,) = rig.service.site.channels
    await until(lambda: channel.transport.producerPaused)
    wire.transport.resumeProducing()
    assert (await wire.reply()).body == START + DELTA * (hose.written // len(DELTA)) + END


@ensureDeferred
async def test_requests_on_one_connection_are_answered_in_turn(rig):
    rig.start()
    wire = await rig.connect(message(headers={"connection": None}) + message())
    for _ in range(2):
        (await rig.call()).answer()
    await until(lambda: wire.closed)
    assert wire.data.count(b"HTTP/1.1 200") == wire.data.count(b'"message_stop"') == 2


@ensureDeferred
async def test_stopping_lets_open_streams_finish_and_closes_idle_connections(rig):
    rig.start()
    idle = await rig.connect(message(b"", "/permafrost/ready", "GET", headers={"connection": None}))
    await until(lambda: b'"ready": true' in idle.data)
    wire, call = await begun(rig)
    service, rig.service = rig.service, None
    stopped = service.stopService()
    await until(lambda: idle.closed)
    assert not stopped.called
    call.answer(END)
    assert (await wire.reply()).body == START + END
    await stopped
    assert (await rig.settled())["outcome"] == "ok"


@ensureDeferred
async def test_streams_that_outlast_the_drain_are_told_so_and_booked(rig):
    rig.start()
    wire, call = await begun(rig)
    service, rig.service = rig.service, None
    stopped = service.stopService()
    await until(lambda: service.site.draining)
    rig.clock.advance(60)
    assert b"overloaded_error" in await partial(wire)
    await stopped
    await until(lambda: call.closed)
    line = await rig.settled()
    assert (line["outcome"], line["hit"], line["estimated"]) == ("shutdown", 1280, True)


@ensureDeferred
async def test_nothing_is_appended_to_half_an_event(rig):
    rig.start()
    wire, call = await begun(rig, START + DELTA[:60])
    call.request.loseConnection()
    assert await partial(wire) == START + DELTA[:60]


@pytest.mark.parametrize(
    ("headers", "body"),
    [(b"", WHOLE[:20]), (b"Content-Encoding: gzip\r\n", gzip.compress(WHOLE, mtime=0)[:30])],
)
@ensureDeferred
async def test_half_a_reply_that_ends_by_closing_is_a_failure(rig, headers, body):
    rig.start()
    wire = await rig.send(ask(stream=False))
    transport = (await rig.call()).request.transport
    transport.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n%b\r\n%b" % (headers, body))
    transport.loseConnection()
    await partial(wire)
    assert (await rig.settled())["outcome"] == "upstream_failed"


@ensureDeferred
async def test_a_request_that_the_upstream_held_for_a_while_is_not_sent_twice(rig):
    rig.start()
    await rig.exchange()
    wire = await rig.send()
    call = await rig.call()
    rig.clock.advance(3)
    call.request.loseConnection()
    assert (await wire.reply()).status == 502
    assert (rig.upstream.count, (await rig.settled(2))["estimated"]) == (2, True)


class HangsUp(Protocol):
    def dataReceived(self, data):
        self.transport.abortConnection()


@ensureDeferred
async def test_an_upload_that_fails_costs_nothing_and_its_body_is_freed_at_once(rig):
    port = rig.listen(Factory.forProtocol(HangsUp))
    rig.start(upstream={"url": f"http://127.0.0.1:{port}"})
    rig.part("RunningTotals").accept((await rig.view("stats")).json()["key"])
    body = ask(messages=[{"role": "user", "content": "x" * 20_000_000}])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            assert (await (await rig.send(body)).reply()).status == 502
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 5_000_000
    assert await rig.metric("cost_usd_total") == 0


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
@ensureDeferred
async def test_a_reply_that_unpacks_to_a_flood_is_cut(rig, name, pack):
    rig.start()
    await rig.send()
    (await rig.call()).answer(pack(b"\n" * 60_000_000), headers={"content-encoding": name})
    assert (await rig.settled())["outcome"] == "upstream_failed"
