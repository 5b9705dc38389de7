"""Runs the service through 100,000 troubled requests, and checks its books: make soak"""

import argparse
import asyncio
import json
import re
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from benchmarks import namespace
from benchmarks.soak.agents import Agent, Seen
from benchmarks.soak.notices import Receiver
from benchmarks.soak.people import People
from benchmarks.soak.service import TOKEN, Service
from tests.support.processes import ROOT, eventually, free_port
from tests.support.signing_in import identity_provider

AGENTS = 24
# In hundredths of the run. The last process lives long enough to show whether it levels off.
KILLS, FULL_DISKS = (3, 6, 9, 12, 20), (14, 50)
FLAT = 1.02


async def disturb(service, seen, requests, samples):
    """A disk is never full at a kill: rows that neither it nor memory holds would be lost."""
    for hundredth in range(1, 100):
        while seen.requests < requests * hundredth / 100:
            await asyncio.sleep(0.1)
        process = service.process
        samples.append((round(process.memory_info().rss / 1e6, 1), process.num_fds()))
        if hundredth % 10 == 0:
            so_far = samples[-1], f"{sum(process.cpu_times()[:2]):.1f} s of CPU", dict(+seen.faults)
            print(f"{seen.requests:,}:", *so_far, file=sys.stderr)
        if hundredth in KILLS:
            await service.kill()
        elif hundredth in FULL_DISKS:
            await service.fill_disk(seconds=max(3, requests / 5000))
        elif hundredth % 2:
            service.reload()


async def soak(folder, upstream, provider, requests):
    seen, samples = Seen(), []
    async with Receiver() as receiver, aiohttp.ClientSession() as client:
        with closing(Service(folder, upstream, provider, receiver)) as service:
            admin = f"{service.url}/permafrost/admin"

            async def fetch(address):
                bearer = {"authorization": f"Bearer {TOKEN}"}
                async with client.get(address, headers=bearer) as response:
                    return await response.text()

            people = People(service, provider, seen.faults)
            await people.sign_in()
            agents = [Agent(client, seen, service, people, Random(n)) for n in range(AGENTS)]
            work = [agent.work(requests) for agent in agents]
            await asyncio.gather(disturb(service, seen, requests, samples), *work)
            await asyncio.sleep(12)  # for the last rows, and two rounds of notices
            report, rules, notices = [
                json.loads(await fetch(f"{admin}/{route}"))
                for route in ("report?by=project", "rules", "notices?limit=1000")
            ]
            books = json.loads(await fetch(f"{upstream}/emulator/books"))
            drops = json.loads(await fetch(f"{upstream}/drops"))
            public = await fetch(f"http://127.0.0.1:{service.metrics_port}/metrics")
            with closing(sqlite3.connect(service.disk / "state/accounts.db")) as db:
                rows = db.execute(
                    "SELECT session, state, hit, miss, output FROM ledger WHERE state != 'failed'"
                ).fetchall()
                arms = db.execute("SELECT count(*) FROM ledger WHERE labels LIKE '%control%'")
                (controls,) = arms.fetchone()
    features = dict(seen.features) | {
        "renewals": people.done["renewals"],
        "sign-ins": people.done["sign-ins"],
        "notices": len(receiver.arrivals),
        "projects": sum(bool(row["project"]) for row in report),
        "rows in the holdout": controls,
        "learned values": rules["learned"]["varying_values"],
    }
    log = service.log.read_text()
    events = Counter(re.findall(r"event=(\w+)", log))
    unwanted = re.findall(rf"event=(?:{'|'.join(_NEVER_LOGGED)})\b.*", log)
    faults = seen.faults + check_books(rows, books, drops, seen) + check_levels(samples)
    faults += receiver.check(notices, service.expiring, service.kills)
    faults += Counter(f"there were no {name}" for name, count in features.items() if not count)
    faults += Counter(
        {
            "a key or a prompt is in the log or the metrics": len(
                re.findall(r"MARK\d|pf-soak|sk-dummy|Fix ticket", log + public)
            ),
            "the report's requests are not the ledger's rows": abs(
                sum(row["requests"] for row in report) - len(rows)
            ),
            "the full disk went unnoticed": not events["ledger_failing"],
            **{name: events[name] for name in _NEVER_LOGGED},
        }
    )
    return {
        "requests": seen.requests,
        "troubles": seen.troubles,
        "features": features,
        "kills": len(service.kills),
        "reloads": service.reloads,
        "billed by the emulator": len(books),
        "rows": Counter(state for _, state, *_ in rows),
        "interrupted": seen.interrupted.total(),
        "MB and descriptors, at each tenth": samples[9::10] + samples[-1:],
        "logged": events,
        "logged, and should not be": unwanted[:20],
        "faults": faults,
        "seconds of CPU": {"service": round(service.cpu_s), "agents": round(time.process_time())},
    }


_NEVER_LOGGED = ("internal_error", "background_error", "alignment_failed", "failure", "save_failed")


def check_books(rows, books, drops, seen):
    """A request that is dropped on a reused connection goes again, and each try has an estimate."""
    billed, final, estimates = defaultdict(Counter), defaultdict(Counter), Counter()
    for entry in books:
        billed[entry["session"]][entry["hit"], entry["miss"], entry["output"]] += 1
    faults = Counter()
    for session, state, *counts in rows:
        final[session][tuple(counts)] += state == "final"
        estimates[session] += state == "estimate"
        faults["a row was left open"] += state == "open"
    for session in {*billed, *final}:
        theirs, ours, ended = billed[session], final[session], seen.finished[session]
        guessed, broken = estimates[session], seen.interrupted[session]
        asked = sum(trouble == "drop" for trouble, *_ in seen.met[session])
        broken += max(0, drops.get(session, 0) - asked)
        for fault, count in {
            "a finished row is not in the emulator's books": (ours - theirs).total(),
            "a reply that was seen to end has no row": (ended - ours).total(),
            "a billed request has no row": (theirs - ours).total() - guessed,
            "an interrupted request has two rows": guessed + (ours - ended).total() - broken,
        }.items():
            if count > 0 and faults.total() < 20:
                print(f"{fault}: {session} met {seen.met[session]}", file=sys.stderr)
            faults[fault] += max(0, count)
    return +faults


def check_levels(samples):
    """No tenth of the run's last half may lie above the first of them by more than 2%."""
    faults = Counter()
    for place, name in enumerate(("memory", "the count of descriptors")):
        first, *later = (
            median(s[place] for s in samples[at : at + 10]) for at in range(49, 99, 10)
        )
        faults[f"{name} is still growing"] += max(later) > FLAT * first + 10 * place
    return +faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="at most 200,000")
    requests = parser.parse_args().requests
    namespace.enter()
    port, began = free_port(), time.monotonic()
    command = [sys.executable, "-m", "benchmarks.soak.provider", str(port)]
    with TemporaryDirectory() as name, subprocess.Popen(command, env={}, cwd=ROOT) as provider:
        try:
            eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            with identity_provider() as issuer:
                found = asyncio.run(soak(Path(name), f"http://127.0.0.1:{port}", issuer, requests))
            used = psutil.Process(provider.pid).cpu_times()
            found["seconds of CPU"]["emulator"] = round(used.user + used.system)
        finally:
            provider.kill()
    for name, value in (found | {"minutes": round((time.monotonic() - began) / 60, 1)}).items():
        print(f"{name}: {json.dumps(value)}")
    sys.exit("The soak was not clean." if found["faults"] else 0)


main()
