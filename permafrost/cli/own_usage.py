"""What `status` and `doctor` both tell of a key: its days, its sessions, and what is failing."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from permafrost.cli.credentials import fetch_json
from permafrost.cli.output import say, table
from permafrost.ledger import shown
from permafrost.notices.store_faults import STORE_FAULTS
from permafrost.settings.spelling import counted

FAILING = 3  # the exit status
DAYS_SHOWN, SESSIONS_SHOWN = 7, 5

Stats = Mapping[str, Any]

_OUTCOMES = {
    "refused": "Permafrost refused it",
    "upstream_error": "the provider answered with an error",
    "upstream_failed": "the provider could not be reached, or its reply broke off",
    "upstream_timeout": "the provider took too long",
    "client_stalled": "your client stopped reading the reply",
    "shutdown": "the service stopped before it had finished",
    "internal_error": "Permafrost has a bug, which its log places",
}


def stats_for(period: Mapping[str, str]) -> Stats:
    stats: Stats = fetch_json("GET", "stats", period)
    if "period" not in stats:
        raise click.ClickException("The service is older than this command. Upgrade or restart it.")
    return stats


def period_name(period: Mapping[str, Any]) -> str:
    return f"{period['name']} ({period['zone']})"


def usage_of(stats: Stats, **query: object) -> Any:
    """It goes by the days of `stats`, since midnight may have passed."""
    period = {name: stats["period"][name] or "" for name in ("since", "until")}
    return fetch_json("GET", "usage", period | query)


def show_parts(stats: Stats, sort: str) -> None:
    """The latest days, and the sessions that have the most of `sort`."""
    if not (stats["totals"] and (stats["requests"] or stats["totals"]["failed_calls"])):
        return
    key = stats["key"]
    days = usage_of(stats, key_id=key, by="day", order="desc", limit=DAYS_SHOWN)
    _show("day", days["rows"][::-1], days["count"], stats["period"])
    sessions = usage_of(stats, key_id=key, by="session", sort=sort, limit=SESSIONS_SHOWN)
    _show("session", sessions["rows"], sessions["count"], stats["period"])


def _show(by: str, rows: list[dict[str, Any]], count: int, period: Mapping[str, Any]) -> None:
    failed = any(row["failed_calls"] for row in rows)
    table(
        [by.capitalize(), "Requests", *["Failed"] * failed, "Hit rate", "Spend", "Avoidable"],
        (
            [
                row[by] or "(none)",
                f"{row['requests']:,}",
                *[f"{row['failed_calls']:,}"] * failed,
                shown.hit_rate(row),
                shown.spend(row),
                shown.spend(row, "avoidable_usd"),
            ]
            for row in rows
        ),
    )
    if count > len(rows):
        days = "".join(f" --{end} {period[end]}" for end in ("since", "until") if period[end])
        command = f"permafrost report --by {by}{days * (period['name'] != 'this month')}"
        say(f"Of {counted(count, by)}. `{command}` lists them all.", "dim")


def show_store_fault(found: Stats) -> None:
    if fault := found.get("store_fault"):
        why = STORE_FAULTS.get(fault, STORE_FAULTS["unavailable"])
        say(f"The service's store is failing. {why}", "red")


def show_troubles(stats: Stats) -> None:
    show_store_fault(stats)
    for sentence, colour in _troubles(stats):
        say(sentence, colour)


def _troubles(stats: Stats) -> Iterator[tuple[str, str]]:
    if stats["refused"]:
        yield f"Your requests are refused. {stats['refused']}", "red"
    if (ceiling := stats["session_ceiling"]) and (reached := ceiling["reached"]):
        names = ", ".join(reached[:SESSIONS_SHOWN]) + ", ..." * (len(reached) > SESSIONS_SHOWN)
        yield (
            f"{counted(len(reached), 'session')} reached the ceiling of "
            f"{shown.money(ceiling['limit_usd'])} (session_usd): {names}. Requests there are "
            "refused, so start a new session.",
            "red",
        )
    if last := (failures := stats["failures"])["last"]:
        status = f"status {last['status']}, " * bool(last["status"])
        yield (
            f"{counted(failures['count'], 'request')} failed, the last at "
            f"{last['at'][:19].replace('T', ' ')}: {_OUTCOMES.get(last['outcome'], 'it failed')} "
            f"({status}{last['outcome']}). "
            + ("None has succeeded since." if failures["ongoing"] else "Later ones succeeded."),
            "red" if failures["ongoing"] else "yellow",
        )


def exit_by(stats: Stats) -> None:
    if stats["ledger_error"]:
        raise click.ClickException(f"The ledger could not be read. {stats['ledger_error']}")
    if stats["refused"] or stats["failures"]["ongoing"] or "store_fault" in stats:
        raise SystemExit(FAILING)
