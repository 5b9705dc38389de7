"""The memory of the real service, with its default settings, under three heavy loads.

Run it from the checkout: .venv/bin/python -m benchmarks.memory keys|restart|ledger [COUNT]
"""

import asyncio
import json
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from aiohttp import ClientSession, ClientTimeout, TCPConnector, web

from benchmarks import namespace
from benchmarks.gateways.traffic import Conversation
from benchmarks.gateways.upstream import Upstream
from permafrost.emulator.agent import Session, Workspace, server_tools
from tests.support.processes import BIN, ROOT, eventually, free_port

KEYS = [f"pf-benchmark-key-number-{n:04}" for n in range(300)]
TOKEN = "pf-admin-token-for-the-benchmark"
PORT, UPSTREAM = free_port(), free_port()
BASE = f"http://127.0.0.1:{PORT}"


class Provider(Upstream):
    """With a `crowd`, no reply begins until that many requests are waiting for one."""

    crowd = None

    async def reply(self, request):
        if self.crowd:
            await request.release()
            await self.crowd.wait()
        return await super().reply(request)


PROVIDER = Provider()


@contextmanager
def listening(command, port, folder):
    with (folder / "log").open("a") as log:
        process = psutil.Popen(command, env={}, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
    try:
        eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield process
    finally:
        process.terminate()
        process.wait()


def service(folder):
    config = {
        "admin_token": TOKEN,
        "upstreams": {
            "deepseek": {"messages_url": f"http://127.0.0.1:{UPSTREAM}", "api_key": "sk-dummy"}
        },
        "keys": {f"k{n}": {"developer": f"dev{n}", "key": key} for n, key in enumerate(KEYS)},
    }
    (folder / "c.yaml").write_text(json.dumps(config))
    flags = "--config", folder / "c.yaml", "--state-dir", folder / "state"
    ports = "--port", str(PORT), "--metrics-port", "0"
    return listening([BIN / "twistd", "permafrost", *flags, *ports], PORT, folder)


def tell(what, process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    kib = {line.split(":")[0]: int(line.split()[1]) for line in lines if line.startswith("Vm")}
    now, peak = (kib[name] * 1024 / 1e6 for name in ("VmRSS", "VmHWM"))
    cpu = sum(process.cpu_times()[:2])
    print(f"{what}: {now:.0f} MB, at most {peak:.0f} MB, {cpu:.1f} s of CPU", flush=True)


async def send(client, requests, at_once):
    async def in_turn():
        for headers, body in requests:
            async with client.post("/v1/messages", data=body, headers=headers) as reply:
                said = await reply.read()
                assert reply.status == 200, said

    await asyncio.gather(*(in_turn() for _ in range(at_once)))


def short_conversations(numbers):
    """Each is one request, from a folder of its own, so that no two have the same head."""
    session = Session(Workspace("WHO", "/home/WHO", "/home/WHO/shop-TALK"), "TALK", "Fix TALK.")
    session.tools += server_tools("tracker", 14)
    pattern, common = json.dumps(session.body()).encode(), Conversation(0, 1).headers
    for number in numbers:
        who, talk = number % len(KEYS), f"{number:036}"
        headers = {"x-api-key": KEYS[who], "x-claude-code-session-id": talk}
        yield (
            common | headers,
            pattern.replace(b"WHO", b"dev%d" % who).replace(b"TALK", talk.encode()),
        )


async def keys(client, folder, each=1000):
    """300 keys begin that many conversations each."""
    with service(folder) as process:
        tell("idle", process)
        step = len(KEYS) * each // 10
        for start in range(0, 10 * step, step):
            await send(client, short_conversations(range(start, start + step)), 16)
            tell(f"{start + step:,} conversations", process)


async def restart(client, folder, count=100):
    """That many conversations of 1 to 2 MB all go on at the same moment after a restart."""
    talks = [Conversation(1_000_000 + n % 5 * 250_000, 2) for n in range(count)]
    turns = [(talk.headers, iter(talk)) for talk in talks]
    for what, at_once in (("before the restart", 2), ("after it", count)):
        PROVIDER.crowd = asyncio.Barrier(count) if at_once == count else None
        with service(folder) as process:
            await send(client, ((headers, next(bodies)) for headers, bodies in turns), at_once)
            tell(what, process)


async def ledger(client, folder, rows=100_000):
    """The operator fetches that many rows, while a developer asks for their usage."""
    with service(folder):
        await send(client, short_conversations([0]), 1)
    _copy_the_row(folder / "state/accounts.db", rows)

    async def get(path, key):
        began = time.perf_counter()
        async with client.get(path, headers={"authorization": f"Bearer {key}"}) as reply:
            body = await reply.read()
            assert reply.status == 200, body
        return body, time.perf_counter() - began

    with service(folder) as process:
        tell("idle", process)
        fetching = asyncio.create_task(get(f"/permafrost/admin/ledger?limit={rows}", TOKEN))
        waits = []
        while not fetching.done():
            await asyncio.sleep(0.1)
            waits.append((await get("/permafrost/usage", KEYS[1]))[1])
        body, seconds = fetching.result()
        assert len(json.loads(body)) == rows
        tell(f"{len(body) / 1e6:.0f} MB of rows in {seconds:.1f} s", process)
        print(f"the developer's longest wait: {max(waits):.2f} s")


def _copy_the_row(path, count):
    with closing(sqlite3.connect(path)) as db, db:
        names = [column[1] for column in db.execute("PRAGMA table_info(ledger)")]
        changed = {"id": "id || n", "at": "at - n / 1e4"}
        db.execute(
            "WITH RECURSIVE counts (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counts WHERE n < ?)"
            f" INSERT INTO ledger SELECT {', '.join(changed.get(n, n) for n in names)}"
            " FROM ledger, counts",
            (count,),
        )


async def main(load, folder, *counts):
    app = web.Application()
    app.router.add_post("/v1/messages", PROVIDER.reply)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", UPSTREAM).start()
    connector = TCPConnector(limit=0, force_close=True)
    async with ClientSession(BASE, connector=connector, timeout=ClientTimeout()) as client:
        await load(client, folder, *counts)
    await runner.cleanup()


if __name__ == "__main__":
    namespace.enter()
    chosen = {"keys": keys, "restart": restart, "ledger": ledger}[sys.argv[1]]
    with TemporaryDirectory() as name:
        asyncio.run(main(chosen, Path(name), *map(int, sys.argv[2:])))
