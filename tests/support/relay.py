"""A loopback relay in front of the tests' PostgreSQL, which puts it at a distance."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from psycopg.conninfo import conninfo_to_dict


class Relay:
    """`trips` counts the times that a client began to speak, having been answered.

    `at_a_pause` is called wherever a client could stop: before what it sends, and amid a query.
    """

    def __init__(self, url, delay_s=0.0):
        server = conninfo_to_dict(url)
        self.delay_s, self.trips, self.at_a_pause = delay_s, 0, None
        self._path = f"{server['host']}/.s.PGSQL.5432"
        self._listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"postgresql://test@{address}/{server['dbname']}?application_name=relayed"
        _start(self._accept)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        answers, answered = SimpleQueue(), threading.Event()
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(self._path)
            _start(self._take, server, answers)
            _start(self._give, client, answers, answered)
            while data := client.recv(1 << 18):
                self.trips += answered.is_set()
                answered.clear()
                if pause := self.at_a_pause:
                    pause()
                    if data.startswith(b"Q"):
                        server.sendall(data[:-3])
                        pause()
                        data = data[-3:]
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _take(self, server, answers):
        with suppress(OSError):
            while data := server.recv(1 << 18):
                answers.put((time.monotonic() + self.delay_s, data))
        answers.put(None)

    def _give(self, client, answers, answered):
        with suppress(OSError):
            for due, data in iter(answers.get, None):
                if (left := due - time.monotonic()) > 0:
                    time.sleep(left)
                answered.set()
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


def _start(work, *values):
    threading.Thread(target=work, args=values, daemon=True).start()
