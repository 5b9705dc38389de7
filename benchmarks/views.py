"""Times each view of the ledger that `benchmarks/report.py` has filled."""

import json
import os
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlencode
from urllib.request import Request, urlopen

RUNS = 3
ASKERS = 500
LEVELS = "team", "project", "developer", "session", "cause", "model", "day"


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fetch(base, credential, path):
    with urlopen(Request(f"{base}/permafrost/{path}", headers={"x-api-key": credential})) as reply:
        return reply.read()


def paths(base, token, key):
    """Each with its name and the credential that asks for it."""
    (own,) = json.loads(fetch(base, key, "usage?by=session&limit=1"))["rows"]
    session = {"session": own["session"]}
    places = [
        *({"by": by} for by in LEVELS),
        {"by": "session", "sort": "at"},
        {"by": "session", "search": "12", "sort": "hit_rate", "offset": 100},
        {"by": "project", "team": "team 7"},
        {"by": "developer", "project": "project-14"},
        {"by": "session", "developer": "developer 7"},
        {"by": "developer", "cause": "tool_added"},
        {"by": "turn", **session},
    ]
    for place in places:
        yield f"usage {urlencode(place)}", token, f"usage?{urlencode(place)}"
    pages = [{}, *places[1:], {"team": "team 7"}, {"cause": "tool_added"}, {"since": "2000-01-01"}]
    pages += [
        {"view": view} for view in ("keys", "people", "budgets", "audit", "saving", "notices")
    ]
    pages += [
        {"view": "keys", "key": f"key-{7:012x}"},
        {"view": "people", "developer": "developer 7"},
        {"view": "budgets", "scope": "team", "name": "team 7"},
    ]
    for who, credential, shown in (("admin", token, pages), ("own", key, [{}, session])):
        for place in map(urlencode, shown):
            yield f"{who} page #{place}", credential, f"page/view?{urlencode({'place': place})}"
    for path in ("stats", "doctor", "sessions", "usage?by=day", "usage?by=session"):
        yield f"own {path}", key, path
    for route in ("turns", "statusline"):
        yield f"own {route}", key, f"{route}?{urlencode(session)}"


def time_views(base, pid, token, secret):
    print(f"{'view':64}{'median, s':>10}{'slowest':>9}{'CPU, s':>8}")
    for name, credential, path in paths(base, token, secret(7)):
        times, cpu = [], cpu_s(pid)
        for _ in range(RUNS):
            began = time.perf_counter()
            fetch(base, credential, path)
            times.append(time.perf_counter() - began)
        used = (cpu_s(pid) - cpu) / RUNS
        print(f"{name[:63]:64}{median(times):10.3f}{max(times):9.3f}{used:8.2f}", flush=True)
    cpu = cpu_s(pid)
    for developer in range(ASKERS):  # each is another key's, so none is answered from memory
        fetch(base, secret(developer), "statusline")
    each_ms = (cpu_s(pid) - cpu) / ASKERS * 1000
    print(f"a status line that is read from the store: {each_ms:.1f} ms of CPU")
    print(f"load average: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
