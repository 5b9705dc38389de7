"""The probe finds an engine's grain, and what its template does with a late system turn."""

import json
from decimal import Decimal
from os.path import commonprefix

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.web.resource import Resource
from twisted.web.server import Site

from permafrost.probe.client import TIMEOUTS, DirectLine, ProbeClient
from permafrost.probe.findings import Findings
from permafrost.probe.requests import Requests
from permafrost.probe.run import investigate
from permafrost.providers.prices import FREE
from permafrost.providers.settings import Upstream
from permafrost.transport.client import Connector


class BlockCache(Resource):
    """A word is a token. As vLLM does, it leaves out a count of zero."""

    isLeaf = True

    def __init__(self, late, counts):
        super().__init__()
        self.late, self.counts, self.seen = late, counts, [[]]

    def render(self, request):
        body = json.load(request.content)
        turns = body.get("messages") or body["input"]
        if turns[-1]["role"] == "system":
            if self.late == "refused":
                request.setResponseCode(500)
                return b"{}"
            moved = {"hoisted": [turns[0], turns[-1], *turns[1:-1]], "dropped": turns[:-1]}
            turns = moved.get(self.late, turns)
        prompt = " ".join(turn["content"] for turn in turns).split()
        shared = (commonprefix([prompt, seen]) for seen in self.seen)  # noqa: RUF071 (no paths)
        hit = max(map(len, shared)) // 16 * 16
        self.seen.append(prompt)
        details = {"cached_tokens": hit} if hit and self.counts else None
        if "input" in body:
            usage = {"input_tokens": len(prompt), "input_tokens_details": details}
            last = {"type": "response.completed", "response": {"usage": usage}}
        else:
            usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": details}
            last = {"choices": [{"finish_reason": "stop"}], "usage": usage}
        return f"data: {json.dumps(last)}\n\n".encode()


@pytest.mark.parametrize(
    ("dialect", "late", "counts", "expected"),
    [
        ("chat", "kept", True, (True, 16, 16, "kept")),
        ("responses", "hoisted", True, (True, 16, 16, "hoisted")),
        ("chat", "dropped", False, (None, None, None, "dropped")),
        ("chat", "refused", False, (None, None, None, "refused")),
        ("chat", "hoisted", False, (None, None, None, None)),
    ],
)
@ensureDeferred
async def test_what_it_finds(rig, dialect, late, counts, expected):
    async def sleep(seconds):
        rig.clock.advance(seconds)

    port, found = rig.listen(Site(BlockCache(late, counts))), Findings()
    upstream = Upstream("vllm", f"http://127.0.0.1:{port}", dialects=(dialect,))
    connector = Connector(reactor, rig.clock, upstream, TIMEOUTS, {})
    requests = Requests(upstream.profile, "qwen")
    line = DirectLine(connector, upstream, ("", None))
    client = ProbeClient(line, upstream, requests, FREE, Decimal(0), rig.clock, sleep)
    await investigate(client, None, found, list)
    await connector.close()
    assert (found.caches, found.grain, found.unit_interval, found.late_system_turn) == expected
    assert (found.gives_counts, found.stopped) == (counts, None)
