"""The audit trail. Each line is filed under the teams that it concerns, for their leads."""

from collections.abc import Iterable

import msgspec

from permafrost.config.history import History, Snapshot, after
from permafrost.store.database import Connection, records, upsert
from permafrost.tenants.records import Event

_CONFIG = "config"
_PUT_SETTING = upsert("settings", ["name"], ["value"])


def append(db: Connection, events: Iterable[Event]) -> None:
    db.executemany(
        "INSERT INTO audit (record, team, former_team) VALUES (?, ?, ?)",
        [(msgspec.json.encode(e), *[*map(str.casefold, e.teams), "", ""][:2]) for e in events],
    )


def before_newest(db: Connection, count: int, team: str) -> int:
    """The id after which that many lines follow, or all if there are fewer."""
    where, teams = _of_team(team)
    query = f"SELECT id FROM audit WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?"
    found = db.execute(query, (*teams, count)).fetchone()
    return int(found[0]) if found else -1


def following(db: Connection, after: int, limit: int, team: str) -> dict[int, Event]:
    where, teams = _of_team(team)
    query = f"SELECT id, record FROM audit WHERE {where} AND id > ? ORDER BY id LIMIT ?"
    found = db.execute(query, (*teams, after, limit))
    return {number: msgspec.json.decode(record, type=Event) for number, record in found}


def _of_team(team: str) -> tuple[str, list[str]]:
    return ("(team = ? OR former_team = ?)", [team.casefold()] * 2) if team else ("1 = 1", [])


def note_config(db: Connection, node: str, now: Snapshot, event: Event, always: bool) -> None:
    """Appends the event with what has changed, unless another node has told of the same change.

    With `always`, it is appended even if nothing has changed. The transaction must be exclusive.
    """
    stored = records(db, History, "SELECT value FROM settings WHERE name = ?", _CONFIG)
    history, changed = after(stored[0] if stored else History(), node, now)
    if [history] != stored:
        db.execute(_PUT_SETTING, (_CONFIG, msgspec.json.encode(history)))
    if changed.new or (always and not changed.is_echo):
        details = changed.new | event.details
        append(db, [msgspec.structs.replace(event, details=details, was=changed.was)])
