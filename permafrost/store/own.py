"""The queries behind a key's own routes. Each follows an index, and reads no other key's rows."""

import msgspec

from permafrost.doctor.diagnoses import PREFIX_UNCHANGED
from permafrost.ledger.own import MAX_LISTED, Standing
from permafrost.ledger.recent import Failure
from permafrost.ledger.report import Span, Sums
from permafrost.ledger.rows import BUCKET_S
from permafrost.ledger.usage import Place, Query
from permafrost.store import rows
from permafrost.store.usage import IS_TURN, LedgerReading

NEWEST = 5000  # the rows from which lineages are summed, since the totals do not have them

_UNCHANGED = ", ".join(f"'{cause}'" for cause in sorted({"", *PREFIX_UNCHANGED}))
_CHANGES = f"sum(CASE WHEN cause IN ({_UNCHANGED}) THEN 0 ELSE requests END) AS prefix_changes"
_OF_REPLAYS = {
    "replay_calls": "CASE WHEN failed > requests THEN failed ELSE requests END",
    "replay_errors": "failed",
    "replay_hit": "hit",
    "replay_miss": "miss",
}


def standing(ledger: LedgerReading, key: str, span: Span) -> Standing:
    place = {"key": key}
    source, values = ledger.totals(span, place)
    replays = (f"{rows.sum_where('kind', 'keepalive', v)} AS {n}" for n, v in _OF_REPLAYS.items())
    failed = "CASE kind WHEN 'request' THEN failed ELSE 0 END"
    (more,) = ledger.sums(
        f"SELECT {_CHANGES}, {', '.join(replays)}, sum({failed}) AS failures,"
        f" max(CASE WHEN {failed} > 0 THEN bucket END) AS failed_in {source}",
        values,
    )
    latest = (
        "SELECT max(at) FROM ledger WHERE key = ? AND kind = 'request'"
        f" AND {rows.BILLED} AND failed = 0"
    )
    booked = "SELECT 1 FROM totals WHERE key = ? AND requests > 0 LIMIT 1"
    return Standing(
        sessions=sessions(ledger, key, span, MAX_LISTED),
        whole=ledger.whole(span, place) | {name: n or 0 for name, n in more.items()},
        lineages=lineages(ledger, place, span, MAX_LISTED),
        last_failure=_last_failure(ledger, key, more["failed_in"]) if more["failures"] else None,
        answered_at=ledger.db.execute(latest, (key,)).fetchone()[0],
        is_booked=bool(ledger.db.execute(booked, (key,)).fetchall()),
    )


def sessions(ledger: LedgerReading, key: str, span: Span, limit: int) -> list[Sums]:
    """The latest first."""
    return ledger.groups(Query(by="session", sort="at", limit=limit, place={"key": key}), span)[1]


def lineages(ledger: LedgerReading, place: Place, span: Span, limit: int) -> list[Sums]:
    """The latest first."""
    where, names = ledger.where(span, place)
    newest = (
        f"SELECT {rows.AS_TOTALS} FROM ledger WHERE at >= ? AND at < ?{where} AND {rows.BILLED}"
        f" AND lineage != '' ORDER BY at DESC LIMIT {NEWEST}"
    )
    last = "coalesce(max(CASE kind WHEN 'request' THEN at END), min(at))"
    return ledger.sums(
        "SELECT lineage AS name, max(session) AS session, max(client) AS client, min(at) AS first,"
        f" {last} AS last, {_CHANGES}, {rows.SUMS} FROM ({newest}) AS newest"
        f" GROUP BY lineage ORDER BY {last} DESC LIMIT ?",
        [*span, *names, limit],
    )


def latest_causes(ledger: LedgerReading, place: Place, span: Span, count: int) -> list[str]:
    """Of the last so many turns, the newest first."""
    source, values = ledger.single_rows(place, span)
    query = f"SELECT cause {source} AND {IS_TURN} ORDER BY at DESC LIMIT ?"
    return [cause for (cause,) in ledger.db.execute(query, [*values, count])]


def causes(ledger: LedgerReading, key: str, span: Span) -> tuple[list[Sums], int]:
    """The sums by cause, client and model, and how many requests had no cached count."""
    found = rows.sums(
        ledger.db, ("cause", "client", "upstream", "model"), span, {"key": key, "kind": "request"}
    )
    if not any(sums["unknown"] for sums in found):
        return found, 0
    source, values = ledger.single_rows({"key": key}, span)
    query = f"SELECT count(*) {source} AND {IS_TURN} AND unknown > 0"
    return found, ledger.db.execute(query, values).fetchone()[0]


def _last_failure(ledger: LedgerReading, key: str, bucket: int) -> Failure:
    """Once its row has expired, the totals have only the quarter of an hour and its failures."""
    of_key = "key = ? AND kind = 'request' AND failed > 0"
    kept = f"SELECT at, labels FROM ledger WHERE {of_key} AND at >= ? AND at < ? ORDER BY at DESC"
    summed = f"SELECT bucket * {BUCKET_S}, labels FROM totals WHERE {of_key} AND bucket = ?"
    within = key, bucket * BUCKET_S, (bucket + 1) * BUCKET_S
    found = [*ledger.db.execute(f"{kept} LIMIT 1", within)]
    found = found or [*ledger.db.execute(summed, (key, bucket))]

    def agreed(label: str) -> str:
        first, *others = {msgspec.json.decode(labels).get(label, "") for _, labels in found}
        return "" if others else str(first)

    return Failure(found[0][0], int(agreed("status") or 0) or None, agreed("outcome"))
