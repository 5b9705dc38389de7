"""Real nodes on one PostgreSQL that is 2 ms away: .venv/bin/python -m benchmarks.nodes [TRIAL ...]

It takes about three minutes, and needs Linux, PostgreSQL's server and the `bench` extra.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from multiprocessing.managers import BaseManager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import psycopg

from benchmarks import namespace
from permafrost.cli.network import call
from permafrost.emulator.agent import tool
from tests.support.cluster import TOKEN, Node, broken_prefixes, usage_in
from tests.support.offline import session
from tests.support.postgres import Server
from tests.support.processes import ROOT, emulator, eventually, free_port
from tests.support.relay import Relay

DISTANCE_S = 0.002
DEVELOPERS, TURNS = 36, 25
WARMING_S, MEASURING_S, PAUSE_S = 3, 12, 6
MOVED = 60


class Distance(Relay):
    def where(self):
        return self.url

    def trips_so_far(self):
        return self.trips


class Apart(BaseManager):
    """The relay has a process of its own, so that the load does not add to its delay."""


Apart.register("Distance", Distance)


class Cluster:
    def __init__(self, stack, database, nodes, upstream=None):
        folder = Path(stack.enter_context(TemporaryDirectory()))
        self.relay = stack.enter_context(Apart()).Distance(database, DISTANCE_S)
        self.db = stack.enter_context(psycopg.connect(database, autocommit=True))
        url = stack.enter_context((upstream or quick_upstream)(folder))
        (config := folder / "c.yaml").write_text(
            f"database: {self.relay.where()}\nadmin_token: {TOKEN}\ncoalesce: {{enabled: false}}\n"
            f"upstreams: {{deepseek: {{messages_url: '{url}', api_key: sk-dummy}}}}"
        )
        self.nodes = [
            stack.enter_context(closing(Node(folder / f"n{n}", config))) for n in range(nodes)
        ]
        for node in self.nodes:
            node.wait_until_ready()
        people = [{"developer": f"dev{n}", "team": "all", "daily_usd": 999} for n in range(MOVED)]
        self.keys = [row["key"] for row in self.admin("import", people)]

    def admin(self, route, body=None):
        url = f"http://127.0.0.1:{self.nodes[0].port}/permafrost/admin/{route}"
        data = None if body is None else json.dumps(body).encode()
        status, reply = call(url, TOKEN, 30, "POST" if data else "GET", data)
        assert status == 200, reply
        return json.loads(reply)

    def one(self, query):
        return self.db.execute(query).fetchone()[0]

    async def send(self, client, node, developer, body):
        url = f"http://127.0.0.1:{self.nodes[node].port}/v1/messages"
        headers = {"x-api-key": self.keys[developer], "content-type": "application/json"}
        async with client.post(url, data=body, headers=headers) as reply:
            return reply.status, await reply.read()


class Load:
    """Each developer stays on one node, and sends the next turn as soon as the last is answered."""

    def __init__(self, cluster):
        self.cluster, self.answered, self.is_over = cluster, [], False
        agent = session(task="Task NAME.", tools=[tool("Read")])
        self._bodies = [agent.step(0, 12).body.encode() for _ in range(TURNS)]

    async def run(self, client):
        await asyncio.gather(*(self._work(client, n) for n in range(DEVELOPERS)))

    def between(self, began, ended):
        return [(node, took) for at, node, took in self.answered if began <= at < ended]

    async def _work(self, client, developer):
        node = developer % len(self.cluster.nodes)
        for number in count():
            for body in self._bodies[: TURNS - developer % 10]:  # so that they end apart
                body = body.replace(b"Task NAME.", b"Task %d-%d." % (developer, number))
                began = time.monotonic()
                status, reply = await self.cluster.send(client, node, developer, body)
                assert status in (200, 402, 429), reply
                if status == 200:
                    self.answered.append((began, node, time.monotonic() - began))
                if self.is_over or status == 402:
                    return
                await asyncio.sleep(0.1 * (status == 429))


@contextmanager
def quick_upstream(_):
    command = [sys.executable, "-m", "benchmarks.gateways.upstream", str(port := free_port())]
    with subprocess.Popen(command, env={}, cwd=ROOT) as process:
        try:
            eventually(lambda: call(f"http://127.0.0.1:{port}/", None, 5))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def machine_ticks():
    ticks = [*map(int, Path("/proc/stat").read_text().split()[1:9])]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


def cpu_s(nodes):
    stats = (Path(f"/proc/{node.process.pid}/stat").read_text().split() for node in nodes)
    return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def bill(cluster, load):
    rows = cluster.one("SELECT count(*) FROM ledger WHERE state = 'final'")
    in_totals = cluster.one("SELECT sum(cost_micro * 1000000 + cost_pico) FROM totals")
    is_exact = in_totals == cluster.one("SELECT sum(cost) FROM ledger")
    return {"replies less rows": len(load.answered) - rows, "totals equal rows": is_exact}


async def throughput(cluster, client):
    working = asyncio.create_task((load := Load(cluster)).run(client))
    await asyncio.sleep(WARMING_S)
    began, ticks, cpu, held = time.monotonic(), machine_ticks(), cpu_s(cluster.nodes), []
    locked = "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND granted"
    while time.monotonic() < began + MEASURING_S:
        held.append(await asyncio.to_thread(cluster.one, locked))
        await asyncio.sleep(0.04)
    ended, cpu = time.monotonic(), cpu_s(cluster.nodes) - cpu
    busy, all_ = (now - then for now, then in zip(machine_ticks(), ticks, strict=True))
    load.is_over = True
    await working
    served = len(load.between(began, ended))
    return {
        "requests a second": round(served / (ended - began)),
        "nodes' CPU for each, ms": round(1000 * cpu / served, 1),
        f"busy, of {os.cpu_count()} cores": round(busy / all_, 2),
        "lock held": round(sum(held) / len(held), 2),
    } | bill(cluster, load)


async def pause(cluster, client):
    """The slowest request of the other nodes, before the pause and during it."""
    working = asyncio.create_task((load := Load(cluster)).run(client))
    await asyncio.sleep(WARMING_S + PAUSE_S)
    cluster.nodes[0].process.send_signal(signal.SIGSTOP)
    at = time.monotonic()
    await asyncio.sleep(PAUSE_S)
    cluster.nodes[0].process.send_signal(signal.SIGCONT)
    load.is_over = True
    await working
    return {
        f"slowest {when}, s": round(max(took for node, took in load.between(*span) if node), 2)
        for when, span in (("before", (at - PAUSE_S, at - 1)), ("during", (at - 1, at + PAUSE_S)))
    } | bill(cluster, load)


async def budget(cluster, client):
    cluster.admin("budgets", {"scope": "team", "name": "all", "daily_usd": "0.1"})
    await (load := Load(cluster)).run(client)
    over = cluster.one("SELECT (sum(cost) - 1e11) / max(cost) FROM ledger")
    return {"overspent, in requests": round(float(over), 2)} | bill(cluster, load)


async def lone(cluster, client):
    """With the save of its snapshot. What an idle node does in the same time is taken off."""

    async def trips_in(seconds, body=None):
        before, began = cluster.relay.trips_so_far(), time.monotonic()
        assert not body or (await cluster.send(client, 0, 0, body))[0] == 200
        await asyncio.sleep(began + seconds - time.monotonic())
        return cluster.relay.trips_so_far() - before

    agents = [session(name=f"s{n}", task=f"Task {n}.") for n in range(6)]
    turns = [[agent.step(0).body.encode() for agent in agents] for _ in range(3)]
    await trips_in(1, turns[0][0])
    idle = median([await trips_in(1) for _ in range(5)])
    first = [await trips_in(1, body) for body in turns[0][1:]]
    later = [await trips_in(1, body) for bodies in turns[1:] for body in bodies[1:]]
    return {
        "round trips, a first turn": median(first) - idle,
        "a later turn": median(later) - idle,
        "an idle second": idle,
    }


async def move(cluster, client):
    answered = []
    agents = [session(f"dev{n}", f"s{n}", f"Task {n}.", layout="legacy") for n in range(MOVED)]

    async def turn(node, number, date):
        agents[number].workspace.date = date
        agents[number].resume("Go on.")
        body = agents[number].step(0, 12).body.encode()
        status, reply = await cluster.send(client, node, number, body)
        assert status == 200, reply
        answered.append((number, usage_in(reply)))

    for date in ("2027-01-01", "2027-01-02"):
        for number in range(MOVED):
            await turn(0, number, date)
    await asyncio.sleep(1)
    await asyncio.gather(*(turn(1, number, "2027-01-02") for number in range(MOVED)))
    return {"conversations": MOVED, "prefixes lost": broken_prefixes(answered)}


TRIALS = {  # with its number of nodes, and any other upstream
    **{str(nodes): (throughput, nodes) for nodes in (1, 2, 3)},
    "budget": (budget, 3),
    "pause": (pause, 3),
    "lone": (lone, 1),
    "move": (move, 2, emulator),
}


async def run(name, database):
    trial, *shape = TRIALS[name]
    with ExitStack() as stack:
        cluster = Cluster(stack, database, *shape)
        async with aiohttp.ClientSession() as client:
            print(name, json.dumps(await trial(cluster, client)), flush=True)


def main(*names):
    if names[:1] == ("--inside",):
        namespace.enter()
        asyncio.run(run(*names[1:]))
    elif unknown := set(names) - set(TRIALS):
        sys.exit(f"{min(unknown)} is no trial. They are: {', '.join(TRIALS)}")
    else:
        with closing(Server(fsync="on")) as server:  # its socket is a file, which reaches inside
            for name in names or TRIALS:
                inside = "-m", "benchmarks.nodes", "--inside", name, server.new_database()
                subprocess.run([sys.executable, *inside], cwd=ROOT, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
