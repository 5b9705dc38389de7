"""The real service under a cap on its memory, before an upstream that a request's headers steer."""

import json
import re
import resource
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import zstandard

from permafrost.config.schema import MIB
from tests.support.processes import free_port, service
from tests.support.rig import END, START, STREAM, message

CAP = 768 * MIB
ISSUED, TOKEN = "pf-a-key-for-the-limits", "pf-admin-for-the-limits"
TRIED = set()


def tries(*rows):
    """Names the rows of docs/limits.md, or the settings in them, that a test tries."""
    TRIED.update(rows)
    return lambda test: test


def padded(size):
    """A stream of this many bytes, most of them comments."""
    lines, rest = divmod(size - len(STREAM), 1024)
    return START + (b":".ljust(1022) + b"\n\n") * lines + b"\n" * rest + STREAM[len(START) :]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.last_body = self.rfile.read(int(self.headers["content-length"]))
        asked = self.headers.get
        stream = padded(int(asked("x-size", len(STREAM))))
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
        self.server.gate.wait()
        time.sleep(float(asked("x-first-byte-s", 0)))
        with suppress(OSError):
            if asked("x-packed"):
                packed = zstandard.compress(stream)
                self.wfile.write(head + b"Content-Encoding: zstd\r\n\r\n" + packed)
                return
            self.wfile.write(head + b"\r\n" + stream.removesuffix(END))
            time.sleep(float(asked("x-silence-s", 0)))
            self.wfile.write(END)

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    """It listens at once, accepts from `start`, and answers while its `gate` is set."""

    def __init__(self, backlog=1024):
        self.request_queue_size, self.gate, self.last_body = backlog, threading.Event(), None
        self.gate.set()
        super().__init__(("127.0.0.1", 0), _Handler)

    def start(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self


class Capped:
    """A call opens a connection and writes to it."""

    def __init__(self, path, upstream, settings):
        self.path, self.upstream, self.metrics_port = path, upstream, free_port()
        self._settings = {
            "admin_token": TOKEN,
            "upstreams": {"deepseek": {"api_key": "sk-dummy"}},
            "keys": {"k": {"developer": "ana", "key": ISSUED}},
            **settings,
        }
        path.write_text(json.dumps(self._settings))

    def __call__(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), 120)
        connection.sendall(data)
        return connection

    def metric(self, name):
        with urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics") as response:
            found = re.findall(rf"\npermafrost_{name}(?:{{.*}})? (\S+)", response.read().decode())
        return sum(map(float, found))

    def buffered(self):
        return self.metric("buffered_bytes")

    def admin(self, route, body=None):
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        return answer(self(message(data, f"/permafrost/admin/{route}", method, TOKEN)))

    def reload(self, size=0, **changes):
        """Whether it takes its first config with these changes, in a file of at least that size."""
        self.path.write_text(f"{json.dumps(self._settings | changes)}\n#".ljust(size, "x"))
        return self.admin("reload", {})[0] == 200


@contextmanager
def capped_service(folder, upstream=None, **settings):
    with upstream or Upstream().start() as server:
        capped = Capped(folder / "c.yaml", server, settings)
        flags = "--config", "c.yaml", "--metrics-port", str(capped.metrics_port)
        with service(folder, f"http://127.0.0.1:{server.server_port}", *flags) as (process, base):
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
            capped.process, capped.port, capped.log = process, int(base.split(":")[2]), []
            reader = threading.Thread(target=capped.log.extend, args=[process.stdout])
            reader.start()
            yield capped
            process.terminate()
            reader.join()
        if upstream is None:
            server.shutdown()


def answer(connection):
    """The status and the body, which is None if it was cut short."""
    with closing(connection), closing(HTTPResponse(connection)) as response:
        response.begin()
        try:
            return response.status, response.read()
        except (IncompleteRead, ConnectionResetError):
            return response.status, None


def status(connection):
    code, body = answer(connection)
    assert body is not None
    return code
