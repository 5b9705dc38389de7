"""What the service adds to one key's requests, alone and while another resumes long conversations.

python -m benchmarks.bystander [--rounds 10]
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles

from benchmarks import namespace
from benchmarks.gateways.contenders import gateway, provider
from benchmarks.gateways.traffic import KEYS, Conversation

CONVERSATIONS, LONG, OWN = 30, 1_600_000, 300_000
TURNS = 20  # of each of the bystander's conversations
THINKING_S = 0.01


def first_byte_s(connection, headers, body):
    began = time.perf_counter()
    connection.request("POST", "/v1/messages", body, headers)
    response = connection.getresponse()
    waited = time.perf_counter() - began
    said = response.read()
    assert response.status == 200 and b"message_stop" in said, said[:500]
    return waited


def connect(url):
    return closing(HTTPConnection(url.removeprefix("http://"), timeout=300))


def resume(url):
    """All at once, and none has been seen before. Gives when that began and ended."""

    def ask(request):
        with connect(url) as connection:
            first_byte_s(connection, *request)

    talks = [Conversation(LONG, 1) for _ in range(CONVERSATIONS)]
    requests = [(talk.headers | {"x-api-key": KEYS[1]}, *talk) for talk in talks]
    began = time.monotonic()
    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        list(pool.map(ask, requests))
    return began, time.monotonic()


def turns():
    """Of one key's growing conversations, with whether each is a first sight."""
    while True:
        talk = Conversation(OWN, TURNS)
        for number, body in enumerate(talk):
            yield talk.headers | {"x-api-key": KEYS[0]}, body, number == 0


def watch(url, requests, is_over):
    """When each request ended, how long it waited, and whether it was a first sight."""
    seen = []
    with connect(url) as connection:
        while not is_over(seen):
            headers, body, is_first = next(requests)
            waited = first_byte_s(connection, headers, body)
            seen.append((time.monotonic(), waited, is_first))
            time.sleep(THINKING_S)
    return seen


def added(seen, direct_s):
    waits = [1000 * (waited - direct_s) for _, waited, _ in seen]
    p99 = quantiles(waits, n=100, method="inclusive")[98]
    return {"requests": len(waits), "p50_ms": median(waits), "p99_ms": p99, "max_ms": max(waits)}


def measure(url, upstream, rounds):
    alone, beside, bursts, requests = [], [], [], turns()
    direct_s = median(one[1] for one in watch(upstream, requests, lambda seen: len(seen) >= 40))
    watch(url, requests, lambda seen: len(seen) >= TURNS)
    with ProcessPoolExecutor(1) as other:
        for _ in range(rounds):
            alone += watch(url, requests, lambda seen: len(seen) >= 3 * TURNS)
            burst = other.submit(resume, url)
            seen = watch(url, requests, lambda _, burst=burst: burst.done())
            began, ended = burst.result()
            beside += [one for one in seen if one[0] > began and one[0] - one[1] < ended]
            bursts.append(ended - began)
            time.sleep(1)  # for the stores to catch up
    figures = {"burst_s": median(bursts)}
    for name, kinds in ("all", (True, False)), ("later_turns", (False,)):
        one, two = (added([s for s in seen if s[2] in kinds], direct_s) for seen in (alone, beside))
        figures[name] = {"alone": one, "beside": two, "p99_ratio": two["p99_ms"] / one["p99_ms"]}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    namespace.enter()
    with (
        tempfile.TemporaryDirectory() as folder,
        provider(Path(folder)) as upstream,
        gateway("Permafrost", Path(folder), upstream.url) as service,
    ):
        figures = measure(service.url, upstream.url, rounds)
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 1))
    for name, value in rounded.items():
        print(name, json.dumps(value))


if __name__ == "__main__":
    main()
