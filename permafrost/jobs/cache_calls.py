"""The calls to Gemini that make, find, renew and delete a cache object."""

import re
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.web.http_headers import Headers

from permafrost.dialects.refusal import Refusal
from permafrost.state.live_config import LiveConfig
from permafrost.transport.client import UpstreamFailed
from permafrost.transport.relay import read_start
from permafrost.upstream import headers
from permafrost.upstream.headers import Envelope
from permafrost.warmth.cache_objects import CacheObject

CALL_S = 60
MAX_PAGES = 100
AS_THE_SERVICE = Envelope(b"", Headers({"content-type": ["application/json"]}))

_ALL = "cachedContents"
_NAME = re.compile(r"cachedContents/[\w-]{1,200}", re.ASCII)
_MAX_REPLY_BYTES = 1024 * 1024


class Declined(Refusal):
    """The provider said no, so it has done nothing."""


class _Counts(msgspec.Struct):
    totalTokenCount: int = 0


class Made(msgspec.Struct):
    name: str
    displayName: str = ""
    usageMetadata: _Counts = msgspec.field(default_factory=_Counts)


class _Page(msgspec.Struct):
    cachedContents: list[Made] = []
    nextPageToken: str = ""


@dataclass
class CacheCalls:
    """`access` has a developer's own key. Each call raises Refusal, TimeoutError or DecodeError."""

    live: LiveConfig
    clock: IReactorTime

    async def make(self, planned: CacheObject, text: bytes, ttl: int, access: Envelope) -> Made:
        """The object is labelled with the plan's name, by which `find` knows it."""
        body = text[:-1] + b',"displayName":"%s","ttl":"%ds"}' % (planned.name.encode(), ttl)
        reply = await self._call(b"POST", _ALL, planned, access, body)
        made = msgspec.json.decode(reply, type=Made)
        if not _NAME.fullmatch(made.name):
            raise Refusal(502, "the provider gave a cache object no usable name")
        return made

    async def find(self, planned: CacheObject, access: Envelope) -> Made | None:
        asked = {"pageSize": "1000"}
        for _ in range(MAX_PAGES):
            reply = await self._call(b"GET", _ALL, planned, access, query=urlencode(asked))
            page = msgspec.json.decode(reply, type=_Page)
            for made in page.cachedContents:
                if made.displayName == planned.name and _NAME.fullmatch(made.name):
                    return made
            if not page.nextPageToken:
                return None
            asked["pageToken"] = page.nextPageToken
        raise Refusal(502, "the provider's list of cache objects is too long")

    async def renew(self, cached: CacheObject, ttl: int, access: Envelope) -> None:
        await self._call(b"PATCH", cached.name, cached, access, b'{"ttl":"%ds"}' % ttl)

    async def delete(self, cached: CacheObject, access: Envelope) -> None:
        await self._call(b"DELETE", cached.name, cached, access)

    async def _call(
        self,
        method: bytes,
        path: str,
        cached: CacheObject,
        access: Envelope,
        body: bytes = b"",
        query: str = "",
    ) -> bytes:
        setup = self.live.setup
        upstream = setup.config.upstreams.get(cached.upstream)
        secret = upstream.credentials.get(cached.credential, "") if upstream else ""
        if upstream is None or (cached.payer == "org" and not secret):
            raise Declined(409, "a cache object's upstream or credential has left the config")
        parts = query.encode(), b"" if secret else headers.key_in(access.query)
        url = upstream.url_of("gemini", f"/v1beta/{path}").encode()
        url += b"?" + b"&".join(filter(None, parts)) if any(parts) else b""
        sent = headers.for_upstream(access.headers, None, secret or None, upstream.profile)

        async def call() -> bytes:
            connector = setup.connectors[cached.upstream]
            response = await connector.send(method, url, sent, body, lambda: None, dropped)
            reply = await read_start(response, _MAX_REPLY_BYTES, self.clock, setup.config.timeouts)
            if response.code >= 300 and not (method == b"DELETE" and response.code in (403, 404)):
                failure = Declined if response.code < 500 else Refusal
                raise failure(
                    502, f"{method.decode()} of a cache object got status {response.code}"
                )
            return reply

        def dropped() -> None:
            if method == b"POST":  # to send it again could make a second object
                raise UpstreamFailed(
                    502, "the connection was lost as a cache object was made", True
                )

        return await Deferred.fromCoroutine(call()).addTimeout(CALL_S, self.clock)
