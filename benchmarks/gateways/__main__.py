"""Sets Permafrost beside going direct, nginx, LiteLLM and Headroom: make benchmark"""

import argparse
import asyncio
import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks import namespace
from benchmarks.gateways import contenders, results
from benchmarks.gateways.trials import KB, MB, Trials

NAMES = ("direct", *contenders.COMMANDS)
TRIALS = {
    "100 KB at once": lambda trials: trials.at_once(100 * KB, 16, 24),
    "1 MB at once": lambda trials: trials.at_once(MB, 4, 20),
    "10 MB at once": lambda trials: trials.at_once(10 * MB, 1, 8),
    "100 KB paced": lambda trials: trials.paced(100 * KB, 50, 8),
    "1 MB paced": lambda trials: trials.paced(MB, 50, 2),
    "10 MB paced": lambda trials: trials.paced(10 * MB, 2, 3),
    "2,000 open": lambda trials: trials.held_open(MB, 2000),
    "32 MB": lambda trials: trials.stalled(32 * MB, 50),
}
OURS_ALONE = ("2,000 open", "32 MB")  # their targets are no ratios


async def measure(name, gateway, upstream, trial):
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**unlimited) as client:
        trials = Trials(client, gateway, upstream.url, one_key=name == "LiteLLM")
        await trials.at_once(100 * KB, 2, 5)  # for what is loaded on first use
        idle = gateway.memory_mb()
        return {"idle_mb": idle} | await TRIALS[trial](trials)


def run(names, chosen):
    """Each trial has a fresh gateway, so that its memory is its own."""
    with TemporaryDirectory() as top, contenders.provider(Path(top)) as upstream:
        for trial in chosen:
            for name in names:
                if name != "Permafrost" and trial in OURS_ALONE:
                    continue
                with (
                    TemporaryDirectory(dir=top) as folder,
                    nullcontext(upstream)
                    if name == "direct"
                    else contenders.gateway(name, Path(folder), upstream.url) as gateway,
                ):
                    figures = asyncio.run(measure(name, gateway, upstream, trial))
                rounded = json.loads(json.dumps(figures), parse_float=lambda x: round(float(x), 2))
                print(f"{trial}, {name}: {rounded}", file=sys.stderr)
                yield (trial, name), figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--plot", type=Path, help="where to draw a whole run, as in docs/speed.svg")
    options = parser.parse_args()
    for name in contenders.PEERS.keys() & options.only:
        contenders.install(name)
    namespace.enter()
    warnings.simplefilter("ignore", ResourceWarning)  # aiohttp's advice on large bodies
    found = dict(run(options.only, options.trials))
    if {*options.only, *options.trials} == {*NAMES, *TRIALS}:
        print(results.tables(found))
        if options.plot:
            results.plot(found, options.plot)
        sys.exit(0 if all(met for *_, met in results.targets(found)) else "A target was missed.")


main()
