"""What coalescing gains, and the wait that it costs. Run it from the checkout:

.venv/bin/python -m benchmarks.fan_out         as it learns, on a fake clock
.venv/bin/python -m benchmarks.fan_out live    a first fan-out through the real service

`live` needs `make clients`, and makes its own network namespace.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from twisted.internet import reactor
from twisted.internet.threads import deferToThread

from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.server import Emulator
from tests.support.fan_outs import TWICE, Bench, Case, best_fixed, direct
from tests.support.plain_http import post
from tests.support.processes import CLIENTS, run, service
from tests.support.prompts import task

RULES = {"every 128 tokens": 128, "every 2,048 tokens": 2048, "only when seen twice": 2**20}
CASES = {
    "After 1 s": Case(1),
    "After 5 s": Case(5),
    "After 10 s": Case(10),
    "After 3.5 to 6.5 s": Case(5, jitter=0.3),
    "After 5 s; two requests": Case(5, size=2),
    "After 5 s; twelve requests": Case(5, size=12),
    "After 5 s; requests 1 s apart": Case(5, apart_s=1),
    "After 5 s; counts come last": Case(5, counts="last"),
    "Seen twice, after 2 s": Case(2, TWICE),
    "Seen twice, after 2 s; requests 1 s apart": Case(2, TWICE, apart_s=1),
    "Seen twice, after 5 s": Case(5, TWICE),
    "Never": Case(10_000),
}


def learning():
    print("| A prefix is stored | Direct | Best fixed wait | First | 11th to 50th | Mean wait |")
    print("|---|---|---|---|---|---|")
    for name, case in CASES.items():
        bench = Bench()
        first, _, later = (bench.run(case, times) for times in (1, 9, 40))
        tallies = direct(case, 10), best_fixed(case, 10), first, later
        rates = " | ".join(f"{tally.rate:.1f}%" for tally in tallies)
        print(f"| {name} | {rates} | {mean(later.waits):.1f} s |")


def script(request):
    """The main agent starts four subagents at once, and each answers in words."""
    turns = request["messages"]
    if "Split the review" in json.dumps(turns[0]) and all(t["role"] != "assistant" for t in turns):
        errands = (
            {"description": f"Part {n}", "prompt": f"Review part {n}.", "run_in_background": False}
            for n in range(4)
        )
        return [
            {"type": "tool_use", "id": f"call_{n}", "name": "Agent", "input": errand}
            for n, errand in enumerate(errands)
        ]
    return [{"type": "text", "text": "Done."}]


def synthetic(folder, base):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda n: post(base, task(f"Review part {n}.")).getresponse().read(), range(4))
        )


def claude_code(folder, base):
    result = run(
        [CLIENTS / "claude", "-p", "Split the review.", "--allowedTools", "Agent"],
        folder,
        PATH=os.environ["PATH"],
        ANTHROPIC_AUTH_TOKEN="sk-dummy",
        ANTHROPIC_BASE_URL=base,
        ANTHROPIC_MODEL="deepseek-flash",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
    )
    assert result.returncode == 0, result.stderr


def measure(emulator, url):
    print(f"{'client':13}{'prefixes are stored':23}{'coalescing':12}{'hit':>7}{'wait, s':>9}")
    for client in (synthetic, claude_code):
        for name, interval in RULES.items():
            for enabled in "01":
                emulator.provider = Provider(CacheRule(interval, 2, lifetime_s=600), script)
                emulator.answers.clear()
                with TemporaryDirectory() as folder:
                    with service(Path(folder), url, PERMAFROST_COALESCE=enabled) as (process, base):
                        client(Path(folder), base)
                        process.terminate()
                        waits = [
                            int(ms) for ms in re.findall(r"held_ms=(\d+)", process.stdout.read())
                        ]
                    four = [
                        a.usage
                        for a in emulator.answers
                        if "Review part" in json.dumps(a.request["messages"][0])
                    ]
                assert len(four) == 4, len(four)
                rate = sum(usage.hit for usage in four) / sum(usage.prompt for usage in four)
                switch = "on" if enabled == "1" else "off"
                wait = max(waits, default=0) / 1000
                print(f"{client.__name__:13}{name:23}{switch:12}{rate:7.1%}{wait:9.1f}")


def main():
    if sys.argv[1:] not in ([], ["live"], ["inside"]):
        sys.exit(__doc__)
    if not sys.argv[1:]:
        learning()
        return
    if sys.argv[1:] == ["live"]:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        inside = [sys.executable, "-m", "benchmarks.fan_out", "inside"]
        sys.exit(
            subprocess.call([*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "-", *inside])
        )
    emulator = Emulator(Provider(CacheRule()), reactor, pace_s=0.2)
    port = reactor.listenTCP(0, emulator.site(), interface="127.0.0.1")
    measuring = deferToThread(measure, emulator, f"http://127.0.0.1:{port.getHost().port}")
    measuring.addErrback(lambda failure: failure.printTraceback()).addBoth(lambda _: reactor.stop())
    reactor.run()


if __name__ == "__main__":
    main()
