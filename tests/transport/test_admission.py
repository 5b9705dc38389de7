"""What is refused, how soon, and that the refusal can be read."""

import gzip
import zlib
from itertools import pairwise

import pytest
import zstandard
from pytest_twisted import ensureDeferred

from permafrost.config.schema import MIB, Limits
from permafrost.warmth.settings import Coalesce
from tests.support.prompts import of_size
from tests.support.rig import ask, message, until

SMALL = Limits(body_mib=1, buffered_mib=1)
CHUNKED = {"content-length": None, "transfer-encoding": "chunked"}


def chunked(data):
    return b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)


async def refusal(wire):
    reply = await wire.reply()
    body = reply.json()
    assert body["type"] == "error"
    return reply.status, body["error"]["type"], body["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "path"),
    [
        ({}, "/v1/messages"),
        ({"authorization": "Bearer "}, "/v1/messages"),
        ({"authorization": "Bearer pf-abc"}, "/v1/messages"),
        ({"authorization": "Bearer sk-own", "x-api-key": "pf-abc"}, "/v1/messages"),
        ({"x-api-key": "sk-own"}, "/v1/messages?key=pf-abc"),
    ],
)
@ensureDeferred
async def test_a_request_with_no_usable_key_is_refused_before_its_body(rig, headers, path):
    rig.start()
    headers = headers | {"content-length": "1000", "expect": "100-continue"}
    wire = await rig.send(b"", path, key=None, headers=headers)
    await until(lambda: wire.data.endswith(b"}}"))
    assert wire.data.startswith(b"HTTP/1.1 401")
    assert (b"100 Continue" in wire.data, b"X-Should-Retry: false" in wire.data) == (False, True)
    rig.clock.advance(10)
    assert (await refusal(wire))[:2] == (401, "authentication_error")
    assert (rig.upstream.count, len(rig.logged())) == (0, 1)


@pytest.mark.parametrize("route", ["stats", "doctor", "notes", "recording"])
@ensureDeferred
async def test_loopback_grants_nothing(rig, route):
    rig.start()
    assert (await rig.view(route, key=None)).status == 401


@ensureDeferred
async def test_health_and_readiness_need_no_key(rig):
    rig.start()
    health = (await rig.view("health", key=None)).json()
    assert (health["ok"], health["mode"], health["port"]) == (True, "aggressive", rig.port)
    assert health["upstream"] == f"{rig.url}/anthropic"
    assert (await rig.view("ready", key=None)).json() == {"ready": True, "store": "ok"}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/metrics", 404),
        ("POST", "/v1/messages/../../user/balance", 404),
        ("GET", "/v1/messages", 405),
        ("GET", "/permafrost/forget", 405),
    ],
)
@ensureDeferred
async def test_other_routes_are_not_forwarded(rig, method, path, status):
    rig.start()
    assert (await refusal(await rig.send(b"", path, method)))[0] == status
    assert rig.upstream.count == 0


@ensureDeferred
async def test_a_declared_size_over_48_mib_is_refused_at_once(rig):
    rig.start()
    wire = await rig.send(b"", headers={"content-length": str(48 * MIB + 1)})
    await until(lambda: b"larger than 48 MiB" in wire.data)
    assert wire.data.startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("headers", "pack"),
    [
        ({}, bytes),
        (CHUNKED, chunked),
        ({"content-encoding": "gzip"}, gzip.compress),
        ({"content-encoding": "deflate"}, zlib.compress),
        ({"content-encoding": "ZSTD"}, zstandard.compress),
    ],
)
@ensureDeferred
async def test_the_size_limit_holds_from_both_sides_however_the_body_is_sent(rig, headers, pack):
    rig.start(limits=Limits(body_mib=1), mode="off")
    call = await rig.exchange(pack(of_size(MIB)), headers=headers)
    assert (call.body, call.header("content-encoding")) == (of_size(MIB), None)
    assert (await rig.settled())["hit"] == 1280
    for size in (MIB + 1, 8 * MIB):
        wire = await rig.send(pack(of_size(size)), headers=headers)
        assert (await refusal(wire))[:2] == (413, "request_too_large")
    assert await rig.metric("buffered_bytes") == 0


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"[]", {}, 400, "not a JSON object"),
        (b"", {}, 400, "not a JSON object"),
        (b'{"model": "x", ', {}, 400, "truncated"),
        (b'{"a":' + b"[" * 200_000 + b"]" * 200_000 + b"}", {}, 400, "nested too deeply"),
        (b"{}", {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (b"{}", {"content-encoding": "br"}, 415, "Content-Encoding"),
        (b"{}", {"x-permafrost-mode": "aggressive"}, 400, "can only be `off`"),
    ],
    ids=lambda value: repr(value)[:20],
)
@ensureDeferred
async def test_bad_input_gets_an_error_that_names_the_cause(rig, body, headers, status, cause):
    rig.start()
    got, kind, text = await refusal(await rig.send(body, headers=headers))
    assert (got, kind, cause in text) == (status, "invalid_request_error", True)
    assert rig.upstream.count == 0


@pytest.mark.parametrize(
    "body",
    [
        ask(tools=["Bash"]),
        ask(messages="hello"),
        ask(messages=[{"role": "user", "content": 5}]),
        ask(system=[1] * 1_000_002),
        b"{}",
    ],
    ids=lambda value: repr(value)[-30:],
)
@ensureDeferred
async def test_a_shape_that_only_the_provider_can_judge_goes_as_it_came_and_is_metered(rig, body):
    rig.start()
    assert (await rig.exchange(body)).body == body
    assert (await rig.settled())["hit"] == 1280


@ensureDeferred
async def test_large_and_small_chunks_of_a_body_keep_their_order(rig):
    rig.start(mode="off")
    body = ask(system=" ".join(map(str, range(30_000))))
    parts = [
        body[a:b] for a, b in pairwise([0, 10, 25, 40_000, 40_007, 120_000, len(body) - 3, None])
    ]
    framed = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])
    assert (await rig.exchange(framed, headers=CHUNKED)).body == body


@ensureDeferred
async def test_headers_travel_as_bytes(rig):
    rig.start()
    wire = await rig.send(
        headers={"x-note": "caf\xc3\xa9 \xff", "x-claude-code-session-id": "\xe9"}
    )
    call = await rig.call()
    assert call.header("x-note") == b"caf\xc3\xa9 \xff"
    call.answer(headers={"x-back": b"\xfe\xe9"})
    assert (await wire.reply()).headers["x-back"] == "\xfe\xe9"


@ensureDeferred
async def test_a_form_content_type_is_not_parsed(rig):
    rig.start(mode="off")
    call = await rig.exchange(headers={"content-type": "multipart/form-data"})
    assert call.body == ask()


@pytest.mark.parametrize(
    ("start", "seconds", "part"),
    [
        (b"POST /v1/mess", 30, "headers"),
        (b"POST /v1/messages HTTP/1.1\r\nX-Slow: ", 30, "headers"),
        (message(b"", headers={"content-length": "1000"}), 300, "body"),
    ],
)
@ensureDeferred
async def test_a_slow_drip_meets_a_deadline(rig, start, seconds, part):
    rig.start()
    wire = await rig.connect(start)
    await until(lambda: any(not channel.idle for channel in rig.service.site.channels))
    for _ in range(2):
        assert not wire.data
        wire.transport.write(b"a")
        await rig.view("health")
        rig.clock.advance(seconds / 2)
    status, _, text = await refusal(wire)
    assert (status, part in text) == (408, True)


@ensureDeferred
async def test_a_connection_that_says_nothing_is_closed(rig):
    rig.start()
    wire = await rig.connect()
    await until(lambda: rig.service.site.channels)
    rig.clock.advance(120)
    await until(lambda: wire.closed)
    assert wire.data == b""


@ensureDeferred
async def test_waiting_bodies_are_bounded_and_freed_when_the_reply_begins(rig):
    rig.start(limits=SMALL, coalesce=Coalesce(enabled=False))
    first = await rig.send(of_size(700_000))
    call = await rig.call()
    reply = await (await rig.send(of_size(700_000))).reply()
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    call.begin()
    await until(lambda: first.data)
    await rig.exchange(of_size(700_000))


@ensureDeferred
async def test_a_client_that_leaves_in_mid_upload_frees_its_bytes(rig):
    rig.start()
    wire = await rig.send(b"x" * 500, headers={"content-length": "1000"})
    await until(lambda: rig.service.site.buffered == 500)
    wire.transport.abortConnection()
    assert (await rig.settled())["outcome"] == "client_left"
    assert await rig.metric("buffered_bytes") == 0


@ensureDeferred
async def test_counting_tokens_has_a_rate_limit_for_each_key(rig):
    rig.start(limits=Limits(count_tokens_per_minute=2))
    path = "/v1/messages/count_tokens"
    for _ in range(2):
        await rig.exchange(path=path)
    reply = await (await rig.send(path=path)).reply()
    assert (reply.status, reply.headers["retry-after"]) == (429, "30")
    await rig.exchange(path=path, key="sk-other")
    await rig.exchange()
    rig.clock.advance(30)
    await rig.exchange(path=path)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"NOT HTTP\r\n\r\n", 400),
        (message(b"zz\r\n", headers=CHUNKED), 400),
        (message(headers={"x-long": "x" * 70_000}), 431),
    ],
    ids=["line", "chunk", "header"],
)
@ensureDeferred
async def test_what_is_not_valid_http_is_refused_and_logged(rig, data, status):
    rig.start()
    assert (await (await rig.connect(data)).reply()).status == status
    assert [(line["status"], line["outcome"]) for line in rig.logged()] == [(status, "refused")]


@ensureDeferred
async def test_a_blank_line_after_a_request_starts_no_other(rig):
    rig.start()
    wire = await rig.connect(message(headers={"connection": None}) + b"\r\n")
    (await rig.call()).answer()
    await until(lambda: wire.data.endswith(b"0\r\n\r\n"))
    rig.clock.advance(31)
    assert (len(rig.logged()), wire.closed) == (1, False)


@ensureDeferred
async def test_a_head_that_fits_no_context_window_goes_as_it_came(rig):
    rig.start()
    assert (await rig.exchange(of_size(5 * MIB))).body == of_size(5 * MIB)
