"""Times the views, reports, CSV, repricing and migration of a million rows.

Run it from the checkout: .venv/bin/python -m benchmarks.report
"""

import argparse
import json
import random
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from benchmarks.views import fetch, time_views
from permafrost.config.schema import Config
from permafrost.ledger.report import BY
from permafrost.ledger.rows import Row, labelled
from permafrost.page.management.tables import AUDIT_LINES
from permafrost.store.stores import stores_for
from permafrost.tenants.keys import hashed
from permafrost.tenants.records import Change, Event, Hash, Key, Member
from tests.support.plain_http import post, upstream
from tests.support.processes import BIN, ROOT, run, service
from tests.support.rig import DELTA, END, START

TICK_S = 0.01
KEYS, TEAMS = 2000, 50


def rows(count, per_session, start):
    """Each developer has a key and two projects. Requests are 20 s apart on average."""
    chance = random.Random(1)
    for session in range(count // per_session):
        developer, at = chance.randrange(KEYS), start + chance.uniform(0, 27 * 86_400)
        labels = labelled(project=f"project-{developer % 100 * 2 + session % 2}")
        for turn in range(per_session):
            at += chance.expovariate(1 / 20)
            cause = "cold_start" if not turn else "tool_added" if chance.random() < 0.03 else ""
            yield Row(
                id=f"{int(at * 1000):012x}{chance.getrandbits(64):016x}",
                at=at,
                state="final",
                key=f"key-{developer:012x}",
                developer=f"developer {developer}",
                team=f"team {developer % TEAMS}",
                payer="org",
                upstream="deepseek",
                model="deepseek-flash" if session % 4 else "deepseek-v4-pro",
                cause=cause,
                client=f"claude-cli/2.1.{350 + developer % 9}",
                session=f"{session:036}",
                labels=labels,
                lineage=f"{session:016x}",
                hit=chance.randrange(10**5),
                miss=chance.randrange(3000),
                output=chance.randrange(2000),
                cost=(cost := chance.randrange(10**9)),
                peak_cost=cost // 2 * (session % 2),
                hit_saved=chance.randrange(10**10),
                proxy_saved=chance.randrange(10**8),
                avoidable_tokens=chance.randrange(10**5) * (cause == "tool_added"),
                avoidable_cost=cost // 2 * (cause == "tool_added"),
                expected_tokens=chance.randrange(10**4) * (not turn),
                expected_cost=cost // 2 * (not turn),
            )


def secret(developer):
    return f"pf-benchmark-{developer}"


def organisation(start):
    """Every developer and team has two budgets, and the audit has all that its view reads."""
    budgets = {"daily_usd": Decimal(100), "monthly_usd": Decimal(1000)}
    change = Change(members=[Member("team", f"team {n}", **budgets) for n in range(TEAMS)])
    for n in range(KEYS):
        who, team = f"developer {n}", f"team {n % TEAMS}"
        change.keys.append(Key(f"key-{n:012x}", who, (Hash(hashed(secret(n).encode())),)))
        change.members.append(Member("developer", who, team=team, **budgets))
        line = Event(start, "developer_set", who, {"daily_usd": "100"}, teams=(team,))
        change.events += [line] * (AUDIT_LINES // KEYS)
    return change


def fill(folder, count, per_session, start):
    folder.mkdir(parents=True)
    store, made = (
        stores_for(Config(state_dir=folder)).accounts,
        sorted(rows(count, per_session, start), key=lambda r: r.at),
    )
    store.apply(organisation(start), store.open(start).registry.version)
    for at in range(0, len(made), 10_000):
        store.write({row.id: row for row in made[at : at + 10_000]})
    store.close()


def migrate_again(folder):
    with closing(sqlite3.connect(folder / "accounts.db")) as db:
        back = (ROOT / "deploy/accounts-back-to-4.sql").read_text()
        db.executescript(f"BEGIN; {back}; PRAGMA user_version = 4; COMMIT")
    began = time.perf_counter()
    with closing(stores_for(Config(state_dir=folder))) as stores:
        stores.reports.audit(1)
    print(f"the migration from schema 4 took {time.perf_counter() - began:.1f} s")


def timed(folder, base, *words):
    """Returns the number of lines that the command printed."""
    began, environ = time.perf_counter(), {"HOME": str(folder), "PERMAFROST_URL": base}
    command = [BIN / "permafrost", *words]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE) as process:
        lines = sum(1 for _ in process.stdout)
        assert process.wait() == 0
    print(f"{' '.join(words)}: {time.perf_counter() - began:.1f} s")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--per-session", type=int, default=40)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the ledger, for --views.")
    parser.add_argument("--views", action="store_true", help="Only the views and reports.")
    options = parser.parse_args()
    month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    done, arrivals = threading.Event(), []

    def tick(handler):
        handler.wfile.write(START)
        while not done.wait(TICK_S):
            handler.wfile.write(DELTA)
        handler.wfile.write(END)

    def listen(response):
        arrivals.extend(time.perf_counter() for line in response if line == b"\n")

    with TemporaryDirectory() as name, upstream(tick) as url:
        folder = options.keep or Path(name)
        if not (folder / ".permafrost").exists():
            fill(folder / ".permafrost", options.rows, options.per_session, month.timestamp())
        print(f"a ledger of {(folder / '.permafrost/accounts.db').stat().st_size / 1e6:.0f} MB")
        began = time.perf_counter()
        (config := folder / "config.yaml").write_text("upstreams: {deepseek: {api_key: sk-dummy}}")
        with service(folder, url, "--config", config, TZ="UTC") as (process, base):
            print(f"the service started in {time.perf_counter() - began:.2f} s")
            token = (folder / ".permafrost/admin.token").read_text().strip()
            time_views(base, process.pid, token, secret)
            count = json.loads(fetch(base, token, "usage"))["totals"]["requests"]
            stream = post(base, headers={"x-api-key": secret(0)}).getresponse()
            assert stream.status == 200, stream.read()
            listener = threading.Thread(target=listen, args=[stream])
            listener.start()
            print(f"{'by':10}{'route, s':>10}{'command, s':>12}{'rows':>8}")
            for by in BY:
                began = time.perf_counter()
                request = Request(
                    f"{base}/permafrost/admin/report?by={by}", headers={"x-api-key": token}
                )
                reply = urlopen(request).read()
                answered = time.perf_counter()
                command = [BIN / "permafrost", "report", "--by", by]
                assert run(command, folder, PERMAFROST_URL=base).returncode == 0
                times = f"{answered - began:10.2f}{time.perf_counter() - answered:12.2f}"
                report = json.loads(reply)
                assert sum(row["requests"] for row in report) == count
                print(f"{by:10}{times}{len(report):8,}")
            if not options.views:
                # The header and the open stream's row are the two more.
                assert timed(folder, base, "ledger", "--format", "csv") == count + 2
                timed(folder, base, "reprice", "--yes")
            done.set()
            listener.join()
        if not options.views:  # last, since going back loses the projects
            migrate_again(folder / ".permafrost")
    longest = max(later - earlier for earlier, later in pairwise(arrivals))
    print(f"longest gap between events sent every {TICK_S * 1000:.0f} ms: {longest * 1000:.0f} ms")


if __name__ == "__main__":
    main()
