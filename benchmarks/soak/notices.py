"""A webhook that keeps the notices, and the check that each came once."""

import time
from collections import Counter, defaultdict

from aiohttp import web

from tests.support.processes import free_port

_MOMENT_S = 1  # between sending a message and recording that


class Receiver:
    def __init__(self):
        self.port, self.arrivals = free_port(), defaultdict(list)

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._receive))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _receive(self, request):
        for line in (await request.json())["message"].splitlines():
            self.arrivals[line].append(time.monotonic())
        return web.Response(text="ok")

    def check(self, listed, expiring, kills):
        """The manual has one exception: a message that a kill catches goes again in 10 minutes."""
        faults = Counter()
        for times in self.arrivals.values():
            for at in times[:-1]:
                faults["a notice came twice"] += not any(abs(at - k) < _MOMENT_S for k in kills)
        waiting = [n["text"] for n in listed if n["deliveries"][0]["state"] == "waiting"]
        for name in expiring:
            told = any(f" of {name} " in line for line in (*self.arrivals, *waiting))
            faults["a notice never came"] += not told
        rounds = {notice["at"] for notice in listed if notice["text"] in waiting}
        faults["notices wait that no kill explains"] += len(rounds) > len(kills)
        return +faults
