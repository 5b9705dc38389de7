"""Whether a client's new version starts its conversations colder than the last version did.

It is worked out from the ledger's totals alone, so that restarts and nodes agree.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import median_low
from typing import NamedTuple

from permafrost.dialects.client import product_label
from permafrost.doctor.advice import UNSHARED
from permafrost.ledger.rows import BUCKET_S
from permafrost.settings.spelling import counted

CAUSES = ("cold_start", *sorted(UNSHARED))  # of first requests
WINDOW_S = 14 * 86400
RECENT_S = 3 * 86400  # the new version is judged on these days, so that a repair ends the alarm
MAX_SUMS = 50_000  # the newest, of those in the window
MAX_VERSIONS = 20

MIN_STARTS = 10
MIN_DEVELOPERS = 2
MIN_LATER_STARTS = 3  # of one developer
MIN_RISE = 1500  # tokens, and also by half


class Starts(NamedTuple):
    """The sums of one developer's first requests with one cause, in one quarter of an hour."""

    client: str
    developer: str
    bucket: int
    cause: str
    requests: int
    missed: int
    avoidable: int


@dataclass(frozen=True)
class Version:
    """`extra_tokens` is what a first request misses over `previous`'s, or 0 if it has not drifted.

    `previous` is empty where there is too little to compare.
    """

    client: str
    first_requests: int
    developers: int
    missed_tokens: int
    previous: str = ""
    extra_tokens: int = 0


class _Habit(NamedTuple):
    """What a developer's first request loses: avoidably, and in all once the version is warm."""

    avoidable: int
    missed: int | None


def versions(sums: Iterable[Starts], now: float) -> list[Version]:
    """The busiest versions of known agents that were used in the last days."""
    by_client: dict[str, list[Starts]] = defaultdict(list)
    for starts in sums:
        if starts.requests > 0 and product_label(starts.client) != "other":
            by_client[starts.client].append(starts)
    since = int((now - RECENT_S) // BUCKET_S)
    recent = {c: [s for s in own if s.bucket >= since] for c, own in by_client.items()}
    judgeable = [client for client, own in by_client.items() if _is_enough(own)]
    busiest = sorted(filter(recent.get, recent), key=lambda c: (-_count(recent[c]), c))
    found = []
    for client in busiest[:MAX_VERSIONS]:
        own, (agent, number) = recent[client], _release(client)
        older = [c for c in judgeable if _release(c)[0] == agent and _release(c)[1] < number]
        previous, extra = max(older, key=_release, default="") if _is_enough(own) else "", 0
        if previous:
            extra = _drift(_habits(by_client[client], since), _habits(by_client[previous], 0))
        missed = sum(starts.missed for starts in own) // _count(own)
        found.append(Version(client, _count(own), _developers(own), missed, previous, extra))
    return found


def alarms(sums: Iterable[Starts], now: float) -> list[dict[str, object]]:
    """The versions that have drifted, each with what to tell the operator."""
    return [asdict(v) | {"message": advice(v)} for v in versions(sums, now) if v.extra_tokens]


def advice(version: Version) -> str:
    return (
        f"A first request of {version.client} misses about "
        f"{counted(version.extra_tokens, 'token')} more than one of {version.previous}. "
        "Have someone who uses it run `permafrost doctor`, which quotes the line that differs. "
        "Hold back the upgrade until that line is gone, or a rule in the config covers it."
    )


def _release(client: str) -> tuple[str, list[int]]:
    agent, _, version = client.partition("/")
    return agent, [int(part) for part in version.split(".")]


def _count(sums: list[Starts]) -> int:
    return sum(starts.requests for starts in sums)


def _developers(sums: list[Starts]) -> int:
    return len({starts.developer.casefold() for starts in sums})


def _is_enough(sums: list[Starts]) -> bool:
    return _count(sums) >= MIN_STARTS and _developers(sums) >= MIN_DEVELOPERS


def _habits(sums: list[Starts], since: int) -> dict[str, _Habit]:
    """A developer's first quarter of an hour on a version may have had nothing warm to hit."""
    by_developer: dict[str, list[Starts]] = defaultdict(list)
    for starts in sums:
        by_developer[starts.developer.casefold()].append(starts)
    habits = {}
    for developer, all_of_them in by_developer.items():
        began = min(starts.bucket for starts in all_of_them)
        if own := [starts for starts in all_of_them if starts.bucket >= since]:
            lost = sum(starts.avoidable for starts in own if starts.cause != "unshared_release")
            later = [starts for starts in own if starts.bucket > began]
            habits[developer] = _Habit(lost // _count(own), _usual_miss(later))
    return habits


def _usual_miss(sums: list[Starts]) -> int | None:
    """The median, so that a long task or the first start of a morning does not count."""
    left = _count(sums) / 2
    if _count(sums) >= MIN_LATER_STARTS:
        for starts in sorted(sums, key=lambda starts: starts.missed / starts.requests):
            if (left := left - starts.requests) <= 0:
                return starts.missed // starts.requests
    return None


def _drift(new: dict[str, _Habit], old: dict[str, _Habit]) -> int:
    """Each developer is set against their own past, or else against the usual one."""
    misses = [habit.missed for habit in old.values() if habit.missed is not None]
    usual = _Habit(
        median_low(habit.avoidable for habit in old.values()),
        median_low(misses) if misses else None,
    )
    rises = []
    for developer, habit in new.items():
        past = old.get(developer, usual)
        missed = usual.missed if past.missed is None else past.missed
        rises.append(max(_rise(past.avoidable, habit.avoidable), _rise(missed, habit.missed)))
    worse = [rise for rise in rises if rise]
    return median_low(worse) if len(worse) >= max(MIN_DEVELOPERS, len(rises) / 2) else 0


def _rise(before: int | None, after: int | None) -> int:
    if before is None or after is None or after - before < max(MIN_RISE, before / 2):
        return 0
    return after - before
