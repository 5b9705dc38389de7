"""What people call the fields of keys and budgets, and how a change to them is confirmed."""

from collections.abc import Iterable, Mapping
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


def left_behind(result: Mapping[str, Any]) -> list[str]:
    """What a leaver had issued to others, and what to do about it."""
    told = []
    if tokens := result["tokens"]:
        told.append(
            f"Also stopped {counted(len(tokens), 'token')} that they may have seen: "
            f"{_tokens(tokens)}. Replace each with `tokens add`, and revoke the old one."
        )
    if any(token["is_yours"] for token in tokens):
        told.append("That includes the token that you used. Go on with the service's admin token.")
    if keys := result["issued"]:
        told.append(
            f"They may have seen the secrets of these keys, which still work: {', '.join(keys)}. "
            "Rotate each with `keys rotate`."
        )
    return told


def resumption(result: Mapping[str, Any]) -> str:
    told = f"Resumed {result['developer']}."
    if tokens := result["tokens"]:
        told += f" That also lifts their stop from {_tokens(tokens)}."
    return told


def _tokens(tokens: Iterable[Mapping[str, Any]]) -> str:
    roles = ((t, f"lead of {t['team']}" if t["team"] else t["role"]) for t in tokens)
    return ", ".join(f"{token['id']} ({token['name']}, {role})" for token, role in roles)


def whose(scope: str, name: str) -> str:
    return "the organisation" if scope == "organisation" else f"{scope} {name}"
