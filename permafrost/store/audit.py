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


def newest(db: Connection, limit: int, team: str = "") -> list[Event]:
    where, teams = (
        ("WHERE team = ? OR former_team = ?", [team.casefold()] * 2) if team else ("", [])
    )
    query = f"SELECT record FROM audit {where} ORDER BY id DESC LIMIT ?"
    return records(db, Event, query, *teams, limit)[::-1]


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
