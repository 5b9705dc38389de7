"""The time to the first token on a real llama-server, direct and through Permafrost.

Each way gets an engine of its own, with an empty cache, and the same synthetic requests.
"""

import argparse
import json
import os
import re
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from tabulate import tabulate

from benchmarks import namespace
from benchmarks.first_token import model
from permafrost.dialects.reply import StreamScanner
from permafrost.emulator.agent import Session, Workspace, tool
from permafrost.emulator.prose import paragraphs
from tests.support.processes import eventually, free_port, need, service, started

TOOLS = ("Agent", "Bash", "Edit", "Grep", "Read", "Write")


def session(developer, scale, layout):
    place = Workspace(developer, f"/home/{developer}", f"/home/{developer}/shop", skills=["review"])
    return Session(
        place,
        f"{developer}-{layout}",
        f"Find out why the checkout test fails for {developer}.",
        layout,
        model="smollm2",
        instructions=paragraphs(f"{layout} instructions", round(2000 * scale)),
        tools=[tool(name, round(900 * scale)) for name in TOOLS],
    )


def requests(scale, repeats):
    """Each with the case that it is timed for, or None if it only sets the scene."""
    for number in range(repeats + 1):
        case = "a second developer" if number else "the first developer"
        yield case, session(f"dev{number}", scale, "current").step(0)
    # This is the layout of the clients that write their head afresh on each launch.
    talk = session("dev0", scale, "legacy")
    yield None, talk.step(0, lines=round(40 * scale))
    yield None, talk.step(0, lines=0)
    for number in range(repeats):
        talk.workspace.status.append(f" M src/part_{number}.py")
        talk.resume("Go on.")
        yield "a resume", talk.step(0, lines=0)


def timed(base, record):
    body = json.dumps(json.loads(record.body) | {"max_tokens": 16, "temperature": 0}).encode()
    scanner, lines, began, waited = StreamScanner(), [], time.perf_counter(), None
    with urlopen(Request(base + record.path, body, dict(record.headers)), timeout=900) as reply:
        for line in reply:
            lines.append(line)
            scanner.feed(line)
            if waited is None and scanner.has_output:
                waited = time.perf_counter() - began
    assert waited, f"the engine gave no token: {b''.join(lines)[-600:]}"
    return waited


def prefilled(engine_url):
    """So far. A reply lacks its counts if the first token is only part of a character."""
    metrics = urlopen(f"{engine_url}/metrics").read().decode()
    return round(float(re.search(r"(?m)^llamacpp:prompt_tokens_total (\S+)", metrics)[1]))


@contextmanager
def engine(weights, folder, threads):
    (folder / "chat.jinja").write_text(model.TEMPLATE)
    port = free_port()
    command = [need("llama-server", "llama.cpp"), "--model", weights, "--port", str(port)]
    command += ["--jinja", "--chat-template-file", "chat.jinja", "--alias", "smollm2", "--metrics"]
    command += ["--ignore-eos"]  # so that there is always a first token
    command += ["--ctx-size", str(model.CONTEXT), "--parallel", "1", "--threads", str(threads)]
    with started(["/bin/sh", "-c", 'echo; exec "$@" >log 2>&1', "-", *command], folder):
        eventually(lambda: urlopen(f"http://127.0.0.1:{port}/health").read())
        yield f"http://127.0.0.1:{port}"


def measure(way, weights, options):
    found = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        base = engine_url = stack.enter_context(engine(weights, folder, options.threads))
        if way == "proxied":
            _, base = stack.enter_context(service(folder, base, PERMAFROST_PROVIDER="llamacpp"))
        for case, record in requests(options.scale, options.repeats):
            before, waited = prefilled(engine_url), timed(base, record)
            found[case].append((waited, prefilled(engine_url) - before))
            print(f"{way}, {case or 'setting up'}: {waited:.2f} s", file=sys.stderr)
    del found[None]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of each case")
    parser.add_argument("--scale", type=float, default=0.5, help="of the prompts, from 0.1 to 1.5")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options, weights = parser.parse_args(), model.fetched()
    namespace.enter()
    found, rows = {way: measure(way, weights, options) for way in ("proxied", "direct")}, []
    for case in found["direct"]:
        for way, cases in found.items():
            waits, counts = zip(*cases[case], strict=True)
            spread = f"{median(waits):.2f} ({min(waits):.2f} to {max(waits):.2f})"
            rows.append([case, way, spread, round(median(counts))])
    headings = ["Case", "Way", "First token, s", "Tokens prefilled"]
    print(f"{model.NAME} at Q8_0, --threads {options.threads}; medians, with the range\n")
    print(tabulate(rows, headings, "github", intfmt=","))


if __name__ == "__main__":
    main()
