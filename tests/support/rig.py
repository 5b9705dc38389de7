"""The real service on loopback, on a fake clock, between a raw client and a scripted upstream."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from http.client import HTTPResponse
from io import BytesIO

from prometheus_client.parser import text_string_to_metric_families
from twisted.internet import reactor
from twisted.internet.defer import DeferredQueue, maybeDeferred
from twisted.internet.endpoints import TCP4ClientEndpoint, connectProtocol
from twisted.internet.protocol import Protocol
from twisted.internet.task import Clock, deferLater
from twisted.logger import globalLogPublisher
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from permafrost import tap
from permafrost.config.schema import Config
from permafrost.config.sources import load
from permafrost.dialects.names import DIALECT_NAMES
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.server import Emulator
from permafrost.providers.settings import Upstream
from permafrost.store.interface import StoreError
from permafrost.store.stores import stores_for
from permafrost.transport.clocks import with_dates

KEY = "sk-test-alpha"
ORG_KEY = "sk-test-organisation"
SATURDAY = datetime(2026, 12, 26, 12, tzinfo=UTC).timestamp()
ANY_PORT = "tcp:0:interface=127.0.0.1"
PATIENCE_S = 20


def ask(**fields):
    body = {"model": "deepseek-flash", "max_tokens": 9, "stream": True}
    return json.dumps(body | {"messages": [{"role": "user", "content": "hi"}]} | fields).encode()


def event(kind, **fields):
    data = json.dumps({"type": kind, **fields}, ensure_ascii=False)
    return f"event: {kind}\ndata: {data}\n\n".encode()


COUNTS = {"input_tokens": 100, "cache_read_input_tokens": 1280, "cache_creation_input_tokens": 0}
START = event("message_start", message={"usage": COUNTS | {"output_tokens": 0}})
DELTA = event("content_block_delta", index=0, delta={"type": "text_delta", "text": "h\u00e9"})
END = event("message_delta", usage=COUNTS | {"output_tokens": 7}) + event("message_stop")
STREAM = START + DELTA + END


async def until(condition):
    """Lets the reactor run until something that is already under way has happened."""
    for _ in range(PATIENCE_S * 500):
        if result := condition():
            return result
        await deferLater(reactor, 0.002)
    raise AssertionError("it never happened")


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)


class Wire(Protocol):
    """A client that writes what it is told, and is read by the standard library's parser."""

    def __init__(self):
        self.data = b""
        self.closed = False

    def dataReceived(self, data):
        self.data += data

    def connectionLost(self, reason):
        self.closed = True

    def makefile(self, mode):
        return BytesIO(self.data)

    async def reply(self):
        """Raises IncompleteRead if the reply was cut short."""
        await until(lambda: self.closed)
        response = HTTPResponse(self)
        response.begin()
        return Reply(response.status, response.headers, response.read())


class Call:
    """One request, as the upstream got it."""

    def __init__(self, request):
        self.request = request
        self.uri = request.uri
        self.body = request.content.read()
        self.port = request.getClientAddress().port
        self.closed = False
        request.notifyFinish().addErrback(lambda _: setattr(self, "closed", True))

    def header(self, name):
        return self.request.getHeader(name.encode())

    def json(self):
        return json.loads(self.body)

    def begin(self, data=b"", status=200, headers=None):
        self.request.setResponseCode(status)
        for name, value in ({"content-type": "text/event-stream"} | (headers or {})).items():
            self.request.setHeader(name, value)
        self.request.write(data)

    def answer(self, data=STREAM, status=200, headers=None):
        self.begin(data, status, headers)
        self.request.finish()

    def error(self, status, message="no", headers=None):
        body = json.dumps({"error": {"message": message}}).encode()
        self.answer(body, status, {"content-type": "application/json"} | (headers or {}))
        return body


class Scripted(Resource):
    isLeaf = True

    def __init__(self):
        super().__init__()
        self.calls = DeferredQueue()
        self.count = 0
        self.balances = [{"currency": "USD", "total_balance": "50.00"}]
        self.balance_keys = []

    def render(self, request):
        if request.path == b"/user/balance":
            self.balance_keys.append(request.getHeader("authorization"))
            return json.dumps({"balance_infos": self.balances}).encode()
        self.count += 1
        self.calls.put(Call(request))
        return NOT_DONE_YET

    def site(self):
        return Site(self, parsePOSTFormSubmission=False)


class Rig:
    def __init__(self, folder, database=None, clock=None):
        self.folder = folder
        self.database = database
        self.stores = None
        self.clock = clock or Clock()
        self.clock.advance(0 if clock else SATURDAY)
        self.step_s = 0  # by which the wall clock has been set forward
        self.upstream = Scripted()
        self.events = []
        self.service = None
        self.url = None
        self._broken = []
        self._ports = []
        self._wires = []
        globalLogPublisher.addObserver(self.events.append)

    def listen(self, factory, tls=None):
        listen = reactor.listenSSL if tls else reactor.listenTCP
        self._ports.append(listen(0, factory, *([tls] if tls else []), interface="127.0.0.1"))
        return self._ports[-1].getHost().port

    def emulate(self, rule=None, **options):
        self.upstream = Emulator(Provider(rule or CacheRule(), **options), self.clock)
        return self.upstream

    def start(self, upstream=None, environ=None, listen=ANY_PORT, **settings):
        if upstream is None or not (upstream.get("url") or upstream.get("messages_url")):
            upstream = {"url": self.upstream_url()} | (upstream or {})
        upstreams = {"deepseek": Upstream(**upstream)}
        config = Config(listen, ANY_PORT, self.folder / "state", upstreams=upstreams, **settings)
        return self._start(lambda: config, environ)

    def write_config(self, text="", upstream=""):
        """`upstream` is more settings for the default one, which has the organisation's key."""
        upstream = upstream or f"api_key: {ORG_KEY}"
        (self.folder / "c.yaml").write_text(
            f"listen: {ANY_PORT}\nmetrics_listen: {ANY_PORT}\nstate_dir: state\n"
            f"{'' if 'time_zone' in text else 'time_zone: UTC'}\nupstreams:\n"
            f"  deepseek: {{url: '{self.upstream_url()}', {upstream}}}\n{text}"
        )

    def start_for_org(self, text="", upstream=""):
        self.write_config(text, upstream)
        return self.start_from_file()

    def start_from_file(self):
        return self._start(lambda: load({"config": str(self.folder / "c.yaml")}, {}), {})

    def upstream_url(self):
        self.url = self.url or f"http://127.0.0.1:{self.listen(self.upstream.site())}"
        return self.url

    @property
    def token(self):
        return (self.folder / "state/admin.token").read_text().strip()

    async def admin(self, route, body=None, status=200):
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        reply = await (
            await self.send(data, f"/permafrost/admin/{route}", method, self.token)
        ).reply()
        assert reply.status == status, reply.body
        found = json.loads(reply.body, parse_float=Decimal)
        return found if status == 200 else found["error"]["message"]

    async def issue(self, developer="ana", **settings):
        return (await self.admin("keys", {"developer": developer, **settings}))["key"]

    def _start(self, source, environ):
        def read():
            config = source()
            timeouts = replace(config.timeouts, lame_duck_s=0)
            return replace(config, database=self.database, timeouts=timeouts)

        self.stores = stores_for(config := read())
        for store, call in self._broken:
            self.spoil(store, call)
        clock = with_dates(self.clock, lambda: self.clock.seconds() + self.step_s)
        self.service = tap.build(config, reactor, clock, environ or {}, read, self.stores)
        self.service.privilegedStartService()
        self.service.startService()
        self.port, self.metrics_port = (port.getHost().port for port in self.service.ports)
        return self

    def part(self, kind):
        """The running service's one object of the class that has this name."""
        (found,) = (
            o
            for o in _reachable(self.service, {})
            if type(o).__name__ == kind and not type(o).__module__.endswith(("settings", "schema"))
        )
        return found

    def spoil(self, store, call, fault=None):
        """Has a store's call do this first, which by default is to fail. It lasts until `mend`."""

        def fail():
            raise StoreError("disk I/O error")

        if self.stores is None:
            self._broken.append((store, call))
            return
        real = getattr(type(getattr(self.stores, store)), call)
        target = getattr(self.stores, store)
        setattr(target, call, lambda *given: ((fault or fail)(), real(target, *given))[1])

    def mend(self, store, call):
        self._broken = []
        delattr(getattr(self.stores, store), call)

    def stop(self):
        service, self.service, self.stores = self.service, None, None
        return service.stopService()

    async def restart(self, **settings):
        await self.stop()
        self.start(**settings)

    async def close(self):
        for wire in self._wires:
            wire.transport.abortConnection()
        if self.service:
            self.service.site.abort()
            await self.stop()
        for port in self._ports:
            await maybeDeferred(port.stopListening)
        globalLogPublisher.removeObserver(self.events.append)
        assert [e["log_failure"] for e in self.events if "log_failure" in e] == []
        assert self.logged("internal_error") + self.logged("background_error") == []
        assert self.clock.getDelayedCalls() == []

    async def connect(self, data=b"", port=None):
        endpoint = TCP4ClientEndpoint(reactor, "127.0.0.1", port or self.port)
        wire = await connectProtocol(endpoint, Wire())
        self._wires.append(wire)
        wire.transport.write(data)
        return wire

    async def send(self, body=None, path="/v1/messages", method="POST", key=KEY, headers=None):
        return await self.connect(message(body, path, method, key, headers))

    async def call(self):
        return await self.upstream.calls.get().addTimeout(PATIENCE_S, reactor)

    async def exchange(self, body=None, **options):
        """A whole request that the scripted upstream answers well. Returns what it got."""
        wire = await self.send(body, **options)
        call = await self.call()
        call.answer()
        assert (await wire.reply()).body == STREAM
        return call

    async def play(self, record, **headers):
        """A whole request to the emulator. Returns its answer."""
        self.upstream.provider.script = lambda request: record.reply
        headers = dict(record.headers) | headers
        wire = await self.send(record.body.encode(), record.path, key=None, headers=headers)
        reply = await wire.reply()
        assert reply.status == 200, reply.body
        await self.pause(10)
        return self.upstream.answers[-1]

    async def quiet(self):
        await until(lambda: not any(worker.pending for worker in self.service.workers))

    async def pause(self, seconds):
        """Time passes once the stores have caught up, or their calls would seem to have hung."""
        await self.quiet()
        self.clock.advance(seconds)

    async def view(self, route, key=KEY, method="GET"):
        wire = await self.send(b"", f"/permafrost/{route}", method, key)
        return await wire.reply()

    async def scrape_with(self, token):
        wire = await self.connect(message(b"", "/metrics", "GET", token), self.metrics_port)
        return await wire.reply()

    async def scrape(self):
        config = self.service.config
        token = config.metrics.token or (config.state_dir / "metrics_token").read_text().strip()
        reply = await self.scrape_with(token)
        assert reply.status == 200, reply.body
        return reply.body.decode()

    async def metric(self, name, /, **labels):
        families = text_string_to_metric_families(await self.scrape())
        samples = [s for f in families for s in f.samples if s.name == f"permafrost_{name}"]
        assert samples, f"{name} is not exported"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def logged(self, kind="request"):
        return [e["fields"] for e in self.events if e.get("fields", {}).get("event") == kind]

    async def settled(self, count=1):
        """The log line of the latest proxied request, once there are that many."""

        def lines():
            return [line for line in self.logged() if line["route"] in DIALECT_NAMES]

        await until(lambda: len(lines()) >= count)
        assert len(lines()) == count
        return lines()[-1]


def _reachable(value, seen):
    """The product's own objects, by way of attributes, lists and bound methods."""
    value = getattr(value, "__self__", value)
    if isinstance(value, list | tuple):
        inner = value
    elif type(value).__module__.startswith("permafrost") and id(value) not in seen:
        seen[id(value)] = value
        yield value
        inner = list(getattr(value, "__dict__", {}).values())
    else:
        return
    for item in inner:
        yield from _reachable(item, seen)


def message(body=None, path="/v1/messages", method="POST", key=KEY, headers=None):
    """A header whose value is None is left out."""
    body = ask() if body is None else body
    fields = {"host": "proxy", "connection": "close", "content-length": str(len(body))}
    fields |= {"authorization": key and f"Bearer {key}"} | (headers or {})
    lines = [f"{name}: {value}" for name, value in fields.items() if value is not None]
    return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode("latin-1") + body


def key_of(session):
    return dict(session.headers())["authorization"].split()[1]
