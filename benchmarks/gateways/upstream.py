"""The provider for the benchmark. It parses no prompt, so that it takes little of the machine.

Every reply is 200 events. A POST to /pace sets the seconds between them. The arguments are a port,
and for TLS a certificate and its key.
"""

import asyncio
import ssl
import sys

from aiohttp import web

from permafrost.emulator.wire import event

EVENTS = 200


def _events(size):
    usage = {"input_tokens": 800, "cache_read_input_tokens": size // 4, "output_tokens": 0}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "deepseek-flash"}
    yield event({"type": "message_start", "message": message | {"content": [], "usage": usage}})
    yield from _MIDDLE
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": usage | {"output_tokens": EVENTS}}
    yield event({"type": "message_delta", **ending})
    yield event({"type": "message_stop"})


def _block(kind, **fields):
    return event({"type": f"content_block_{kind}", "index": 0, **fields})


_MIDDLE = [
    _block("start", content_block={"type": "text", "text": ""}),
    *[_block("delta", delta={"type": "text_delta", "text": "word "})] * (EVENTS - 5),
    _block("stop"),
]


class Upstream:
    pace_s = 0.0

    async def set_pace(self, request):
        self.pace_s = float(await request.text())
        return web.Response()

    async def reply(self, request):
        size = 0
        async for data in request.content.iter_any():
            size += len(data)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        if pace_s := self.pace_s:
            for chunk in _events(size):
                await response.write(chunk)
                await asyncio.sleep(pace_s)
        else:  # still a chunk for each event, but in one write
            request.transport.write(b"".join(b"%x\r\n%b\r\n" % (len(e), e) for e in _events(size)))
        return response


if __name__ == "__main__":
    upstream, app = Upstream(), web.Application()
    app.add_routes([web.post("/pace", upstream.set_pace), web.post("/v1/messages", upstream.reply)])
    tls = None
    if sys.argv[2:]:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(*sys.argv[2:])
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        ssl_context=tls,
        backlog=4096,
        access_log=None,
        print=None,
        handler_cancellation=True,
    )
