"""What people call the fields of keys and budgets, and how a change to them is confirmed."""

from collections.abc import Mapping
from typing import Any

from permafrost.settings.spelling import counted

FIELDS = {
    "daily_usd": "daily budget in dollars",
    "monthly_usd": "monthly budget in dollars",
    "daily_tokens": "daily budget in tokens",
    "monthly_tokens": "monthly budget in tokens",
    "developer": "developer's name",
    "team": "team",
    "name": "name",
    "email": "address",
    "project": "project",
    "scope": "budget's level",
    "expires": "last day",
    "overlap_hours": "number of hours for the old secret",
}


def moment(spelt: str) -> str:
    """From `periods.spelt`. Seconds are dropped, so an end is never told as later than it is."""
    return f"{spelt[:10]} {spelt[11:16]} (UTC{spelt[19:].replace('+00:00', '')})"


def rotation(result: Mapping[str, Any]) -> str:
    ends = result["old_secrets_until"]
    if not ends:
        return "No old secret works any more."
    told = [f"The old secret works until {moment(ends[-1])}."]
    if earlier := ends[:-1]:
        verb = "works" if len(earlier) == 1 else "work"
        until = ", ".join(map(moment, earlier))
        told.append(f"{counted(len(earlier), 'earlier secret')} still {verb}, until {until}.")
    if result["oldest_secret_ended"]:
        told.append("The oldest secret has stopped now, to make room.")
    return " ".join(told)


def expiry(result: Mapping[str, Any]) -> str:
    end = f"works to the end of {result['expires']}" if result["expires"] else "has no last day"
    return f"Key {result['id']} of {result['developer']} now {end}."


def move(result: Mapping[str, Any]) -> str:
    place = f"team {result['team']}" if result["team"] else "no team"
    told = f"{result['developer']} is now in {place}."
    if suspended := result["suspended"]:
        told += f" That suspends {counted(len(suspended), 'key')} from another team's lead."
    return told


def whose(scope: str, name: str) -> str:
    return "the organisation" if scope == "organisation" else f"{scope} {name}"
