"""Three real nodes on PostgreSQL behind the shipped HAProxy config, under load.

The tests run it with a short outage. For the long one: .venv/bin/python -m tests.support.cluster
"""

import json
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count, pairwise
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from permafrost.cli.network import ERRORS, call
from permafrost.emulator.agent import tool
from tests.support.offline import session
from tests.support.postgres import Server
from tests.support.processes import BIN, ROOT, emulator, eventually, free_port, need

TOKEN = "pf-admin-for-the-cluster-test"
DEVELOPERS = 9
SEEN_S = 1.5  # for the load balancer to see that a node is ready


class Node:
    def __init__(self, folder, config):
        self.port, self.log = free_port(), folder.with_suffix(".log")
        flags = "--config", config, "--state-dir", folder, "--port", str(self.port)
        self._command = [BIN / "twistd", "permafrost", *flags, "--metrics-port", "0"]
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env={}, cwd=self.log.parent, stdout=log)

    def wait_until_ready(self, seen_s=SEEN_S):
        eventually(
            lambda: call(f"http://127.0.0.1:{self.port}/permafrost/ready", None, 5)[0] == 200
        )
        time.sleep(seen_s)

    def close(self):
        self.process.kill()
        self.process.wait()

    def served(self):
        return set(re.findall(r"route=messages .*?key=(\S+)", self.log.read_text()))


class Load:
    """Each developer holds conversations whose date keeps changing, so they all rest on notes."""

    def __init__(self, base, keys):
        self.base, self.answered, self.failures = base, [], []
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._work, args=[n, key]) for n, key in enumerate(keys)
        ]
        for thread in self._threads:
            thread.start()

    def wait_for_more(self):
        wanted = len(self.answered) + 3 * DEVELOPERS
        eventually(lambda: len(self.answered) >= wanted)

    def close(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _work(self, number, key):
        for round_ in count():
            name = f"{number}-{round_}"
            agent = session(name=name, task=f"Task {name}.", layout="legacy", tools=[tool("Read")])
            for turn in range(30):
                agent.workspace.date = f"2027-01-{1 + turn // 3:02}"
                agent.resume("Go on.")
                body = agent.step(0, 12).body.encode()
                while not self._stopping.is_set() and not self._send(name, key, body):
                    time.sleep(0.2)
                if self._stopping.is_set():
                    return

    def _send(self, name, key, body):
        try:
            status, reply = call(f"{self.base}/v1/messages", key, 60, "POST", body)
        except ERRORS as error:
            status, reply = error, b""
        if status != 200 or b"message_stop" not in reply:
            self.failures.append(status)
            return False
        self.answered.append((name, usage_in(reply)))
        return True


def usage_in(reply):
    return json.loads(re.search(rb'data: (.*"message_delta".*)', reply)[1])["usage"]


def broken_prefixes(answered):
    turns = {}
    for name, usage in answered:
        turns.setdefault(name, []).append((usage["cache_read_input_tokens"], usage["input_tokens"]))
    return sum(
        hit < sum(before) - 128 for seen in turns.values() for before, (hit, _) in pairwise(seen)
    )


def balance(stack, nodes):
    """Puts HAProxy in front of the nodes until the stack closes, and gives its URL."""
    address = f"127.0.0.1:{free_port()}"
    environ = {f"PERMAFROST_NODE{n}": f"127.0.0.1:{node.port}" for n, node in enumerate(nodes, 1)}
    haproxy = subprocess.Popen(
        [need("haproxy", "haproxy"), "-f", ROOT / "deploy/haproxy.cfg"],
        env=environ | {"PERMAFROST_BIND": address},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    stack.callback(haproxy.wait)
    stack.callback(haproxy.kill)
    for node in nodes:
        node.wait_until_ready(SEEN_S if node is nodes[-1] else 0)
    return f"http://{address}"


def exercise(folder, postgres, outage_s):
    with ExitStack() as stack:
        upstream = stack.enter_context(emulator(folder, "--pace", "0.04"))
        database = postgres.new_database()
        (folder / "c.yaml").write_text(
            f"database: {database}\nadmin_token: {TOKEN}\ncoalesce: {{enabled: false}}\n"
            f"upstreams: {{main: {{messages_url: '{upstream}', api_key: sk-dummy}}}}"
        )
        nodes = [
            stack.enter_context(closing(Node(folder / f"n{n}", folder / "c.yaml")))
            for n in range(3)
        ]
        base = balance(stack, nodes)

        def admin(route, body=None):
            data = None if body is None else json.dumps(body).encode()
            status, reply = call(
                f"{base}/permafrost/admin/{route}", TOKEN, 30, "POST" if data else "GET", data
            )
            assert status == 200, reply
            return json.loads(reply)

        issued = admin(
            "import", [{"developer": f"dev{n}", "daily_usd": 100} for n in range(DEVELOPERS)]
        )
        with closing(Load(base, [row["key"] for row in issued])) as load:
            seen = _faults(load, nodes, postgres, outage_s)
        # The killed node's open rows become estimates once it is taken for dead.
        eventually(lambda: all(row["state"] != "open" for row in admin("ledger?limit=100000")))
        rows, books = admin("ledger?limit=100000"), call(f"{upstream}/emulator/books", "k", 30)[1]
        counts = itemgetter("hit", "miss", "output")
        as_replied = itemgetter("cache_read_input_tokens", "input_tokens", "output_tokens")
        booked = Counter(counts(row) for row in rows if row["state"] == "final")
        billed = Counter(map(counts, json.loads(books)))
        replied = Counter(as_replied(usage) for _, usage in load.answered)
        assert sum(row["requests"] for row in admin("report")) == len(rows)
        return (
            seen
            | _shared_budget(base, admin, nodes)
            | {
                "replies": len(load.answered),
                "billed": billed.total(),
                "rows": len(rows),
                "estimates": sum(row["state"] == "estimate" for row in rows),
                "replies not booked": (replied - booked).total(),
                "final rows not billed": (booked - billed).total(),
                "prefixes broken": broken_prefixes(load.answered),
            }
        )


def _faults(load, nodes, postgres, outage_s):
    load.wait_for_more()
    paused = max(nodes, key=lambda node: len(node.served())).process
    paused.send_signal(signal.SIGSTOP)
    time.sleep(2.2)
    paused.send_signal(signal.SIGCONT)
    load.wait_for_more()  # a key would have a second home by now, had the node been marked down
    homes = Counter(key for node in nodes for key in node.served())
    victim = max(nodes, key=lambda node: len(node.served()))
    seen = {
        "nodes per key": max(homes.values()),
        "streams on the killed node": len(victim.served()),
    }

    def failures():
        load.wait_for_more()
        found, load.failures = len(load.failures), []
        return found

    victim.close()
    seen["failed after the kill"] = failures()
    victim.start()
    victim.wait_until_ready()
    for node in nodes:
        node.process.terminate()
        node.process.wait(90)
        node.start()
        node.wait_until_ready()
    seen["failed in the rolling restart"] = failures()
    postgres.stop()
    try:
        time.sleep(outage_s)
    finally:
        postgres.start()
    return seen | {"failed in the outage": failures()}


def _shared_budget(base, admin, nodes):
    """A team with a key on every node spends as fast as it can."""
    issued = admin("import", [{"developer": f"capped{n}", "team": "capped"} for n in range(18)])
    admin("budgets", {"scope": "team", "name": "capped", "daily_usd": "0.02"})

    def spend(row):
        for number in range(200):
            turn = {"role": "user", "content": f"{row['id']} {number} " + "word " * 3000}
            body = json.dumps({"model": "deepseek-flash", "max_tokens": 99, "messages": [turn]})
            status, _ = call(f"{base}/v1/messages", row["key"], 60, "POST", body.encode())
            if status == 402:
                return
            time.sleep(0.1 * (status == 429))

    with ThreadPoolExecutor(len(issued)) as pool:
        list(pool.map(spend, issued))
    (team,) = admin("report?by=team&team=capped")
    dearest = max(row["cost_usd"] for row in admin("ledger?team=capped"))
    began = time.monotonic()
    admin(f"keys/{issued[0]['id']}/revoke", {})
    for url in (f"http://127.0.0.1:{node.port}/permafrost/stats" for node in nodes):
        eventually(lambda url=url: call(url, issued[0]["key"], 5)[0] == 401)
    return {
        "overspent, in requests": round((team["cost_usd"] - 0.02) / dearest, 2),
        "nodes used": sum(bool(node.served() & {row["id"] for row in issued}) for node in nodes),
        "seconds to revoke": round(time.monotonic() - began, 1),
    }


if __name__ == "__main__":
    with TemporaryDirectory() as name, closing(Server()) as server:
        print(json.dumps(exercise(Path(name), server, outage_s=30), indent=1))
