"""Sets Permafrost beside going direct, nginx and LiteLLM: make benchmark"""

import argparse
import asyncio
import ssl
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
    "10 MB at once": lambda trials: trials.at_once(10 * MB, 3, 6),
    "100 KB paced": lambda trials: trials.paced(100 * KB, 50, 8),
    "1 MB paced": lambda trials: trials.paced(MB, 50, 2),
    "10 MB paced": lambda trials: trials.paced(10 * MB, 2, 3),
    "recorded paced": lambda trials: trials.recorded(100, 50, 4),
    "100 KB paced TLS": lambda trials: trials.paced(100 * KB, 50, 8),
    "1 MB paced TLS": lambda trials: trials.paced(MB, 50, 2),
    "2,000 open": lambda trials: trials.held_open(MB, 2000),
    "32 MB": lambda trials: trials.stalled(32 * MB, 50),
}
RECORDED = "recorded paced"
ONLY = {
    **dict.fromkeys((RECORDED, *results.TLS), ("direct", "nginx", "Permafrost")),
    **dict.fromkeys(("2,000 open", "32 MB"), ("Permafrost",)),  # their targets are no ratios
}


async def measure(name, gateway, upstream, trial, tls, trace):
    trusted = ssl.create_default_context(cafile=tls.authority) if tls else True
    connector = aiohttp.TCPConnector(limit=0, ssl=trusted)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as client:
        trials = Trials(client, gateway, upstream.url, name == "LiteLLM", trace)
        await trials.at_once(100 * KB, 2, 5)  # for what is loaded on first use
        idle = gateway.memory_mb()
        return {"idle_mb": idle} | await TRIALS[trial](trials)


def run(names, chosen, trace):
    """Each trial has a fresh gateway, so that its memory is its own."""
    for trial in chosen:
        with TemporaryDirectory() as top:
            tls = contenders.Tls.issue(Path(top)) if trial in results.TLS else None
            with contenders.provider(Path(top), tls) as upstream:
                for name in (name for name in names if name in ONLY.get(trial, NAMES)):
                    with (
                        TemporaryDirectory(dir=top) as folder,
                        nullcontext(upstream)
                        if name == "direct"
                        else contenders.gateway(name, Path(folder), upstream.url, tls) as gateway,
                    ):
                        figures = asyncio.run(measure(name, gateway, upstream, trial, tls, trace))
                    rounded = {label: round(figure, 2) for label, figure in figures.items()}
                    print(f"{trial}, {name}: {rounded}", file=sys.stderr)
                    yield (trial, name), figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--trials", nargs="+", choices=TRIALS)
    parser.add_argument("--trace", type=Path, help="Claude Code's traffic, for the recorded trial")
    parser.add_argument("--plot", type=Path, help="where to draw a whole run, as in docs/speed.svg")
    options = parser.parse_args()
    chosen = options.trials or [trial for trial in TRIALS if options.trace or trial != RECORDED]
    if RECORDED in chosen and not (options.trace and options.trace.is_file()):
        parser.error(f'the trial "{RECORDED}" needs --trace with the file of a recording')
    if options.plot and not ({*options.only} == {*NAMES} and {*results.PLAIN} <= {*chosen}):
        parser.error("--plot needs every gateway, at each size and pace")
    for name in contenders.PEERS.keys() & options.only:
        contenders.install(name)
    namespace.enter()
    warnings.simplefilter("ignore", ResourceWarning)  # aiohttp's advice on large bodies
    found = dict(run(options.only, chosen, options.trace))
    print(results.tables(found))
    if options.plot:
        results.plot(found, options.plot)
    sys.exit(0 if all(met for *_, met in results.targets(found)) else "A target was missed.")


main()
