"""`permafrost doctor`."""

import os
import time
from pathlib import Path
from typing import Any

import click

from permafrost.cli import discovery, own_usage, setup
from permafrost.cli.claude_settings import read_settings
from permafrost.cli.credentials import fetch_json
from permafrost.cli.network import checked
from permafrost.cli.output import format_option, print_json, say, table, warn
from permafrost.cli.period import days, period_options, today_option
from permafrost.doctor.clients import kind_of
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted

MISSES_SHOWN = 10


@click.command()
@click.option(
    "--notes", is_flag=True, help="Show what Permafrost added to or moved in your prompts."
)
@today_option
@period_options
@format_option
def doctor(notes: bool, form: str, **options: Any) -> None:
    """Check your set-up, and say why your requests missed the cache and what that cost.

    Exit with 1 if the service does not answer, and with 3 if your latest request failed or a
    budget is used up.
    """
    if (period := days(**options)) and notes:
        raise click.UsageError("--notes shows your latest conversations, and takes no period.")
    settings = read_settings(os.environ, Path.cwd())
    url = checked(discovery.service_url(os.environ))
    if notes:
        found = fetch_json("GET", "notes")
        print_json(found) if form == "json" else show_notes(found["lineages"])
        return
    try:
        report, stats = fetch_json("GET", "doctor", period), own_usage.stats_for(period)
    except click.ClickException:
        for finding in setup.examine(url, os.environ, settings, {}, []):
            warn(finding.message)
        raise
    seen = report["clients"] or _clients_in(stats)
    findings = list(setup.examine(url, os.environ, settings, stats, seen))
    if form == "json":
        troubles = {name: stats[name] for name in ("failures", "refused", "session_ceiling")}
        print_json(report | troubles | {"setup": findings})
    else:
        say("Your set-up", "bold")
        for finding in findings:
            say(finding.message, "red" if finding.serious else "yellow", 2)
        if not any(finding.serious for finding in findings):
            say(setup.all_is_well(url, os.environ, settings, seen), indent=2)
        say()
        show_findings(_with_exact_costs(report, stats))
        own_usage.show_parts(stats, "avoidable_usd")
        own_usage.show_troubles(stats)
    own_usage.exit_by(stats)


def _clients_in(stats: own_usage.Stats) -> list[str]:
    """The service remembers no client across a restart, but the ledger does."""
    if not (stats["requests"] or (stats["totals"] and stats["totals"]["failed_calls"])):
        return []
    rows = own_usage.usage_of(stats, key_id=stats["key"], by="session", sort="at")["rows"]
    return sorted({kind_of(row["client"]).name for row in rows})


def _with_exact_costs(report: dict[str, Any], stats: own_usage.Stats) -> dict[str, Any]:
    """The report's have been rounded once already."""
    if stats["ledger_error"] or not any(cause["avoidable"] for cause in report["causes"]):
        return report
    rows = own_usage.usage_of(stats, key_id=stats["key"], by="cause")["rows"]
    exact = {row["cause"]: {"missed_usd": row["avoidable_usd"]} for row in rows if row["avoidable"]}
    return report | {"causes": [each | exact.get(each["cause"], {}) for each in report["causes"]]}


def show_findings(report: dict[str, Any]) -> None:
    requests = counted(report["requests"], "request")
    when = f", {own_usage.period_name(report['period'])}" if "period" in report else ""
    say(f"Key {report['key']}, mode {report['mode']}{when}: {requests}", "bold")
    show_causes(report)


def show_causes(report: dict[str, Any]) -> None:
    priced = any(cause["missed_usd"] for cause in report["causes"])
    if report["causes"]:
        table(
            ["Cause", "Requests", "Missed tokens", *["Cost"] * priced],
            (
                [
                    _words(c),
                    f"{c['requests']:,}",
                    f"{c['missed_tokens']:,}",
                    *[money(c["missed_usd"])] * priced,
                ]
                for c in report["causes"]
            ),
        )
    avoidable = {cause["cause"] for cause in report["causes"] if cause["avoidable"]}
    misses = [miss for miss in report["misses"] if miss["cause"] in avoidable]
    resent = [miss for miss in misses if miss["cause"] == "resent_text"]
    misses = [miss for miss in misses if miss not in resent[:-1]]  # the table below tells of all
    if len(misses) > MISSES_SHOWN:
        say(f"The latest {MISSES_SHOWN}; `--format json` has more.\n", "dim")
    for miss in misses[-MISSES_SHOWN:]:
        price = counted(miss["missed_tokens"], "token") + f", {money(miss['missed_usd'])}" * priced
        say(f"Request {miss['request']}: {_words(miss)} ({price})", "bold")
        say(f"session: {miss['session'] or '(none)'}, lineage {miss['lineage']}", "dim", 2)
        say(f"where: {miss['where']}", indent=2)
        for name, colour in (("was", "red"), ("now", "green")):
            if miss[name]:
                excerpt = miss[name].replace("\n", "\\n")
                say(f"{name}:   {excerpt}", colour, 2)
        say()
    for block in report.get("resent", ()):
        show_block(block, priced)
    for sentence in report["advice"]:
        say(sentence)


def show_block(block: dict[str, Any], priced: bool) -> None:
    size = f"{counted(block['bytes'], 'byte')}, about {counted(block['tokens'], 'token')}"
    say(f"Sent again as new in {counted(block['requests'], 'request')}: a block of {size}", "bold")
    say("excerpt: " + block["excerpt"].replace("\n", "\\n"), indent=2)
    say(f"earlier copies: {block['earlier_copies']}", indent=2)
    table(
        ["Section", "Changed", "Bytes", "Repeated tokens", *["Cost a request"] * priced],
        (
            [
                section["title"],
                "never" if section["never_changed"] else "yes",
                f"{section['bytes']:,}",
                f"{section['repeated_tokens']:,}",
                *[f"${section['missed_usd_per_request']:.6f}"] * priced,
            ]
            for section in block["sections"]
        ),
    )


def show_notes(lineages: list[dict[str, Any]]) -> None:
    if not lineages:
        say("Nothing is stored for this key.")
    for lineage in lineages:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(float(lineage["at"])))
        who = " ".join(filter(None, (lineage["session"], lineage["agent"]))) or "(none)"
        say(f"Lineage {lineage['lineage']}, session {who}, last used {when}", "bold")
        say(f"Mode {lineage['mode']}: {', '.join(lineage['steps']) or 'no steps'}", "dim", 2)
        sections = [(f"Moved from {m['from']} to {m['to']}", m["text"]) for m in lineage["moved"]]
        sections.append(
            ("In the head that is sent, and not in yours", "\n".join(lineage["only_in_sent_head"]))
        )
        for note in lineage["notes"]:
            sections.append((f"Note at message {note['message']}", note["text"]))
            tools = ", ".join(note["tools_introduced"])
            sections.append((f"Tools introduced after message {note['message']}", tools))
        sections.append(("Tools kept declared", ", ".join(lineage["tools_kept_declared"])))
        sections.append(("Tools given as text", ", ".join(lineage["tools_given_as_text"])))
        if "tool_order" in lineage["steps"]:
            sections.append(("Order of the tools", ", ".join(lineage["tool_order"])))
        for title, text in sections:
            if text:
                say(f"{title}:", "cyan", 2)
                say(text, indent=4)
        say()


def _words(finding: dict[str, Any]) -> str:
    return str(finding["cause"]).replace("_", " ")
