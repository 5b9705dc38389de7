"""Shorter ways through Twisted for the events of a stream, which are most of the work.

docs/measurements.md says what they save. They use Twisted's private names, so pyproject.toml
bounds its version, and the tests hold them to the results of Twisted's own code.
"""

import select
from collections.abc import Iterable
from typing import Any

from twisted.internet import tcp
from twisted.internet.defer import Deferred
from twisted.internet.main import CONNECTION_DONE, CONNECTION_LOST
from twisted.protocols.tls import TLSMemoryBIOFactory, TLSMemoryBIOProtocol
from twisted.web._newclient import HTTP11ClientProtocol, Request
from twisted.web.client import HTTPConnectionPool, _HTTP11ClientFactory
from twisted.web.http import _ChunkedTransferDecoder
from twisted.web.iweb import IResponse

from permafrost.transport.bypass import Bypass, whole_chunks

READ_BYTES = 256 * 1024  # `bufferSize` is also how much may wait to be sent, so that stays

_EVENTS_AT_ONCE = 32  # epoll gives the rest their turn next
_LONGEST_POLL_S = 3600
_SCRATCH = memoryview(bytearray(64 * 1024))


class WholeChunks(_ChunkedTransferDecoder):
    """Hands on the whole chunks of one read together."""

    @property
    def is_between_chunks(self) -> bool:
        return self.state == "CHUNK_LENGTH" and not self._buffer

    def dataReceived(self, data: bytes) -> None:
        if self.is_between_chunks:
            content, data = whole_chunks(data)
            if content:
                self.dataCallback(content)
        if data:
            super().dataReceived(data)


class ClientProtocol(HTTP11ClientProtocol):
    """Offers each read that begins with a chunk to the `bypass` of whoever reads the reply."""

    _bypass: Bypass | None = None

    def request(self, request: Request) -> Deferred[IResponse]:
        response = super().request(request)
        parser: Any = self._parser
        if parser:
            parser._transferDecoders = {b"chunked": WholeChunks}
        return response

    def dataReceived(self, bytes: bytes) -> None:
        if self._bypass is not None and self._bypass.take(bytes):
            return
        self._bypass = None
        super().dataReceived(bytes)
        parser: Any = self._parser
        decoder = parser and parser.bodyDecoder
        if type(decoder) is WholeChunks and decoder.is_between_chunks:
            self._bypass = getattr(parser.response._bodyProtocol, "bypass", None)


class _ClientFactory(_HTTP11ClientFactory):
    noisy = False

    def buildProtocol(self, addr: object) -> ClientProtocol:
        return ClientProtocol(self._quiescentCallback)


class ClientPool(HTTPConnectionPool):
    """Its connections decode replies with WholeChunks."""

    _factory = _ClientFactory

    def _putConnection(self, key: object, connection: Any) -> None:
        """A reply can end in the very read in which it was given up, and its connection closed."""
        if not connection.transport._aborting:
            super()._putConnection(key, connection)


class EagerServer(tcp.Server):
    """Sends at once, where Twisted would ask the reactor to say when the socket has room."""

    _waiting = False

    def doRead(self) -> Any:
        try:
            data = self.socket.recv(READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return CONNECTION_LOST
        return self._dataReceived(data)

    def startWriting(self) -> None:
        self._waiting = True
        super().startWriting()

    def stopWriting(self) -> None:
        self._waiting = False
        super().stopWriting()

    def write(self, data: bytes) -> None:
        if self.connected and not (self._waiting or self.disconnecting or self._aborting):
            try:
                if (sent := self.socket.send(data)) == len(data):
                    return
                data = data[sent:]
            except OSError:
                pass  # it is full, or the fault will come again the long way
        if data:
            super().write(data)

    def writeSequence(self, iovec: Iterable[bytes]) -> None:
        self.write(b"".join(iovec))


def shorten_reads(transport: Any) -> None:
    """Twisted would allocate 64 KB for each read, though an event is a few hundred bytes."""
    connection: Any = getattr(transport, "transport", transport)  # what lies under TLS
    if type(connection) is not tcp.Client or connection._aborting:
        return
    read_into, protocol = connection.socket.recv_into, connection.protocol
    receive = getattr(protocol, "_wrappedProtocol", protocol).dataReceived  # an endpoint's wrapper

    def read() -> Any:
        try:
            size = read_into(_SCRATCH)
        except BlockingIOError:
            return None
        except OSError:
            return CONNECTION_LOST
        if not size:
            return CONNECTION_DONE
        receive(_SCRATCH[:size].tobytes())
        return None

    connection.doRead = read  # type: ignore[method-assign]


def shorten_writes(port: object) -> None:
    if type(port) is tcp.Port:
        port.transport = EagerServer
        if isinstance(port.factory, TLSMemoryBIOFactory):
            port.factory.protocol = (
                TLSMemoryBIOProtocol  # the usual one sets a timer for each event
            )


def shorten_polling(reactor: Any) -> None:
    """Polls again at once while the reactor has nothing else to do.

    It also leaves out the context that Twisted builds round every read, for its old logging.
    """
    if not isinstance(getattr(reactor, "_poller", None), getattr(select, "epoll", ())):
        return
    poll, selectables, handle = reactor._poller.poll, reactor._selectables, reactor._doReadOrWrite

    def iterate(timeout: float | None) -> None:
        while True:
            for descriptor, event in poll(timeout, _EVENTS_AT_ONCE):
                if descriptor in selectables:  # or an earlier event of this round has closed it
                    handle(selectables[descriptor], descriptor, event)
            timers = reactor._pendingTimedCalls
            if reactor._newTimedCalls or reactor.threadCallQueue or reactor._stopped or not timers:
                return
            if (timeout := min(timers[0].time - reactor.seconds(), _LONGEST_POLL_S)) <= 0:
                return

    reactor.doIteration = iterate
