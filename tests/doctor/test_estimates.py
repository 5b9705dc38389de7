"""What is claimed for Permafrost, and for misses, is held against a true direct run."""

import os
import random
from decimal import Decimal

import pytest

from permafrost.emulator.prose import sentences
from tests.support.scripted import PLACES, Run, record, reply, tool_run, user

ROUTES = [(place, dialect) for place, (*_, dialects) in PLACES.items() for dialect in dialects]
BLOCK = "\n".join(sentences(f"note {n}", 60) for n in range(60))
MARKER = {"cache_control": {"type": "ephemeral"}}


def conversation(pick, place, dialect, name, start):
    """An agent with a few habits that were drawn by lot."""
    tail, leaves = pick.choice(["", "Now:", BLOCK, BLOCK]), pick.random() < 0.3
    window, has_clock = pick.choice([9, 9, 9, 3]), pick.random() < 0.25
    works, own_message = pick.random() < 0.4, pick.random() < 0.5
    marks = pick.choice([0, 1, 2, 2]) * (place == "anthropic")
    headers = [("x-session-id", name)] * pick.randrange(2)
    system = sentences("system", pick.choice([2000, 14000]))

    def prompt(n, last):
        texts = [f"{name} {n}. {sentences(f'ask {n}', 900)}"]
        texts += [f"{tail}\n10:0{n}"] * bool(tail and (leaves or n == last))
        groups = [[text] for text in texts] if own_message else [texts]
        return [turn for group in groups for turn in user(dialect, *group)]

    for last in range(5):
        turns = []
        for n in range(max(0, last + 1 - window), last):
            turns += prompt(n, last) + tool_run(dialect, n, sentences(f"out {n}", 2000)) * works
            turns += reply(dialect, f"Reply {n} to {name}.")
        turns += prompt(last, last)
        head = f"The time is 11:0{last}:00.\n" * has_clock + system
        if marks:
            head = [{"type": "text", "text": head, **MARKER}]
        if marks == 2:
            turns[-1]["content"][-1] |= MARKER
        yield record(dialect, place, head, turns, start + 20 * last, headers)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 6 * len(ROUTES)))))
def test_no_more_is_claimed_than_a_direct_run_shows(seed):
    pick, (place, dialect) = random.Random(seed), ROUTES[seed % len(ROUTES)]
    records = [
        one
        for n in range(pick.randint(1, 2))
        for one in conversation(pick, place, dialect, f"talk{n}", 100 * n)
    ]
    direct = Run(records, dialect, place)
    proxied = Run(records, dialect, place, pick.choice(["safe", "aggressive", "aggressive"]))
    for run in (direct, proxied):
        assert all(0 <= v.missed_usd <= c for v, c in zip(run.verdicts, run.costs, strict=True))

    spend = sum(direct.costs)
    real = (spend - sum(proxied.costs)) / spend
    claimed = sum(verdict.proxy_saved_usd for verdict in proxied.verdicts) / spend
    assert claimed <= (real + Decimal("0.05") if real > 0 else Decimal("0.001"))
