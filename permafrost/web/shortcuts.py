"""Two shorter ways through Twisted for the events of a stream, which are most of the work.

Both step aside for anything but the usual case. The tests hold them to Twisted's own results.
"""

from collections.abc import Iterable
from typing import Any

from twisted.internet import tcp
from twisted.internet.main import CONNECTION_LOST
from twisted.web._newclient import HTTPClientParser
from twisted.web.http import _ChunkedTransferDecoder

READ_BYTES = 256 * 1024  # `bufferSize` is also how much may wait to be sent, so it stays


class WholeChunks(_ChunkedTransferDecoder):
    """Hands on the whole chunks of one read together."""

    def dataReceived(self, data: bytes) -> None:
        if self.state == "CHUNK_LENGTH" and not self._buffer:
            parts = data.split(b"\r\n")
            whole = (len(parts) - 1) // 2 * 2
            if whole and not parts[whole - 1]:  # the last chunk, which is empty
                whole -= 2
            pieces = parts[1:whole:2]
            sizes = map(b"%x".__mod__, map(len, pieces))
            if pieces and all(pieces) and [*sizes] == [*map(bytes.lower, parts[:whole:2])]:
                self.dataCallback(b"".join(pieces))
                data = b"\r\n".join(parts[whole:])
        if data:
            super().dataReceived(data)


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
        if data and self.connected and not (self._waiting or self.disconnecting or self._aborting):
            sent = self.writeSomeData(data)
            if isinstance(sent, int):  # an error will come again when the rest is tried
                if sent == len(data):
                    return
                data = data[sent:]
        super().write(data)

    def writeSequence(self, iovec: Iterable[bytes]) -> None:
        self.write(b"".join(iovec))


def shorten_replies() -> None:
    decoders: Any = HTTPClientParser._transferDecoders
    decoders[b"chunked"] = WholeChunks


def shorten_writes(port: object) -> None:
    if type(port) is tcp.Port:
        port.transport = EagerServer
