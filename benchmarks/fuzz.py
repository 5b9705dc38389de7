"""Lets atheris at the checks in tests/support/fuzz.py, one on each core: make fuzz"""

import argparse
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import atheris

from benchmarks import namespace

TARGETS = "splitting", "alignment", "scanning", "dechunking", "ruling", "reading", "calling"


def fuzz_one(name, seconds, folder):
    """Runs in this process until it has used that much CPU. libFuzzer never returns."""
    with atheris.instrument_imports(include=["permafrost"], exclude=["permafrost.emulator"]):
        from tests.support import fuzz
    from twisted.internet import reactor

    assert tuple(check.__name__ for check in fuzz.SEEDS) == TARGETS
    check, runs, began = getattr(fuzz, name), 0, time.process_time()
    (corpus := folder / name).mkdir(parents=True)
    for number, seed in enumerate(fuzz.SEEDS[check]):
        (corpus / str(number)).write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in fuzz.words_for(check))
    (dictionary := folder / f"{name}.words").write_text("".join(f'"{word}"\n' for word in words))

    def counted(data):
        nonlocal runs
        check(data)
        runs += 1
        if (used := time.process_time() - began) >= seconds:
            print(f"{name}: {runs:,} runs in {used:.0f} s of CPU, and no failure", flush=True)
            os._exit(0)

    threading.Thread(target=reactor.run, args=[False], daemon=True).start()
    flags = f"-dict={dictionary}", f"-artifact_prefix={folder}/{name}-", "-timeout=120"
    atheris.Setup([sys.argv[0], *flags, str(corpus)], counted)
    atheris.Fuzz()


def in_a_process(seconds, folder, name):
    command = [sys.executable, "-m", "benchmarks.fuzz", name, f"--seconds={seconds}"]
    with (log := folder / f"{name}.log").open("w") as file:
        options = {"stdout": file, "stderr": file, "env": {"TMPDIR": str(folder)}}
        subprocess.run([*command, f"--in={folder}"], check=False, **options)
    done = re.search(rf"(?m)^{name}: .* no failure$", log.read_text(errors="replace"))
    print(done[0] if done else f"{name} failed. See {log}", flush=True)
    return bool(done)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default, all")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU, for each")
    parser.add_argument("--in", dest="folder", type=Path, help="run one target in this process")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    namespace.enter()
    if given.folder:
        fuzz_one(*given.targets, given.seconds, given.folder)
    run = partial(in_a_process, given.seconds, Path(mkdtemp(prefix="permafrost-fuzz-")))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(run, given.targets or TARGETS))
    sys.exit(not all(passed))


main()
