"""The shortcuts hang on Twisted's private names, so a new Twisted could pass them by in silence."""

import socket
from contextlib import closing

import pytest
from twisted.internet.defer import succeed
from twisted.internet.protocol import Protocol
from twisted.internet.testing import MemoryReactorClock, StringTransport
from twisted.web.client import Agent

from permafrost.transport.shortcuts import ClientPool, shorten_polling


def test_the_chunks_of_one_read_arrive_as_one_piece():
    reactor, pieces = MemoryReactorClock(), []

    class Endpoint:
        def endpointForURI(self, uri):
            return self

        def connect(self, factory):
            self.protocol = factory.buildProtocol(None)
            self.protocol.makeConnection(StringTransport())
            return succeed(self.protocol)

    endpoint, reader = Endpoint(), Protocol()
    reader.dataReceived = pieces.append
    agent = Agent.usingEndpointFactory(reactor, endpoint, ClientPool(reactor))
    agent.request(b"GET", b"http://127.0.0.1/").addCallback(lambda r: r.deliverBody(reader))
    endpoint.protocol.dataReceived(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    endpoint.protocol.dataReceived(b"2\r\nab\r\n1\r\nc\r\n")
    assert pieces == [b"abc"]


@pytest.fixture
def polled():
    """A reactor that is not run, and a way to give it two sockets that stay ready to be read."""
    reactor = pytest.importorskip("twisted.internet.epollreactor").EPollReactor()
    shorten_polling(reactor)
    reactor._stopped = False
    ends = socket.socketpair()

    def when_read(act):
        for end in ends:
            end.send(b"x")
            reactor.addReader(type("Reader", (), {"fileno": end.fileno, "doRead": act})())

    with ends[0], ends[1], closing(reactor._poller):
        yield reactor, when_read
        reactor.waker.connectionLost(None)


def test_a_socket_that_was_closed_in_the_same_round_is_passed_over(polled):
    (reactor, when_read), reads = polled, []
    when_read(lambda reader: reads.append(reactor.removeAll()))
    reactor.doIteration(None)
    assert len(reads) == 1


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda reactor, timer: reactor.callLater(1, print),
        lambda reactor, timer: reactor.callFromThread(print),
        lambda reactor, timer: reactor.stop(),
        lambda reactor, timer: timer.reset(0),
    ],
)
def test_polling_goes_on_only_until_the_reactor_has_something_to_do(polled, interrupt):
    (reactor, when_read), reads = polled, []
    timer = reactor.callLater(1000, print)

    def read(reader):
        reads.append(reader)
        if len(reads) == 5:
            interrupt(reactor, timer)
        elif len(reads) > 20:
            reactor.callLater(0, print)

    when_read(read)
    reactor.doIteration(reactor.timeout())
    assert len(reads) == 6
