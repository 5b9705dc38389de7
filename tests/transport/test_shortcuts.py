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


def test_a_read_needs_no_log_context_and_one_closed_in_the_same_round_is_passed_over():
    reactor = pytest.importorskip("twisted.internet.epollreactor").EPollReactor()
    one, other = socket.socketpair()
    seen = []

    class Reader:
        def __init__(self, end):
            self.fileno = end.fileno
            end.send(b"x")

        def logPrefix(self):
            seen.append("asked for a prefix")

        def doRead(self):
            seen.append("read")
            reactor.removeAll()

    with one, other, closing(reactor._poller):
        shorten_polling(reactor)
        reactor.addReader(Reader(one))
        reactor.addReader(Reader(other))
        reactor.doIteration(None)
        reactor.waker.connectionLost(None)
    assert seen == ["read"]
