"""A large answer of our own, made a piece at a time and no faster than its client reads it."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IPushProducer
from zope.interface import implementer

from permafrost.dialects.refusal import Refusal
from permafrost.transport.listener import Request

PIECE_BYTES = 256 * 1024

Piece = tuple[bytes, bool]  # and whether it is the last
InThread = Callable[[Callable[[], Piece]], Awaitable[Piece]]


@implementer(IPushProducer)
class _Valve:
    def __init__(self) -> None:
        self.reopened: Deferred[None] | None = None

    def pauseProducing(self) -> None:
        self.reopened = self.reopened or Deferred()

    def resumeProducing(self) -> None:
        waiting, self.reopened = self.reopened, None
        if waiting and not waiting.called:
            waiting.callback(None)

    def stopProducing(self) -> None:
        """The loss of the connection cancels the handler."""


async def answer_in_pieces(
    request: Request, parts: Iterator[bytes], in_thread: InThread, content_type: str
) -> None:
    """Each piece is a job of its own, so other work for that thread gets its turn in between.

    A failure after the first piece cuts the connection, so that no part passes for the whole.
    """
    piece, is_last = await in_thread(partial(_next_piece, parts))
    if is_last:
        request.answer(200, piece, content_type)
        return
    request.hold(len(piece))
    request.setHeader("content-type", content_type)
    request.setHeader("cache-control", "no-store")
    request.registerProducer(valve := _Valve(), True)
    try:
        while not is_last:
            request.write(piece)
            await _until_read(request, valve)
            piece, is_last = await in_thread(partial(_next_piece, parts))
    except Exception:
        if not request.gone:
            request.gone = True
            request.channel.abort()
        raise
    request.unregisterProducer()
    request.write(piece)
    request.finish()


async def _until_read(request: Request, valve: _Valve) -> None:
    if valve.reopened:
        try:
            await valve.reopened.addTimeout(
                request.site.timeouts.stalled_client_s, request.site.clock
            )
        except defer.TimeoutError:
            raise Refusal(408, "The client stopped reading the answer.") from None


def _next_piece(parts: Iterator[bytes]) -> Piece:
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            return bytes(piece), False
    return bytes(piece), True
