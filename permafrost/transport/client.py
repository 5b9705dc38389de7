"""Sends a request to the provider, as far as its reply's headers."""

import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import certifi
from OpenSSL import SSL, crypto
from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.endpoints import HostnameEndpoint, wrapClientTLS
from twisted.internet.error import ConnectError, DNSLookupError
from twisted.internet.interfaces import IReactorTime, IStreamClientEndpoint
from twisted.internet.ssl import Certificate, optionsForClientTLS, trustRootFromCertificates
from twisted.python.failure import Failure
from twisted.web.client import (
    URI,
    Agent,
    RequestTransmissionFailed,
    ResponseNeverReceived,
)
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgentEndpointFactory, IBodyProducer, IResponse
from zope.interface import implementer

from permafrost.config.schema import Timeouts
from permafrost.dialects.refusal import Refusal
from permafrost.providers.settings import Upstream
from permafrost.settings.reader import ConfigError
from permafrost.transport.shortcuts import ClientPool, shorten_reads
from permafrost.transport.tunnel import Tunnel

MAX_IDLE_CONNECTIONS = 256
IDLE_CONNECTION_S = 50  # under the minute after which load balancers commonly close one
STALE_S = 2  # a connection that fails later than this was alive, and took the request

# A NAT forgets a quiet connection after as little as four minutes. macOS has the second name.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 20, "TCP_KEEPCNT": 6}
_PIECE = 256 * 1024
_PEM_END = b"-----END CERTIFICATE-----"


class UpstreamFailed(Refusal):
    """No reply came. `reached`: the provider may have got the request, and may bill it."""

    def __init__(self, status: int, message: str, reached: bool) -> None:
        super().__init__(status, message)
        self.reached = reached


class Connector:
    def __init__(
        self,
        reactor: Any,
        clock: IReactorTime,
        upstream: Upstream,
        timeouts: Timeouts,
        environ: Mapping[str, str],
    ) -> None:
        self._clock = clock
        self._timeouts = timeouts
        self._host = URI.fromBytes(upstream.base_url.encode()).netloc.rpartition(b"@")[2]
        self._endpoints = _Endpoints(reactor, clock, upstream, timeouts.connect_s, environ)
        self._pool = ClientPool(reactor)
        self._pool.maxPersistentPerHost = MAX_IDLE_CONNECTIONS
        self._pool.cachedConnectionTimeout = IDLE_CONNECTION_S
        self._pool.retryAutomatically = False
        self._pooled = Agent.usingEndpointFactory(reactor, self._endpoints, self._pool)
        unpooled = ClientPool(reactor, persistent=False)
        self.fresh_agent = Agent.usingEndpointFactory(reactor, self._endpoints, unpooled)

    def close(self) -> Deferred[Any]:
        """A stream that is still open goes on, and its connection is closed when it ends."""
        self._pool.cachedConnectionTimeout = 0
        closed: Deferred[Any] = self._pool.closeCachedConnections()
        return closed

    async def send(
        self,
        method: bytes,
        url: bytes,
        headers: Headers,
        body: bytes,
        sent: Callable[[], None],
        dropped: Callable[[], None] = lambda: None,
    ) -> IResponse:
        """Raises UpstreamFailed, or CancelledError. `sent` is called when the whole body is out.

        `dropped` is called before the request goes again, because a reused connection was lost.
        """
        headers.setRawHeaders(b"Host", [self._host])  # or they would all be copied to add it
        opened, began = self._endpoints.opened, self._clock.seconds()
        attempt = self._attempt(self._pooled, method, url, headers, _Upload(body, sent))
        reused = self._endpoints.opened == opened
        try:
            try:
                return await attempt
            except (ResponseNeverReceived, RequestTransmissionFailed):
                if not reused or self._clock.seconds() - began > STALE_S:
                    raise
            # The provider had closed the idle connection, or else it has lost the request.
            dropped()
            return await self._attempt(self.fresh_agent, method, url, headers, _Upload(body, sent))
        except (defer.CancelledError, UpstreamFailed):
            raise
        except Exception as error:
            raise _explain(error) from None

    def _attempt(
        self, agent: Agent, method: bytes, url: bytes, headers: Headers, upload: "_Upload"
    ) -> Deferred[IResponse]:
        """A cancelled request fails in several ways, by how far it had got. This makes them one."""
        producer = upload if method in (b"POST", b"PATCH") else None
        request = agent.request(method, url, headers, producer)
        result: Deferred[IResponse] = Deferred(lambda _: give_up(defer.CancelledError()))

        def give_up(error: Exception) -> None:
            failed.append(error)
            request.cancel()

        def done(outcome: IResponse | Failure) -> None:
            if timer.active():
                timer.cancel()
            if isinstance(outcome, Failure):
                upload.stopProducing()  # Twisted's objects outlive this, and would keep the body
                result.errback(failed[0] if failed else outcome)
            else:
                result.callback(outcome)

        failed: list[Exception] = []
        seconds = self._timeouts.first_byte_s
        late = f"The upstream did not answer within {seconds:g} s."
        timer = self._clock.callLater(seconds, lambda: give_up(UpstreamFailed(504, late, True)))
        request.addBoth(done)
        return result


@implementer(IBodyProducer)
class _Upload:
    """Writes a piece whenever the connection has room, and lets go of the body at the end."""

    def __init__(self, body: bytes, sent: Callable[[], None]) -> None:
        self.length = len(body)
        self._body = body
        self._sent = sent
        self._at = 0
        self._paused = False
        self._write: Callable[[bytes], None] | None = None
        self._done: Deferred[None] = Deferred(lambda _: self.stopProducing())

    def startProducing(self, consumer: Any) -> Deferred[None]:
        self._write = consumer.write
        self.resumeProducing()
        return self._done

    def pauseProducing(self) -> None:
        self._paused = True

    def resumeProducing(self) -> None:
        self._paused = False
        while self._write and not self._paused:
            if self._at >= self.length:
                self.stopProducing()
                self._sent()
                self._done.callback(None)
            else:
                self._at += _PIECE
                self._write(self._body[self._at - _PIECE : self._at])

    def stopProducing(self) -> None:
        self._write, self._body = None, b""


def check_settings(upstream: Upstream, environ: Mapping[str, str]) -> None:
    """Raises the ConfigError that connecting to this upstream would, without connecting."""
    if upstream.base_url.startswith("https:"):
        _egress_proxy(urlsplit(upstream.base_url).netloc, environ)
        _trust_root(upstream.ca_file)


def _explain(error: Exception) -> UpstreamFailed:
    """Raises an exception that is our own, since the provider is not to be blamed for it."""
    causes = list(_causes(error))
    for cause in causes:
        if type(cause).__module__ == "builtins" and not isinstance(cause, OSError | ValueError):
            raise cause
    if tls := next((cause for cause in causes if _is_tls(cause)), None):
        hint = "If it has a private certificate authority, set ca_file."
        return UpstreamFailed(502, f"TLS with the upstream failed: {tls}. {hint}", False)
    if isinstance(error, ConnectError | DNSLookupError):
        return UpstreamFailed(502, f"Cannot reach the upstream: {error}", False)
    return UpstreamFailed(502, "The upstream closed the connection without a valid reply.", True)


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    for reason in getattr(error, "reasons", ()):
        yield from _causes(reason.value)


def _is_tls(error: BaseException) -> bool:
    return isinstance(error, SSL.Error) or type(error).__module__.startswith("service_identity")


@implementer(IAgentEndpointFactory, IStreamClientEndpoint)
class _Endpoints:
    """Every URL is the one upstream's, so this is its own endpoint, and counts its connections."""

    def __init__(
        self,
        reactor: Any,
        clock: IReactorTime,
        upstream: Upstream,
        connect_s: float,
        environ: Mapping[str, str],
    ) -> None:
        self.opened = 0
        self._clock = clock
        self._connect_s = connect_s
        url = urlsplit(upstream.base_url)
        host, secure = url.hostname or "", url.scheme == "https"
        port = url.port or (443 if secure else 80)
        self._endpoint: IStreamClientEndpoint = HostnameEndpoint(reactor, host, port, connect_s)
        if secure:
            if proxy := _egress_proxy(f"{host}:{port}", environ):
                to_proxy = HostnameEndpoint(reactor, proxy.hostname or "", proxy.port or 80)
                self._endpoint = Tunnel(to_proxy, proxy, host, port)
            # Built once: a context for each connection would cost ten times the handshake.
            tls = optionsForClientTLS(host, _trust_root(upstream.ca_file))
            self._endpoint = wrapClientTLS(tls, self._endpoint)

    def endpointForURI(self, uri: URI) -> IStreamClientEndpoint:
        return self

    def connect(self, protocolFactory: Any) -> Deferred[Any]:
        def late(result: object, seconds: float) -> None:
            raise UpstreamFailed(504, f"Cannot reach the upstream within {seconds:g} s.", False)

        self.opened += 1
        connected = self._endpoint.connect(protocolFactory).addCallback(_adapt)
        return connected.addTimeout(self._connect_s, self._clock, late)


def _adapt(protocol: Any) -> Any:
    # An orderly close waits for the peer, for ever if it has stopped reading. None is needed.
    protocol.transport.loseConnection = protocol.transport.abortConnection
    protocol.transport.SEND_LIMIT = _PIECE
    with suppress(OSError):  # a connection that is already lost fails by itself
        connection = protocol.transport.socket
        shorten_reads(protocol.transport)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return protocol


def _egress_proxy(target: str, environ: Mapping[str, str]) -> SplitResult | None:
    address = environ.get("https_proxy") or environ.get("HTTPS_PROXY")
    exempt = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if not address or proxy_bypass_environment(target, {"no": exempt}):
        return None
    try:
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise ConfigError("HTTPS_PROXY must look like http://[user:password@]host:port")


def _trust_root(ca_file: Path | None) -> Any:
    path = ca_file or Path(ssl.get_default_verify_paths().cafile or certifi.where())
    try:
        blocks = path.read_bytes().split(_PEM_END)[:-1]
        certificates = [Certificate.loadPEM(block + _PEM_END) for block in blocks]
    except (OSError, crypto.Error) as error:
        raise ConfigError(f"cannot read the certificates in {path}: {error}") from None
    if not certificates:
        raise ConfigError(f"{path} holds no certificate in PEM form")
    return trustRootFromCertificates(certificates)
