"""The first requests of conversations, from an old and a new version of a client."""

import random

from permafrost.ledger import drift
from permafrost.ledger.rows import BUCKET_S
from tests.support.rig import SATURDAY

OLD, NEW = "claude-cli/2.1.99", "claude-cli/2.1.100"
DAY, HEAD = 86400, 14_000


def usual(developer, number):
    return "cold_start", 0, 0


def line(developer, number):
    return "unshared_line", HEAD, HEAD


def traffic(client, days_ago, start, developers=5, each=6, seed=0):
    """`start` gives a first request's cause, and the head's missed and avoidable tokens."""
    chance = random.Random(f"{seed} {client}")
    for developer in range(developers):
        for number in range(each):
            cause, missed, avoidable = start(developer, number)
            task = chance.randrange(100, 900) if chance.random() < 0.95 else 30_000
            bucket = int(SATURDAY - days_ago * DAY + number * 3600) // BUCKET_S
            yield drift.Starts(client, f"d{developer}", bucket, cause, 1, missed + task, avoidable)
