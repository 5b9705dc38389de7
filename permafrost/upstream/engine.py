"""Asks an engine what it serves."""

import json
from contextlib import suppress

from twisted.internet.interfaces import IReactorTime
from twisted.web.http_headers import Headers

from permafrost.config.schema import Timeouts
from permafrost.dialects.dialect import Json
from permafrost.dialects.refusal import Refusal
from permafrost.providers.served import KEY_ADVICE, Served, served
from permafrost.providers.settings import Upstream
from permafrost.transport.client import Connector, UpstreamFailed
from permafrost.transport.relay import read_start

MAX_REPLY_BYTES = 1024 * 1024


async def ask_engine(
    upstream: Upstream, connector: Connector, key: str, wanted: str, clock: IReactorTime
) -> Served:
    """Raises Refusal, with the cause."""
    engine = f"The engine at {upstream.shown_url}"

    async def fetch(path: str, body: Json | None) -> Json:
        headers = Headers({"content-type": ["application/json"]})
        if key:
            headers.setRawHeaders("authorization", [f"Bearer {key}"])
        method, data = (b"POST", json.dumps(body).encode()) if body else (b"GET", b"")
        try:
            url = (upstream.root + path).encode()
            response = await connector.send(method, url, headers, data, lambda: None)
        except UpstreamFailed as failure:
            raise Refusal(502, f"{engine} does not answer. {failure.message}") from None
        reply = await read_start(response, MAX_REPLY_BYTES, clock, Timeouts())
        with suppress(ValueError, RecursionError):
            if response.code == 200 and isinstance(found := json.loads(reply), dict):
                return found
        if response.code == 503:
            raise Refusal(503, f"{engine} is still loading its model. Try again soon.")
        if response.code in (401, 403):
            raise Refusal(502, f"{engine} {'refused the' if key else 'wants a'} key. {KEY_ADVICE}")
        if body and response.code == 404:
            raise Refusal(404, f"{engine} has no model named {wanted[:128]!a}.")
        advice = f"Check that it is {upstream.provider}, and that the URL is its root."
        raise Refusal(502, f"{engine} gave no usable answer (status {response.code}). {advice}")

    return await served(upstream.profile, wanted, fetch)
